"""Bounds for running sums, running maxima and recurrences.

A kernel may go step by step, or combine neighbouring runs of steps in any tree. The bounds allow
for both, and so they widen along the axis. Every field of an argument has its full shape.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from opgen.ir.index_maps import Scanned
from opgen.tools.check.bounds import Arithmetic, Bounds
from opgen.tools.check.precise import Array

_LONG, _THIN = 256, 16


def scanned(arithmetic: Arithmetic, scan: Scanned, args: Sequence[Bounds]) -> Bounds:
    order = slice(None, None, -1 if scan.reverse else 1)
    args = [arg.map(lambda field: np.moveaxis(field, scan.axis, 0)[order]) for arg in args]
    if not args[-1].value.size:
        found = args[-1]
    elif scan.how == "max":
        found = args[0].map(np.maximum.accumulate)
    elif scan.how == "sum":
        found = _running_sum(arithmetic, args[-1])
    else:
        found = _recurrence(arithmetic, *args)
    return found.map(lambda field: np.moveaxis(field[order], 0, scan.axis))


def leads(x: Bounds, axis: int) -> Array:
    """Where an element is sure to equal the running maximum."""
    low, high, nan = (np.moveaxis(field, axis, 0) for field in x[1:])
    found = ~_onwards(nan)
    found[1:] &= low[1:] >= np.maximum.accumulate(high)[:-1]
    return np.moveaxis(found, 0, axis)


def _onwards(mask: Array) -> Array:
    return np.logical_or.accumulate(mask)


def _running_sum(arithmetic: Arithmetic, terms: Bounds) -> Bounds:
    """The sum of any run is the difference of two results, which bounds what a step rounds off."""
    total = partial(np.cumsum, axis=0)
    steps = np.arange(len(terms.value)).reshape(-1, *[1] * (terms.value.ndim - 1))
    low, high = (total(np.where(np.isfinite(end), end, 0)) for end in (terms.low, terms.high))
    largest = np.maximum.accumulate(np.maximum(-low, high))
    return arithmetic.add_up(terms, total, steps * arithmetic.epsilon, largest)


def _steps(a: Array, b: Array) -> Array:
    """The recurrence along axis 0. A long, thin one goes by doubling, to spare a slow loop."""
    h = np.array(b)
    if len(h) <= _LONG or h[0].size > _THIN:
        for t in range(1, len(h)):
            h[t] += a[t] * h[t - 1]
        return h
    a = np.array(a)
    for span in (2**level for level in range((len(h) - 1).bit_length())):
        h[span:] += a[span:] * h[:-span]
        a[span:] = a[span:] * a[:-span]
    return h


def _recurrence(arithmetic: Arithmetic, a: Bounds, b: Bounds) -> Bounds:
    a = a.map(lambda field: np.concatenate([np.zeros_like(field[:1]), field[1:]]))  # never read
    found = Bounds.exactly(_steps(a.value, b.value))
    if not found.is_real:
        return found.unknown(_onwards((a.low != a.high) | (b.low != b.high)))
    epsilon = arithmetic.wide(arithmetic.epsilon)
    gain, term = (np.fmax(-each.low, each.high) * (1 + epsilon) for each in (a, b))
    gain_error, term_error = (np.fmax(x.high - x.value, x.value - x.low) for x in (a, b))
    size = _steps(gain, term)  # of all that goes into a result, were there no cancellation
    before = np.concatenate([np.zeros_like(size[:1]), size[:-1]])
    underflow = (1 + np.maximum.accumulate(before)) * (gain * before > 0) * arithmetic.smallest
    added = (gain_error + epsilon * gain) * before + term_error + epsilon * size + underflow
    error = _steps(gain, added)
    # The product of a run of factors may overflow, even where no result does.
    logs = np.cumsum(np.log(np.maximum(gain, arithmetic.smallest)), 0)
    product_overflows = logs - np.minimum.accumulate(logs) > np.log(arithmetic.largest) - 1
    lost = ~(size + error <= arithmetic.largest) | product_overflows | a.nan | b.nan
    found = found.widened(error).unknown(_onwards(lost))
    return found.spanning(_onwards(np.isnan(a.low) | np.isnan(b.low)), np.nan, np.nan, True)
