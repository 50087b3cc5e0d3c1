"""Bounds for the steps that rounding moves by jumps: a float's bits, and a table's entries."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from opgen.tools.check import precise
from opgen.tools.check.bounds import Arithmetic, Bounds
from opgen.tools.check.precise import Array

_MOST_TRIED = 8  # of the ints in a range; a wider one may give anything
_LOWEST, _HIGHEST = -(2**63), 2**63 - 1


def to_bits(x: Bounds, name: str) -> Bounds:
    """Among numbers of one sign, bits are in the order of sizes. A NaN may have either sign."""
    value, first, last = (precise.to_bits(field, name) for field in x[:3])
    found = Bounds(value, np.minimum(first, last), np.maximum(first, last), np.False_)
    is_given = x.low is x.high is x.value  # so that its zeros have a known sign
    unsure = x.nan | ((x.low <= 0) & (x.high >= 0) & (not is_given))
    return found.spanning(unsure, _LOWEST, _HIGHEST)


def _of_each_int(function: Callable[[Array], Bounds], at: Bounds) -> Bounds:
    found = function(at.value)
    wide = at.high.astype(np.uint64) - at.low.astype(np.uint64) >= _MOST_TRIED
    for step in range(_MOST_TRIED) if np.any(at.low != at.high) else ():
        other = function(np.minimum(at.low + step, at.high))
        low, high = np.fmin(found.low, other.low), np.fmax(found.high, other.high)
        found = Bounds(found.value, low, high, found.nan | other.nan)
    if found.is_real:
        return found.spanning(wide, -np.inf, np.inf, True)
    return found.spanning(wide, _LOWEST, _HIGHEST)


def from_bits(bits: Bounds, name: str, arithmetic: Arithmetic) -> Bounds:
    def number(each: Array) -> Bounds:
        return Bounds.exactly(precise.from_bits(each, name).astype(arithmetic.wide))

    return _of_each_int(number, bits)


def lookup(at: Bounds, entries: Sequence[float], arithmetic: Arithmetic) -> Bounds:
    count = len(entries)
    if isinstance(entries[0], float):
        table = Bounds(*map(np.array, zip(*map(arithmetic.constant, (*entries, np.nan)))))
    else:
        table = Bounds.exactly(np.array([*entries, 0], np.int64))

    def entry(each: Array) -> Bounds:
        position = np.where(each < 0, each + count, each)
        position = np.where((position < 0) | (position >= count), count, position)
        return table.map(lambda field: field[position])

    return _of_each_int(entry, at)
