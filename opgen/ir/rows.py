"""What a row of the table of structural ops is, and the two rows that broadcasting itself needs.

A row is a class, and an instance is one application of the op with its operands by name. Rows state
their transposes and batched forms as other instances, which lets them lie below `build`.
"""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Protocol

import numpy as np

from opgen.ir import meta
from opgen.ir import numpy_math as nm
from opgen.ir.evaluate import Evaluator
from opgen.ir.index_maps import IndexMap, Reduced, Repeated
from opgen.ir.node import Kind, Node, intern
from opgen.ir.sizes import is_one


class Role(enum.Enum):
    SOURCE = "makes each element from its position, and reads no array"
    BROADCAST = "repeats elements, as pointwise work does anyway"
    VIEW = "moves elements"
    REDUCTION = "combines elements"
    SWEEP = "goes along an axis in order, and has several results for it"


class Builder(Protocol):
    """What a row may use of `build`."""

    def formula(self, text: str, **bindings: Node) -> Node: ...

    def convert(self, node: Node, kind: Kind) -> Node: ...

    def index(self, shape: Node, axis: Node) -> Node: ...

    def make(self, op: Structural) -> Node: ...


class Batch(Protocol):
    """The batched forms of one sample's nodes. The batch axis is last."""

    size: Node  # the shape of that axis alone

    def varying(self, node: Node) -> Node:
        """An array that differs between samples, as the only one that an op reads must."""

    def lifted(self, node: Node) -> Node:
        """Any value, in a form that broadcasts against the batched ones."""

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
    widens: ClassVar[bool] = False  # It broadcasts a value, whose cotangent then needs a sum.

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

    def linear_values(self) -> tuple[Node, ...]:
        """The values that it is linear in, all together, while the others are fixed."""
        return self.values()

    def inside(self, build: Builder) -> Node | None:
        """Where the result comes from an operand, if it may be 0 for want of one."""
        return None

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
class OfOneArray(Structural):
    """An op that reads one array, its first operand."""

    source: Node

    def values(self) -> tuple[Node, ...]:
        return (self.source,)


@dataclass(frozen=True)
class Broadcast(OfOneArray):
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
class SumTo(OfOneArray):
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
        axes = range(-len(source), 0)
        gone = (at for at in axes if -at > len(target) or is_one(target[at].total))
        return Reduced("sum", tuple(at for at in gone if not is_one(source[at].total)))

    def numpy(self) -> partial[Any]:
        return partial(nm.sum_to)
