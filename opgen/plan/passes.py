"""A kernel's body: its passes over a row, and what each reads, calls, keeps and writes.

Nothing here holds a size, so it serves as the key of the compiled kernel.
"""

from collections.abc import Sequence
from typing import NamedTuple

from opgen.ir.evaluate import Evaluator
from opgen.ir.node import Node, walk
from opgen.plan.invocations import TYPES, Invocation, Invoker, Variable
from opgen.plan.naming import CPP_RESERVED, Namer, cpp_spelling
from opgen.plan.schedule import Kernel
from opgen.plan.terms import Access, Buffer, Reduction, Scalar, StageResult, Store, Term

_WORTH_KEEPING = 8  # in `Primitive.cost`: above it, a row buffer beats computing a value again
# What the templates add to the names of operands, and then of values.
_SUFFIXES = ("_at", "_in", "_out", "_step", "_draws", "_held", "_acc", "_kept", "_result", "_next")
_DRIVER_WORDS = """
    p walk task tile row segment at first last j v s count way spot place begin end scratch stream
    Params Index Walk Tile Spot Pack Total Totals Sum Max Min Draws Argument Half BFloat16
    read write sweep splat gather scatter load store iota prefetch item uniform locate min max
    streaming stream_fence team load_one LANES STRIP transpose pitch
    start ahead prefetch_line small_iota
    run rows segments steps pack share Full lesser i64 u64
"""


class Operand(NamedTuple):
    slot: int  # among the kernel's strides
    name: str  # of the field that holds its address, or its first position
    value: str  # of the variable that holds its element
    role: str  # load, draw, index, store or partial
    type: str  # Real, Int or Bool
    dtype: str
    mode: str  # along the lanes: unit, shared or strided
    per_row: bool  # differs from row to row
    seed: str = ""
    draw: int = 0


class Total(NamedTuple):
    name: str
    type: str
    how: str  # Sum, Max or Min
    term: str


class Pass(NamedTuple):
    reads: tuple[Operand, ...]
    recalls: tuple[Variable, ...]  # kept by an earlier pass
    results: tuple[Variable, ...]  # of earlier passes' reductions
    calls: tuple[Invocation, ...]
    keeps: tuple[Variable, ...]
    totals: tuple[Total, ...]
    writes: tuple[tuple[Operand, str], ...]
    cost: int
    prefetches: tuple[Operand, ...] = ()  # of the next row


class Body(NamedTuple):
    operands: tuple[Operand, ...]
    scalars: tuple[Variable, ...]
    seeds: tuple[str, ...]
    kept: tuple[Variable, ...]
    passes: tuple[Pass, ...]
    per_row: Pass | None  # runs once for each row, after the others


def _suffixless(name: str) -> str:
    name = cpp_spelling(name)
    return name + "_" if name.endswith(_SUFFIXES) else name


class BodyBuilder:
    """Also lists what the body's fields stand for: `accesses`, `scalars` and `seeds`."""

    def __init__(self, kernel: Kernel, evaluate: Evaluator, keeps: bool) -> None:
        self._kernel = kernel
        self._mine = set(kernel.reduces)
        functions = {
            term.stage.name
            for term in self._needed([sink.value for sink in self._sinks()], set())
            if isinstance(term, StageResult)
        }
        self._namer = Namer(CPP_RESERVED | functions | set(_DRIVER_WORDS.split()), _suffixless)
        self._fields = Namer(CPP_RESERVED | {"walk"}, _suffixless)
        self._invoker = Invoker(evaluate, self._namer, self._resolve, self._variable)
        self._names: dict[Term, str] = {}
        self._operands: dict[tuple[Access, bool], Operand] = {}
        self.accesses: list[Access] = []
        self.scalars: dict[Node, Variable] = {}
        self.seeds: dict[Node, str] = {}
        self.body = self._build(keeps)

    def _sinks(self) -> list[Store | Reduction]:
        kernel = self._kernel
        return [*kernel.reduces, *kernel.stores, *kernel.row_stores]

    def _resolve(self, term: Term) -> Term:
        return self._kernel.reads.get(term, term) if isinstance(term, Reduction) else term

    def _needed(self, roots: Sequence[Term], stop: set[Term]) -> list[Term]:
        def args(term: Term) -> list[Term]:
            done = term in stop or isinstance(term, Reduction)
            return [] if done else [self._resolve(arg) for arg in term.args]

        return walk(map(self._resolve, roots), args)

    def _build(self, keeps: bool) -> Body:
        kernel = self._kernel
        level: dict[Term, int] = {}

        def first_pass(value: Term) -> int:
            return max(
                (level[t] + 1 for t in self._needed([value], set()) if t in level), default=0
            )

        for reduce in kernel.reduces:
            level[reduce] = first_pass(reduce.value)
        # Stores wait for the last pass, so that an output may be one of the inputs.
        last = max([*level.values(), *(first_pass(store.value) for store in kernel.stores)])
        reduces = [[r for r in kernel.reduces if level[r] == at] for at in range(last + 1)]
        stores = [kernel.stores if at == last else [] for at in range(last + 1)]
        roots = [
            [r.value for r in each] + [s.value for s in more] for each, more in zip(reduces, stores)
        ]
        made_in = self._choose_kept(roots) if keeps else {}
        passes = tuple(
            self._pass(
                roots[at],
                {term for term, made in made_in.items() if made < at},
                [term for term, made in made_in.items() if made == at],
                reduces[at],
                stores[at],
            )
            for at in range(last + 1)
        )
        passes = _with_prefetches(passes)
        row_values = [store.value for store in kernel.row_stores]
        per_row = self._pass(row_values, set(), [], [], kernel.row_stores) if row_values else None
        kept = tuple(map(self._variable, made_in))
        operands = tuple(self._operands.values())
        scalars, seeds = tuple(self.scalars.values()), tuple(self.seeds.values())
        return Body(operands, scalars, seeds, kept, passes, per_row)

    def _choose_kept(self, roots: Sequence[Sequence[Term]]) -> dict[Term, int]:
        """What later passes read back from a row buffer, with the pass that makes each."""
        first_made: dict[Term, int] = {}
        kept: dict[Term, int] = {}
        for at, wanted in enumerate(roots):
            cost: dict[Term, int] = {}  # of making it again; 0 for what is the same along the row
            for term in self._needed(wanted, set(kept)):
                cost[term] = 1 if term in kept else self._own_cost(term, cost)
            costly = {t for t in cost if t in first_made and cost[t] > _WORTH_KEEPING}
            for term in self._needed(wanted, costly | set(kept)):
                if term in costly:
                    kept[term] = first_made[term]
                first_made.setdefault(term, at)
        return kept

    def _own_cost(self, term: Term, cost: dict[Term, int]) -> int:
        if isinstance(term, StageResult):
            inputs = sum(cost[self._resolve(arg)] for arg in term.args)
            return inputs and inputs + term.cost
        if not isinstance(term, Access) or not any(v in term.strides for v in self._kernel.over):
            return 0
        if not isinstance(term.source, Buffer):
            return 30 if term.source.op == "uniform" else 1
        return 12 if self._mode(term) == "strided" else 1

    def _mode(self, access: Access) -> str:
        lane = self._kernel.lane
        return {1: "unit", 0: "shared"}.get(access.strides.get(lane, lane.size == 1), "strided")

    def _variable(self, term: Term) -> Variable:
        if isinstance(term, Scalar):
            if term.node not in self.scalars:
                name = self._fields(self._namer(term.name))
                self.scalars[term.node] = Variable(name, TYPES[term.kind])
            return self.scalars[term.node]
        if term not in self._names:
            self._names[term] = self._namer(term.name)
        return Variable(self._names[term], TYPES[term.kind])

    def _operand(self, access: Access, store: Store | None = None) -> Operand:
        key = access, store is not None
        if key not in self._operands:
            source, mode, seed, draw = access.source, self._mode(access), "", 0
            if isinstance(source, Buffer):
                role = "load" if not store else "partial" if store.accumulates else "store"
                dtype = source.dtype
            elif source.op == "index":
                reach = sum(step * loop.size for loop, step in access.strides.items())
                role, dtype = "index", "int32" if access.offset + reach < 2**31 else "int64"
            else:
                role, dtype, draw = "draw", "int64", source.param
                if source.args[0] not in self.seeds:
                    self.seeds[source.args[0]] = self._fields("seed")
                seed = self.seeds[source.args[0]]
            value = "" if store else self._variable(access).name
            per_row = any(loop in access.strides for loop in self._kernel.rows)
            self._operands[key] = Operand(
                *(len(self.accesses), self._fields(access.name), value, role, TYPES[access.kind]),
                *(dtype, "unit" if store and mode == "shared" else mode, per_row, seed, draw),
            )
            self.accesses.append(access)
        return self._operands[key]

    def _pass(
        self,
        roots: Sequence[Term],
        recalled: set[Term],
        keeps: Sequence[Term],
        reduces: Sequence[Reduction],
        stores: Sequence[Store],
    ) -> Pass:
        def name(term: Term) -> str:
            return self._variable(self._resolve(term)).name

        terms = self._needed(roots, recalled)
        fresh = [term for term in terms if term not in recalled]
        calls = [term for term in fresh if isinstance(term, StageResult)]
        return Pass(
            tuple(self._operand(term) for term in fresh if isinstance(term, Access)),
            tuple(self._variable(term) for term in terms if term in recalled),
            tuple(self._variable(term) for term in terms if term in self._mine),
            self._invoker.invocations(calls),
            tuple(map(self._variable, keeps)),
            tuple(Total(*self._variable(r), r.how.title(), name(r.value)) for r in reduces),
            tuple((self._operand(store.target, store), name(store.value)) for store in stores),
            sum(call.cost for call in calls),
        )


def _with_prefetches(passes: tuple[Pass, ...]) -> tuple[Pass, ...]:
    """Memory would idle while a row is in cache, so the longest pass asks for the next row."""
    if len(passes) == 1:
        return passes
    reads = dict.fromkeys(op for each in passes for op in each.reads)
    streams = tuple(op for op in reads if (op.role, op.mode, op.per_row) == ("load", "unit", True))
    longest = max(passes[1:], key=lambda each: each.cost)
    return tuple(each._replace(prefetches=streams) if each is longest else each for each in passes)
