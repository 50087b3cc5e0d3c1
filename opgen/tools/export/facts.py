"""The range in which a sum is sure to lie, given the guards that a plan has so far.

What is proved here needs no guard, so a range may be too wide but never too narrow.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping

from opgen.ir.integers import HIGHEST, LOWEST
from opgen.tools.export import sums
from opgen.tools.export.sums import Atom, Sum

Range = tuple[int, int]

_TRUTHS = {(0, 1), (1, 1)}
_MOST_MOVED = 5  # atoms in a product, since each doubles its terms
_FAR = 2**4096  # stands for no bound, in a guard


def _times(first: Range, second: Range) -> Range:
    corners = [a * b for a in first for b in second]
    return min(corners), max(corners)


def _spanned(value: Sum, ranges: Mapping[Atom, Range]) -> Range:
    terms = [functools.reduce(_times, (ranges[a] for a in each), (n, n)) for each, n in value]
    return sum(low for low, _ in terms), sum(high for _, high in terms)


def _upright(value: Sum) -> tuple[int, int, Sum]:
    """`number`, `sign` and `rest`, where it is `number + sign * rest` and `rest` ends positive."""
    number, rest = sums.split(value)
    return (number, -1, sums.negated(rest)) if rest and rest[-1][1] < 0 else (number, 1, rest)


class Facts:
    def __init__(self) -> None:
        self._guarded: dict[Sum, Range] = {}
        self._found: dict[Sum, Range] = {}

    def range(self, value: Sum) -> Range:
        number, sign, rest = _upright(value)
        if rest not in self._found:
            atom = sums.lone_atom(rest)
            low, high = self._of_atom(atom) if atom else self._of_terms(rest)
            least, most = self._guarded.get(rest, (low, high))
            self._found[rest] = max(low, least), min(high, most)
        low, high = _times(self._found[rest], (sign, sign))
        return number + low, number + high

    def learn(self, value: Sum, low: int = -_FAR, high: int = _FAR) -> None:
        """A guard holds the value in that range."""
        number, sign, rest = _upright(value)
        low, high = _times((low - number, high - number), (sign, sign))
        least, most = self.range(rest)
        self._guarded[rest] = low, high = max(low, least), min(high, most)
        self._found.clear()
        if (atom := sums.lone_atom(rest)) and atom.args:
            self._learn_arguments(atom, low, high)

    def _learn_arguments(self, atom: Atom, low: int, high: int) -> None:
        first = atom.args[0]
        if atom.op == "positive" and low == high:
            self.learn(first, *((1, _FAR) if low else (-_FAR, 0)))
        elif atom.op == "bitwise_and" and low == 1 and {*map(self.range, atom.args)} <= _TRUTHS:
            for each in atom.args:
                self.learn(each, 1, 1)
        elif atom.op == "zero" and low == 1:
            self.learn(first, 0, 0)
        elif atom.op == "zero" and high == 0 and 0 in (ends := self.range(first)):
            self.learn(first, *((1, _FAR) if ends[0] == 0 else (-_FAR, -1)))

    def _of_atom(self, atom: Atom) -> Range:
        ranges = [*map(self.range, atom.args)]
        lows, highs = [low for low, _ in ranges], [high for _, high in ranges]
        match atom.op:
            case "variable":
                return atom.low, atom.high
            case "least":
                return min(lows), min(highs)
            case "most":
                return max(lows), max(highs)
            case "choose":
                return min(lows[1:]), max(highs[1:])
            case "positive":
                return int(lows[0] > 0), int(highs[0] > 0)
            case "zero":
                return int(ranges[0] == (0, 0)), int(lows[0] <= 0 <= highs[0])
            case "floor_divide" if lows[1] > 0 or highs[1] < 0:
                corners = [a // b for a in ranges[0] for b in ranges[1]]
                return min(corners), max(corners)
            case "floor_divide":
                return -max(map(abs, ranges[0])), max(map(abs, ranges[0]))
            case "bitwise_and" | "bitwise_or" if min(lows) < 0:
                return LOWEST, HIGHEST
            case "bitwise_and":
                return 0, min(highs)
            case "bitwise_or":
                return max(lows), (1 << max(highs).bit_length()) - 1
            case "bit_length":
                return 0, max(map(abs, ranges[0])).bit_length()
        return 1 << lows[0], 1 << highs[0]

    def _of_terms(self, value: Sum) -> Range:
        ranges = {atom: self.range(sums.of(atom)) for product, _ in value for atom in product}
        low, high = _spanned(value, ranges)
        if len(value) < 2 or max(len(product) for product, _ in value) > _MOST_MOVED:
            return low, high
        # With each atom counted from its lowest value, `a * b - a` is seen to be at least 0.
        moved = {a: sums.added(sums.of(a), sums.constant(ranges[a][0])) for a in ranges}
        terms = (
            functools.reduce(sums.multiplied, map(moved.__getitem__, product), sums.constant(n))
            for product, n in value
        )
        least, most = _spanned(sums.added(*terms), {a: (0, m - n) for a, (n, m) in ranges.items()})
        return max(low, least), min(high, most)
