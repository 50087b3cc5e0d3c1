"""The table of structural ops: those that move, combine or number elements.

`rows.py` says what a row is. Those for indexing and for scans have modules of their own.
`structure(node)` reads a node as an instance of its row, and `build.make` turns one into a node.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from opgen.ir import meta
from opgen.ir import numpy_math as nm
from opgen.ir.evaluate import Evaluator
from opgen.ir.index_maps import Counted, Joined, Permuted, Reduced, Sliced
from opgen.ir.indexing import Embed, Gather, Regroup, Scatter, Shift, Slice, TopK
from opgen.ir.node import WEAK, Kind, Node
from opgen.ir.rows import Batch, Broadcast, Builder, OfOneArray, Role, Structural, SumTo
from opgen.ir.scans import CumMax, Recur

__all__ = ["Broadcast", "Role", "Structural", "SumTo"]


@dataclass(frozen=True)
class Reduce(OfOneArray):
    """Keeps the reduced axes, with size 1."""

    name, role = "reduce", Role.REDUCTION
    axes: Node
    how: str  # sum, max or min

    def dtype(self) -> Node:
        return meta.plain_dtype(self.kind(), self.values())

    def shape(self) -> Node:
        return meta.host("reduced", Kind.SHAPE, self.source.shape, self.axes)

    def linear_values(self) -> tuple[Node, ...]:
        return self.values() if self.how == "sum" else ()

    def weighted(self, cotangent: Node, build: Builder) -> Node:
        """The elements that tie for an extreme share its cotangent equally."""
        if self.how == "sum":
            return cotangent
        hit = build.formula("(x == top) | isnan(x)", x=self.source, top=self.node())
        ties = build.make(Reduce(build.convert(hit, Kind.REAL), self.axes, "sum"))
        return build.formula("where(hit, g / ties, 0)", hit=hit, g=cotangent, ties=ties)

    def transpose(self, cotangents: Sequence[Node], at: int) -> Structural:
        return Broadcast(cotangents[0], self.source.shape)

    def batched(self, batch: Batch) -> Structural:
        return Reduce(batch.varying(self.source), batch.axes(self.axes), self.how)

    def index_map(self, evaluate: Evaluator) -> Reduced:
        return Reduced(self.how, evaluate(self.axes))

    def numpy(self) -> partial[Any]:
        return partial(getattr(nm, f"reduce_{self.how}"))


@dataclass(frozen=True)
class Rearrange(OfOneArray):
    """Permutes axes, and adds or drops ones of size 1."""

    name, role = "rearrange", Role.VIEW
    order: Node

    def shape(self) -> Node:
        if self.order.op == "along_order":
            return meta.host("laid", Kind.SHAPE, self.order.args[1], self.source.shape, self.order)
        if self.order.op == "inverse_order":
            return self.order.args[1]
        return meta.host("rearranged", Kind.SHAPE, self.source.shape, self.order)

    def transpose(self, cotangents: Sequence[Node], at: int) -> Structural:
        back = meta.host("inverse_order", Kind.ORDER, self.order, self.source.shape)
        return Rearrange(cotangents[0], back)

    def batched(self, batch: Batch) -> Structural:
        order = meta.host("batch_order", Kind.ORDER, self.order, self.source.shape)
        return Rearrange(batch.varying(self.source), order)

    def index_map(self, evaluate: Evaluator) -> Permuted:
        return Permuted(evaluate(self.order))

    def numpy(self) -> partial[Any]:
        return partial(nm.rearrange)


def _slices(evaluate: Evaluator, axis: Node, interleaved: Node, shapes: Sequence[Node]) -> Joined:
    """Where pieces of these shapes lie in the whole."""
    (along,), count = evaluate(axis), len(shapes)
    if evaluate(interleaved):
        return Joined(tuple(Sliced(along, count, at) for at in range(count)))
    sizes = [evaluate(shape)[along] for shape in shapes]
    return Joined(tuple(Sliced(along, 1, sum(sizes[:at])) for at in range(count)))


@dataclass(frozen=True)
class Piece(OfOneArray):
    """One of the pieces, of the given shapes, that `source` is the `Concat` of."""

    name, role, variadic = "piece", Role.VIEW, True
    axis: Node
    interleaved: Node
    shapes: tuple[Node, ...]
    position: int

    def switches(self) -> tuple[Node, ...]:
        return (self.interleaved,)

    def shape(self) -> Node:
        return self.shapes[self.position]

    def siblings(self) -> list[Node]:
        return [replace(self, position=at).node() for at in range(len(self.shapes))]

    def transpose(self, cotangents: Sequence[Node], at: int) -> Structural:
        return Concat(self.axis, self.interleaved, tuple(cotangents))

    def batched(self, batch: Batch) -> Structural:
        source, shapes = batch.varying(self.source), tuple(map(batch.shape, self.shapes))
        return Piece(source, batch.axes(self.axis), self.interleaved, shapes, self.position)

    def index_map(self, evaluate: Evaluator) -> Sliced:
        return _slices(evaluate, self.axis, self.interleaved, self.shapes).slices[self.position]

    def numpy(self) -> partial[Any]:
        return partial(nm.piece, position=self.position)


@dataclass(frozen=True)
class Concat(Structural):
    """The pieces one after another along an axis, or interleaved, one element of each in turn."""

    name, role, variadic = "concat", Role.VIEW, True
    axis: Node
    interleaved: Node
    pieces: tuple[Node, ...]

    @property
    def shapes(self) -> tuple[Node, ...]:
        return tuple(piece.shape for piece in self.pieces)

    def values(self) -> tuple[Node, ...]:
        return self.pieces

    def switches(self) -> tuple[Node, ...]:
        return (self.interleaved,)

    def dtype(self) -> Node:
        return meta.plain_dtype(self.kind(), self.pieces)

    def shape(self) -> Node:
        return meta.host("concat_shape", Kind.SHAPE, self.axis, self.interleaved, *self.shapes)

    def transpose(self, cotangents: Sequence[Node], at: int) -> Structural:
        return Piece(cotangents[0], self.axis, self.interleaved, self.shapes, at)

    def batched(self, batch: Batch) -> Structural:
        return Concat(batch.axes(self.axis), self.interleaved, tuple(map(batch.full, self.pieces)))

    def index_map(self, evaluate: Evaluator) -> Joined:
        return _slices(evaluate, self.axis, self.interleaved, self.shapes)

    def numpy(self) -> partial[Any]:
        return partial(nm.concat)


class _Source(Structural):
    role = Role.SOURCE

    def values(self) -> tuple[Node, ...]:
        return ()

    def transpose(self, cotangents: Sequence[Node], at: int) -> Structural:
        raise IndexError(f"`{self.name}` reads no array")


@dataclass(frozen=True)
class Index(_Source):
    """Each element's position along an axis, or along several in C order."""

    name = "index"
    extent: Node
    axis: Node

    def kind(self) -> Kind:
        return Kind.INT

    def dtype(self) -> Node:
        return meta.dtype("int64")

    def shape(self) -> Node:
        return self.extent

    def batched(self, batch: Batch) -> Structural:
        return Index(batch.shape(self.extent), batch.axes(self.axis))

    def index_map(self, evaluate: Evaluator) -> Counted:
        shape, along = evaluate(self.extent), evaluate(self.axis)
        return Counted(
            tuple(
                math.prod(shape[later].total for later in along if later > at) * (at in along)
                for at in range(-len(shape), 0)
            )
        )

    def numpy(self) -> partial[Any]:
        return partial(nm.index)


@dataclass(frozen=True)
class Uniform(_Source):
    """Draw number `draw` of the random stream."""

    name = "uniform"
    seed: Node
    extent: Node
    draw: int

    def kind(self) -> Kind:
        return Kind.REAL

    def dtype(self) -> Node:
        return WEAK

    def shape(self) -> Node:
        return self.extent

    def batched(self, batch: Batch) -> Structural:
        """Drawn with the batch axis first, so that samples follow each other in the stream."""
        extent = meta.host("join_shapes", Kind.SHAPE, batch.size, self.extent)
        return Rearrange(replace(self, extent=extent).node(), meta.move_order(0, -1, extent))

    def index_map(self, evaluate: Evaluator) -> Counted:
        totals = [size.total for size in evaluate(self.extent)]
        return Counted(tuple(math.prod(totals[at + 1 :]) for at in range(len(totals))))

    def numpy(self) -> partial[Any]:
        return partial(nm.uniform, draw=self.draw)


STRUCTURAL: dict[str, type[Structural]] = {
    row.name: row
    for row in (
        *(Broadcast, SumTo, Reduce, Rearrange, Piece, Concat, Index, Uniform),
        *(Slice, Embed, Regroup, Gather, Shift, Scatter, TopK, Recur, CumMax),
    )
}


def structure(node: Node) -> Structural | None:
    """The node's op with its operands by name, if that is structural."""
    row = STRUCTURAL.get(node.op)
    return row.of(node.args, node.param) if row else None


def role(node: Node) -> Role | None:
    row = STRUCTURAL.get(node.op)
    return row.role if row else None


def mixes(node: Node) -> bool:
    """Whether its elements come from other positions than broadcasting would read."""
    return role(node) in (Role.VIEW, Role.REDUCTION, Role.SWEEP)


def unwrap(node: Node) -> Node:
    """The node without its broadcast, which loops and not stages carry out."""
    return node.args[0] if role(node) is Role.BROADCAST else node


def subtracted_maximum(node: Node) -> Node | None:
    """The reduction, if the node is `x - max(x)`."""
    if node.op != "subtract":
        return None
    value, top = map(unwrap, node.args)
    is_max = (top.op, top.param) == ("reduce", "max")
    return top if is_max and unwrap(top.args[0]) is value else None
