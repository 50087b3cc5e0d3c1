"""Other libraries' arrays. Each module is imported only when one of its arrays arrives."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from opgen.runtime.function import Function, Interceptor

_NATIVE = frozenset({np.ndarray, float, int, bool, str, tuple, list, type(None)})
# The module and class of an array, and the module whose `intercept` takes calls on it.
_BRIDGES = (
    ("opgen.transforms.tracer", "Tracer", "opgen.transforms.tracer"),
    ("dask.array", "Array", "opgen.bridges.dask_arrays"),
    ("torch", "Tensor", "opgen.bridges.torch_tensors"),
)
_MOST_KINDS = 1024

# Not an lru_cache, about which torch.compile warns when it meets an op.
_found: dict[tuple[type, ...], Interceptor | None] = {}


def _bridge_of(kinds: Sequence[type]) -> Interceptor | None:
    for module, name, bridge in _BRIDGES:
        array = getattr(sys.modules.get(module), name, ())
        if any(issubclass(kind, array) for kind in kinds):
            interceptor: Interceptor = (sys.modules.get(bridge) or import_module(bridge)).intercept
            return interceptor
    return None


def find(arguments: Sequence[Any], out: Any) -> Interceptor | None:
    """The bridge that a call needs, if any."""
    if out is not None:
        arguments = (*arguments, *out) if type(out) is tuple else (*arguments, out)
    kinds = tuple(map(type, arguments))
    try:
        return _found[kinds]
    except KeyError:
        if len(_found) >= _MOST_KINDS:
            _found.clear()
        return _found.setdefault(kinds, _bridge_of(kinds))


def draw_seeds(function: Function, arguments: Sequence[Any]) -> Any:
    """What to pass as `seed` to a call and to its gradient. Tensors draw from torch's generator."""
    tensors = sys.modules.get("torch") and find(arguments, None)
    if tensors and tensors.__module__ == "opgen.bridges.torch_tensors":
        return sys.modules[tensors.__module__].draw_seeds(function, arguments)
    return function.seeds(None)


def device_view(value: object) -> Any:
    """The `View` of a device array; None for anything else."""
    if type(value) in _NATIVE or isinstance(value, np.generic):
        return None
    from opgen.bridges import device_arrays

    library = device_arrays.library_of(value)
    return library and library.describe(value)


def example_size(size: Any) -> int:
    """A size as an int. One of torch.compile's symbols gives its present value, with no guard."""
    if not hasattr(size, "node"):
        return int(size)
    from opgen.bridges.torch_shapes import example

    return int(example(size))
