"""Integer expressions of run-time sizes, in a normal form, so that equal ones look equal.

A `Sum` is a polynomial in atoms. An `Atom` is a variable, or a function that is no polynomial, such
as a quotient. Truth values are 0 and 1.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import cache, cached_property
from typing import Any

import numpy as np

from opgen.hashing import blake2b
from opgen.ir.integers import wrapped
from opgen.ir.node import Node, walk

Values = np.ndarray[Any, np.dtype[np.int64]]

COMPARISONS = "positive", "zero"


class Atom:
    """Interned. A variable has a `source`, which is a name or a host node, and a declared range."""

    def __init__(
        self, op: str, args: tuple[Sum, ...], source: str | Node = "", low: int = 0, high: int = 0
    ) -> None:
        self.op, self.args, self.source, self.low, self.high = op, args, source, low, high
        self.usual = min(high, 3)  # for a variable that a sample lacks
        own = source.digest if isinstance(source, Node) else source
        parts = [[([each.rank for each in product], n) for product, n in arg] for arg in args]
        # Sorting by it gives the same order in every process.
        self.rank: tuple[bool, bytes]
        self.rank = bool(args), blake2b(ascii((op, own, parts)).encode(), digest_size=12).digest()

    @cached_property
    def operands(self) -> tuple[Sum, ...]:
        """What it is computed from: for a comparison, two sides, as their gap could overflow."""
        if self.op in COMPARISONS:
            return sides(*self.args)
        if self.op == "fits":  # Its steps fail if it overflows, and else it equals itself.
            return self.args * 2
        return (constant(1), *self.args) if self.op == "power_of_two" else self.args


Product = tuple[Atom, ...]
Sum = tuple[tuple[Product, int], ...]  # sorted, so a constant comes first


@cache
def variable(source: str | Node, low: int, high: int) -> Atom:
    return Atom("variable", (), source, low, high)


@cache
def applied(op: str, *args: Sum) -> Sum:
    return of(Atom(op, args))


def of(atom: Atom) -> Sum:
    return (((atom,), 1),)


def constant(value: int) -> Sum:
    return (((), int(value)),) if value else ()


def _ranks(product: Product) -> list[tuple[bool, bytes]]:
    return [atom.rank for atom in product]


def collected(terms: Iterable[tuple[Product, int]]) -> Sum:
    totals = Counter[Product]()
    for product, factor in terms:
        totals[product] += factor
    return tuple((each, totals[each]) for each in sorted(totals, key=_ranks) if totals[each])


def added(*sums: Sum) -> Sum:
    return collected(term for each in sums for term in each)


def negated(value: Sum) -> Sum:
    return tuple((product, -factor) for product, factor in value)


def subtracted(first: Sum, second: Sum) -> Sum:
    return added(first, negated(second))


def multiplied(first: Sum, second: Sum) -> Sum:
    return collected(
        (tuple(sorted(a + b, key=lambda atom: atom.rank)), m * n)
        for a, m in first
        for b, n in second
    )


def divided(value: Sum, divisor: Sum) -> tuple[Sum, Sum]:
    """A quotient, and a rest that has every term which does not plainly divide."""
    if value == divisor:
        return constant(1), ()
    if len(divisor) != 1:
        return (), value
    ((by, scale),), whole = divisor, []
    for product, factor in value:
        if factor % scale == 0 and Counter(by) <= Counter(product):
            whole.append((tuple((Counter(product) - Counter(by)).elements()), factor // scale))
    return collected(whole), subtracted(value, multiplied(collected(whole), divisor))


def split(value: Sum) -> tuple[int, Sum]:
    """Its constant, and the rest."""
    return (value[0][1], value[1:]) if value and not value[0][0] else (0, value)


def sides(difference: Sum) -> tuple[Sum, Sum]:
    """Two sums whose difference it is. Where one is only a number, the other has none."""
    number, rest = split(difference)
    left = tuple(term for term in rest if term[1] > 0)
    right = negated(tuple(term for term in rest if term[1] < 0))
    if not left or (right and number > 0):
        return added(left, constant(number)), right
    return left, added(right, constant(-number))


def lone_atom(value: Sum) -> Atom | None:
    """The atom that it is nothing more than."""
    return value[0][0][0] if len(value) == 1 and value[0][1] == len(value[0][0]) == 1 else None


def _atoms_of(sums: Iterable[Sum]) -> list[Atom]:
    return [atom for each in sums for product, _ in each for atom in product]


def atoms_in(sums: Iterable[Sum]) -> list[Atom]:
    """At any depth, each after those of its arguments."""
    return walk(_atoms_of(sums), lambda atom: _atoms_of(atom.args))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "floor_divide": np.floor_divide,  # by 0 it gives 0, as the executor does
    "least": np.minimum,
    "most": np.maximum,
    "bitwise_and": np.bitwise_and,
    "bitwise_or": np.bitwise_or,
    "choose": np.where,
    "positive": np.greater,
    "zero": np.equal,
    "fits": np.equal,
    "bit_length": lambda value: np.frexp(value)[1],
    "power_of_two": np.left_shift,
}


class Trials:
    """Many sets of values for the variables. One that has no column is at its `usual` value."""

    def __init__(self, columns: Mapping[Atom, Values], count: int) -> None:
        self.columns, self.count = dict(columns), count
        self._known, self._totals = dict(columns), dict[Sum, Values]()

    @staticmethod
    def repeating(sample: Mapping[Atom, int], count: int) -> Trials:
        return Trials({each: np.full(count, value) for each, value in sample.items()}, count)

    def __call__(self, value: Sum) -> Values:
        if value not in self._totals:
            terms = (math.prod(map(self._atom, each), start=wrapped(n)) for each, n in value)
            self._totals[value] = np.zeros(self.count, np.int64) + sum(terms)
        return self._totals[value]

    def _atom(self, atom: Atom) -> Values:
        if atom not in self._known:
            with np.errstate(all="ignore"):
                found = _FUNCTIONS[atom.op](*map(self, atom.operands)) if atom.args else atom.usual
            self._known[atom] = np.broadcast_to(found, self.count).astype(np.int64)
        return self._known[atom]

    def row(self, at: int) -> dict[Atom, int]:
        return {each: int(column[at]) for each, column in self.columns.items()}

    def where(self, wanted: Any) -> Trials:
        """Those that a mask or a list of positions selects."""
        kept = np.arange(self.count)[wanted]
        return Trials({each: column[kept] for each, column in self.columns.items()}, len(kept))

    def followed_by(self, other: Trials) -> Trials:
        names = {**self.columns, **other.columns}
        joined = {each: np.concatenate([self._atom(each), other._atom(each)]) for each in names}
        return Trials(joined, self.count + other.count)
