"""A transformed function: traces on first sight of each kind of call, and runs the graph after."""

from __future__ import annotations

import functools
import inspect
import operator
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any, SupportsIndex

from opgen.bridges.pytorch import private
from opgen.caching import cached_property
from opgen.runtime import backends
from opgen.runtime.function import tracing
from opgen.transforms.recent import Recent
from opgen.transforms.recording import Arguments, Body, Recording, outline, record
from opgen.transforms.trace import Trace, one_backend
from opgen.transforms.traces import MISSED, Entry, Tether, Traces

_NOT_PICKLED = ("_tether", "_traces", "_finder", "_torch_operator", "_compiled")
# What pickles of earlier releases hold besides.
_RETIRED = ("_state", "_side_effects", "_warned", "_lifts", "_first_integers", "_parameters")

_of_arguments = Recent(4096)


class Traced(metaclass=private.MethodLike):
    """`body` applies the transform to `function` inside a trace."""

    __wrapped__: Callable[..., Any]
    __qualname__: str
    _frozen = False

    def __init__(
        self,
        function: Callable[..., Any],
        body: Body,
        name: str,
        backend: str | None,
        frozen: bool = False,
        traces: Traces | None = None,
    ) -> None:
        if not callable(function):
            raise TypeError(
                f"opgen.{name} takes a function or an op, not {type(function).__name__}"
            )
        backends.check_name(f"opgen.{name}", backend)
        functools.update_wrapper(self, function, updated=())
        self._body, self._backend = body, backend
        self._frozen = frozen or is_frozen(function)
        self._name = f"{name}({getattr(function, '_name', getattr(function, '__name__', 'f'))})"
        self._traces = traces or Traces(backend, self._frozen)
        self._tether: Tether | None = None

    def __repr__(self) -> str:
        return f"<opgen {self._name}>"

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if private.DYNAMO in sys.modules:
            if sys.modules["torch"].compiler.is_dynamo_compiling():
                return functools.partial(self, instance)  # it knows only methods of functions
            if private.is_inspecting_forward():
                return MethodType(self._as_function(), instance)
        return MethodType(self, instance)

    def _as_function(self) -> Callable[..., Any]:
        return functools.wraps(self, updated=())(lambda *args, **kwargs: self(*args, **kwargs))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update((name, value) for name, value in state.items() if name not in _RETIRED)
        self._traces, self._tether = Traces(self._backend, self._frozen), None

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """As a decorator it has taken its function's name, and so it must go by that name."""
        module, name = self.__module__, vars(self).get("__qualname__", "")
        found: Any = sys.modules.get(module)
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is not self:
            return super().__reduce_ex__(protocol)
        return (self._finder, ()) if module == "__main__" else str(name)

    @cached_property
    def _finder(self) -> Callable[[], Traced]:
        """pickle saves this by name. cloudpickle saves it whole, for a process with no script."""
        twin = object.__new__(type(self))
        twin.__setstate__(self.__getstate__())

        def find() -> Traced:
            return twin

        find.__module__, find.__qualname__ = self.__module__, f"{self.__qualname__}._finder"
        return find

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if private.DYNAMO in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            from opgen.transforms.pytorch.compiled import call_fused

            return call_fused(self, args, kwargs)
        tether = self._tether
        if tether is None or kwargs or tracing.get() or not tether.hold():
            return self._run(args, kwargs)
        result = tether.fast.call(*args, *tether.tail)
        if result is MISSED:
            return self._run(args, kwargs, tether)
        if tether.unused:
            tether.unused = False
            self._traces.reused()
        return result

    def _run(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], tether: Tether | None = None
    ) -> Any:
        backend = self.backend_of(kwargs)
        if isinstance(trace := tracing.get(), Trace):
            trace.use_backend(backend)
            return self._body(trace, args, kwargs)
        call = Arguments(args, kwargs)
        direct = not call.unknown and not kwargs and backend == self._backend
        entry, arguments, tether, _ = self.find(call, False, tether, backend)
        backend = one_backend(backend, entry.backend)
        flat = len(args) == len(call.leaves) and all(map(operator.is_, args, call.leaves))
        if direct and flat and tether and entry.replayable:
            learn = functools.partial(tether.learn, entry, args)
            return entry.rebuild(entry.function.run(arguments, None, backend, learn=learn))
        return entry.rebuild(entry.function.call(arguments, None, backend, None))

    def lookup(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], watch: bool = False
    ) -> tuple[Entry, list[Any]]:
        """The trace for a call, and its Function's arguments.

        With `watch`, a new trace is watched even if that has been in vain so far.
        """
        return self.find(Arguments(args, kwargs), watch)[:2]

    def backend_of(self, kwargs: dict[str, Any]) -> str | None:
        """Takes `backend=` out of a call's keywords, unless it is meant for the function."""
        ours = "backend" in kwargs and "backend" not in self._parameters
        return (ours and kwargs.pop("backend")) or self._backend

    def outline(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        return outline(self._body, self._parameters, args, kwargs)

    @cached_property
    def _parameters(self) -> list[str]:
        try:
            return list(inspect.signature(self.__wrapped__).parameters)
        except (TypeError, ValueError):
            return []

    def _attached(self) -> Tether | None:
        tether = self._tether
        if tether is None or not tether.hold():
            tether = self._tether = self._traces.attach(self.__wrapped__)
        return tether

    def find(
        self, call: Arguments, watch: bool, tether: Tether | None = None, backend: str | None = None
    ) -> tuple[Entry, list[Any], Tether | None, object]:
        """As `lookup`, and the trace's tether, and the function that was watched for it.

        A `tether` that is given has just been found to hold.
        """

        def run(trace: Trace) -> Recording:
            trace.callers_backend = backend or self._backend
            return record(trace, self._body, self._name, self._parameters, call)

        traces, watched = self._traces, self.__wrapped__
        # One object among the arguments, such as `self`, is watched as if it were closed over.
        if len(call.unknown) == 1 and type(call.unknown[0]).__weakrefoffset__ and not self._frozen:
            owner = call.unknown.pop()
            traces = _of_arguments.traces(owner, self._traces, self._backend, False)
            traces.warned, watched = self._traces.warned, MethodType(watched, owner)
            tether = traces.attach(watched)
        else:
            tether = tether or self._attached()
        if tether and (entry := tether.entry(call)):
            traces.reused()
            return entry, entry.arguments(call.leaves, tether.arrays), tether, watched
        entry, arrays, tether = traces.trace(watched, run, call, tether, watch)
        if traces is self._traces:
            self._tether = tether
        return entry, entry.arguments(call.leaves, arrays), tether, watched


def is_frozen(function: object) -> bool:
    """A transform of a frozen function is frozen too."""
    return isinstance(function, Traced) and function._frozen
