"""Sums a long row in one read, although what is summed depends on the row's maximum or mean.

Each chunk stays on chip, takes a *pivot* of its own in place of the row's centre, and sums powers
and exponentials of its elements' distances from that: its *moments*. When the centre is known, they
are moved to it and added up:

    sum(exp(x - top))   = the sum over chunks of  exp(pivot - top) * sum(exp(x - pivot))
    sum((x - mean)**2)  = the sum over chunks of  M2 + 2 * d * M1 + d**2 * M0,  d = pivot - mean

Under an exponential the pivot is the chunk's extreme, so that nothing overflows. Elsewhere it is
the chunk's mean, weighted as the sum is, so that the terms of the merge cannot cancel by more than
a small factor.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import compress, product

import numpy as np

from opgen.ir.node import Kind
from opgen.plan.expressions import ExpressionPool
from opgen.plan.polynomials import (
    Expander,
    Exponential,
    Monomial,
    Offset,
    Refused,
    Scale,
    reductions_in,
)
from opgen.plan.terms import Reduction, Term

_ROOM = 2.0**32  # more than a chunk's elements, so that terms scaled down by it cannot overflow
_Gates = Sequence[tuple[Term, bool]]


class Moments:
    """`local(how, value, name)` reduces one chunk. `export` hands a chunk's value to the merge."""

    def __init__(
        self,
        build: ExpressionPool,
        expander: Expander,
        real: str,
        local: Callable[[str, Term, str], Term],
        export: Callable[[Term], Term],
    ) -> None:
        self._build, self._expander, self._local, self._export = build, expander, local, export
        largest = float(np.finfo(real).max)
        self._limits = build.constant(-largest, name="lowest"), build.constant(largest, name="top")
        self._down, self._up = (
            build.constant(1 / _ROOM, name="down"),
            build.constant(_ROOM, name="up"),
        )
        self._zero, self._one = build.constant(0.0), build.constant(1.0)

    def merged(self, value: Term) -> Term:
        """What one chunk adds to the sum of `value`. If it refuses, it has exported nothing."""
        monomials = self._expander.expand(value)
        extremes = [[self._extreme_under(e, each) for e in each.exponentials] for each in monomials]
        return self._fold("add", list(map(self._contribution, monomials, extremes)), self._zero)

    def _fold(self, op: str, terms: Sequence[Term], empty: Term) -> Term:
        return reduce(lambda a, b: self._build(op, a, b), terms) if terms else empty

    def _scaled(self, value: Term, scales: Sequence[Scale]) -> Term:
        return reduce(lambda term, scale: self._build(scale.op, term, *scale.by), scales, value)

    def _gated(self, value: Term, gates: _Gates, otherwise: Term) -> Term:
        for condition, truth in gates:
            branches = (value, otherwise) if truth else (otherwise, value)
            value = self._build("where", condition, *branches)
        return value

    def _own_gates(self, monomial: Monomial) -> _Gates:
        return [gate for gate in monomial.gates if not self._expander.is_pending(gate[0])]

    def _sum(self, parts: Sequence[Term], gates: _Gates, name: str) -> Term:
        value = self._fold("multiply", parts, self._one)
        return self._local("sum", self._gated(value, gates, self._zero), name if parts else "n")

    def _distance(self, base: Term, pivot: Term) -> Term:
        return self._build("subtract", base, pivot, name=f"{base.name}_from_pivot")

    def _finite(self, value: Term) -> Term:
        """With a finite pivot, a chunk of infinities gives what its elements would."""
        return self._build("clip", value, *self._limits, name="pivot")

    def _extreme(self, how: str, value: Term) -> Term:
        return self._finite(self._local(how, value, f"{how}_{value.name}"))

    def _extreme_under(self, exponential: Exponential, monomial: Monomial) -> Term:
        offset = exponential.offset
        if how := _centred_on(offset):  # Whatever the scales, a chunk is no further from it.
            return self._extreme(how, offset.base)
        if any(scale.by for scale in exponential.scales):
            raise Refused
        how = "max" if offset.rising == (len(exponential.scales) % 2 == 0) else "min"
        used = reductions_in(offset.at(offset.base))
        if any((each.how, each.value) == (how, offset.base) for each in used):
            return self._extreme(how, offset.base)
        # A pivot that the formula does not have must be at the element that matters most.
        others = [each for each in monomial.offsets if each.base is not offset.base]
        if monomial.factors or others or len(monomial.exponentials) > 1:
            raise Refused
        identity = self._build.constant(-np.inf if how == "max" else np.inf)
        return self._extreme(how, self._gated(offset.base, self._own_gates(monomial), identity))

    def _mean(self, base: Term, weights: Sequence[Term], gates: _Gates) -> Term:
        """The second step takes out the rounding of the first, which matters for a small spread."""
        build = self._build
        sizes = [build("abs", self._fold("multiply", weights, self._one))] if weights else []
        total = self._sum(sizes, gates, "sum_weight")

        def mean(value: Term) -> Term:
            """It is 0 for a chunk with an infinity in it, which no pivot could help."""
            found = build("divide", self._sum([*sizes, value], gates, f"sum_{value.name}"), total)
            return build("where", build("isfinite", found, kind=Kind.BOOL), found, self._zero)

        rough = self._finite(build("multiply", mean(build("multiply", base, self._down)), self._up))
        return self._finite(build("add", rough, mean(self._distance(base, rough))))

    def _weights(self, monomial: Monomial, extremes: Sequence[Term]) -> list[Term]:
        """The parts that are no offsets, as a chunk sees them."""
        found = list(monomial.factors)
        for (op, offset, scales, _), pivot in zip(monomial.exponentials, extremes):
            signed = scales if offset.rising else (Scale("negative"), *scales)
            found.append(self._build(op, self._scaled(self._distance(offset.base, pivot), signed)))
        return found

    def _growths(self, monomial: Monomial, extremes: Sequence[Term]) -> list[Term]:
        """What takes each of a chunk's exponentials to the row's."""
        found = []
        for (op, offset, scales, rest), pivot in zip(monomial.exponentials, extremes):
            move = self._scaled(offset.at(self._export(pivot)), scales)
            more = [self._scaled(self._one, each.scales) for each in rest]
            found.append(self._build(op, self._fold("add", [move, *more], self._zero)))
        return found

    def _pivot(self, offset: Offset, monomial: Monomial, weights: Sequence[Term]) -> Term:
        if (how := _centred_on(offset)) and len(monomial.offsets) == 1:
            return self._extreme(how, offset.base)  # The distances and the move have one sign.
        return self._mean(offset.base, weights, self._own_gates(monomial))

    def _contribution(self, monomial: Monomial, extremes: Sequence[Term]) -> Term:
        build, gates, offsets = self._build, self._own_gates(monomial), monomial.offsets
        weights, growths = self._weights(monomial, extremes), self._growths(monomial, extremes)
        pivots = [self._pivot(each, monomial, weights) for each in offsets]
        distances = [self._distance(each.base, pivot) for each, pivot in zip(offsets, pivots)]
        moves = [each.at(self._export(pivot)) for each, pivot in zip(offsets, pivots)]
        later = [each for each in monomial.scales if any(map(self._expander.is_pending, each.by))]
        now = [each for each in monomial.scales if each not in later]

        # Each offset is its move plus the element's distance. Multiplied out, that gives:
        terms = []
        for own in product((True, False), repeat=len(offsets)):
            parts = [*weights, *compress(distances, own)]
            element = self._scaled(self._fold("multiply", parts, self._one), now)
            others = [move for move, is_own in zip(moves, own) if not is_own]

            def term_of(element: Term, name: str, others: Sequence[Term] = others) -> Term:
                moment = self._export(self._sum([element], gates, name))
                # A growth of 0 comes before a huge move, as it does for each element.
                found = self._fold("multiply", [*growths, moment, *others], self._one)
                return self._scaled(found, later)

            term = term_of(element, f"moment_{sum(own)}")
            if (growths or later) and len(parts) > len(growths):
                # The moment may overflow before what shrinks it is known. A smaller copy cannot.
                small = build("multiply", element, self._down)
                spare = term_of(small, f"small_moment_{sum(own)}")
                spare = build("multiply", spare, self._up)
                term = build("where", build("isfinite", term, kind=Kind.BOOL), term, spare)
            falls = sum(not each.rising for each in compress(offsets, own)) % 2
            terms.append(build("negative", term) if falls else term)

        conditions = [gate for gate in monomial.gates if gate not in gates]
        if gates:  # A chunk in which nothing counts adds 0, whatever the row's values are.
            count = self._export(self._sum([], gates, "n"))
            conditions.append((build("greater", count, self._zero, kind=Kind.BOOL), True))
        return self._gated(self._fold("add", terms, self._zero), conditions, self._zero)


def _centred_on(offset: Offset) -> str | None:
    """Says max or min, if the offset starts as the distance from that extreme of its own base."""
    centre = offset.centre
    if isinstance(centre, Reduction) and centre.how != "sum" and centre.value is offset.base:
        return centre.how
    return None
