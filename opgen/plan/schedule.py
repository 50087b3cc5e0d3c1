"""Groups reductions and stores into the fewest kernels, with no full-size temporary.

A kernel runs over one space of loops and reduces along some of them, `over`. It can take:

- any chain of reductions along `over`, and the pointwise work between and after them;
- scans in one direction along `over`, if that is one loop;
- a sum along other loops, as one partial sum per block of rows, which a later kernel finishes.

A scatter or a ranking has a kernel of its own, in which one task goes along all of `over`.

Where a few long rows would leave the machine idle, `over` is cut into chunks. Its reductions then
give partial results too, and what uses them moves to later kernels. On a GPU, a sum that depends on
them stays where it can be merged from moments of the chunks.
"""

from collections.abc import Collection, Sequence
from functools import partial

from opgen.ir.evaluate import Evaluator
from opgen.ir.node import Kind, walk
from opgen.ir.sizes import example, heuristic
from opgen.plan.expressions import ExpressionPool
from opgen.plan.layout import arrange
from opgen.plan.machines import Machine, Work
from opgen.plan.moments import Moments
from opgen.plan.polynomials import Expander, Refused
from opgen.plan.terms import (
    Access,
    Cut,
    Lookup,
    Ordered,
    Ranking,
    Reduction,
    Scan,
    Store,
    Term,
    Var,
    ceil_div,
    cut,
    own_terms,
    scans_in,
    temporary,
    volume,
)

Sink = Store | Reduction

_MOST_REDUCTIONS = 32  # in a kernel, whose time to compile grows as their square
_SCATTERED_LANES = 8  # A scatter folds no vector, so rows this short keep their own lanes.


class Kernel:
    def __init__(self, space: Sequence[Var]) -> None:
        self.space = list(space)  # slowest first
        self.lane = space[-1] if space else Var(1)
        self.over: list[Var] = []
        self.reverse: bool | None = None  # the direction of its scans along `over`, if it has any
        self.closed = False  # it has one ordered store, and takes nothing else
        self.chunks: Cut | None = None  # of one loop of `over`
        self.blocks: Cut | None = None  # of the rows that a partial sum gathers
        self.reduces: list[Reduction] = []
        self.stores: list[Store] = []  # at every element
        self.row_stores: list[Store] = []  # once for each row
        self.needs: dict[Kernel, None] = {}
        self.reads: dict[Term, Term] = {}  # how it gets reductions, and what else others compute

    @property
    def columns(self) -> bool:
        """Whether each lane of a vector has a reduction of its own."""
        return bool(self.over) and self.lane not in self.over

    @property
    def rows(self) -> list[Var]:
        return [loop for loop in self.space if loop not in self.over]


@heuristic()
def _longest(loops: Sequence[Var]) -> Var:
    return max(loops, key=lambda loop: loop.size)


@heuristic()
def _has_few_lanes(kernel: Kernel) -> bool:
    return bool(kernel.lane.size < _SCATTERED_LANES)


class Scheduler:
    def __init__(
        self,
        stores: Sequence[Store],
        terms: Sequence[Term],
        machine: Machine,
        real: str,
        evaluate: Evaluator,
    ) -> None:
        self._machine, self._real, self._build = machine, real, ExpressionPool(evaluate)
        self._stores = stores
        self._kernels: list[Kernel] = []
        self._home: dict[Sink, Kernel] = {}
        self._replaced: dict[Reduction, Reduction] = {}
        self._finishing: set[Reduction] = set()
        self._exported: dict[Reduction, Access] = {}
        self._parts: dict[tuple[Kernel, str, Term], Reduction] = {}  # reductions of one chunk
        self._partials: dict[Term, Access] = {}  # where the chunks leave a value
        self._writers: dict[object, list[Store]] = {}
        self._accesses = [access for term in terms for access in term.accesses]
        self._reduces = [term for term in terms if isinstance(term, Reduction)]
        self._scans = any(isinstance(term, Scan) for term in terms)
        for store in stores:
            self._record(store)
        sinks: list[Sink] = [*stores, *self._reduces]
        self._chained = {
            source
            for sink in sinks
            for source in self._sources(sink.value)
            if isinstance(source, Reduction) and set(source.space) == set(sink.space)
        }

    def run(self) -> list[Kernel]:
        """The kernels, in launch order."""
        for store in sorted(self._stores, key=lambda store: -example(volume(store.space))):
            stack: list[Sink] = [store]
            while stack:
                sink = self._final(stack[-1])
                if sink in self._home:
                    stack.pop()
                elif waiting := [s for s in self._needs(sink) if self._final(s) not in self._home]:
                    stack += reversed(waiting)
                else:
                    self._place(sink)
        for kernel in self._kernels:
            if kernel.space and not (kernel.over or kernel.row_stores or kernel.closed):
                kernel.lane = self._machine.lane(kernel.space, ())
        return walk(self._kernels, lambda kernel: kernel.needs)

    def _record(self, store: Store) -> None:
        self._writers.setdefault(store.target.source, []).append(store)
        self._accesses.append(store.target)

    def _final(self, sink: Sink) -> Sink:
        while isinstance(sink, Reduction) and sink in self._replaced:
            sink = self._replaced[sink]
        return sink

    def _sources(self, value: Term) -> list[Sink]:
        """The reductions and stores whose results it reads."""
        found: list[Sink] = []
        for term in own_terms([value]):
            if isinstance(term, Reduction):
                found.append(term)
            for access in term.accesses:
                found += self._writers.get(access.source, ())
        return found

    def _needs(self, sink: Sink) -> list[Sink]:
        return [*self._sources(sink.value), *(sink.after if isinstance(sink, Store) else ())]

    def _place(self, sink: Sink) -> None:
        sources = self._needs(sink)
        finals = [self._final(source) for source in sources]
        homes = [self._home[final] for final in finals]
        # A kernel cannot read what it stores, nor wait for a kernel that waits for it.
        barred = {home for home, final in zip(homes, finals) if isinstance(final, Store)}
        barred.update(walk([need for home in homes for need in home.needs], lambda k: k.needs))
        for kernel in dict.fromkeys([*reversed(homes), *reversed(self._kernels)]):
            if kernel not in barred and self._join(kernel, sink):
                break
        else:
            if isinstance(sink, Reduction) and self._merge(sink, barred):
                return
            kernel = Kernel(arrange(sink.space, self._accesses))
            self._kernels.append(kernel)
            if not self._join(kernel, sink):
                assert isinstance(sink, Reduction)
                self._reduce_over(kernel, sink.over, sink)
                self._join(kernel, sink)
        self._link(kernel, sources)

    def _link(self, kernel: Kernel, sources: Sequence[Sink]) -> None:
        for source in sources:
            home = self._home[final := self._final(source)]
            if home is not kernel:
                kernel.needs[home] = None
            if isinstance(source, Reduction) and isinstance(final, Reduction):
                kernel.reads[source] = final if home is kernel else self._export(final, home)

    def _export(self, reduce: Reduction, home: Kernel) -> Access:
        if reduce not in self._exported:
            target = temporary(reduce.name, reduce.kind, self._real, home.rows)
            home.row_stores.append(Store(target, reduce, home.rows))
            self._accesses.append(target)
            self._exported[reduce] = target
        return self._exported[reduce]

    def _join(self, kernel: Kernel, sink: Sink) -> bool:
        space = set(sink.space)
        if kernel.closed or not self._take_order(kernel, sink):
            return False
        if isinstance(sink, Reduction):
            return space == set(kernel.space) and self._join_reduce(kernel, sink)
        per_row = set(kernel.rows) if kernel.over else set(kernel.space) - {kernel.lane}
        if space == set(kernel.space):
            kernel.stores.append(sink)
        elif space == per_row and not kernel.chunks:
            kernel.row_stores.append(sink)
        else:
            return False
        self._home[sink] = kernel
        return True

    def _take_order(self, kernel: Kernel, sink: Sink) -> bool:
        """Has the kernel go along its rows in the order that the sink needs, if it can."""
        value, scans = sink.value, scans_in(sink.value) if self._scans else []
        if not scans and not isinstance(value, Ordered):
            return True
        if set(sink.space) != set(kernel.space) or kernel.chunks:
            return False
        if isinstance(value, Ordered):
            if kernel.stores or kernel.row_stores or kernel.reduces:
                return False
            over, kernel.closed = value.over, True
        else:
            over, reverse = [scans[0].loop], scans[0].reverse
            fits = kernel.over == over or not (kernel.over or kernel.row_stores)
            if not fits or kernel.reverse not in (None, reverse):
                return False
            kernel.reverse = reverse
        if over and not kernel.over:
            kernel.over = [loop for loop in kernel.space if loop in over]
            if isinstance(value, Ranking):
                kernel.lane = over[0]
            elif scans or _has_few_lanes(kernel):
                kernel.lane = self._machine.lane(kernel.space, kernel.over)
        return True

    def _join_reduce(self, kernel: Kernel, reduce: Reduction) -> bool:
        if len(kernel.reduces) >= _MOST_REDUCTIONS:
            return False
        if not kernel.over:
            if kernel.row_stores:
                return False
            self._reduce_over(kernel, self._shared_axes(kernel, reduce), reduce)
        mine, others = set(reduce.over), [loop for loop in reduce.over if loop not in kernel.over]
        if mine == set(kernel.over):
            self._chain(kernel, reduce)
        elif reduce in self._chained:
            return False
        elif mine >= set(kernel.over):
            inner = Reduction(reduce.how, reduce.value, reduce.name, kernel.over, kernel.rows)
            self._chain(kernel, inner)
            self._replaced[reduce] = Reduction(reduce.how, inner, reduce.name, others, reduce.kept)
        elif others and reduce.how == "sum" and reduce.kind is Kind.REAL and not kernel.columns:
            rows = _longest(others[::-1])
            kernel.blocks = kernel.blocks or self._machine.blocks(rows, self._work(kernel))
            if not kernel.blocks or kernel.blocks.loop not in mine:
                return False
            self._accumulate(kernel, reduce, kernel.blocks)
        else:
            return False
        return True

    def _shared_axes(self, kernel: Kernel, reduce: Reduction) -> list[Var]:
        """The loops to reduce over that let most other reductions of this space join in."""
        if reduce in self._chained:
            return reduce.over
        others = [
            other
            for other in self._reduces
            if set(other.space) == set(kernel.space) and self._final(other) not in self._home
        ]
        for other in others:
            if other in self._chained:
                return other.over
        sets = [set(other.over) for other in (reduce, *others)]
        shared = set.intersection(*([each for each in sets if kernel.lane in each] or sets))
        return [loop for loop in kernel.space if loop in shared] or reduce.over

    def _reduce_over(self, kernel: Kernel, over: Sequence[Var], first: Reduction) -> None:
        kernel.over = [loop for loop in kernel.space if loop in over]
        kernel.lane = self._machine.lane(kernel.space, kernel.over)
        length, columns = volume(over), kernel.lane.size if kernel.columns else 0
        roles = first in self._chained, first in self._finishing
        chunk = self._machine.chunk(Work(volume(kernel.rows), length, columns, *roles))
        kernel.chunks = None
        with heuristic():
            if chunk >= length:
                return
            loop = _longest(kernel.over)
            step = ceil_div(chunk, length // loop.size)
            step = ceil_div(step, 64) * 64 if loop is kernel.lane else step
            if (step < loop.size) & ((len(over) > 1) | (step > 1)):
                kernel.chunks = cut(loop, step)

    def _work(self, kernel: Kernel) -> Work:
        """Its rows, of which each chunk is one."""
        pieces = kernel.chunks.counter.size if kernel.chunks else 1
        return Work(volume(kernel.rows) * pieces, ceil_div(volume(kernel.over), pieces))

    def _chain(self, kernel: Kernel, reduce: Reduction) -> None:
        if kernel.chunks:
            part = self._part(kernel, reduce.how, reduce.value, reduce.name)
            self._finish(reduce, self._partial(kernel, part), [kernel.chunks.counter])
        else:
            kernel.reduces.append(reduce)
            self._home[reduce] = kernel

    def _finish(self, reduce: Reduction, value: Term, over: Sequence[Var]) -> None:
        """Turns `reduce` into the reduction of its partial results."""
        self._replaced[reduce] = Reduction(reduce.how, value, reduce.name, over, reduce.kept)
        self._finishing.add(self._replaced[reduce])

    def _accumulate(self, kernel: Kernel, reduce: Reduction, by: Cut) -> None:
        """Has `kernel` write a sum for each block of rows."""
        loops = [by.counter if loop is by.loop else loop for loop in kernel.space]
        target = temporary(f"{reduce.name}_partial", reduce.kind, self._real, loops)
        store = Store(target, reduce.value, kernel.space, accumulates=True)
        kernel.stores.append(store)
        self._record(store)
        self._home[store] = kernel
        self._finish(reduce, target, [loop for loop in loops if loop not in reduce.kept])

    def _part(self, kernel: Kernel, how: str, value: Term, name: str) -> Reduction:
        """Reduces one chunk. It becomes the kernel's only when a partial result needs it."""
        part = Reduction(how, value, name, kernel.over, kernel.rows)
        return self._parts.setdefault((kernel, how, value), part)

    def _partial(self, kernel: Kernel, value: Term) -> Access:
        """Has `kernel` write a value for each chunk."""
        if value not in self._partials:
            assert kernel.chunks
            loop, _, counter, _ = kernel.chunks
            loops = [each for each in kernel.space if each in kernel.rows or each is loop]
            loops[loops.index(loop)] = counter
            target = temporary(f"{value.name}_partial", value.kind, self._real, loops)
            store = Store(target, value, kernel.rows)
            parts = {part for (home, _, _), part in self._parts.items() if home is kernel}

            def own(term: Term) -> list[Term]:
                return [each for each in self._sources(term) if each in parts]

            for part in walk(own(value), lambda part: own(part.args[0])):
                if isinstance(part, Reduction) and part not in self._home:
                    kernel.reduces.append(part)
                    self._home[part] = kernel
                    self._link(kernel, self._sources(part.value))
            kernel.row_stores.append(store)
            self._record(store)
            self._home[store], self._partials[value] = kernel, target
        return self._partials[value]

    def _merge(self, reduce: Reduction, awaited: Collection[Kernel]) -> bool:
        """Finds a sum from moments, in the last of the chunked kernels that it waits for."""
        alike = [
            kernel
            for kernel in self._kernels
            if kernel in awaited and kernel.chunks
            if set(kernel.space) == set(reduce.space) and set(kernel.over) <= set(reduce.over)
        ]
        if not (
            self._machine.MOMENTS and alike and (reduce.how, reduce.kind) == ("sum", Kind.REAL)
        ):
            return False
        if any(isinstance(t, Lookup | Scan) for t in walk([reduce.value], lambda each: each.args)):
            return False
        kernel = alike[-1]
        assert kernel.chunks

        def is_pending(term: Term) -> bool:
            homes = [self._home[self._final(source)] for source in self._sources(term)]
            return kernel in walk(homes, lambda home: home.needs)

        def is_varying(term: Term) -> bool:
            loops = term.kept if isinstance(term, Reduction) else getattr(term, "strides", ())
            return any(loop in kernel.over for loop in loops)

        expander = Expander(self._build, is_pending, is_varying)
        local, export = partial(self._part, kernel), partial(self._partial, kernel)
        try:
            value = Moments(self._build, expander, self._real, local, export).merged(reduce.value)
        except Refused:
            return False
        rows = [loop for loop in kernel.rows if loop in reduce.over]
        self._finish(reduce, value, [*rows, kernel.chunks.counter])
        return True
