"""Remembering values, with no lock that a fork could leave held."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class cached_property(Generic[T]):
    """`functools.cached_property` without the lock that all its instances share before Python 3.12.

    Threads that race may each compute the value, but all get the one that was stored first.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self._name, self.__doc__ = compute, compute.__name__, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        found: Any = self
        if instance is not None:
            found = instance.__dict__.setdefault(self._name, self._compute(instance))
        value: T = found
        return value


class Memo(Generic[T]):
    """A cache that forgets its oldest entries, so that ever new shapes don't fill the memory."""

    def __init__(self, capacity: int = 256) -> None:
        self._capacity, self._entries = capacity, dict[object, T]()

    def get(self, key: object, make: Callable[[], T]) -> T:
        found = self._entries.get(key)
        if found is None:
            found = self._entries[key] = make()
            if len(self._entries) > self._capacity:
                for old in list(self._entries)[: self._capacity // 4]:
                    self._entries.pop(old, None)
        return found

    def forget(self, key: object) -> None:
        self._entries.pop(key, None)
