"""Which module handles another library's arrays. Bridges register here, and the runtime looks here.

Everything goes by name, so that neither a library nor its bridge is imported until one of its
arrays arrives.
"""

from __future__ import annotations

import sys
from collections.abc import Collection, Sequence
from importlib import import_module
from typing import Any, NamedTuple


class Handler(NamedTuple):
    library: str  # the module that has the class
    array: str  # the class of its arrays
    module: str
    name: str  # in `module`, of what handles them
    oldest: str = ""  # of the library's releases that it serves, such as "0.10"

    def takes(self, kinds: Collection[type]) -> bool:
        known = getattr(sys.modules.get(self.library), self.array, ())
        if not any(issubclass(kind, known) for kind in kinds):
            return False
        package = sys.modules[self.library.partition(".")[0]]
        return not self.oldest or _release(package.__version__) >= _release(self.oldest)


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


# These take over whole calls: see `Interceptor` in runtime/function.py. They are also given the
# call's `Learn`, or None. The first that fits serves.
interceptors: list[Handler] = []
# These take the `Items` of a call of `op.each` that the dispatcher has not: see runtime/each.py.
itemisers: list[Handler] = []
# These give the `View` of a device array: see runtime/views.py.
readers = [Handler("pycuda.gpuarray", "GPUArray", "opgen.runtime.cuda.gpuarrays", "read")]

_MOST_KINDS = 1024

# Not an lru_cache, about which torch.compile warns when it meets an op.
_found: dict[tuple[type, ...], Any] = {}


def find(handlers: Sequence[Handler], kinds: Collection[type]) -> Any:
    """What handles any of these types, or None."""
    for handler in handlers:
        if handler.takes(kinds):
            return getattr(import_module(handler.module), handler.name)
    return None


def interceptor_of(arguments: Sequence[Any], out: Any, seed: Any = None) -> Any:
    """The interceptor that a call needs, or None."""
    if out is not None:
        arguments = (*arguments, *out) if type(out) is tuple else (*arguments, out)
    kinds = (*map(type, arguments), type(seed))
    try:
        return _found[kinds]
    except KeyError:
        if len(_found) >= _MOST_KINDS:
            _found.clear()
        return _found.setdefault(kinds, find(interceptors, kinds))
