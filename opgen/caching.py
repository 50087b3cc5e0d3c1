"""`functools.cached_property` without its lock.

Before Python 3.12, all instances share that lock, and a child forked while another thread holds it
waits for ever.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class cached_property(Generic[T]):
    """Threads that race may each compute the value, but all get the one that was stored first."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self._name, self.__doc__ = compute, compute.__name__, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        found: Any = self
        if instance is not None:
            found = instance.__dict__.setdefault(self._name, self._compute(instance))
        value: T = found
        return value
