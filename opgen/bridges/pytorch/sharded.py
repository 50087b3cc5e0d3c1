"""Calls on DTensors, equal to the call on the whole tensors for any placements.

A shard is a chunk. So each rank runs the rounds of plan/chunk_rounds.py on its own shards, and
between rounds the ranks combine their parts of each total.
"""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from opgen.bridges.pytorch import memory, private, shapes
from opgen.bridges.pytorch.recipes import Drawn
from opgen.caching import Memo
from opgen.ir.node import Node
from opgen.plan.call import Call
from opgen.plan.chunk_rounds import rounds
from opgen.plan.chunking import Axes
from opgen.runtime import binding
from opgen.runtime.function import Function


def _mesh(function: Function, arguments: Sequence[Any]) -> Any:
    named = zip(function.parameters, arguments)
    meshes = {v.device_mesh: each.name for each, v in named if isinstance(v, DTensor)}
    if len(meshes) > 1:
        first, second, *_ = meshes.values()
        raise ValueError(f"{function.name}: `{first}` and `{second}` are on different meshes")
    return next(iter(meshes))


def distributed(function: Function, arguments: Sequence[Any]) -> list[Any]:
    """The arguments, with every array a DTensor. As in PyTorch, a plain tensor holds one number."""
    mesh = _mesh(function, arguments)

    def convert(parameter: binding.Parameter, value: Any) -> Any:
        if parameter.node.host or isinstance(value, DTensor | None):
            return value
        if binding.is_python_number(value):
            return value
        if not isinstance(value, Tensor):
            value = memory.as_tensor(binding.host_array(function.name, parameter, value).copy())
        elif not private.replicating() and any(
            size > 1 and step for size, step in zip(value.shape, value.stride())
        ):
            raise TypeError(
                f"{function.name}: `{parameter.name}` is a plain tensor among DTensors; if all "
                "ranks hold the same values, pass DTensor.from_local(tensor, mesh)"
            )
        return DTensor.from_local(value, mesh)

    return list(map(convert, function.parameters, arguments))


class _Cut(NamedTuple):
    """A family that stays sharded, just as it is in one argument."""

    argument: Node
    axis: int
    placements: dict[int, Any]  # by the dimension of the mesh


def _choose_cuts(axes: Axes, given: Mapping[Node, DTensor]) -> dict[int, _Cut]:
    """The largest arguments move least: each keeps what shards it can."""
    whole, numbered = axes.indivisible(), axes.numbered()
    cuts: dict[int, _Cut] = {}
    for node in sorted(given, key=lambda node: -math.prod(axes.shape(node))):
        for axis, size in enumerate(axes.shape(node)):
            own = {
                dimension: placement
                for dimension, placement in enumerate(given[node].placements)
                if getattr(placement, "dim", None) == axis
            }
            # A strided shard, as FSDP makes of a tensor-parallel one, is not one run of positions.
            fits = size.family not in numbered or all(type(p) is Shard for p in own.values())
            free = all(own.keys().isdisjoint(cut.placements) for cut in cuts.values())
            if own and fits and free and size != 1 and size.family not in whole:
                cuts.setdefault(size.family, _Cut(node, axis, own))
    return cuts


def _along(placement: Any, axis: int) -> Any:
    if type(placement) is Shard:
        return Shard(axis)
    return type(placement)(axis, split_factor=placement.split_factor)


class _Plan:
    """What follows from a call's types and placements, and is the same on every rank."""

    def __init__(
        self, function: Function, call: Call, given: Mapping[Node, DTensor], rank: int
    ) -> None:
        self._axes, self._rank = Axes(call), rank
        self.cuts = _choose_cuts(self._axes, given)
        # The families that may have chosen its branches.
        self.assumed = {*self._axes.measured(), *self._axes.indivisible()}
        # A gradient's sums wait, as PyTorch's do, for whatever next needs them whole.
        self.rounds = [
            (each, function.derived(each.graph[:4], lambda graph=each.graph: graph))  # type: ignore[misc]
            for each in rounds(self._axes, list(self.cuts), partial_sums=function.redraws)
        ]

    def families(self, node: Node) -> list[int]:
        return [axis.family for axis in self._axes.shape(node)]

    def placements(self, node: Node, summed: Container[int] = ()) -> tuple[Any, ...]:
        found: list[Any] = [Replicate()] * self._rank
        families = self.families(node)
        for family, cut in self.cuts.items():
            for dimension, placement in cut.placements.items():
                if family in summed:
                    found[dimension] = Partial()
                elif family in families:
                    found[dimension] = _along(placement, families.index(family))
        return tuple(found)

    def fills(self, out: Sequence[Any], mesh: Any) -> bool:
        """Whether kernels can write `out`. A second round might read what the first overwrote."""
        if len(self.rounds) != 1:
            return False
        made = {
            at: (mesh, self.placements(node, over), self._axes.shape(node), dtype)
            for node, dtype, at, over in self.rounds[0][0].results
        }
        return all(
            isinstance(t, DTensor)
            and made.get(at) == (t.device_mesh, t.placements, t.shape, memory.dtype_name(t))
            for at, t in enumerate(out)
            if t is not None
        )


_plans = Memo[_Plan](1024)


def _wrapped(local: Tensor, mesh: Any, placements: Any, shape: Sequence[Any]) -> DTensor:
    """Contiguous, because all ranks must agree on the strides."""
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    local = local.contiguous()
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=strides)


def _combined(part: Tensor, mesh: Any, dimensions: Sequence[int], how: str) -> Tensor:
    """The sum, max or min of the parts that the ranks along those dimensions of the mesh hold."""
    # Extremes are gathered, since a collective's own max may lose a NaN.
    across, part = (Partial(), part) if how == "sum" else (Shard(0), part[None])
    placements = [across if at in dimensions else Replicate() for at in range(mesh.ndim)]
    whole = DTensor.from_local(part.contiguous(), mesh, placements).full_tensor()
    return whole if how == "sum" else getattr(whole, f"a{how}")(0)


def _agreed(seeds: Any, mesh: Any) -> Any:
    """The first rank's. The others' generators may be in any state."""
    if not isinstance(seeds, Tensor):
        if any(isinstance(seed, torch.SymInt) for seed in seeds):  # the caller gave it
            return seeds
        seeds = torch.tensor([(seed + 2**63) % 2**64 - 2**63 for seed in seeds], device="cpu")
    return _combined(seeds * (not any(mesh.get_coordinate())), mesh, range(mesh.ndim), "sum").cpu()


def _window(cut: _Cut, length: Any, mesh: Any) -> tuple[int, int]:
    """Where this rank's shard starts, by the rule of `torch.chunk`, and the whole length."""
    start, size = 0, int(length)
    for dimension in cut.placements:
        step = -(-size // mesh.size(dimension))
        skipped = min(step * mesh.get_coordinate()[dimension], size)
        start, size = start + skipped, min(step, size - skipped)
    return start, int(length)


def _tied(function: Function, node: Node, value: Any) -> Any:
    """A number in place of a symbol, so that compiled code runs only with that number."""
    if type(value) is shapes.Deferred:
        raise TypeError(
            f"{function.name}: with DTensors, compiled code needs a number for `{node.param[0]}`"
        )
    number = {torch.SymInt: int, torch.SymFloat: float}.get(type(value))
    return number(value) if number else value


def run(
    function: Function,
    arguments: Sequence[Any],
    backend: str | None,
    seeds: Any,
    out: Sequence[Any] = (),
) -> list[Any]:
    """A DTensor or None for each output. If it can, it writes and returns those in `out`."""
    arguments = distributed(function, arguments)
    mesh = _mesh(function, arguments)
    call, specialised = shapes.prepare(function, arguments)
    if mesh.get_coordinate() is None:  # this rank has no part in it
        return [
            found and _wrapped(torch.empty(0, dtype=getattr(torch, found[1])), mesh, None, found[0])
            for found in specialised.outputs
        ]
    nodes = function.graph.parameters
    given = {node: value for node, value in zip(nodes, arguments) if isinstance(value, DTensor)}
    key = function, call.fixed, *[(node, value.placements) for node, value in given.items()]
    plan = _plans.get(key, lambda: _Plan(function, call, given, mesh.ndim))
    out = out if out and plan.fills(out, mesh) else [None] * len(specialised.outputs)
    seed = Drawn(_agreed(seeds, mesh)) if specialised.draws else 0
    lengths = {f: size for n, v in given.items() for f, size in zip(plan.families(n), v.shape)}
    for family in plan.assumed & lengths.keys():
        int(lengths[family])  # ties compiled code to its value
    shares = {f: given[node].to_local().shape[axis] for f, (node, axis, _) in plan.cuts.items()}

    def resized(node: Node, shape: Sequence[Any], sizes: Mapping[int, Any]) -> list[Any]:
        return [sizes.get(family, size) for family, size in zip(plan.families(node), shape)]

    def shard(node: Node, value: Any) -> Any:
        if node not in given:
            return _tied(function, node, value) if node in function.program.switching else value
        if value.placements == (wanted := plan.placements(node)):
            return value.to_local()
        if any(node in each.reads for each, _ in plan.rounds):
            return value.redistribute(mesh, wanted).to_local()
        return value.to_local().new_zeros(()).expand(resized(node, value.shape, shares))

    shards, results = list(map(shard, nodes, arguments)), list(out)
    targets: dict[int | None, Tensor]
    targets = {at: target.to_local() for at, target in enumerate(out) if target is not None}
    totals: dict[Node, Tensor] = {}
    for each, part in plan.rounds:
        windows = [_window(plan.cuts[family], lengths[family], mesh) for family in each.windows]
        written = tuple(targets.get(result.output) for result in each.results) if targets else None
        made = part.call([*shards, *map(totals.get, each.totals), *windows], written, backend, seed)
        for result, value in zip(each.results, made):
            node, _, at, over = result
            if at is None:
                dimensions = [d for family in over for d in plan.cuts[family].placements]
                totals[node] = _combined(value, mesh, dimensions, result.how)
            elif at not in targets:
                shape = resized(node, value.shape, lengths)
                results[at] = _wrapped(value, mesh, plan.placements(node, over), shape)
    return results
