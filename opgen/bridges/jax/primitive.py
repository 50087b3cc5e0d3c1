"""The primitive that stands for any call of a function. `rules.py` says how it transforms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir, xla

from opgen.bridges.jax import lowering, meshes, sites
from opgen.bridges.jax.sites import Backend, Site, Supplied
from opgen.caching import Memo
from opgen.ir import dtypes
from opgen.ir.node import Kind
from opgen.plan.call import to_word
from opgen.runtime.function import Function

_WORD = Supplied((2,), "uint32", number=True)

call_p = Primitive("opgen")
call_p.multiple_results = True

_first_eager = Memo[Site](4096)


class Constant:
    """Marks a value that the site holds. Any other is an operand."""

    def __init__(self, value: Any) -> None:
        self.value = value


def given_to(site: Site, operands: Sequence[Any]) -> list[Any]:
    """The values of a call, as `apply` takes them."""
    given = zip(site.values, site.filled(operands))
    return [value if type(held) is Supplied else Constant(held) for held, value in given]


def _operand(function: Function, aval: Any, number: bool) -> Supplied:
    if not all(type(size) is int for size in aval.shape):
        raise TypeError(f"{function.name}: a plan needs fixed sizes, not the shape {aval.shape}")
    return Supplied(aval.shape, dtypes.name_of(aval.dtype) or "", number)


def locate(function: Function, values: Sequence[Any], backend: Backend) -> Site:
    """Checks a call. `values` has one for each parameter, and then for each seed."""
    held = tuple(
        value.value if type(value) is Constant else _operand(function, jax.typeof(value), node.host)
        for node, value in zip(sites.nodes_of(function), values)
    )
    site = sites.site_of(function, held, backend, jax.enable_x64.value)
    if site.draws and None in held[len(function.parameters) :]:
        if function.redraws:
            function.seeds(None)  # raises, asking for the forward's seed
        raise TypeError(
            f"{function.name} draws random numbers, and under a JAX transformation every run would "
            "repeat them: pass a JAX key as `seed=`"
        )
    return site


def operands_of(values: Sequence[Any]) -> list[Any]:
    return [value for value in values if type(value) is not Constant]


def bind(site: Site, operands: Sequence[Any]) -> list[Any]:
    """One result for each output, or None where that is absent."""
    avals = list(map(jax.typeof, operands))
    made = call_p.bind(*meshes.agreeing(operands, avals), site=site)
    return site.results(meshes.sharded_again(made, avals))


def apply(function: Function, values: Sequence[Any], backend: Backend) -> list[Any]:
    return bind(locate(function, values, backend), operands_of(values))


def result_types(*avals: Any, site: Site) -> list[Any]:
    outputs = filter(None, site.outputs)
    return [meshes.result_type(avals, each.shape, dtypes.to_numpy(each.dtype)) for each in outputs]


def _changed_numbers(site: Site) -> list[int]:
    """The constants that differ from those of the first eager call of this kind.

    One that shapes the plan stays a constant.
    """
    numbers = [
        at
        for at, (node, value) in enumerate(zip(site.nodes, site.values))
        if type(value) in (int, float) and node.kind is not Kind.AXES
        if node not in site.function.program.switching
    ]
    others = [... if at in numbers else value for at, value in enumerate(site.values)]
    first = _first_eager.get(
        (site.function, site.outputs, site.backend, sites.key_of(others)), lambda: site
    )
    return [at for at in numbers if to_word(site.values[at]) != to_word(first.values[at])]


def _run_now(*operands: Any, site: Site) -> Any:
    """A number that changes between calls becomes an operand, or XLA would compile for each."""
    if changed := _changed_numbers(site):
        values = site.filled(operands)
        for at in changed:
            values[at] = np.array(divmod(to_word(values[at]), 2**32), np.uint32)
        site = site.taking(changed, _WORD)
        operands = tuple(values[at] for at in site.operands)
    return xla.apply_primitive(call_p, *operands, site=site)


call_p.def_abstract_eval(result_types)
call_p.def_impl(_run_now)
mlir.register_lowering(call_p, lowering.through_python)
mlir.register_lowering(call_p, lowering.on_cpu, platform="cpu")
mlir.register_lowering(call_p, lowering.on_cuda, platform="cuda")
