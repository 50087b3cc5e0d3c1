"""Calls that have a JAX array or tracer among their arguments."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

from opgen.bridges.jax import primitive, rules, values, widths
from opgen.bridges.jax.primitive import Constant
from opgen.bridges.jax.sites import Backend
from opgen.callers import users_frame
from opgen.runtime import backends, device_arrays
from opgen.runtime.each import Items
from opgen.runtime.fast_path import Learn
from opgen.runtime.function import Function
from opgen.runtime.seeds import Seeds

__all__ = ["draw_seeds", "each", "intercept", "rules"]  # importing `rules` registers them

with jax.core.eval_context():
    _EAGER = get_opaque_trace_state()


def _is_eager() -> bool:
    """Under `jit`, even a call on concrete arrays is staged."""
    return bool(get_opaque_trace_state() == _EAGER)


def draw_seeds(function: Function, arguments: Sequence[Any]) -> Seeds | None:
    return function.seeds(None) if _is_eager() else None


def _seeds(function: Function, seed: Any) -> list[Any]:
    """None stands for a seed that is missing, which is an error only in a call that draws."""
    count = len(function.graph.seeds)
    if isinstance(seed, Seeds):
        return list(map(Constant, seed))
    if seed is not None:
        return [values.seed(function.name, seed)] * count
    if count and not function.redraws and _is_eager():
        return list(map(Constant, function.seeds(None)))
    return [Constant(None)] * count


def _refuse_out(name: str) -> TypeError:
    return TypeError(f"{name}: JAX's arrays cannot be written to; leave out `out=`")


def _is_for_jax(function: Function, arguments: Sequence[Any], out: Any, seed: Any) -> bool:
    """Not if it writes to another library's array, or has one of its device arrays."""
    traced = any(map(values.is_traced, (*arguments, seed)))
    if out is not None:
        if traced or any(isinstance(each, jax.Array) for each in jax.tree.leaves(out)):
            raise _refuse_out(function.name)
        return False
    inputs = [value for each, value in zip(function.parameters, arguments) if not each.node.host]
    others = [value for value in inputs if not isinstance(value, jax.Array)]
    return traced or (len(others) < len(inputs) and not any(map(device_arrays.read, others)))


def intercept(
    function: Function,
    arguments: Sequence[Any],
    out: Any,
    backend: str | None,
    seed: Any,
    learn: Learn | None = None,
) -> list[Any]:
    """One array for each output, or None where that is absent."""
    name, pairs = function.name, zip(function.parameters, arguments)
    if not _is_for_jax(function, arguments, out, seed):
        known = [values.known_attribute(name, p, v) if p.node.host else v for p, v in pairs]
        seed = values.known_seed(name, seed) if isinstance(seed, jax.Array) else seed
        return function.execute(known, out, backend, seed)
    chosen = Backend(backend, backends.choose(name, backend, on_device=False))
    given = [
        values.attribute(name, each, value)
        if each.node.host
        else values.array(function, each, value)
        for each, value in pairs
    ]
    function = widths.yielding(function, given)
    given += _seeds(function, seed)
    site = primitive.locate(function, given, chosen)
    if message := widths.doubt(site):
        warnings.warn(message, UserWarning, users_frame()[1])
    return primitive.bind(site, primitive.operands_of(given))


def each(items: Items) -> list[Any]:
    """A call for each item. XLA orders them, and JAX differentiates them like any others."""
    if not items.out:
        return items.one_by_one()
    targets = jax.tree.leaves(items.out)
    if any(map(values.is_traced, items.values())) or any(isinstance(t, jax.Array) for t in targets):
        raise _refuse_out(items.name)
    return items.run()
