"""Writes what a row sums as a polynomial in its *offsets*, such as `x - max(x)` or `x - mean(x)`.

A term is *pending* if it needs a reduction of the whole row, and *varying* if it differs along the
row. One that is both keeps a chunk from summing it. In the form found here, all that is pending is
either the same along the row or is the centre of an offset, so moments.py can sum the chunks first.

It refuses each rewriting that could cancel or overflow where the formula as written does not.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from opgen.ir.node import Kind, Node, walk
from opgen.plan.expressions import ExpressionPool
from opgen.plan.terms import Computed, Expression, Reduction, Scalar, Term

_MOST_MONOMIALS, _MOST_OFFSETS = 12, 4
_MODERATE = 16  # the largest factor, up or down, that is never there to keep a product in range


class Refused(Exception):
    """The sum needs a pass of its own."""


class Offset(NamedTuple):
    """`base` or its negative, plus or minus values that a row has one of."""

    base: Term  # varying, and not pending
    centre: Term | None  # what was subtracted from it first, or it from
    rising: bool
    at: Callable[[Term], Term]  # its value where the base has another, rounded as the formula's is
    lifted: bool = False  # by a value that is not pending, after the centre

    @property
    def reductions(self) -> set[str]:
        """The kinds of those that it uses."""
        return {each.how for each in reductions_in(self.at(self.base))}


class Scale(NamedTuple):
    op: str  # multiply, divide or negative
    by: tuple[Term, ...] = ()  # the same along the row


class Exponential(NamedTuple):
    """`op(scales * offset + rest)`"""

    op: str
    offset: Offset
    scales: tuple[Scale, ...]  # none is pending
    rest: tuple[Monomial, ...]  # only scales


class Monomial(NamedTuple):
    """The product of these, where each gate has the given truth. Elsewhere it does not count."""

    gates: tuple[tuple[Term, bool], ...] = ()
    scales: tuple[Scale, ...] = ()
    factors: tuple[Term, ...] = ()  # not pending
    offsets: tuple[Offset, ...] = ()
    exponentials: tuple[Exponential, ...] = ()

    def times(self, other: Monomial) -> Monomial:
        return Monomial(
            tuple(dict.fromkeys(self.gates + other.gates)),
            self.scales + other.scales,
            self.factors + other.factors,
            self.offsets + other.offsets,
            self.exponentials + other.exponentials,
        )

    @property
    def sizes(self) -> int:
        """How many of its parts may be of any size."""
        return len(self.offsets) + sum(_literal(each) != 0 for each in self.factors)

    @property
    def is_rescaled(self) -> bool:
        """Whether a scale may be what keeps it in range."""
        numbers = [_literal(term) for each in self.scales for term in each.by]
        moderate = all(n and 1 / _MODERATE <= abs(n) <= _MODERATE for n in numbers)
        return bool(self.sizes) and not moderate


class Polynomial(NamedTuple):
    monomials: tuple[Monomial, ...]
    adds: bool = False  # several may count for one element, and so cancel

    @property
    def offset(self) -> Offset | None:
        """If it is no more than that."""
        offsets = self.monomials[0].offsets[:1]
        return offsets[0] if offsets and self.monomials == (Monomial(offsets=offsets),) else None


def _literal(term: Term) -> float | None:
    source = term.node if isinstance(term, Scalar) else term
    if isinstance(source, Node | Expression) and source.op in ("zero", "const"):
        return source.param or 0
    return None


def reductions_in(term: Term) -> list[Reduction]:
    """Those that it uses itself, not through another."""
    terms = walk([term], lambda each: each.args if isinstance(each, Computed) else ())
    return [each for each in terms if isinstance(each, Reduction)]


class Expander:
    """The two tests are asked only about terms that are not computed."""

    def __init__(
        self,
        build: ExpressionPool,
        pending: Callable[[Term], bool],
        varying: Callable[[Term], bool],
    ) -> None:
        self._build, self._tests = build, (pending, varying)
        self._traits: dict[Term, tuple[bool, ...]] = {}
        self._found: dict[Term, Polynomial] = {}

    def is_pending(self, term: Term) -> bool:
        return self._traits_of(term)[0]

    def _is_varying(self, term: Term) -> bool:
        return self._traits_of(term)[1]

    def _is_mixed(self, term: Term) -> bool:
        return all(self._traits_of(term))

    def _traits_of(self, root: Term) -> tuple[bool, ...]:
        def args(term: Term) -> Sequence[Term]:
            return term.args if isinstance(term, Computed) and term not in self._traits else ()

        for term in walk([root], args):
            if term in self._traits:
                continue
            if isinstance(term, Computed):
                found = [self._traits[arg] for arg in term.args]
                self._traits[term] = any(each[0] for each in found), any(each[1] for each in found)
            else:
                self._traits[term] = tuple(test(term) for test in self._tests)
        return self._traits[root]

    def expand(self, root: Term) -> list[Monomial]:
        def args(term: Term) -> Sequence[Term]:
            opened = self._build.opened(term) if self._is_mixed(term) else None
            return opened.args if isinstance(opened, Expression) else ()

        for term in filter(self._is_mixed, walk([root], args)):
            opened = self._build.opened(term)
            if not isinstance(opened, Expression) or term.kind is not Kind.REAL:
                raise Refused
            found = self._found[term] = self._apply(opened.op, opened.args)
            if len(found.monomials) > _MOST_MONOMIALS:
                raise Refused
        return [
            each
            for each in self._of(root).monomials
            if each != Monomial(each.gates, factors=each.factors)
            or not (each.factors and each.sizes == 0)
        ]

    def _is_per_row(self, term: Term) -> bool:
        return not self._is_varying(term)

    def _of(self, term: Term) -> Polynomial:
        if term in self._found:
            return self._found[term]
        if self._is_varying(term) or _literal(term) == 0:
            return Polynomial((Monomial(factors=(term,)),))
        return Polynomial((Monomial(scales=(self._scale("multiply", term),)),))

    def _scale(self, op: str, term: Term) -> Scale:
        # A formula that scales by a maximum does so to keep its sum in range.
        if any(each.how != "sum" and self.is_pending(each) for each in reductions_in(term)):
            raise Refused
        return Scale(op, (term,))

    def _apply(self, op: str, args: Sequence[Term]) -> Polynomial:
        match op:
            case "add" | "subtract":
                return self._sum(op, *args)
            case "negative":
                return self._negated(self._of(args[0]))
            case "multiply":
                return self._product(self._of(args[0]), self._of(args[1]))
            case "square" | "cube":
                square = self._product(self._of(args[0]), self._of(args[0]))
                return square if op == "square" else self._product(square, self._of(args[0]))
            case "divide" if self._is_per_row(args[1]):
                return _scaled(self._of(args[0]), self._scale(op, args[1]))
            case "exp" | "exp2":
                return self._exponential(op, self._of(args[0]))
            case "where":
                return self._choice(*args)
        raise Refused

    def _sum(self, op: str, left: Term, right: Term) -> Polynomial:
        if self._is_per_row(left) or self._is_per_row(right):
            first = self._is_per_row(right)
            element, shift = (left, right) if first else (right, left)
            inner = self._of(element).offset
            if not self.is_pending(element):
                inner = Offset(element, shift if op == "subtract" else None, True, lambda at: at)
            if inner:

                def at(base: Term, before: Callable[[Term], Term] = inner.at) -> Term:
                    operands = (before(base), shift) if first else (shift, before(base))
                    return self._build(op, *operands, name="distance")

                rising = inner.rising == (first or op == "add")
                lifted = inner.lifted or not self.is_pending(shift)
                outer = inner._replace(rising=rising, at=at, lifted=lifted)
                return Polynomial((Monomial(offsets=(outer,)),))
        second = self._of(right) if op == "add" else self._negated(self._of(right))
        return Polynomial(self._of(left).monomials + second.monomials, adds=True)

    def _negated(self, value: Polynomial) -> Polynomial:
        inner = value.offset
        if not inner:
            return _scaled(value, Scale("negative"))
        flipped = inner._replace(
            rising=not inner.rising, at=lambda base: self._build("negative", inner.at(base))
        )
        return Polynomial((Monomial(offsets=(flipped,)),))

    def _exponential(self, op: str, power: Polynomial) -> Polynomial:
        rest = tuple(each for each in power.monomials if each == Monomial(scales=each.scales))
        main, *others = (each for each in power.monomials if each not in rest)
        if others or main != Monomial(scales=main.scales, offsets=main.offsets[:1]):
            raise Refused
        if any(self.is_pending(term) for each in main.scales for term in each.by):
            raise Refused
        # A chunk's pivot would flush terms to 0 that such a shift brings back into range.
        shifts = [[term for scale in each.scales for term in scale.by] for each in rest]
        if main.offsets[0].lifted or not all(any(map(self.is_pending, each)) for each in shifts):
            raise Refused
        exponential = Exponential(op, main.offsets[0], main.scales, rest)
        return Polynomial((Monomial(exponentials=(exponential,)),))

    def _product(self, left: Polynomial, right: Polynomial) -> Polynomial:
        for one, other in (left, right), (right, left):
            sized = any(each.sizes for each in other.monomials)
            if sized and any(each.is_rescaled for each in one.monomials):
                raise Refused
            varies = sized or any(each.exponentials for each in other.monomials)
            # Apart, the terms of (a - b) * c could be far larger than their sum.
            if one.adds and (
                other.adds or (varies and not any(map(self._is_rough, one.monomials)))
            ):
                raise Refused
        monomials = _possible([one.times(two) for one in left.monomials for two in right.monomials])
        if not all(map(_is_well_conditioned, monomials)):
            raise Refused
        return Polynomial(monomials, left.adds or right.adds)

    def _is_rough(self, monomial: Monomial) -> bool:
        """Whether one rounded statistic already moves all its elements by their last bits.

        A pending scale does, and so does the logarithm in a log-probability.
        """
        scaled = any(self.is_pending(term) for each in monomial.scales for term in each.by)
        logged = any({"sum"} < each.reductions for each in monomial.offsets)
        return logged or (scaled and bool(monomial.sizes))

    def _choice(self, condition: Term, then: Term, otherwise: Term) -> Polynomial:
        branches = {True: self._of(then), False: self._of(otherwise)}
        monomials = [
            each.times(Monomial(((condition, truth),)))
            for truth, branch in branches.items()
            for each in branch.monomials
        ]
        return Polynomial(_possible(monomials), any(each.adds for each in branches.values()))


def _possible(monomials: Sequence[Monomial]) -> tuple[Monomial, ...]:
    return tuple(each for each in monomials if len(dict(each.gates)) == len(each.gates))


def _scaled(value: Polynomial, scale: Scale) -> Polynomial:
    factor = Monomial(scales=(scale,))
    return value._replace(monomials=tuple(each.times(factor) for each in value.monomials))


def _is_well_conditioned(monomial: Monomial) -> bool:
    """It is for a power of one offset, and for a product of several arrays less their means."""
    offsets = {each.at(each.base): each for each in monomial.offsets}.values()
    if len(offsets) > len({each.base for each in offsets}) or len(monomial.offsets) > _MOST_OFFSETS:
        return False
    if len(offsets) > 1 and any(each.reductions != {"sum"} for each in offsets):
        return False
    # A chunk's exponentials can be 1 where the row's are 0, and then hide no huge product.
    bases = {each.offset.base for each in monomial.exponentials}
    return not bases or monomial.sizes - sum(each.base in bases for each in monomial.offsets) <= 1
