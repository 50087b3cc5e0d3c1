"""Other libraries' arrays. Each module is imported only when one of its arrays arrives."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from opgen import registry
from opgen.registry import Handler

if TYPE_CHECKING:
    from opgen.runtime.function import Function
    from opgen.runtime.keeper import Prepare

_TORCH = "opgen.bridges.pytorch.tensors"
_JAX = "opgen.bridges.jax.calls"
_JAX_ARRAYS = [
    Handler(module, name, _JAX, "intercept", oldest="0.10")
    for module, name in (("jax", "Array"), ("jax.core", "Tracer"))
]

registry.interceptors += [
    Handler("dask.array", "Array", "opgen.bridges.dask_arrays", "intercept"),
    Handler("torch", "Tensor", _TORCH, "intercept"),
    *_JAX_ARRAYS,
]
registry.itemisers.append(Handler("torch", "Tensor", "opgen.bridges.pytorch.lists", "run"))
registry.itemisers += [each._replace(name="each") for each in _JAX_ARRAYS]
registry.readers.append(Handler("cupy", "ndarray", "opgen.bridges.cupy_arrays", "read"))


def draw_seeds(function: Function, arguments: Sequence[Any]) -> Any:
    """What to pass as `seed` to a call and to its gradient. Tensors draw from torch's generator."""
    interceptor = registry.interceptor_of(arguments, None)
    if interceptor and interceptor.__module__ in (_TORCH, _JAX):
        return sys.modules[interceptor.__module__].draw_seeds(function, arguments)
    return function.seeds(None)


def is_jax_array(value: object) -> bool:
    """Tracers and keys count too."""
    return is_jax_class(type(value))


def is_jax_class(kind: type) -> bool:
    return "jax" in sys.modules and any(each.takes([kind]) for each in _JAX_ARRAYS)


def preparer(arguments: Sequence[Any]) -> Prepare | None:
    """What checks a call on such arguments without running it. Dask and JAX have none."""
    interceptor = registry.interceptor_of(arguments, None)
    if not interceptor:
        return lambda function, given: function.prepare(function.bind(given)[0])
    if interceptor.__module__ != _TORCH:
        return None
    from opgen.bridges.pytorch.shapes import prepare

    return prepare


def example_size(size: Any) -> int:
    """A size as an int. One of torch.compile's symbols gives its present value, with no guard."""
    if not hasattr(size, "node"):
        return int(size)
    from opgen.bridges.pytorch.shapes import example

    return int(example(size))
