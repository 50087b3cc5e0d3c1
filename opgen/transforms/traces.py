"""The traces of one function: which of them still hold, and whether a new one is worth watching."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from opgen.caching import Memo
from opgen.ir.node import Node
from opgen.runtime.fast_path import FastPath, Trail
from opgen.runtime.function import Function
from opgen.transforms import trees
from opgen.transforms.diagnostics import SourceLine, give_warnings
from opgen.transforms.recording import Arguments, Recording, torch_settings
from opgen.transforms.trace import Feed, Origin, Pin, Trace, is_array
from opgen.transforms.watching import guards, purity
from opgen.transforms.watching.watch import History, Watch

MISSED = object()  # what a tether's fast path gives for a call that it has not learnt

_MOST_ENTRIES = 256
# Watching a trace costs more than the trace. After this many that no call has reused, only one in
# as many is watched. One that was out of date by the next call counts for several.
_PATIENCE, _IN_VAIN = 32, 4


@dataclass
class _Kin:
    """The functions that share their code, as when a loop makes the same closure for each step."""

    first: tuple[History, list[Any]] | None = None  # how to find the first one's numbers, and those
    unused: int = 0  # how many in a row were traced, and never called again


_kin = Memo[_Kin]()


@dataclass(eq=False)
class Entry:
    """One trace."""

    function: Function
    feeds: list[Feed]
    backend: str | None
    structure: trees.Structure
    fixed: list[Any]  # for each leaf of the result: itself, or `...` for the graph's next output
    contiguous: bool
    fleeting: str | None = None  # why it serves no later call
    pins: tuple[Pin, ...] = ()  # what it has read of the arguments

    def arguments(self, leaves: Sequence[Any], closed_over: Sequence[Any]) -> list[Any]:
        pools = {Origin.ARGUMENT: leaves, Origin.CLOSED_OVER: closed_over}
        return [pools[source][what] if source in pools else what for source, what in self.feeds]

    @property
    def replayable(self) -> bool:
        """Whether the dispatcher alone can answer later calls, and give the result its form."""
        if any(axis is None for _, axis in self.pins):  # its keys leave out the values of floats
            return False
        plain = self.structure in (trees.LEAF, trees.flat_tuple(len(self.fixed)))
        return not (self.fleeting or self.contiguous) and plain and set(self.fixed) == {...}

    @property
    def has_constant_arrays(self) -> bool:
        return any(source is Origin.CONSTANT and is_array(what) for source, what in self.feeds)

    def replay(self, count: int, *args: Any) -> Any:
        """Answers a call of a tether's fast path, which has `count` arguments before the tail."""
        arguments, backend = self.arguments(args, args[count:]), args[-2] or self.backend
        found = self.function.entry.call(*arguments, None, backend, None)
        return found if self.structure == trees.LEAF or type(found) is tuple else (found,)

    def rebuild(self, results: Sequence[Any]) -> Any:
        outputs = (each.contiguous() for each in results) if self.contiguous else iter(results)
        return self.structure.build(next(outputs) if leaf is ... else leaf for leaf in self.fixed)


class Stock(NamedTuple):
    """Traces, and what they assume. It is replaced and never changed, so threads may share it."""

    # By the call's key, then by what the trace has pinned, then by the values of those pins.
    entries: dict[Hashable, dict[tuple[Pin, ...], dict[Hashable, Entry]]]
    history: History | None  # None for a frozen function
    facts: list[Any]  # for a frozen function, its arrays

    def adding(self, call: Arguments, entry: Entry) -> Stock:
        pins = entry.pins
        count = sum(len(each) for by_pins in self.entries.values() for each in by_pins.values())
        entries = self.entries if count < _MOST_ENTRIES else {}
        by_pins = entries.get(call.key, {})
        by_values = by_pins.get(pins, {}) | {call.values(pins): entry}
        return self._replace(entries=entries | {call.key: by_pins | {pins: by_values}})


class Tether:
    """Traces, tied to the objects that the function reaches at present."""

    def __init__(self, kept: Stock, watch: Watch | None, backend: str | None) -> None:
        self.kept = kept
        self.guards = watch.guards if watch else []
        self.hold = partial(guards.hold, self.guards)
        self.arrays = watch.arrays if watch else kept.facts
        self.tail = (*self.arrays, None, backend, None)
        self.fast = FastPath(lambda *_: MISSED, settings=torch_settings)
        self.unused = True  # its fast path has answered no call yet
        self.cycle: Tether | None = None  # see `recent.py`

    def entry(self, call: Arguments) -> Entry | None:
        for pins, entries in () if call.unknown else self.kept.entries.get(call.key, {}).items():
            if entry := entries.get(call.values(pins)):
                return entry
        return None

    def learn(self, entry: Entry, args: Sequence[Any], trail: Trail | Callable[..., Any]) -> None:
        if not isinstance(trail, Trail) or (trail.request.lender and entry.has_constant_arrays):
            # The trace's function has its own routes and detours, and takes other arguments.
            return self.fast.remember((*args, *self.tail), partial(entry.replay, len(args)))
        positions: dict[Node, int] = {}
        for node, (source, what) in zip(entry.function.graph.parameters, entry.feeds):
            if source is not Origin.CONSTANT:
                positions[node] = what + len(args) * (source is Origin.CLOSED_OVER)
        outputs = 0 if entry.structure == trees.LEAF else range(len(entry.fixed))
        self.fast.learn((*args, *self.tail), trail, positions, outputs, True)


def _classes(call: Arguments) -> list[type]:
    """Those that the arguments bring in, with attributes and methods that may change."""
    others = (leaf for leaf in call.leaves if not is_array(leaf) and not purity.is_op(leaf))
    found = [leaf if isinstance(leaf, type) else type(leaf) for leaf in others]
    structures = [call.structure]
    for each in structures:
        structures += each.parts
    found += [each.kind for each in structures if each.kind]
    return [kind for kind in found if not purity.is_pure(kind)]


def _code_of(function: Any) -> object:
    function = inspect.unwrap(function)
    function = getattr(function, "func", function) if type(function) is partial else function
    function = function.__func__ if inspect.ismethod(function) else function
    return function.__code__ if inspect.isfunction(function) else type(function)


def _numbers(watch: Watch) -> list[Any]:
    return [fact for fact in watch.facts if type(fact) is tuple and fact[:1] in ((int,), (float,))]


def _freeze(entry: Entry, found: Sequence[Any], earlier: Sequence[Any]) -> list[Any]:
    """Makes a trace last, by numbering all its arrays after the `earlier` ones."""
    arrays = list(earlier)
    for at, (source, what) in enumerate(entry.feeds):
        if source is Origin.CLOSED_OVER or (source is Origin.CONSTANT and is_array(what)):
            arrays.append(found[what] if source is Origin.CLOSED_OVER else what)
            entry.feeds[at] = Feed(Origin.CLOSED_OVER, len(arrays) - 1)
    return arrays


class Traces:
    """Unless the function is `frozen`, this keeps neither it nor what it closes over alive."""

    def __init__(self, backend: str | None, frozen: bool) -> None:
        self._backend, self._frozen = backend, frozen
        self._kept: Stock | None = None
        self.warned: set[SourceLine] = set()
        self._lifts = False  # see `Trace`; it is set once a number may have changed
        self._first_integers: dict[int, list[int]] = {}
        self._wasted = 0
        self._kin: _Kin | None = None

    def reused(self) -> None:
        self._wasted = 0
        if self._kin:
            self._kin.unused = 0

    def _waste(self, amount: int) -> None:
        self._wasted += amount if self._wasted < _PATIENCE else 1

    def _tether(self, kept: Stock, watch: Watch | None) -> Tether:
        return Tether(kept, watch, self._backend)

    def attach(self, function: object) -> Tether | None:
        """None if no trace holds for what `function` reaches now."""
        kept = self._kept
        if kept is None or kept.history is None:
            return kept and self._tether(kept, None)
        watch = Watch.replayed(function, kept.history)
        if not watch.unknown and watch.facts == kept.facts:
            return self._tether(kept, watch)
        self._kept, self._lifts = None, True
        self._waste(_IN_VAIN - 1)
        return None

    def _is_worth_watching(self, function: object) -> bool:
        if self._kin is None:
            self._kin = kin = _kin.get(_code_of(function), _Kin)
            kin.unused += 1
            if kin.unused * _IN_VAIN > _PATIENCE:
                self._lifts = True
                return False
            if kin.first:
                self._lifts |= _numbers(Watch.replayed(function, kin.first[0])) != kin.first[1]
        return self._wasted < _PATIENCE or not self._wasted % _PATIENCE

    def trace(
        self,
        function: object,
        record: Callable[[Trace], Recording],
        call: Arguments,
        tether: Tether | None,
        insist: bool,
    ) -> tuple[Entry, Sequence[Any], Tether | None]:
        """A new trace, the closed-over arrays that it numbers, and what succeeds `tether`."""
        integers = [leaf for leaf in call.leaves if type(leaf) is int]
        self._lifts |= self._first_integers.setdefault(len(integers), integers) != integers
        self._lifts |= bool(tether and call.key in tether.kept.entries)  # a pin has changed
        worthwhile = self._is_worth_watching(function)
        if call.unknown or not (worthwhile or insist or self._frozen):
            entry = self._record(record, call, None)
            if call.unknown:
                entry.fleeting = f"it takes an object of type {type(call.unknown[0]).__name__}"
            else:
                entry.fleeting = "what it reads keeps changing"
                self._waste(1)
            self._lifts = True
            return entry, (), tether

        kept = tether.kept if tether else Stock({}, None, [])
        watch = Watch(function, kept.history or History(), _classes(call))
        entry = self._record(record, call, watch)
        if self._kin and not self._kin.first:
            self._kin.first = watch.history, _numbers(watch)
        if self._frozen:
            arrays = _freeze(entry, watch.arrays, kept.facts)
            if entry.fleeting:
                return entry, arrays, tether
            kept = Stock(kept.entries, None, arrays)
        elif watch.unknown or not watch.hold() or (tether and not tether.hold()):
            self._waste(_IN_VAIN)
            entry.fleeting = watch.unknown or "a value that it reads changes while it runs"
            self._kept, self._lifts = None, True
            return entry, watch.arrays, None
        else:
            arrays, kept = watch.arrays, Stock(kept.entries, watch.history, watch.facts)
        self._waste(_IN_VAIN if entry.fleeting else 1)
        self._lifts |= bool(entry.fleeting)
        if not entry.fleeting:
            kept = kept.adding(call, entry)
        self._kept = kept
        return entry, arrays, self._tether(kept, None if self._frozen else watch)

    def _record(
        self, record: Callable[[Trace], Recording], call: Arguments, watch: Watch | None
    ) -> Entry:
        trace = Trace(watch.positions if watch else {}, self._lifts)
        with watch.running() if watch else nullcontext():
            entry = Entry(*record(trace), trace.fleeting)
        made = (what for source, what in entry.feeds if source is Origin.CONSTANT)
        # Autograd goes through a tensor's history only once, so such a tensor cannot be frozen.
        if not self._frozen or any(getattr(each, "grad_fn", None) for each in made):
            entry.fleeting = entry.fleeting or trace.unwatched
        give_warnings(trace.warnings, self.warned)
        entry.pins = tuple(sorted(trace.pins, key=repr))
        trace.start(faithful=True)  # it is part of a cycle, and would keep its arrays alive
        return entry
