"""The range of a traced int, which tells where it cannot wrap and where float32 holds it."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

_TERMS = 2**30  # the most that a sum is taken to have
_MONOTONIC: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "minimum": min,
    "maximum": max,
    "clip": lambda x, low, high: min(max(x, low), high),
    "sign": lambda x: (x > 0) - (x < 0),
}


class Interval(NamedTuple):
    low: int
    high: int

    def within(self, other: Interval) -> bool:
        return other.low <= self.low and self.high <= other.high

    @property
    def reach(self) -> int:
        return max(-self.low, self.high)


SIZES = Interval(0, 2**40)


def of_dtype(dtype: str) -> Interval:
    return Interval(0, 1) if dtype == "bool" else Interval(np.iinfo(dtype).min, np.iinfo(dtype).max)


def image(op: str, args: Sequence[Interval]) -> Interval | None:
    """The range of a result before it wraps. None where nothing is known."""
    first, last = args[0], args[-1]
    if op in _MONOTONIC:
        corners = [_MONOTONIC[op](*corner) for corner in itertools.product(*args)]
        return Interval(min(corners), max(corners))
    natural = all(arg.low >= 0 for arg in args)
    match op:
        case "where" | "concat" | "max" | "min" | "cummax" | "cummin":
            return Interval(min(arg.low for arg in args), max(arg.high for arg in args))
        case "sum" | "cumsum":
            return Interval(min(first.low, 0) * _TERMS, max(first.high, 0) * _TERMS)
        case "reciprocal":
            return Interval(max(min(first.low, 0), -1), 1)
        case "abs":
            return Interval(0, first.reach)
        case "floor_divide":
            return (
                Interval(0, first.high // max(last.low, 1))
                if natural
                else Interval(-first.reach, first.reach)
            )
        case "remainder":
            return Interval(min(last.low + 1, 0), max(last.high - 1, 0))
        case "logical_and" if first.low >= 0 or last.low >= 0:
            return Interval(0, min(arg.high for arg in args if arg.low >= 0))
        case "left_shift" | "right_shift" if 0 <= last.low <= last.high < 64:
            shift = operator.lshift if op == "left_shift" else operator.rshift
            corners = [shift(*corner) for corner in itertools.product(*args)]
            return Interval(min(corners), max(corners))
        case "right_shift":
            return Interval(min(first.low, 0), max(first.high, 0))
        case "logical_or" | "bitwise_xor" if natural:
            return Interval(0, 2 ** max(first.high, last.high).bit_length() - 1)
        case "pow" if last.high <= 64:
            reach = max(first.reach, 1) ** max(last.high, 0)
            return Interval(0 if first.low >= 0 else -reach, reach)
    return None
