"""Which of a kernel's passes over a row needs which of its terms."""

from collections.abc import Collection, Sequence

from opgen.ir.node import walk
from opgen.ir.sizes import is_one
from opgen.plan.schedule import Kernel
from opgen.plan.terms import (
    Access,
    Computed,
    Lookup,
    Ordered,
    Reduction,
    Scan,
    StageResult,
    Store,
    Term,
    Update,
    Var,
    read_from,
)


class Flow:
    """Each reduction is in the first pass that can compute it, or a later one that saves work.

    Stores wait for the last pass, so that an output may be one of the inputs. They may go `early`
    where each input is read only once: then they wait just for the last of those reads. A partial
    sum is never an input: with `early` or `early_sums`, it does not wait at all.
    """

    def __init__(self, kernel: Kernel, early: bool = False, early_sums: bool = False) -> None:
        self.kernel = kernel
        passing: list[Store | Reduction] = [*kernel.reduces, *kernel.stores]
        self.terms = self.needed([sink.value for sink in (*passing, *kernel.row_stores)])
        self._loops: dict[Term, frozenset[Var]] = {}
        for term in self.terms:
            self._loops[term] = self._find_loops(term)

        needs = {sink.value: self.needed([sink.value]) for sink in passing}
        level: dict[Term, int] = {}

        def first_pass(value: Term) -> int:
            return max((level[t] + 1 for t in needs[value] if t in level), default=0)

        for reduce in kernel.reduces:
            level[reduce] = first_pass(reduce.value)
        soonest = {store: first_pass(store.value) for store in kernel.stores}
        passes = range(max([*level.values(), *soonest.values()]) + 1)
        level |= self._postponed(level, soonest, needs)
        self.reduces = [[r for r in kernel.reduces if level[r] == at] for at in passes]
        self.stores = [[s for s in kernel.stores if soonest[s] == at] for at in passes]
        floor = self._last_new_read() if early else passes[-1]
        prompt = early or early_sums
        wait = {s: at if prompt and s.accumulates else max(at, floor) for s, at in soonest.items()}
        self.stores = [[s for s in kernel.stores if wait[s] == at] for at in passes]

    @property
    def roots(self) -> list[list[Term]]:
        """For each pass, the values that it reduces or stores."""
        return [
            [*(reduce.value for reduce in reduces), *(store.value for store in stores)]
            for reduces, stores in zip(self.reduces, self.stores)
        ]

    @property
    def looks_up(self) -> bool:
        return any(isinstance(term, Lookup | Update) for term in self.terms)

    @property
    def hoists_on_cpu(self) -> bool:
        """Whether what the lanes share comes before a run, because no compiler would move it."""
        large = any(isinstance(term, StageResult) and term.stage.is_large for term in self.terms)
        return large or self.looks_up

    def resolve(self, term: Term) -> Term:
        """The term that this kernel has in its place."""
        return self.kernel.reads.get(term, term)

    def needed(self, roots: Sequence[Term], given: Collection[Term] = ()) -> list[Term]:
        """The roots and all that they are computed from, down to `given`, arguments first."""

        def args(term: Term) -> list[Term]:
            done = term in given or isinstance(term, Reduction)
            return [] if done else [self.resolve(arg) for arg in term.args]

        return walk(map(self.resolve, roots), args)

    def along_row(self, term: Term) -> bool:
        """Whether it differs between the elements that are reduced together."""
        return not self._loops[term].isdisjoint(self.kernel.over)

    def along_lanes(self, term: Term) -> bool:
        return self.kernel.lane in self._loops[term]

    def has_one_index(self, lookup: Lookup) -> bool:
        """Whether all the lanes share what moves it."""
        return not any(self.along_lanes(self.resolve(by)) for by in lookup.args)

    def is_streamed(self, term: Term) -> bool:
        """Whether it is a load of which no two elements of the kernel share a value."""
        return bool(read_from(term)) and self._loops[term].issuperset(self.kernel.space)

    def loops(self, term: Term) -> frozenset[Var]:
        """Those along which it differs."""
        return self._loops[term]

    def mode(self, access: Access) -> str:
        """How it runs along the lanes."""
        lane = self.kernel.lane
        if lane not in access.strides:
            return "unit" if is_one(lane.size) else "shared"
        return "unit" if is_one(access.strides[lane]) else "strided"

    def _find_loops(self, term: Term) -> frozenset[Var]:
        if isinstance(term, Access):
            unit = [self.kernel.lane] if self.mode(term) == "unit" else []
            return frozenset([*term.strides, *unit])
        if isinstance(term, Reduction):
            return frozenset(self.kernel.rows)
        if isinstance(term, Scan | Ordered):
            return frozenset([*self.kernel.space, self.kernel.lane])
        operands = (self._loops[self.resolve(arg)] for arg in term.args)
        return frozenset[Var]().union(*operands, *map(self._find_loops, term.accesses))

    def _postponed(
        self, level: dict[Term, int], soonest: dict[Store, int], needs: dict[Term, list[Term]]
    ) -> dict[Term, int]:
        """Later passes for the reductions that can wait, where their terms are computed anyway."""
        last = max(level.values(), default=0)
        if not last or any(isinstance(term, Scan) for term in self.terms):
            return {}
        wanted: list[set[Term]] = [set() for _ in range(last + 2)]
        for reduce in self.kernel.reduces:
            wanted[level[reduce]].update(needs[reduce.value])
        for store, at in soonest.items():
            wanted[at].update(needs[store.value])
        found: dict[Term, int] = {}
        for reduce in self.kernel.reduces:
            work = [term for term in needs[reduce.value][:-1] if self.along_row(term)]
            if any(isinstance(term, Computed) for term in work):
                for at in range(level[reduce] + 1, last + 1):
                    if reduce in wanted[at]:
                        break
                    if wanted[at].issuperset(work):
                        found[reduce] = at
                        break
        return found

    def _last_new_read(self) -> int:
        first: dict[Term, int] = {}
        for at, roots in enumerate(self.roots):
            for term in filter(self.is_streamed, self.needed(roots)):
                first.setdefault(term, at)
        return max(first.values(), default=0)
