"""Builds a kernel's body: what each pass over a row reads, calls, keeps and writes."""

from collections.abc import Collection, Mapping, Sequence

from opgen.ir.evaluate import Evaluator
from opgen.ir.node import Kind, Node
from opgen.ir.shapes import MOST_RANKED
from opgen.ir.sizes import bets, bound_on, is_one, most
from opgen.plan.body import (
    Assignment,
    Body,
    Bounded,
    Fetch,
    Operand,
    Pass,
    Rank,
    Send,
    Statement,
    Step,
    Total,
)
from opgen.plan.flow import Flow
from opgen.plan.invocations import TYPES, Invoker, Variable
from opgen.plan.naming import CPP_RESERVED, Namer, cpp_spelling
from opgen.plan.terms import (
    Access,
    Address,
    Buffer,
    Computed,
    Expression,
    Lookup,
    Ordered,
    Position,
    Ranking,
    Reduction,
    Scalar,
    Scan,
    StageResult,
    Store,
    Term,
    Update,
)

_TYPES = TYPES | {Kind.DTYPE: "DType"}
# What the templates add to the names of operands, and then of values.
_SUFFIXES = (
    *("_at", "_in", "_out", "_step", "_draws", "_held", "_next", "_claim", "_each"),
    *("_couple", "_copy"),
    *("_acc", "_kept", "_result", "_terms", "_new", "_old", "_carry", "_top", "_reach"),
)
_FEWEST_RANKS = 4  # that a kernel has room for, so that one variant serves the smallest k
_FIELD_WORDS = {"walk", "Walk", "Loops", "Argument", "Wrapping", "owners"}
_DRIVER_WORDS = """
    Reach fetch fetch_each fetch_run inside_each send send_each lane l sweep_back Carry Carries
    Linear Previous Top fetch_at send_at Interior interior write_pairs
    p walk task tile row segment at first last j v s count way spot place begin end scratch stream
    Params Index Walk Tile Spot Pack Total Totals Sum Max Min Draws Argument Half BFloat16
    read write sweep splat gather scatter load store iota prefetch item uniform locate min max
    streaming stream_fence team load_one LANES STRIP transpose pitch
    start ahead prefetch_line Claim Couple AlignedRun small_iota band_start band_end BAND vector_at
    run rows segments steps pack share Full lesser i64 u64
    b round Loops Held Lanes RowTotal ColumnTotals RowTeams ColumnTeams teams store_one uint4
    Wrapping Owner owner owned hit hits lowest_lane WARP Scanners store_pairs
"""


def _suffixless(name: str) -> str:
    name = cpp_spelling(name)
    return name + "_" if name.endswith(_SUFFIXES) else name


def _is_constant(term: Term) -> bool:
    return isinstance(term, Expression) and not term.args


class BodyBuilder:
    """Also lists what the body's fields stand for: `accesses`, `scalars`, `seeds` and `numbers`.

    `kept` gives the pass that makes each value that later ones recall. A builder that `hoists`
    takes what several elements share out of the loop over them.
    """

    def __init__(
        self, flow: Flow, evaluate: Evaluator, kept: Mapping[Term, int], hoists: bool = False
    ) -> None:
        self._flow, self._kernel, self._hoists = flow, flow.kernel, hoists
        functions = {term.stage.name for term in flow.terms if isinstance(term, StageResult)}
        self._namer = Namer(CPP_RESERVED | functions | set(_DRIVER_WORDS.split()), _suffixless)
        self._fields = Namer(CPP_RESERVED | _FIELD_WORDS, _suffixless)
        self._invoker = Invoker(evaluate, self._namer, flow.resolve, self.variable)
        self._names: dict[Term, str] = {}
        self._operands: dict[tuple[Access, bool], Operand] = {}
        self._known: set[Term] = set(self._kernel.reduces)  # one for each row, and made already
        self.accesses: list[Access] = []
        self.scalars: dict[Node, Variable] = {}
        self.seeds: dict[Node, str] = {}
        self.numbers: dict[str, int] = {}
        self._number_fields: dict[tuple[str, int], str] = {}
        self._starts: list[Operand] = []  # of the pass that is being built
        self.body = self._build(kept)

    def _build(self, kept: Mapping[Term, int]) -> Body:
        flow, passes = self._flow, []
        for at, roots in enumerate(flow.roots):
            recalled = {term for term, made in kept.items() if made < at}
            prelude = self._prelude(roots, recalled, at == 0)
            keeps = [term for term, made in kept.items() if made == at]
            each = self._pass(roots, recalled, keeps, flow.reduces[at], flow.stores[at], True)
            passes.append(each._replace(prelude=prelude))
        stores = self._kernel.row_stores
        per_row = self._pass([s.value for s in stores], (), (), (), stores) if stores else None
        constants = [t for t in flow.terms if isinstance(t, Expression) and _is_constant(t)]
        return Body(
            tuple(self._operands.values()),
            tuple(self.scalars.values()),
            tuple(map(self._assignment, constants)),
            tuple(self.seeds.values()),
            tuple(map(self.variable, kept)),
            _with_prefetches(tuple(passes)),
            per_row,
            tuple(self.numbers),
            bool(self._kernel.reverse),
        )

    def _prelude(self, roots: Sequence[Term], recalled: set[Term], first: bool) -> Pass | None:
        flow = self._flow
        if not (self._hoists and self._kernel.over):
            return None
        terms = flow.needed(roots, recalled | self._known)
        if first and not self._kernel.columns:  # Nothing should wait for a row's few loads.
            terms += [term for term in flow.terms if isinstance(term, Access)]
        wanted = [
            term
            for term in dict.fromkeys(terms)
            if isinstance(term, Access | Computed)
            and not (flow.along_row(term) or term in self._known or _is_constant(term))
            and (flow.along_lanes(term) or not self._kernel.columns)
        ]
        if not wanted:
            return None
        prelude = self._pass(wanted, (), wanted, (), ())
        self._known.update(wanted)
        return prelude

    def variable(self, term: Term) -> Variable:
        if isinstance(term, Scalar):
            if term.node not in self.scalars:
                name = self._fields(self._namer(term.name))
                self.scalars[term.node] = Variable(name, TYPES[term.kind])
            return self.scalars[term.node]
        if term not in self._names:
            self._names[term] = self._namer(term.name)
        return Variable(self._names[term], _TYPES[term.kind])

    def _operand(self, access: Access, store: Store | None = None) -> Operand:
        key = access, store is not None
        special = "position" if isinstance(access, Position) else ""
        if store and isinstance(store.value, Ordered):
            special = "slots" if isinstance(store.value, Update) else "ranks"
        elif isinstance(access, Address):
            special = "table"
        if key not in self._operands:
            source, mode, seed, draw = access.source, self._flow.mode(access), "", 0
            if isinstance(source, Buffer):
                role = "load" if not store else "partial" if store.accumulates else "store"
                dtype = source.dtype
            elif source.op == "index":
                reach = sum(most(step, 0) * loop.size for loop, step in access.strides.items())
                role, dtype = "index", "int32" if bets(access.offset + reach < 2**31) else "int64"
            else:
                role, dtype, draw = "draw", "int64", source.param
                if source.args[0] not in self.seeds:
                    self.seeds[source.args[0]] = self._fields("seed")
                seed = self.seeds[source.args[0]]
            value = "" if store or special else self.variable(access).name
            is_plain = store and not special
            per_row = any(loop in access.strides for loop in self._kernel.rows)
            self._operands[key] = Operand(
                *(len(self.accesses), self._fields(access.name), value, special or role),
                *(TYPES[access.kind], dtype, "unit" if is_plain and mode == "shared" else mode),
                *(per_row, seed, draw),
            )
            self.accesses.append(access)
        if special:
            self._starts.append(self._operands[key])
        return self._operands[key]

    def _number(self, what: str, value: int) -> str:
        if (what, value) not in self._number_fields:
            self._number_fields[what, value] = field = self._fields(what)
            self.numbers[field] = value
        return self._number_fields[what, value]

    def _places(self, lookup: Lookup) -> tuple[tuple[Bounded, ...], str]:
        """With their mode."""
        flow, places = self._flow, []
        bounds = sorted(lookup.bounds, key=lambda bound: flow.mode(bound.position) != "shared")
        modes = [flow.mode(b.position) if b.position.strides else "shared" for b in bounds]
        for position, by, size, stride in bounds:
            counts = position.strides or position.offset or not by
            moves = by and lookup.address
            places.append(
                Bounded(
                    self._operand(position) if counts else None,
                    self._name(by) if by else "",
                    self._number(f"{lookup.name}_size", size),
                    self._number(f"{lookup.name}_stride", stride) if moves else "",
                )
            )
        if not flow.has_one_index(lookup) or any(mode != "shared" for mode in modes[:-1]):
            return tuple(places), "each"
        if modes[-1] == "shared":
            return tuple(places), "shared"
        address = lookup.address
        in_a_run = not address or (flow.mode(address) == "unit" and is_one(bounds[-1].stride))
        return tuple(places), "sliding" if modes[-1] == "unit" and in_a_run else "each"

    def _fetch(self, lookup: Lookup) -> Fetch:
        table = self._operand(lookup.address) if lookup.address else None
        return Fetch(self.variable(lookup), table, *self._places(lookup))

    def _send(self, store: Store) -> Send | None:
        update = store.value
        if not isinstance(update, Update):
            return None
        slots, (places, mode) = self._operand(store.target, store), self._places(update.slot)
        in_a_run = mode == "shared" and slots.mode == "unit"
        return Send(
            update.how, slots, places, "shared" if in_a_run else "each", self._name(update.value)
        )

    def _rank(self, store: Store) -> Rank | None:
        ranking = store.value
        if not isinstance(ranking, Ranking):
            return None
        return Rank(
            self._operand(store.target, store),
            self.variable(self._flow.resolve(ranking.value)),
            max(1 << (bound_on(ranking.count, MOST_RANKED) - 1).bit_length(), _FEWEST_RANKS),
            self._number(f"{ranking.name}_count", ranking.count),
            self._number(f"{ranking.name}_stride", ranking.stride),
        )

    def _pass(
        self,
        roots: Sequence[Term],
        recalled: Collection[Term],
        keeps: Sequence[Term],
        reduces: Sequence[Reduction],
        stores: Sequence[Store],
        in_packs: bool = False,
    ) -> Pass:
        flow, given = self._flow, {*recalled, *self._known}
        terms = flow.needed(roots, given)
        fresh = [term for term in terms if term not in given and not _is_constant(term)]
        calls = [term for term in fresh if isinstance(term, Computed)]
        hoists = in_packs if self._hoists else flow.hoists_on_cpu
        shared = dict.fromkeys(term for term in calls if hoists and not flow.along_lanes(term))
        plain = [store for store in stores if not isinstance(store.value, Ordered)]
        self._starts = []
        found = Pass(
            tuple(self._operand(term) for term in fresh if isinstance(term, Access)),
            tuple(self.variable(term) for term in terms if term in recalled),
            tuple(self.variable(term) for term in terms if term in self._known),
            self._statements([term for term in calls if term not in shared]),
            tuple(map(self.variable, keeps)),
            tuple(Total(*self.variable(r), r.how.title(), self._name(r.value)) for r in reduces),
            tuple((self._operand(s.target, s), self._name(s.value)) for s in plain),
            sum(call.cost for call in calls),
            shared_calls=self._statements(list(shared)),
            send=next(map(self._send, stores), None),
            rank=next(map(self._rank, stores), None),
        )
        return found._replace(starts=tuple(dict.fromkeys(self._starts)))

    def _name(self, term: Term) -> str:
        return self.variable(self._flow.resolve(term)).name

    def _assignment(self, term: Expression) -> Assignment:
        operands = tuple(map(self._name, term.args))
        return Assignment(self.variable(term), term.op, term.kind, term.param, operands)

    def _statement(self, term: Computed) -> Statement:
        if isinstance(term, Lookup):
            return self._fetch(term)
        if isinstance(term, Scan):
            return Step(self.variable(term), term.how.title(), tuple(map(self._name, term.args)))
        assert isinstance(term, Expression)
        return self._assignment(term)

    def _statements(self, calls: Sequence[Computed]) -> tuple[Statement, ...]:
        """The op's code is called as seldom as the expressions between its values allow."""
        turn: dict[Term, int] = {}  # even for the op's code, and odd for the kernel's own
        for call in calls:
            after = max((turn.get(self._flow.resolve(arg), 0) for arg in call.args), default=0)
            turn[call] = after + (after + (not isinstance(call, StageResult))) % 2
        found: list[Statement] = []
        for number in sorted(set(turn.values())):
            group = [call for call in calls if turn[call] == number]
            found += self._invoker.invocations([t for t in group if isinstance(t, StageResult)])
            found += [self._statement(t) for t in group if not isinstance(t, StageResult)]
        return tuple(found)


def _with_prefetches(passes: tuple[Pass, ...]) -> tuple[Pass, ...]:
    """Memory would idle while a row is in cache, so the longest pass asks for the next band."""
    if len(passes) == 1:
        return passes
    reads = dict.fromkeys(op for each in passes for op in each.reads)
    streams = tuple(op for op in reads if (op.role, op.mode, op.per_row) == ("load", "unit", True))
    longest = max(passes, key=lambda each: each.cost)
    return tuple(each._replace(prefetches=streams) if each is longest else each for each in passes)
