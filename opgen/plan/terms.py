"""A program for one call's shapes, in loop variables: there are no axes or views any more."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from opgen.ir.node import Kind, Node, walk
from opgen.ir.primitives import PRIMITIVES
from opgen.ir.sizes import most, plain
from opgen.plan.program import Stage


class Var:
    """A loop. Axes that broadcasting lines up share one."""

    def __init__(self, size: int) -> None:
        self.size = size


def volume(loops: Iterable[Var]) -> int:
    count = 1
    for loop in loops:
        count *= loop.size
    return count


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


class Cut(NamedTuple):
    """A loop in steps. `counter` runs over the steps, and indexes partial results.

    The positions of a step are neighbours, unless they are `dealt` out in turn, as cards are.
    """

    loop: Var
    step: int
    counter: Var
    dealt: bool = False


def cut(loop: Var, step: int) -> Cut:
    return Cut(loop, step, Var(ceil_div(loop.size, step)))


class Buffer:
    """An argument, an output or a temporary. Strides count elements; None is yet to be chosen.

    On CUDA, `aligned` promises that its first element's address is a multiple of `ALIGNMENT`.
    A plan for the CPU must not rely on it.
    """

    ALIGNMENT = 16  # bytes

    def __init__(
        self,
        name: str,
        shape: Sequence[int],
        dtype: str,
        strides: Sequence[int] | None = None,
        aligned: bool = True,
    ) -> None:
        self.name, self.shape, self.dtype = name, tuple(map(plain, shape)), dtype
        self.strides = None if strides is None else tuple(strides)
        self.aligned = aligned

    def lay_out(self, order: Sequence[int]) -> None:
        """Makes it dense, with its axes in `order` from slowest to fastest."""
        strides, step = [0] * len(self.shape), 1
        for axis in reversed(order):
            strides[axis], step = step, step * most(self.shape[axis], 1)
        self.strides = tuple(strides)


class Term:
    kind: Kind
    name: str = "value"

    @property
    def args(self) -> Sequence[Term]:
        return ()

    @property
    def accesses(self) -> Sequence[Access]:
        """The strides that it has itself."""
        return ()


class Scalar(Term):
    """A kernel argument: a host value, or an input given as a Python number."""

    def __init__(self, node: Node, name: str) -> None:
        self.node, self.kind, self.name = node, node.kind, name


class Access(Term):
    """Element `offset + sum(stride * var)` of a buffer, of a draw, or of 0, 1, 2, ..."""

    def __init__(
        self, source: Buffer | Node, kind: Kind, name: str, offset: int, strides: dict[Var, int]
    ) -> None:
        self.source, self.kind, self.name = source, kind, name
        self.offset = offset
        self.strides = {var: stride for var, stride in strides.items() if stride}

    @property
    def accesses(self) -> Sequence[Access]:
        return (self,)


class Address(Access):
    """Where a `Lookup` starts from. It may lie outside its buffer, and is never read as it is."""


class Position(Access):
    """As much of a position along an axis as loops give."""


def is_draw(term: Term) -> bool:
    return (
        isinstance(term, Access) and isinstance(term.source, Node) and term.source.op == "uniform"
    )


class Computed(Term):
    """Pointwise work on other terms."""

    cost: int  # in `Primitive.cost`


class Expression(Computed):
    """One pointwise op, or a constant, that a kernel spells out itself."""

    def __init__(
        self, op: str, kind: Kind, param: Any, operands: Sequence[Term], name: str
    ) -> None:
        self.op, self.kind, self.param, self.name = op, kind, param, name
        self._operands, self.cost = operands, PRIMITIVES[op].cost if op in PRIMITIVES else 1

    @property
    def args(self) -> Sequence[Term]:
        return self._operands


class StageResult(Computed):
    """One result of a stage. `given` holds the stage's values that this result needs."""

    def __init__(
        self, stage: Stage, result: Node, name: str, given: dict[Node, Term], cost: int
    ) -> None:
        self.stage, self.result, self.given, self.cost = stage, result, given, cost
        self.kind, self.name = result.kind, name

    @property
    def args(self) -> Sequence[Term]:
        return list(self.given.values())


class Bound(NamedTuple):
    """`position + by` must lie in `[0, size)`. Each unit of `by` moves an address by `stride`."""

    position: Position
    by: Term | None
    size: int
    stride: int = 0


class Lookup(Computed):
    """A buffer's element where the bounds hold, and else 0. With no address, whether they do."""

    cost = 4

    def __init__(self, address: Address | None, bounds: Sequence[Bound], name: str) -> None:
        self.address, self.bounds, self.name = address, bounds, name
        self.kind = address.kind if address else Kind.BOOL

    @property
    def args(self) -> Sequence[Term]:
        return [bound.by for bound in self.bounds if bound.by]

    @property
    def accesses(self) -> Sequence[Access]:
        return [*filter(None, [self.address]), *(bound.position for bound in self.bounds)]


class Scan(Computed):
    """Each element follows from the operands and from the element before it along `loop`.

    `how` is sum, max, linear (of a factor and a term) or previous (the operand, one step earlier).
    """

    cost = 16

    def __init__(
        self, how: str, operands: Sequence[Term], loop: Var, reverse: bool, name: str
    ) -> None:
        self.how, self._operands, self.loop, self.reverse = how, operands, loop, reverse
        self.kind, self.name = operands[-1].kind, name

    @property
    def args(self) -> Sequence[Term]:
        return self._operands


class Ordered(Term):
    """What a store writes whose kernel goes along the loops `over` in order, and does no more."""

    over: list[Var]


class Update(Ordered):
    """`value`, added to or put in the element of a `Lookup`, if there is one."""

    def __init__(self, how: str, slot: Lookup, value: Term, over: Sequence[Var]) -> None:
        self.how, self.slot, self.value, self.over = how, slot, value, list(over)
        self.kind, self.name = value.kind, slot.name

    @property
    def args(self) -> Sequence[Term]:
        return [self.value, *self.slot.args]

    @property
    def accesses(self) -> Sequence[Access]:
        return [bound.position for bound in self.slot.bounds]


class Ranking(Ordered):
    """The positions along `loop` of the `count` largest values. They are stored `stride` apart."""

    def __init__(self, value: Term, loop: Var, count: int, stride: int, name: str) -> None:
        self.value, self.over, self.count, self.stride = value, [loop], count, stride
        self.kind, self.name = Kind.INT, name

    @property
    def args(self) -> Sequence[Term]:
        return (self.value,)


class Reduction(Term):
    def __init__(
        self, how: str, value: Term, name: str, over: Sequence[Var], kept: Sequence[Var]
    ) -> None:
        self.how, self.value, self.kind, self.name = how, value, value.kind, name
        self.over, self.kept = list(over), list(kept)

    @property
    def space(self) -> list[Var]:
        return self.kept + self.over

    @property
    def args(self) -> Sequence[Term]:
        return (self.value,)


class Store:
    """Writes `value` at each point of `space`. One that `accumulates` sums a block of rows."""

    def __init__(
        self, target: Access, value: Term, space: Sequence[Var], accumulates: bool = False
    ) -> None:
        self.target, self.value, self.space = target, value, list(space)
        self.accumulates = accumulates
        self.after: list[Store] = []  # what it writes over
        self.revisited = False  # a later store writes over it


def own_terms(values: Iterable[Term]) -> list[Term]:
    """The values and what they are computed from, arguments first, down to any reduction."""
    return walk(values, lambda term: () if isinstance(term, Reduction) else term.args)


def read_from(term: Term) -> Buffer | None:
    """The buffer that it is an element of, by a load or a lookup."""
    access = term.address if isinstance(term, Lookup) else term
    source = access.source if isinstance(access, Access) else None
    return source if isinstance(source, Buffer) else None


def scans_in(value: Term) -> list[Scan]:
    return [term for term in own_terms([value]) if isinstance(term, Scan)]


def dtype_for(kind: Kind, real: str) -> str:
    """The dtype that keeps such a value exactly, where a kernel computes in `real`."""
    return {Kind.REAL: real, Kind.INT: "int64", Kind.BOOL: "bool"}[kind]


def temporary(name: str, kind: Kind, real: str, loops: Sequence[Var]) -> Access:
    """A new dense buffer with one axis per loop, slowest first."""
    buffer = Buffer(name, [loop.size for loop in loops], dtype_for(kind, real))
    buffer.lay_out(range(len(loops)))
    return Access(buffer, kind, name, 0, dict(zip(loops, buffer.strides or ())))
