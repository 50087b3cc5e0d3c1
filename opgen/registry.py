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
    for library, array, module, name in handlers:
        known = getattr(sys.modules.get(library), array, ())
        if any(issubclass(kind, known) for kind in kinds):
            return getattr(import_module(module), name)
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
