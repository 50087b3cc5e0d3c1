"""`vjp` and `jvp` take the function anew on each call. Its traces last for as long as it does."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from opgen.caching import Memo
from opgen.transforms import guards
from opgen.transforms.traced import Traced, is_frozen
from opgen.transforms.traces import Stock, Tether, Traces
from opgen.transforms.watch import Watch


class _Recent(Traces):
    """Keeps the latest tether too, which saves a search on each call.

    A tether holds what the function closes over, and that may in turn hold the function. So only a
    cycle of its own keeps it alive. The function's death cuts that, or else the garbage collector.
    """

    def __init__(self, owner: object, key: object, backend: str | None, frozen: bool) -> None:
        super().__init__(backend, frozen)
        self._key = key
        self._latest: Callable[[], Tether | None] = lambda: None
        try:
            self._owner: Any = weakref.ref(owner, self._forget)
        except TypeError:  # such as a ufunc
            self._owner = lambda: owner

    def _release(self) -> None:
        if latest := self._latest():
            latest.cycle = None

    def _forget(self, _: object) -> None:
        self._release()
        self._kept = None
        _recent.forget(self._key)

    def _tether(self, kept: Stock, watch: Watch | None) -> Tether:
        self._release()
        tether = super()._tether(kept, watch)
        tether.guards[:] = [guards.weakened(each, self._owner) for each in tether.guards]
        tether.cycle, self._latest = tether, weakref.ref(tether)
        return tether

    def attach(self, function: object) -> Tether | None:
        latest = self._latest()
        if latest and latest.kept is self._kept and latest.hold():
            return latest
        self._release()
        return super().attach(function)


_recent = Memo[_Recent](64)


def reused(
    f: Callable[..., Any], rule: Callable[..., Any], backend: str | None, frozen: bool
) -> Traced:
    owner, method = (f.__self__, f.__func__) if isinstance(f, MethodType) else (f, None)
    frozen = frozen or is_frozen(f)
    key = id(owner), method, rule, backend, frozen
    traces = _recent.get(key, partial(_Recent, owner, key, backend, frozen))
    return Traced(f, partial(rule, f), rule.__name__, backend, frozen, traces)
