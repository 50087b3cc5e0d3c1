"""The table of structural ops: those that move, combine or number elements.

A row is a class, and an instance is one application of the op with its operands by name.
`structure(node)` reads a node that way, and `build.make` turns an instance into a node. Rows state
their transposes and batched forms as other instances, which lets this module lie below `build`.
"""

from __future__ import annotations

import enum
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Protocol

import numpy as np

from opgen.ir import meta
from opgen.ir import numpy_math as nm
from opgen.ir.evaluate import Evaluator
from opgen.ir.index_maps import Counted, IndexMap, Joined, Permuted, Reduced, Repeated, Sliced
from opgen.ir.node import WEAK, Kind, Node, intern


class Role(enum.Enum):
    SOURCE = "makes each element from its position, and reads no array"
    BROADCAST = "repeats elements, as pointwise work does anyway"
    VIEW = "moves elements"
    REDUCTION = "combines elements"


class Builder(Protocol):
    """What a row may use of `build`."""

    def formula(self, text: str, **bindings: Node) -> Node: ...

    def convert(self, node: Node, kind: Kind) -> Node: ...

    def make(self, op: Structural) -> Node: ...


class Batch(Protocol):
    """The batched forms of one sample's nodes. The batch axis is last."""

    size: Node  # the shape of that axis alone

    def varying(self, node: Node) -> Node:
        """An array that differs between samples, as the only one that an op reads must."""

    def full(self, node: Node) -> Node:
        """Any array, with the batch axis even where it does not vary."""

    def shape(self, shape: Node) -> Node: ...

    def axes(self, axes: Node) -> Node: ...


class Structural(ABC):
    """One row.

    Its fields are the node's arguments in order, of which the last may be a tuple of any length,
    and then the node's parameter, if it has one. That order and `name` go into digests, which
    generated packages store.
    """

    __match_args__: ClassVar[tuple[str, ...]]
    name: ClassVar[str]
    role: ClassVar[Role]
    variadic: ClassVar[bool] = False

    @classmethod
    def of(cls, args: Sequence[Node], param: object) -> Structural:
        last = [] if param is None else [param]
        count = len(cls.__match_args__) - len(last) - cls.variadic
        rest = [tuple(args[count:])] if cls.variadic else []
        return cls(*args[:count], *rest, *last)

    def node(self) -> Node:
        """Exactly this op. `build.make` converts and simplifies first."""
        args: list[Node] = []
        param = None
        for field in vars(self).values():
            if isinstance(field, Node):
                args.append(field)
            elif isinstance(field, tuple):
                args += field
            else:
                param = field
        return intern(self.name, args, param, self.kind(), lambda _: (self.shape(), self.dtype()))

    @abstractmethod
    def values(self) -> tuple[Node, ...]:
        """The operands whose elements it reads. The others are host values that say how."""

    def switches(self) -> tuple[Node, ...]:
        """The host numbers that its index map depends on, besides shapes, axes and orders."""
        return ()

    def kind(self) -> Kind:
        return self.values()[0].kind

    def dtype(self) -> Node:
        return self.values()[0].dtype

    @abstractmethod
    def shape(self) -> Node: ...

    def is_linear(self) -> bool:
        """In all of its values together."""
        return True

    def weighted(self, cotangent: Node, build: Builder) -> Node:
        """What `transpose` takes in place of the cotangent, where the op is not linear."""
        return cotangent

    def siblings(self) -> list[Node]:
        """The nodes, its own among them, that share one transpose. Most ops have none."""
        return []

    @abstractmethod
    def transpose(self, cotangents: Sequence[Node], at: int) -> Structural:
        """The cotangent of `values()[at]`, from the result's, or from each sibling's.

        It may be wider than that value, and is then summed like that of anything broadcast.
        """

    @abstractmethod
    def batched(self, batch: Batch) -> Structural: ...

    @abstractmethod
    def index_map(self, evaluate: Evaluator) -> IndexMap: ...

    @abstractmethod
    def numpy(self) -> partial[Any]:
        """A function of the node's arguments. A source of reals also takes the type, as `real`."""


@dataclass(frozen=True)
class _OfOneArray(Structural):
    """An op that reads one array, its first operand."""

    source: Node

    def values(self) -> tuple[Node, ...]:
        return (self.source,)


@dataclass(frozen=True)
class Broadcast(_OfOneArray):
    """`source`, repeated to fill the shape `target`."""

    name, role = "broadcast", Role.BROADCAST
    target: Node

    def shape(self) -> Node:
        return self.target

    def transpose(self, cotangents: Sequence[Node], at: int) -> Structural:
        return SumTo(cotangents[0], self.source.shape)

    def batched(self, batch: Batch) -> Structural:
        return Broadcast(batch.varying(self.source), batch.shape(self.target))

    def index_map(self, evaluate: Evaluator) -> Repeated:
        return Repeated()

    def numpy(self) -> partial[Any]:
        return partial(np.broadcast_to)


@dataclass(frozen=True)
class SumTo(_OfOneArray):
    """The sum over the axes that the shape `target` lacks or has with size 1."""

    name, role = "sum_to", Role.REDUCTION
    target: Node

    def shape(self) -> Node:
        return self.target

    def transpose(self, cotangents: Sequence[Node], at: int) -> Structural:
        return Broadcast(cotangents[0], meta.broadcast_shapes([self.source.shape, self.target]))

    def batched(self, batch: Batch) -> Structural:
        return SumTo(batch.varying(self.source), batch.shape(self.target))

    def index_map(self, evaluate: Evaluator) -> Reduced:
        source, target = evaluate(self.source.shape), evaluate(self.target)
        gone = (at for at in range(-len(source), 0) if -at > len(target) or target[at].total == 1)
        return Reduced("sum", tuple(at for at in gone if source[at].total != 1))

    def numpy(self) -> partial[Any]:
        return partial(nm.sum_to)


@dataclass(frozen=True)
class Reduce(_OfOneArray):
    """Keeps the reduced axes, with size 1."""

    name, role = "reduce", Role.REDUCTION
    axes: Node
    how: str  # sum, max or min

    def dtype(self) -> Node:
        return meta.plain_dtype(self.kind(), self.values())

    def shape(self) -> Node:
        return meta.host("reduced", Kind.SHAPE, self.source.shape, self.axes)

    def is_linear(self) -> bool:
        return self.how == "sum"

    def weighted(self, cotangent: Node, build: Builder) -> Node:
        """The elements that tie for an extreme share its cotangent equally."""
        if self.is_linear():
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
class Rearrange(_OfOneArray):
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
class Piece(_OfOneArray):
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

    def is_linear(self) -> bool:
        return False

    def transpose(self, cotangents: Sequence[Node], at: int) -> Structural:
        raise IndexError(f"`{self.name}` reads no array")


@dataclass(frozen=True)
class Index(_Source):
    """Each element's position along an axis."""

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
        rank, along = len(evaluate(self.extent)), evaluate(self.axis)
        return Counted(tuple(int(at in along) for at in range(-rank, 0)))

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
    row.name: row for row in (Broadcast, SumTo, Reduce, Rearrange, Piece, Concat, Index, Uniform)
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
    return role(node) in (Role.VIEW, Role.REDUCTION)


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
