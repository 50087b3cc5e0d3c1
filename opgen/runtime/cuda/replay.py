"""Lets a call that has run on device arrays run again without being bound, checked or planned."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opgen.bridges.device_arrays import library_of
from opgen.caching import Memo
from opgen.runtime.cuda import backend
from opgen.runtime.cuda.gpu_session import GpuSession
from opgen.runtime.request import Request

_SIMPLE = frozenset({float, int, bool, str, tuple, list, type(None)})


class _Known(NamedTuple):
    request: Request  # without its arrays, which it would keep alive
    compiled: backend.Compiled
    words: list[int]  # the values that follow the seeds


class _Call(NamedTuple):
    key: object  # all about the arguments but the arrays' data
    session: GpuSession  # not yet open
    pointers: list[int]


def _identify(arguments: Sequence[Any]) -> _Call | None:
    arrays, key = [], list[object]()
    for value in arguments:
        if type(value) in _SIMPLE:
            key.append(repr(value))  # unlike ==, it tells 0.0 from -0.0 and 1 from True
        elif library_of(value):
            key.append(None)
            arrays.append(value)
        else:
            return None
    if not arrays:
        return None
    session = GpuSession(arrays)
    views = list(map(session.view, arrays))
    key += [(view.shape, view.strides, view.dtype) for view in views]
    return _Call((session.device, *key), session, [view.pointer for view in views])


class Replays:
    """One function's calls without `out=`."""

    def __init__(self) -> None:
        self._known = Memo[_Known]()

    def learn(self, arguments: Sequence[Any], request: Request) -> None:
        found = _identify(arguments)
        if found is None or len(found.pointers) != len(request.arrays):
            return
        key, session, _ = found
        if compiled := backend.find_compiled(request, session):
            words = request.words(compiled.values)[len(request.seeds) :]
            self._known.get(key, lambda: _Known(request._replace(arrays={}), compiled, words))

    def run(
        self, arguments: Sequence[Any], seed: Any, seeds: Callable[[Any, bool], Sequence[int]]
    ) -> list[Any] | None:
        """The results, or None for a call that is new. `seeds` is the function's method."""
        found = _identify(arguments)
        known = found and self._known.peek(found.key)
        if not found or not known:
            return None
        _, session, pointers = found
        request, compiled, words = known
        values = [*seeds(seed, request.specialised.draws), *words]
        with session:
            return backend.launch(request, compiled, session, pointers, (), values)
