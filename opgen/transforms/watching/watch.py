"""Watches a function while it is traced, to learn what the trace depends on."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np

from opgen.callers import is_users
from opgen.transforms.tracer import Tracer
from opgen.transforms.watching import exact_types, guards, purity
from opgen.transforms.watching.surroundings import Surroundings

_COMPARABLE_BYTES = 64 << 20  # of closed-over arrays, of which a trace keeps copies
_IMPORT = sys.modules["_frozen_importlib"]._find_and_load.__code__
_MOST_AXES = 8  # an int array no longer than this may be an op's `axis`


class History(NamedTuple):
    """What it takes to find a function's surroundings again. It holds none of their values."""

    events: tuple[CodeType | type, ...] = ()  # code that ran, and classes among the arguments
    traced: dict[int, frozenset[str]] = {}  # noqa: RUF012 (by code: what held a tracer on entry)


def _variables_on_entry(code: CodeType) -> set[str]:
    starred = sum(
        bool(code.co_flags & flag) for flag in (inspect.CO_VARARGS, inspect.CO_VARKEYWORDS)
    )
    return set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred])


class _Hook:
    """Tells `enter` of each call, until that says that the code is foreign to the function."""

    def __init__(self, enter: Callable[[FrameType], bool]) -> None:
        self._enter, self.foreign = enter, set[int]()
        self._importing: FrameType | None = None

    def notice(self, frame: FrameType, event: str, _: object) -> Any:
        if self._importing:  # if the function itself imports, its guards will fail
            if frame is self._importing and event == "return":
                self._importing = None
        elif id(frame.f_code) in self.foreign or event != "call":
            return None
        elif frame.f_code is _IMPORT:
            self._importing = frame
        elif self._enter(frame):
            return exact_types.line_hook(frame)
        else:
            self.foreign.add(id(frame.f_code))
        return self.notice if frame is self._importing else None


class Watch:
    """The surroundings of `function` now, as far as the code in `history` reads them.

    It grows while the function is traced under `running`, and is fixed after that.
    """

    def __init__(self, function: object, history: History, classes: Iterable[type] = ()) -> None:
        self._surroundings = found = Surroundings(function)
        self._events = [*history.events, *(each for each in classes if each not in history.events)]
        self._traced = dict(history.traced)
        self._strays: list[CodeType] = []  # called by the function, as a method added to Tensor is
        self._bytes: list[bytes | None] = []  # of each array, from before any code could change it
        self.arrays, self.facts, self.guards = found.arrays, found.facts, found.guards
        self.positions: dict[int, int] = {}  # of the arrays, by id
        self.history = history
        for event in self._events:
            found.enter(event) if isinstance(event, CodeType) else found.add(event)

    @classmethod
    def replayed(cls, function: object, history: History, all_arrays: bool = False) -> Watch:
        watch = cls(function, history)
        watch._settle(all_arrays)
        return watch

    @property
    def unknown(self) -> str | None:
        """Why the function may change although the watch holds."""
        return self._surroundings.unknown

    def hold(self) -> bool:
        return guards.hold(self.guards)

    def reads(self, identity: int, names: Collection[str]) -> bool:
        """Whether it may matter that an object changes: these attributes, or else its contents."""
        reads = [read for read, _ in self.guards if type(read) is partial]
        if names and "cell_contents" not in names:
            absent = (each for read in reads for each in read.args if type(each) is set)
            new = identity in self._surroundings.found and not set(names).isdisjoint(chain(*absent))
            return new or any(type(fact) is str and fact in names for fact in self.facts)
        holders = [each for r in reads for each in (getattr(r.func, "__self__", None), *r.args)]
        return identity in self._surroundings.found or identity in map(id, holders)

    def _note_arrays(self) -> None:
        for array in self.arrays[len(self._bytes) :]:
            self.positions[id(array)] = len(self._bytes)
            small = isinstance(array, np.ndarray) and array.nbytes <= _COMPARABLE_BYTES
            self._bytes.append(np.ndarray.tobytes(array) if small else None)

    def _enter(self, frame: FrameType) -> bool:
        """False for code to which the function has no way."""
        code, found = frame.f_code, self._surroundings
        if id(code) not in found.code:
            self._events.append(code)
            found.enter(code)
            if len(self.arrays) > len(self._bytes):
                self._note_arrays()
            if id(code) not in found.code:
                self._traced[id(code)] = frozenset()  # in case a way to it is found later
                if frame.f_back and id(frame.f_back.f_code) in found.code and is_users(frame):
                    self._strays.append(code)
                return False
        # Last of all: Python writes `f_locals` back, which would undo another thread's work since.
        variables = frame.f_locals.items()
        traced = frozenset(name for name, value in variables if issubclass(type(value), Tracer))
        self._traced[id(code)] = traced & self._traced.get(id(code), traced)
        return True

    @contextmanager
    def running(self) -> Iterator[None]:
        """Shows the surroundings each piece of code before it runs, through a debugger's hook."""
        found, hook = self._surroundings, _Hook(self._enter)
        notice = hook.notice
        hooks = (sys.gettrace, sys.settrace), (sys.getprofile, sys.setprofile)
        free = [(get, put) for get, put in hooks if get() is None][:1]
        self._note_arrays()
        for _, put in free:
            put(notice)
        try:
            yield
        finally:
            intact = [put for get, put in free if get() is notice]
            for put in intact:
                put(None)
        if not intact or not hook.foreign:
            found.unknown = found.unknown or "a debugger keeps opgen from watching it"
        for code in (each for each in self._strays if id(each) not in found.code):
            found.unknown = found.unknown or f"opgen cannot see how it reaches `{code.co_name}`"
        self._settle(all_arrays=False)

    def _settle(self, all_arrays: bool) -> None:
        """Guards the bytes of the arrays that Python may read, or of all but the tensors."""
        found = self._surroundings
        events = (e for e in self._events if not isinstance(e, CodeType) or id(e) in found.code)
        traced = {code: names for code, names in self._traced.items() if code in found.code}
        self.history = History(tuple(events), traced)
        if found.by_identity:
            self.facts.append([*found.found])
        others = [at for at, array in enumerate(self.arrays) if not purity.is_tensor(array)]
        if found.unknown or not others:
            return
        exposed = self._exposed_labels()
        read = [at for at in others if all_arrays or self._is_read(self.arrays[at], exposed)]
        arrays = [self.arrays[at] for at in read]
        if not all(isinstance(each, np.ndarray) and not each.dtype.hasobject for each in arrays):
            found.unknown = "Python may read an array whose elements opgen cannot compare"
        elif not all_arrays and sum(each.nbytes for each in arrays) > _COMPARABLE_BYTES:
            found.unknown = "Python may read the elements of more than 64 MiB of arrays"
        else:
            for at, array in zip(read, arrays):
                before = (self._bytes and self._bytes[at]) or np.ndarray.tobytes(array)
                self.facts.append((at, before))
                found.guards.append(guards.same_bytes(array, before))
        self._bytes = []

    def _exposed_labels(self) -> tuple[set[str], set[str]]:
        """The labels of values that may go elsewhere than into the trace, and of those indexed."""
        found = self._surroundings
        stores = set().union(*(uses.stores for _, uses in found.code.values()))
        exposed, indexed, values = {""}, set[str](), dict[str, list[Any]]()
        for key, labels in found.labels.items():
            value = found.found[key][1]
            for label in labels:
                values.setdefault(label, []).append(value)
            if len(labels) > 1 and issubclass(type(value), purity.CONTAINERS):
                exposed |= labels  # its items go by only one of them

        def takes(label: str, beside_a_tracer: bool) -> bool:
            functions = values.get(label) if label and label not in stores else None
            return bool(functions) and all(
                purity.hands_over(each, beside_a_tracer) for each in functions or ()
            )

        for code, uses in found.code.values():
            traced = set(self._traced.get(id(code), ()))
            plain = _variables_on_entry(code) - traced
            exposed |= {*uses.escaped, *uses.opened}
            exposed.update(uses.computed_with(traced - stores, plain, takes))
            indexed |= uses.indexed
        return exposed, indexed

    def _is_read(self, array: Any, labels: tuple[set[str], set[str]]) -> bool:
        if isinstance(array, np.ndarray):
            axes = array.dtype.kind in "iu" and array.ndim == 1 and array.size <= _MOST_AXES
            if axes or not array.ndim or type(array) is not np.ndarray:
                return True
        exposed, indexed = labels
        for label in self._surroundings.labels[id(array)]:
            containers = {label[: -2 * depth] for depth in range(1, label.count("[]") + 1)}
            if label in indexed or not exposed.isdisjoint({label, *containers}):
                return True
        return False
