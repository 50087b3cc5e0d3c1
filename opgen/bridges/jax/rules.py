"""How a call is differentiated, transposed and batched. Every rule makes other calls, so they nest.

JAX gets a gradient by transposing a forward derivative, while an op defines its backward, which
need not even be linear. So a call's forward derivative is a second primitive, `tangent_p`. When JAX
transposes that, it calls the op's gradient. Only where JAX wants its value is forward mode derived.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from opgen.bridges.jax import meshes, primitive, sites
from opgen.bridges.jax.primitive import Constant, apply, call_p, given_to
from opgen.bridges.jax.sites import Site
from opgen.ir import derive, dtypes
from opgen.ir.differentiate import NotDifferentiable
from opgen.ir.graph import Graph
from opgen.ir.node import Kind, ancestors
from opgen.runtime.function import Function, Gradient
from opgen.runtime.keeper import Keepers

tangent_p = Primitive("opgen_tangent")
tangent_p.multiple_results = True

_NONE = Constant(None)
_keepers = lru_cache(maxsize=1024)(Keepers)


@dataclass(frozen=True)
class Tangent:
    """Its operands are the site's, the `saved` results, and a tangent for each of `varying`."""

    site: Site
    varying: tuple[int, ...]  # positions of parameters
    keeper: Function  # the site's function, or one with statistics as further outputs
    saved: tuple[int, ...]  # positions of the keeper's outputs

    def __repr__(self) -> str:
        return repr(self.site)

    @property
    def floats(self) -> list[int]:
        """The outputs that it gives a tangent for."""
        outputs = enumerate(self.site.outputs)
        return [at for at, each in outputs if each and each.dtype in dtypes.ALL_FLOATS]

    def split(self, operands: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
        first, last = len(self.site.operands), len(operands) - len(self.varying)
        return operands[:first], operands[first:last], operands[last:]


def _is_zero(tangent: Any) -> bool:
    return type(tangent) is ad.Zero or jax.typeof(tangent).dtype == jax.dtypes.float0


def _zero_for(value: Any) -> Any:
    return ad.Zero(jax.typeof(value).to_tangent_aval())


def _wanted(function: Function, positions: Sequence[int]) -> tuple[bool, ...]:
    return tuple(at in positions for at in range(len(function.parameters)))


def _gradient(function: Function, positions: Sequence[int]) -> Gradient:
    if gradient := function.gradient_for(_wanted(function, positions)):
        return gradient
    raise NotDifferentiable(
        f"`{function.name}` has no gradient; pass its inputs through jax.lax.stop_gradient"
    )


def _varying(site: Site, tangents: Sequence[Any]) -> dict[int, Any]:
    """The tangents that are not zero, by the position of their parameter."""
    found = {at: each for at, each in zip(site.operands, tangents) if not _is_zero(each)}
    for at in found:
        if site.values[at].number:
            raise TypeError(
                f"{site.function.name}: `{site.nodes[at].param[0]}` is an attribute, which has no "
                "derivative; make it an input of the op, or pass it through jax.lax.stop_gradient"
            )
    return found


def _keeper(site: Site, varying: Sequence[int]) -> Function:
    function = site.function
    if not function.reduces or sites.traced_attributes(function, site.values):
        return function
    keepers = _keepers(function, _wanted(function, varying))
    given = [
        0 if sites.is_number(value) else value for value in site.values[: len(function.parameters)]
    ]
    signatures = sites.signatures(function, site.values)
    return keepers.choose(given, lambda *_: function.prepare(signatures))


def _tangents(
    site: Site,
    primals: Sequence[Any],
    varying: dict[int, Any],
    keeper: Function,
    results: list[Any],
) -> list[Any]:
    """One for each output of the site that is present. `results` are the keeper's."""
    try:
        read = _gradient(keeper, list(varying)).wiring.saved_outputs.values()
    except NotDifferentiable:  # It is raised again if the derivative is ever used.
        read = {}.values()
    saved = tuple(at for at in read if results[at] is not None)
    of, found = Tangent(site, tuple(varying), keeper, saved), {}
    if of.floats:
        operands = *primals, *(results[at] for at in saved), *varying.values()
        found = dict(zip(of.floats, tangent_p.bind(*operands, of=of)))
    present = (at for at, each in enumerate(site.outputs) if each)
    return [found[at] if at in found else _zero_for(results[at]) for at in present]


def _call_jvp(primals: Sequence[Any], tangents: Sequence[Any], site: Site) -> tuple[Any, Any]:
    if not (varying := _varying(site, tangents)):
        made = call_p.bind(*primals, site=site)
        return made, list(map(_zero_for, made))
    keeper, count = _keeper(site, list(varying)), len(site.outputs)
    results = apply(keeper, given_to(site, primals), site.backend)
    # A gradient differentiates a statistic through the arguments, and not through this call.
    results[count:] = map(jax.lax.stop_gradient, results[count:])
    made = [each for each in results[:count] if each is not None]
    return made, _tangents(site, primals, varying, keeper, results)


def _pushforward(of: Tangent, operands: Sequence[Any]) -> tuple[Function, list[Any]]:
    """The function that computes the tangents, and its values."""
    primals, _, tangents = of.split(operands)
    function, values = of.site.function, given_to(of.site, primals)
    _gradient(function, of.varying)
    key = "jvp", *of.varying
    derived = function.derived(key, lambda: derive.pushforward(function.graph, of.varying))
    count = len(function.parameters)
    return derived, [*values[:count], *tangents, *values[count:]]


def _push(*operands: Any, of: Tangent) -> list[Any]:
    outputs = of.site.function.graph.outputs
    reals = (at for at, output in enumerate(outputs) if output.value.kind is Kind.REAL)
    found = dict(zip(reals, apply(*_pushforward(of, operands), of.site.backend)))
    return [_fitted(found[at], of.site.outputs[at]) for at in of.floats]


def _fitted(array: Any, like: Any) -> Any:
    array = jax.lax.convert_element_type(array, dtypes.to_numpy(like.dtype))
    return array if array.shape == like.shape else jnp.broadcast_to(array, like.shape)


def _as_call(of: Tangent, operands: Sequence[Any]) -> tuple[Site, list[int]]:
    """The site that computes the tangents, and where its operands are among these."""
    function, values = _pushforward(of, range(len(operands)))
    taken = primitive.operands_of(values)
    typed = [each if type(each) is Constant else _stand_in(operands[each]) for each in values]
    return primitive.locate(function, typed, of.site.backend), taken


def _stand_in(operand: Any) -> Any:
    """What has the type of an operand, even of one that is being transposed."""
    if not ad.is_undefined_primal(operand):
        return operand
    return jax.ShapeDtypeStruct(operand.aval.shape, operand.aval.dtype)


def _tangent_jvp(primals: Sequence[Any], tangents: Sequence[Any], of: Tangent) -> tuple[Any, Any]:
    made = tangent_p.bind(*primals, of=of)
    site, taken = _as_call(of, primals)
    if not (varying := _varying(site, [tangents[at] for at in taken])):
        return made, list(map(_zero_for, made))
    operands = [primals[at] for at in taken]
    return made, _tangents(site, operands, varying, site.function, site.results(made))


def _pull(
    site: Site,
    function: Function,
    operands: Sequence[Any],
    results: dict[int, Any],
    cotangents: dict[int, Any],
    targets: Sequence[int],
) -> dict[int, Any]:
    """The cotangent of each target that has one. Results and cotangents go by their output."""
    if all(map(_is_zero, cotangents.values())):
        return {}
    gradient = _gradient(function, targets)
    backward, wiring = gradient
    shaping = [wiring.cotangents[at] for at, zero in backward.zeros.items() if zero is None]
    given = {
        at: ad.instantiate_zeros(each)
        for at, each in cotangents.items()
        if at in shaping or not _is_zero(each)
    }
    values, outputs = given_to(site, operands), range(len(function.graph.outputs))
    arguments = gradient.arguments(
        function,
        values,
        [results.get(at, _NONE) for at in outputs],
        [given.get(at, _NONE) for at in outputs],
    )
    backward = backward.without_zeros([None if each is _NONE else each for each in arguments])
    seeds = values[len(function.parameters) :][: len(backward.graph.seeds)]
    found = dict(zip(wiring.targets, apply(backward, [*arguments, *seeds], site.backend)))
    return {at: _fitted(found[at], site.values[at]) for at in targets if found.get(at) is not None}


def _tangent_transpose(cotangents: Sequence[Any], *operands: Any, of: Tangent) -> list[Any]:
    primals, saved, tangents = of.split(operands)
    if any(map(ad.is_undefined_primal, primals)):  # a second derivative, in one of its directions
        site, taken = _as_call(of, operands)
        pulled = _call_transpose(cotangents, *(operands[at] for at in taken), site=site)
        return list(map(dict(zip(taken, pulled)).get, range(len(operands))))
    results, given = dict(zip(of.saved, saved)), dict(zip(of.floats, cotangents))
    targets = [at for at, each in zip(of.varying, tangents) if ad.is_undefined_primal(each)]
    found = _pull(of.site, of.keeper, primals, results, given, targets)
    return [None] * (len(primals) + len(saved)) + list(map(found.get, of.varying))


def _call_transpose(cotangents: Sequence[Any], *operands: Any, site: Site) -> list[Any]:
    """The gradient of a linear function is the same everywhere, so it is taken at zero."""
    function = site.function
    targets = [at for at, each in zip(site.operands, operands) if ad.is_undefined_primal(each)]
    leaves = [site.nodes[at] for at in targets]
    outputs = [each.value for each, kept in zip(function.graph.outputs, site.outputs) if kept]
    if any(leaf.host for leaf in leaves) or not derive.is_linear(outputs, leaves):
        names = ", ".join(f"`{leaf.param[0]}`" for leaf in leaves)
        raise derive.NotLinear(f"{function.name} is not linear in {names}, so it has no transpose")
    zeros = [ad.zeros_like_aval(x.aval) if ad.is_undefined_primal(x) else x for x in operands]
    results = primitive.bind(site, zeros)
    present = [at for at, each in enumerate(results) if each is not None]
    saved = {at: results[at] for at in present}
    found = _pull(site, function, zeros, saved, dict(zip(present, cotangents)), targets)
    return list(map(found.get, site.operands))


def _one_by_one(site: Site, operands: Sequence[Any], axes: Sequence[int | None]) -> Any:
    """A kernel has one value of an attribute or a seed, so each sample's needs a call."""
    operands = meshes.agreeing(operands, list(map(jax.typeof, operands)))
    mapped = {
        at: jnp.moveaxis(operands[at], axis, 0) for at, axis in enumerate(axes) if axis is not None
    }

    def sample(own: dict[int, Any]) -> Any:
        return primitive.bind(site, [own.get(at, each) for at, each in enumerate(operands)])

    return jax.lax.map(sample, mapped)


def _batched(graph: Graph, in_axes: Sequence[int | None]) -> Graph:
    """An output that depends on no mapped parameter stays as it is, as `out_axes=None` needs."""
    mapped = {node for node, axis in zip(graph.parameters, in_axes) if axis is not None}
    found = derive.batched(graph, in_axes, same_draws=True)
    outputs = (
        shared if mapped.isdisjoint(ancestors([shared.value])) else each
        for shared, each in zip(graph.outputs, found.outputs)
    )
    return found._replace(outputs=tuple(outputs))


def _call_batch(operands: Sequence[Any], axes: Sequence[int | None], site: Site) -> tuple[Any, Any]:
    function = site.function
    mapped = {at: axis for at, axis in zip(site.operands, axes) if axis is not None}
    if any(site.values[at].number for at in mapped):
        results = _one_by_one(site, operands, axes)
    else:  # As in JAX, samples that share a seed draw the same numbers.
        in_axes = list(map(mapped.get, range(len(function.parameters))))
        key = "jax.vmap", *in_axes
        derived = function.derived(key, lambda: _batched(function.graph, in_axes))
        results = apply(derived, given_to(site, operands), site.backend)
    made = [(y, each) for y, each in zip(results, site.outputs) if each]
    return [y for y, _ in made], [0 if y.ndim > len(each.shape) else None for y, each in made]


def _tangent_batch(operands: Sequence[Any], axes: Sequence[Any], of: Tangent) -> tuple[Any, Any]:
    made = jax.vmap(lambda *each: _push(*each, of=of), tuple(axes))(*operands)
    return made, [0] * len(made)


def _tangent_types(*avals: Any, of: Tangent) -> list[Any]:
    types = of.site.results(primitive.result_types(*avals, site=of.site))
    return [types[at] for at in of.floats]


tangent_p.def_abstract_eval(_tangent_types)
tangent_p.def_impl(_push)
mlir.register_lowering(tangent_p, mlir.lower_fun(_push))
ad.primitive_jvps[call_p], ad.primitive_jvps[tangent_p] = _call_jvp, _tangent_jvp
ad.primitive_transposes[call_p] = _call_transpose
ad.primitive_transposes[tangent_p] = _tangent_transpose
batching.primitive_batchers[call_p] = _call_batch
batching.primitive_batchers[tangent_p] = _tangent_batch
