"""What a kernel keeps of a row between its passes, rather than read or compute it again."""

from collections.abc import Collection
from itertools import accumulate
from typing import NamedTuple

from opgen.ir import dtypes
from opgen.plan.flow import Flow
from opgen.plan.terms import Access, Buffer, Computed, Term, dtype_for, is_draw, read_from

_WORTH_KEEPING = 8  # in `Primitive.cost`: above it, a CPU's row buffer beats computing again
_DRAW_COST, _GATHER_COST = 30, 12
_MOST_TRIED = 24  # of the values that might be worth their registers, the costliest


def _cost(flow: Flow, term: Term) -> int:
    """Of making it once more, from its arguments."""
    if isinstance(term, Computed):
        return term.cost
    if not isinstance(term, Access):
        return 0
    if not isinstance(term.source, Buffer):
        return _DRAW_COST if is_draw(term) else 1
    return _GATHER_COST if flow.mode(term) == "strided" else 1


def in_cache(flow: Flow, with_row_values: bool) -> dict[Term, int]:
    """For a CPU: the costly values, with the pass that makes each.

    `with_row_values` counts the work on what is the same along a row as part of a value's cost.
    """
    first_made: dict[Term, int] = {}
    kept: dict[Term, int] = {}
    for at, wanted in enumerate(flow.roots):
        cost: dict[Term, int] = {}  # of making it again
        for term in flow.needed(wanted, kept):
            cost[term] = 1 if term in kept else 0
            counts = flow.along_row(term) or (with_row_values and isinstance(term, Computed))
            if counts and term not in kept:
                cost[term] = _cost(flow, term) + sum(cost[flow.resolve(a)] for a in term.args)
        costly = {
            term
            for term in filter(flow.along_row, cost)
            if term in first_made and cost[term] > _WORTH_KEEPING
        }
        for term in flow.needed(wanted, costly | set(kept)):
            if term in costly:
                kept[term] = first_made[term]
            first_made.setdefault(term, at)
    return kept


class Kept(NamedTuple):
    """A value that a GPU's thread has for each of its elements, from one pass to a later one."""

    dtype: str
    made: int
    last_used: int

    @property
    def size(self) -> int:
        return dtypes.ITEM_BYTES[self.dtype]


class Holding(NamedTuple):
    kept: dict[Term, Kept]
    sizes: list[int]  # the bytes held for an element, after each pass
    cost: int  # of all the passes
    rereads: bool


class Holder:
    """For a GPU: chooses what to hold in so many bytes for each element."""

    def __init__(self, flow: Flow, real: str) -> None:
        self._flow, self._real, self._roots = flow, real, flow.roots
        self._row = {term for term in flow.terms if not flow.along_row(term)}
        self._loads = [term for term in flow.terms if flow.is_streamed(term)]
        own = dict.fromkeys(self._loads)  # what neither a cache nor a counter gives cheaply
        for term in flow.terms:
            if (is_draw(term) or any(arg in own for arg in term.args)) and term not in self._row:
                own[term] = None
        self._own = [term for term in own if flow.along_lanes(term)]
        self.everything = self._holding(self._own)

    def within(self, soft: float, hard: float) -> Holding:
        """It goes over `soft` to avoid reading an input again, and never over `hard`."""
        if max(self.everything.sizes) <= soft:
            return self.everything
        values = [term for term in self._own if term not in self._loads]
        values = sorted(values, key=lambda term: -_cost(self._flow, term))[:_MOST_TRIED]
        loads = self._loads
        while max((found := self._improved(loads, values, soft)).sizes) > hard:
            held = [term for term in loads if term in found.kept] or loads
            dropped = min(held, key=lambda term: sum(self._is_read(term)))
            loads = [term for term in loads if term is not dropped]
        return found

    def _is_read(self, load: Term) -> list[bool]:
        return [load in self._flow.needed(roots, self._row) for roots in self._roots]

    def _improved(self, loads: list[Term], values: list[Term], room: float) -> Holding:
        """Starts from the inputs as they were read, and adds each value that saves room or work."""

        def rank(holding: Holding) -> tuple[float, int]:
            return sum(max(size - room, 0) for size in holding.sizes), holding.cost

        chosen, best = loads, self._holding(loads)
        for term in values:
            if rank(tried := self._holding([*chosen, term])) < rank(best):
                chosen, best = [*chosen, term], tried
        return best

    def _holding(self, chosen: Collection[Term]) -> Holding:
        flow, wanted = self._flow, set(chosen)
        made: dict[Term, int] = {}
        kept: dict[Term, Kept] = {}
        cost = reads = 0
        for at, roots in enumerate(self._roots):
            for term in flow.needed(roots, self._row | made.keys()):
                if term in made:
                    kept[term] = Kept(self._dtype(term), made[term], at)
                elif term not in self._row:
                    cost, reads = cost + _cost(flow, term), reads + flow.is_streamed(term)
                    if term in wanted:
                        made[term] = at
        changes = [0] * len(self._roots)
        for each in kept.values():
            changes[each.made] += each.size
            changes[each.last_used] -= each.size
        return Holding(kept, list(accumulate(changes)), cost, reads > len(self._loads))

    def _dtype(self, term: Term) -> str:
        if isinstance(term, Access) and isinstance(term.source, Buffer):
            return term.source.dtype
        if (table := read_from(term)) and table.dtype in dtypes.HALVES:
            return table.dtype
        return dtype_for(term.kind, self._real)
