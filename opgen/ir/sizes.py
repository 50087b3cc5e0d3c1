"""How shapes and plans decide on a size, which in an export is known only at run time.

There the planner runs on recorded ints. Any plain test of one becomes a *guard*: the plan serves
only the sizes for which the test comes out the same. That is always safe, but it makes the plan
narrow. The functions here say where less is needed. On plain ints they change nothing.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

choosing = ContextVar("choosing", default=False)


class RunTimeInt:
    """Stands for an int or a bool. It is no int, so that nothing can read it unseen."""

    example: int

    def as_axis(self) -> Any:
        """It as a `Dim`."""
        raise NotImplementedError

    def apply(self, name: str, *operands: Any) -> Any:
        """The function of this module that has the name."""
        raise NotImplementedError


@contextmanager
def heuristic() -> Iterator[None]:
    """The tests inside affect only speed: the plan is right for all sizes, however they come out.

    A number that leaves it must be in range for all sizes too, so use `least` and `most` for that.
    """
    token = choosing.set(True)
    try:
        yield
    finally:
        choosing.reset(token)


def happens(condition: Any) -> bool:
    """Whether to take a shortcut that needs the condition. The long way must never be wrong."""
    if isinstance(condition, RunTimeInt):
        return bool(condition.apply("happens"))
    return bool(condition)


def is_one(size: int) -> bool:
    """Any other axis gets a loop, which may also run just once."""
    return happens(size == 1)


def bets(condition: Any) -> bool:
    """`happens`, but a plan that is to serve all sizes never takes this shortcut."""
    if isinstance(condition, RunTimeInt):
        return bool(condition.apply("bets"))
    return bool(condition)


def bound_on(size: int, highest: int, base: int = 2) -> int:
    """A plain int that the size does not exceed, for a kernel to be compiled with.

    That is the size itself, if it is known; and else a power of `base`, or `highest`.
    """
    return int(size.apply("bound_on", highest, base)) if isinstance(size, RunTimeInt) else size


def example(size: int) -> int:
    """A typical value, for a choice that affects only speed and is not worth a second plan."""
    return size.example if isinstance(size, RunTimeInt) else size


def _either(name: str, first: Any, second: Any) -> Any:
    return (first if isinstance(first, RunTimeInt) else second).apply(name, first, second)


def least(first: int, second: int) -> int:
    """`min`, with no test."""
    known = not isinstance(first, RunTimeInt) and not isinstance(second, RunTimeInt)
    return min(first, second) if known else _either("least", first, second)


def most(first: int, second: int) -> int:
    """`max`, with no test."""
    known = not isinstance(first, RunTimeInt) and not isinstance(second, RunTimeInt)
    return max(first, second) if known else _either("most", first, second)


def clamp(value: int, low: int, high: int) -> int:
    return most(low, least(value, high))


def choose(condition: Any, then: int, otherwise: int) -> int:
    """`then if condition else otherwise`, with no test."""
    if isinstance(condition, RunTimeInt):
        return condition.apply("choose", then, otherwise)  # type: ignore[no-any-return]
    return then if condition else otherwise


def plain(size: int) -> int:
    """The number alone, without the axis that a `Dim` remembers."""
    return +size
