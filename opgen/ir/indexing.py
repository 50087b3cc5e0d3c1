"""The structural ops that take, place or rank elements by their positions along one axis.

Where one of them finds no element, its result is 0. That keeps it linear, and the language adds
any other `fill` with a `where`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from opgen.ir import meta, shapes
from opgen.ir import numpy_math as nm
from opgen.ir.evaluate import Evaluator
from opgen.ir.index_maps import Embedded, Looked, Ranked, Regrouped, Sent, Sliced
from opgen.ir.node import SCALAR, Kind, Node, intern
from opgen.ir.rows import Batch, Broadcast, Builder, OfOneArray, Role, Structural
from opgen.ir.sizes import happens


def _nothing(like: Node) -> Node:
    """What a cotangent, or its mask, is where nothing was sent."""
    return meta.FALSE if like.kind is Kind.BOOL else meta.ZERO


@dataclass(frozen=True)
class _Span(OfOneArray):
    """The bounds are ints, with the meaning that they have in a Python slice."""

    role = Role.VIEW
    axis: Node
    start: Node
    stop: Node
    step: Node

    def switches(self) -> tuple[Node, ...]:
        return self.start, self.stop, self.step

    def _part(self, whole: Node, evaluate: Evaluator) -> Sliced:
        (along,) = evaluate(self.axis)
        first, count = shapes.span(evaluate(whole)[along], *map(evaluate, self.switches()))
        return Sliced(along, 1 if happens(count <= 1) else evaluate(self.step), first)


@dataclass(frozen=True)
class Slice(_Span):
    """`source[start:stop:step]` along the axis."""

    name = "slice"

    def shape(self) -> Node:
        return meta.host("sliced", Kind.SHAPE, self.source.shape, self.axis, *self.switches())

    def transpose(self, cotangents: Sequence[Node], at: int) -> Structural:
        return Embed(cotangents[0], self.axis, self.start, self.stop, self.step, self.source.shape)

    def batched(self, batch: Batch) -> Structural:
        return replace(self, source=batch.varying(self.source), axis=batch.axes(self.axis))

    def index_map(self, evaluate: Evaluator) -> Sliced:
        return self._part(self.source.shape, evaluate)

    def numpy(self) -> partial[Any]:
        return partial(nm.sliced)


@dataclass(frozen=True)
class Embed(_Span):
    """Zeros of the shape `target`, whose slice `start:stop:step` along the axis is `source`."""

    name = "embed"
    target: Node

    def shape(self) -> Node:
        return self.target

    def transpose(self, cotangents: Sequence[Node], at: int) -> Structural:
        return Slice(cotangents[0], self.axis, self.start, self.stop, self.step)

    def batched(self, batch: Batch) -> Structural:
        source, target = batch.varying(self.source), batch.shape(self.target)
        return replace(self, source=source, axis=batch.axes(self.axis), target=target)

    def index_map(self, evaluate: Evaluator) -> Embedded:
        return Embedded(self._part(self.target, evaluate))

    def numpy(self) -> partial[Any]:
        return partial(nm.embed)


@dataclass(frozen=True)
class Regroup(OfOneArray):
    """The shape `target` has the axis as two, or has it and the one before it as one."""

    name, role = "regroup", Role.VIEW
    axis: Node
    target: Node

    def shape(self) -> Node:
        return self.target

    def transpose(self, cotangents: Sequence[Node], at: int) -> Structural:
        return Regroup(cotangents[0], self.axis, self.source.shape)

    def batched(self, batch: Batch) -> Structural:
        return Regroup(batch.varying(self.source), batch.axes(self.axis), batch.shape(self.target))

    def index_map(self, evaluate: Evaluator) -> Regrouped:
        merges = len(evaluate(self.target)) < len(evaluate(self.source.shape))
        return Regrouped(evaluate(self.axis)[0], merges)

    def numpy(self) -> partial[Any]:
        return partial(nm.regroup)


@dataclass(frozen=True)
class Gather(OfOneArray):
    """`source` at the positions `indices` along the axis."""

    name, role = "gather", Role.VIEW
    indices: Node
    axis: Node

    def values(self) -> tuple[Node, ...]:
        return self.source, self.indices

    def linear_values(self) -> tuple[Node, ...]:
        return (self.source,)

    def inside(self, build: Builder) -> Node:
        size = meta.size(self.source.shape, self.axis)
        return build.formula("(i >= 0) & (i < n)", i=self.indices, n=size)

    def shape(self) -> Node:
        return meta.host("gathered", Kind.SHAPE, self.source.shape, self.axis, self.indices.shape)

    def transpose(self, cotangents: Sequence[Node], at: int) -> Structural:
        base = Broadcast(_nothing(cotangents[0]), self.source.shape).node()
        return Scatter(base, self.indices, cotangents[0], self.axis, "add")

    def batched(self, batch: Batch) -> Structural:
        source, indices = map(batch.lifted, self.values())
        return Gather(source, indices, batch.axes(self.axis))

    def index_map(self, evaluate: Evaluator) -> Looked:
        return Looked(evaluate(self.axis)[0], relative=False)

    def numpy(self) -> partial[Any]:
        return partial(nm.gather)


@dataclass(frozen=True)
class Shift(OfOneArray):
    """`source[t - by]` along the axis, where `by` has size 1."""

    name, role, widens = "shift", Role.VIEW, True
    by: Node
    axis: Node

    def values(self) -> tuple[Node, ...]:
        return self.source, self.by

    def linear_values(self) -> tuple[Node, ...]:
        return (self.source,)

    def switches(self) -> tuple[Node, ...]:
        """A choice between literals shapes the plan. Any other distance is read by the kernel."""
        return (self.by,) if _is_literal_choice(self.by) else ()

    def inside(self, build: Builder) -> Node:
        size = meta.size(self.source.shape, self.axis)
        own = build.index(self.source.shape, self.axis)
        return build.formula("(by <= t) & (by > t - n)", t=own, by=self.by, n=size)

    def shape(self) -> Node:
        if self.by.shape is SCALAR:
            return self.source.shape
        return meta.host("shifted", Kind.SHAPE, self.source.shape, self.axis, self.by.shape)

    def transpose(self, cotangents: Sequence[Node], at: int) -> Structural:
        return Shift(cotangents[0], _negated(self.by), self.axis)

    def batched(self, batch: Batch) -> Structural:
        source, by = map(batch.lifted, self.values())
        return Shift(source, by, batch.axes(self.axis))

    def index_map(self, evaluate: Evaluator) -> Looked:
        return Looked(evaluate(self.axis)[0], relative=True)

    def numpy(self) -> partial[Any]:
        return partial(nm.shift)


def _negated(by: Node) -> Node:
    """The lowest int64 stays as it is, and shifts everything out either way."""
    if by.op == "negative":
        return by.args[0]
    if by.op == "const":
        return meta.const(min(-by.param, 2**63 - 1))
    if by.host:
        return meta.host("negative", Kind.INT, by)
    return intern("negative", [by], None, Kind.INT, lambda _: (by.shape, meta.dtype("int64")))


def _is_literal_choice(node: Node) -> bool:
    if node.op == "select":
        return all(map(_is_literal_choice, node.args[1:]))
    return node.op == "const" or (node.op == "negative" and _is_literal_choice(node.args[0]))


@dataclass(frozen=True)
class Scatter(Structural):
    """`base`, with `updates` sent to the positions `indices` along the axis, where it has them.

    They are added in order, or else put, and then one of those for a position lands. On another
    axis that `base` lacks or has with size 1, all of them go to the one position.
    """

    name, role, widens = "scatter", Role.SWEEP, True
    base: Node
    indices: Node
    updates: Node
    axis: Node
    how: str  # add or put

    def values(self) -> tuple[Node, ...]:
        return self.base, self.indices, self.updates

    def linear_values(self) -> tuple[Node, ...]:
        return self.base, self.updates

    def dtype(self) -> Node:
        return meta.plain_dtype(self.kind(), self.linear_values())

    def shape(self) -> Node:
        others = self.indices.shape, self.updates.shape
        return meta.host("scattered", Kind.SHAPE, self.base.shape, self.axis, *others)

    def transpose(self, cotangents: Sequence[Node], at: int) -> Structural:
        (cotangent,) = cotangents
        if at:
            return Gather(cotangent, self.indices, self.axis)
        if self.how == "add":
            return Broadcast(cotangent, self.shape())
        return replace(self, base=cotangent, updates=_nothing(cotangent))

    def batched(self, batch: Batch) -> Structural:
        indices, updates = batch.lifted(self.indices), batch.lifted(self.updates)
        return Scatter(batch.full(self.base), indices, updates, batch.axes(self.axis), self.how)

    def index_map(self, evaluate: Evaluator) -> Sent:
        return Sent(evaluate(self.axis)[0], self.how)

    def numpy(self) -> partial[Any]:
        return partial(nm.scatter, how=self.how)


@dataclass(frozen=True)
class TopK(OfOneArray):
    """The positions of the `count` largest elements along the axis."""

    name, role = "argtopk", Role.SWEEP
    axis: Node
    count: Node

    def kind(self) -> Kind:
        return Kind.INT

    def dtype(self) -> Node:
        return meta.dtype("int64")

    def linear_values(self) -> tuple[Node, ...]:
        return ()

    def shape(self) -> Node:
        return meta.host("top_shape", Kind.SHAPE, self.source.shape, self.axis, self.count)

    def transpose(self, cotangents: Sequence[Node], at: int) -> Structural:
        raise IndexError("positions have no cotangent")

    def batched(self, batch: Batch) -> Structural:
        return TopK(batch.varying(self.source), batch.axes(self.axis), self.count)

    def index_map(self, evaluate: Evaluator) -> Ranked:
        return Ranked(evaluate(self.axis)[0])

    def numpy(self) -> partial[Any]:
        return partial(nm.argtopk)
