"""A program for one call's shapes, in loop variables: there are no axes or views any more."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from opgen.ir.node import Kind, Node
from opgen.ir.primitives import PRIMITIVES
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
        self.name, self.shape, self.dtype = name, tuple(map(int, shape)), dtype
        self.strides = None if strides is None else tuple(strides)
        self.aligned = aligned

    def lay_out(self, order: Sequence[int]) -> None:
        """Makes it dense, with its axes in `order` from slowest to fastest."""
        strides, step = [0] * len(self.shape), 1
        for axis in reversed(order):
            strides[axis], step = step, step * max(self.shape[axis], 1)
        self.strides = tuple(strides)


class Term:
    kind: Kind
    name: str = "value"

    @property
    def args(self) -> Sequence[Term]:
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


def dtype_for(kind: Kind, real: str) -> str:
    """The dtype that keeps such a value exactly, where a kernel computes in `real`."""
    return {Kind.REAL: real, Kind.INT: "int64", Kind.BOOL: "bool"}[kind]


def temporary(name: str, kind: Kind, real: str, loops: Sequence[Var]) -> Access:
    """A new dense buffer with one axis per loop, slowest first."""
    buffer = Buffer(name, [loop.size for loop in loops], dtype_for(kind, real))
    buffer.lay_out(range(len(loops)))
    return Access(buffer, kind, name, 0, dict(zip(loops, buffer.strides or ())))
