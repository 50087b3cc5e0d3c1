"""A caller's arrays, attributes and seeds, as the primitive takes them."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opgen.bridges.jax.primitive import Constant
from opgen.ir import dtypes
from opgen.ir.node import Kind
from opgen.runtime import binding
from opgen.runtime.binding import Parameter
from opgen.runtime.function import Function

_TRACEABLE = {Kind.BOOL: "a bool", Kind.INT: "an integer", Kind.REAL: "a number"}


def is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_typed_key(value: object) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def _widened(number: Any) -> Any:
    """In one of the types that the handler reads."""
    if number.dtype == bool or number.dtype.itemsize >= 4:
        return number
    return number.astype(np.int32 if jnp.issubdtype(number.dtype, np.integer) else np.float32)


def seed(op: str, value: Any) -> Any:
    """The two words of JAX's default key are the seed, so `jax.random.key(7)` draws as 7 does."""
    if not isinstance(value, jax.Array | np.ndarray):
        return Constant(binding.seed_value(op, value))
    if not is_typed_key(value) and not value.ndim and jnp.issubdtype(value.dtype, np.integer):
        return _widened(value) if is_traced(value) else seed(op, value.item())
    words = jax.random.key_data(value) if is_typed_key(value) else value
    if words.dtype != np.uint32 or words.shape not in ((2,), (4,)):
        raise TypeError(
            f"{op}: `seed` must be an integer or one JAX key, not an array of {value.dtype} and "
            f"shape {value.shape}; map over several keys with jax.vmap"
        )
    return words if words.shape == (2,) else jax.random.bits(value, (2,), np.uint32)


def known_seed(op: str, value: Any) -> int:
    with jax.ensure_compile_time_eval():
        words = seed(op, value)
    if type(words) is Constant:
        return int(words.value)
    high, low = np.asarray(words).tolist()
    return int(high << 32 | low)


def known_attribute(op: str, parameter: Parameter, value: Any) -> Any:
    """One that is not traced, with NumPy's arrays for JAX's."""
    if parameter.node.kind is Kind.SEED:
        return known_seed(op, value)
    if isinstance(value, list | tuple):
        return [known_attribute(op, parameter, each) for each in value]
    if is_traced(value):
        raise TypeError(
            f"{op}: JAX cannot trace `{parameter.name}`; pass a Python value, or name it in "
            "`static_argnames`"
        )
    return np.asarray(value) if isinstance(value, jax.Array) else value


def attribute(op: str, parameter: Parameter, value: Any) -> Any:
    kind = parameter.node.kind
    if kind is Kind.SEED:
        return seed(op, value)
    if not is_traced(value) or kind not in _TRACEABLE or parameter.type in ("axis", "axes"):
        known = known_attribute(op, parameter, value)
        return Constant(binding.given_attribute(op, parameter, known))
    given = None if is_typed_key(value) else dtypes.KINDS.get(value.dtype.name)
    if value.ndim or given is None or kind not in (given, Kind.REAL):
        raise TypeError(
            f"{op}: `{parameter.name}` must be {_TRACEABLE[kind]}, not a traced array of "
            f"{value.dtype} and shape {value.shape}{'; to pass one, make it an input' * value.ndim}"
        )
    return _widened(value if given is kind else value.astype(float))


def _from_host(op: str, parameter: Parameter, value: Any) -> Any:
    """JAX narrows it to 32 bits unless x64 is on, and would wrap an int in silence."""
    array = binding.host_array(op, parameter, value)
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    with np.errstate(over="ignore"):
        found = array.astype(narrow)  # a copy, since the call may run after it has returned
    if array.dtype.kind in "iu" and narrow != array.dtype and (found != array).any():
        raise ValueError(
            f"{op}: `{parameter.name}` holds integers that {narrow} does not; "
            "set jax_enable_x64 to pass them"
        )
    return found


def array(function: Function, parameter: Parameter, value: Any) -> Any:
    op, node = function.name, parameter.node
    if value is None and (parameter.optional or node in function.graph.built_in):
        return Constant(None)
    if binding.is_python_number(value):
        return Constant(binding.scalar_value(op, parameter, value))
    if isinstance(value, list | tuple) and any(map(is_traced, jax.tree.leaves(value))):
        value = jnp.asarray(value)
    elif getattr(value, "__jax_array__", None):  # such as a parameter of Flax
        value = value.__jax_array__()
    if not isinstance(value, jax.Array):
        return _from_host(op, parameter, value)
    if is_typed_key(value) and node.kind is Kind.INT:  # an argument of a fused function
        return jax.random.key_data(value)
    name = None if is_typed_key(value) else dtypes.name_of(value.dtype)
    binding.check_dtype(op, parameter, name, value.dtype)
    is_weak_int = name not in dtypes.ALL_FLOATS and jax.typeof(value).weak_type
    return value * 1.0 if is_weak_int and node.kind is Kind.REAL else value
