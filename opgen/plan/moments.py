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
from itertools import product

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
        self._largest = float(np.finfo(real).max)
        self._zero, self._one = build.constant(0.0), build.constant(1.0)

    def merged(self, value: Term) -> Term:
        """What one chunk adds to the sum of `value`. If it refuses, it has exported nothing."""
        monomials = self._expander.expand(value)
        pivots = [self._pivots(each) for each in monomials]
        return self._fold("add", list(map(self._contribution, monomials, pivots)), self._zero)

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

    def _weights(self, monomial: Monomial, pivots: dict[Term, Term]) -> list[Term]:
        """The factors that are no offsets, as a chunk sees them."""
        found = list(monomial.factors)
        for op, (base, _, rising, _), scales, _ in monomial.exponentials:
            signed = scales if rising else (Scale("negative"), *scales)
            found.append(self._build(op, self._scaled(self._distance(base, pivots[base]), signed)))
        return found

    def _pivots(self, monomial: Monomial) -> dict[Term, Term]:
        """For the base of each offset."""
        pivots: dict[Term, Term] = {}
        for each in monomial.exponentials:
            pivot = self._extreme_under(each, monomial)
            if pivots.setdefault(each.offset.base, pivot) is not pivot:
                raise Refused
        weights = self._weights(monomial, pivots)
        for offset in monomial.offsets:
            how = _centred_on(offset)
            if offset.base in pivots:
                continue
            if how and len(monomial.offsets) == 1:  # The distances and the move have one sign.
                pivots[offset.base] = self._extreme(how, offset.base)
            else:
                pivots[offset.base] = self._mean(offset.base, weights, self._own_gates(monomial))
        return pivots

    def _extreme(self, how: str, value: Term) -> Term:
        """It is finite, so that a chunk of infinities gives what its elements would."""
        build = self._build
        limits = (
            build.constant(-self._largest, name="lowest"),
            build.constant(self._largest, name="highest"),
        )
        return build("clip", self._local(how, value, f"{how}_{value.name}"), *limits, name="pivot")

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

        def finite_mean(value: Term) -> Term:
            mean = build("divide", self._sum([*sizes, value], gates, f"sum_{value.name}"), total)
            finite = build("isfinite", mean, kind=Kind.BOOL)
            return build("where", finite, mean, self._zero, name=f"mean_{value.name}")

        rough = finite_mean(base)
        return build("add", rough, finite_mean(self._distance(base, rough)), name="pivot")

    def _contribution(self, monomial: Monomial, pivots: dict[Term, Term]) -> Term:
        build, gates, weights = (
            self._build,
            self._own_gates(monomial),
            self._weights(monomial, pivots),
        )

        def move(offset: Offset) -> Term:
            return offset.at(self._export(pivots[offset.base]))

        growths = []
        for op, offset, scales, rest in monomial.exponentials:
            more = [self._scaled(self._one, each.scales) for each in rest]
            power = self._fold("add", [self._scaled(move(offset), scales), *more], self._zero)
            growths.append(build(op, power))
        # Each offset is its move plus the element's distance. Multiplied out, that gives:
        terms = []
        for choice in product((True, False), repeat=len(monomial.offsets)):
            own = [each for each, chosen in zip(monomial.offsets, choice) if chosen]
            distances = [self._distance(each.base, pivots[each.base]) for each in own]
            moment = self._export(self._sum([*weights, *distances], gates, f"moment_{len(own)}"))
            # A growth of 0 comes before a huge move, as it does for each element.
            moves = [move(each) for each, chosen in zip(monomial.offsets, choice) if not chosen]
            term = self._fold("multiply", [*growths, moment, *moves], self._one)
            falls = sum(not each.rising for each in own) % 2
            terms.append(build("negative", term) if falls else term)
        found = self._scaled(self._fold("add", terms, self._zero), monomial.scales)
        later = [gate for gate in monomial.gates if gate not in gates]
        if gates:  # A chunk in which nothing counts adds 0, whatever the row's values are.
            count = self._export(self._sum([], gates, "n"))
            later.append((build("greater", count, self._zero, kind=Kind.BOOL), True))
        return self._gated(found, later, self._zero)


def _centred_on(offset: Offset) -> str | None:
    """Says max or min, if the offset starts as the distance from that extreme of its own base."""
    centre = offset.centre
    if isinstance(centre, Reduction) and centre.how != "sum" and centre.value is offset.base:
        return centre.how
    return None
