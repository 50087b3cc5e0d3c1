"""A transformed function: traces on first sight of each kind of call, and runs the graph after."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any

import numpy as np

from opgen.caching import Memo, cached_property
from opgen.ir.node import Node
from opgen.runtime import backends
from opgen.runtime.fast_path import FastPath, Trail
from opgen.runtime.function import Function, tracing
from opgen.transforms import trees
from opgen.transforms.diagnostics import Place, give_warnings
from opgen.transforms.recording import Arguments, Body, record
from opgen.transforms.surroundings import Opaque, Path, Surroundings
from opgen.transforms.trace import Feed, Origin, Trace, one_backend

_COMPARABLE_BYTES = 1 << 20  # of closed-over arrays; beyond it, tracing again is the cheaper test
_READS_ELEMENTS = frozenset(
    {"float", "int", "bool", "round", "item", "tolist", "math", "any", "all"}
    | {"nonzero", "flatnonzero", "count_nonzero"}
)

_first_numbers = Memo[list[Any]]()  # by code: a loop may make the same closure anew for each step


@dataclass(eq=False)
class Entry:
    """One trace."""

    function: Function
    feeds: list[Feed]
    backend: str | None
    structure: trees.Structure
    fixed: list[Any]  # for each leaf of the result: itself, or `...` for the graph's next output
    contents: list[tuple[int, bytes]]  # closed-over arrays that Python read while tracing
    lasting: bool = False  # it serves later calls too

    def arguments(self, leaves: Sequence[Any], closed_over: Sequence[Any]) -> list[Any]:
        pools = {Origin.ARGUMENT: leaves, Origin.CLOSED_OVER: closed_over}
        return [pools[source][what] if source in pools else what for source, what in self.feeds]

    @property
    def replayable(self) -> bool:
        """Whether the dispatcher alone can answer later calls, and give the result its form."""
        plain = self.structure in (trees.LEAF, trees.flat_tuple(len(self.fixed)))
        return self.lasting and not self.contents and plain and set(self.fixed) == {...}

    def rebuild(self, results: Sequence[Any]) -> Any:
        outputs = iter(results)
        return self.structure.build(next(outputs) if leaf is ... else leaf for leaf in self.fixed)


class _State:
    """The traces that hold for one binding of the function's surroundings."""

    def __init__(
        self, owner: Traced, surroundings: Surroundings, entries: Memo[dict[Any, Entry]]
    ) -> None:
        self.surroundings, self.entries = surroundings, entries
        self.tail = (*surroundings.arrays, None, owner._backend, None)
        self.fast = FastPath(functools.partial(owner._missed, self))


class Traced(Opaque):
    """`body` applies the transform to `function` inside a trace."""

    __wrapped__: Callable[..., Any]

    def __init__(
        self, function: Callable[..., Any], body: Body, name: str, backend: str | None
    ) -> None:
        if not callable(function):
            raise TypeError(
                f"opgen.{name} takes a function or an op, not {type(function).__name__}"
            )
        backends.check_name(f"opgen.{name}", backend)
        functools.update_wrapper(self, function, updated=())
        self._body, self._backend = body, backend
        self._name = f"{name}({getattr(function, '_name', getattr(function, '__name__', 'f'))})"
        self._side_effects: set[Path] = set()
        self._warned: set[Place] = set()
        self._lifts = False
        self._first_integers: dict[int, list[int]] = {}
        self._state: _State | None = None

    def __repr__(self) -> str:
        return f"<opgen {self._name}>"

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_state": None, "_side_effects": set(), "_warned": set()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = {"_warned": set()} | state

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        state = self._state
        if state is not None and not kwargs and state.surroundings.hold():
            return state.fast.call(*args, *state.tail)
        return self._run(args, kwargs)

    def _missed(self, state: _State, *args: Any) -> Any:
        return self._run(args[: -len(state.tail)], {})

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        backend = self._backend
        if "backend" in kwargs and "backend" not in self._parameters:
            backend = kwargs.pop("backend") or backend
        if isinstance(trace := tracing.get(), Trace):
            trace.use_backend(backend)
            return self._body(trace, args, kwargs)
        state, entry, leaves = self._entry(args, kwargs)
        arguments = entry.arguments(leaves, state.surroundings.arrays)

        def learn(trail: Trail) -> None:
            self._learn(state, entry, (*args, *state.tail), len(args), trail)

        flat = not kwargs and backend == self._backend and all(map(operator.is_, args, leaves))
        backend = one_backend(backend, entry.backend)
        if flat and len(args) == len(leaves) and entry.replayable:
            return entry.rebuild(entry.function.run(arguments, None, backend, learn=learn))
        return entry.rebuild(entry.function.call(arguments, None, backend, None))

    def _learn(
        self, state: _State, entry: Entry, arguments: Sequence[Any], count: int, trail: Trail
    ) -> None:
        positions: dict[Node, int] = {}
        for node, (source, what) in zip(entry.function.graph.parameters, entry.feeds):
            if source is not Origin.CONSTANT:
                positions[node] = what + count * (source is Origin.CLOSED_OVER)
        outputs = 0 if entry.structure == trees.LEAF else range(len(entry.fixed))
        state.fast.learn(arguments, trail, positions, outputs, True)

    def resolve(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Function, list[Any], Callable[[Sequence[Any]], Any]]:
        """For a call: the Function, its arguments, and what makes a result of its outputs."""
        entry, arguments = self.lookup(args, kwargs)
        return entry.function, arguments, entry.rebuild

    def lookup(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Entry, list[Any]]:
        state, entry, leaves = self._entry(args, kwargs)
        return entry, entry.arguments(leaves, state.surroundings.arrays)

    @cached_property
    def _parameters(self) -> list[str]:
        try:
            return list(inspect.signature(self.__wrapped__).parameters)
        except (TypeError, ValueError):
            return []

    def _current_state(self) -> _State:
        state = self._state
        if state is None or not state.surroundings.hold():
            found = Surroundings(self.__wrapped__, self._side_effects)
            same = state is not None and found.facts == state.surroundings.facts
            code, numbers = found.numbers()
            self._lifts |= state is not None and not same
            self._lifts |= _first_numbers.get(code, lambda: numbers) != numbers
            state = self._state = _State(self, found, state.entries if state and same else Memo())
        return state

    def _entry(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[_State, Entry, list[Any]]:
        call = Arguments(args, kwargs)
        leaves = call.leaves
        state = self._current_state()
        by_sizes = state.entries.get(call.key, dict)
        entry = by_sizes.get(None) or (by_sizes.get(call.sizes()) if by_sizes else None)
        arrays = state.surroundings.arrays
        if entry and all(arrays[at].tobytes() == data for at, data in entry.contents):
            return state, entry, leaves

        before = state.surroundings
        integers = [leaf for leaf in leaves if type(leaf) is int]
        first_integers = self._first_integers.setdefault(len(integers), integers)
        self._lifts |= entry is not None or integers != first_integers
        trace = Trace({id(a): at for at, a in enumerate(arrays)}, self._lifts)
        entry = Entry(*record(trace, self._body, self._name, self._parameters, call), [])
        give_warnings(trace.warnings, self._warned)
        sizes = call.sizes() if trace.needs_sizes else None
        read = self._read_in_python(trace, before)
        comparable = all(type(arrays[at]) is np.ndarray for at in read)
        comparable = comparable and sum(arrays[at].nbytes for at in read) <= _COMPARABLE_BYTES
        if call.unknown or trace.fleeting or before.unpredictable or not comparable:
            self._lifts = True  # it is traced anew on every call
            return state, entry, leaves
        if changed := Surroundings(self.__wrapped__, self._side_effects).changed_since(before):
            self._side_effects |= changed
            after = Surroundings(self.__wrapped__, self._side_effects)
            if list(map(id, after.arrays)) != list(map(id, arrays)):
                self._state = None
                return state, entry, leaves
            state = self._state = _State(self, after, state.entries)
        entry.contents, entry.lasting = [(at, arrays[at].tobytes()) for at in read], True
        if len(by_sizes) > 256:
            by_sizes.clear()
        by_sizes[sizes] = entry
        return state, entry, leaves

    def _read_in_python(self, trace: Trace, surroundings: Surroundings) -> list[int]:
        """The closed-over arrays whose elements may have gone into the graph as numbers."""
        inputs = {what for source, what in trace.feeds.values() if source is Origin.CLOSED_OVER}
        suspect = trace.made_scalars or bool(surroundings.names & _READS_ELEMENTS)
        return [at for at in range(len(surroundings.arrays)) if suspect or at not in inputs]
