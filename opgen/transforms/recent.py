"""Traces that belong to an object: a function given to `vjp` or `jvp`, or a method's `self`."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from opgen.caching import Memo
from opgen.transforms.traces import Stock, Tether, Traces
from opgen.transforms.watching import guards
from opgen.transforms.watching.watch import Watch


class _Owned(Traces):
    """Keeps the latest tether too, which saves a search on each call.

    A tether holds what the function closes over, and that may in turn hold the function. So only a
    cycle of its own keeps it alive. The function's death cuts that, or else the garbage collector.
    """

    def __init__(
        self, owner: object, forget: Callable[[], None], backend: str | None, frozen: bool
    ) -> None:
        super().__init__(backend, frozen)
        self._leave = forget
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
        self._leave()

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


class Recent:
    """Traces that each last for as long as some object does."""

    def __init__(self, capacity: int) -> None:
        self._memo = Memo[_Owned](capacity)

    def traces(self, owner: object, key: object, backend: str | None, frozen: bool) -> Traces:
        key = id(owner), key, backend, frozen
        forget = partial(self._memo.forget, key)
        return self._memo.get(key, partial(_Owned, owner, forget, backend, frozen))
