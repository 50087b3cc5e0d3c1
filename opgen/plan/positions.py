"""Positions along axes, in loop variables, and the loops that a call's axes get."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from opgen.ir.index_maps import Sliced
from opgen.ir.node import Node
from opgen.ir.shapes import Dim, Shape
from opgen.ir.sizes import happens, is_one, least, most, plain
from opgen.plan.terms import Var

T = TypeVar("T")


def _summed(pairs: Iterable[tuple[T, int]]) -> tuple[tuple[T, int], ...]:
    totals: dict[T, int] = {}
    for each, scale in pairs:
        totals[each] = totals.get(each, 0) + scale
    return tuple((each, scale) for each, scale in totals.items() if scale)


class Affine(NamedTuple):
    """A position along one axis: `offset`, plus multiples of loops, plus multiples of `moves`.

    A move is the value of an int node, which only the kernel knows.
    """

    steps: tuple[tuple[Var, int], ...] = ()
    offset: int = 0
    moves: tuple[tuple[Key, int], ...] = ()

    @staticmethod
    def of(loop: Var) -> Affine:
        return Affine(((loop, 1),))

    @property
    def loop(self) -> Var | None:
        """The loop that it is nothing more than."""
        return self.steps[0][0] if self.steps and self == Affine.of(self.steps[0][0]) else None

    def plus(self, other: Affine) -> Affine:
        steps, moves = _summed(self.steps + other.steps), _summed(self.moves + other.moves)
        return Affine(steps, self.offset + other.offset, moves)

    def times(self, factor: int) -> Affine:
        steps = _summed((loop, scale * factor) for loop, scale in self.steps)
        moves = _summed((key, scale * factor) for key, scale in self.moves)
        return Affine(steps, self.offset * factor, moves)

    def within(self, part: Sliced) -> Affine:
        """This position in a part, as a position in the whole."""
        return self.times(part.step).plus(Affine(offset=part.start))

    def divided(self, divisor: int) -> tuple[Affine, Affine]:
        """A quotient and a remainder, which has all that may not divide. A move may wrap."""
        steps = tuple((loop, n // divisor) for loop, n in self.steps if happens(n % divisor == 0))
        moves = tuple((key, n // divisor) for key, n in self.moves if is_one(abs(divisor)))
        whole = Affine(steps, self.offset // divisor, moves)
        return whole, self.plus(whole.times(-divisor))

    def _ends(self) -> tuple[int, int]:
        reaches = [scale * (loop.size - 1) for loop, scale in self.steps]
        below, above = sum(least(n, 0) for n in reaches), sum(most(n, 0) for n in reaches)
        return self.offset + below, self.offset + above

    def fits(self, size: int) -> bool:
        """Whether it is sure to lie on an axis of that size."""
        low, high = self._ends()
        return not self.moves and happens((low >= 0) & (high < size))

    def misses(self, size: int) -> bool:
        """Whether it is sure not to."""
        low, high = self._ends()
        return size == 0 or (not self.moves and happens((high < 0) | (low >= size)))


Index = tuple[Affine, ...]
Key = tuple[Node, Index]  # a node's element


def replaced(index: Index, axis: int, *positions: Affine) -> Index:
    return (*index[:axis], *positions, *index[axis:][1:])


def loops_of(index: Iterable[Affine]) -> list[Var]:
    """Those that its moves depend on too."""
    found: list[Var] = []
    for position in index:
        found += [loop for loop, _ in position.steps]
        found += [loop for (_, inner), _ in position.moves for loop in loops_of(inner)]
    return list(dict.fromkeys(found))


def flat(index: Index, strides: Sequence[int], base: int = 0) -> tuple[int, dict[Var, int]]:
    """The offset and the strides of `sum(position * stride)`, without its moves."""
    steps = ((loop, n * stride) for at, stride in zip(index, strides) for loop, n in at.steps)
    return base + sum(at.offset * stride for at, stride in zip(index, strides)), dict(
        _summed(steps)
    )


class Loops:
    """A loop for each family of axes. One that is in `merged` has those of its two parts."""

    def __init__(self, merged: Mapping[int, tuple[Dim, Dim]]) -> None:
        self._merged = merged
        self._made: dict[tuple[int, int], Var] = {}

    def along(self, size: Dim, taken: Sequence[Var]) -> Affine:
        if is_one(size):
            return Affine()
        if size.family in self._merged:
            return self.along_both(*self._merged[size.family], taken)
        copy = 0  # an outer product meets one family of axes twice
        while (var := self._made.setdefault((size.family, copy), Var(plain(size)))) in taken:
            copy += 1
        return Affine.of(var)

    def along_both(self, major: Dim, minor: Dim, taken: Sequence[Var]) -> Affine:
        """Along the axis that two make together."""
        outer = self.along(major, taken)
        return outer.times(plain(minor)).plus(self.along(minor, [*taken, *loops_of([outer])]))

    def over(self, shape: Shape, given: Sequence[Affine | None] | None = None) -> Index:
        """`given`, with loops of its own wherever it has None."""
        index: list[Affine | None] = [None] * len(shape) if given is None else list(given)
        for axis, size in enumerate(shape):
            if index[axis] is None:
                index[axis] = self.along(size, loops_of(at for at in index if at))
        return tuple(at or Affine() for at in index)
