"""Bounds for the ops that look up, send and rank elements, with none of the back ends' code.

A position that is computed from floats may itself be in doubt, as near a tie. Every field of an
argument has its full shape.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from opgen.tools.check.bounds import Arithmetic, Bounds
from opgen.tools.check.precise import Array


def looked_up(source: Bounds, at: Bounds, axis: int, relative: bool) -> Bounds:
    """`source` at the positions `at`, or so far back if those are `relative`; else 0."""
    size, rank = source.value.shape[axis], max(source.value.ndim, at.value.ndim)
    places = np.clip(at.value, -size - 1, size + 1)
    if relative:
        places = np.arange(size).reshape(-1, *[1] * ~axis) - places
    places = np.array(np.where((places >= 0) & (places < size), places, size), ndmin=rank)

    def with_zero(field: Array) -> Array:
        ends = [(0, each == axis) for each in range(-rank, 0)]
        return np.pad(np.array(field, ndmin=rank), np.array(ends, int))

    padded = source.map(with_zero)
    found = padded.map(lambda field: np.take_along_axis(field, places, axis))
    low, high = np.fmin.reduce(padded.low, axis), np.fmax.reduce(padded.high, axis)
    anywhere = (np.expand_dims(each, axis) for each in (low, high, np.any(padded.nan, axis)))
    return found.spanning(np.broadcast_to(at.low != at.high, found.value.shape), *anywhere)


def sent(
    arithmetic: Arithmetic, base: Bounds, at: Bounds, updates: Bounds, axis: int, how: str
) -> Bounds:
    """`base` with the updates added, or put. Where several are put, any of them may land."""
    shape, size = base.value.shape, base.value.shape[axis]
    if not base.value.size:
        return base
    slots = np.arange(base.value.size).reshape(shape)
    firsts, stride = np.take(slots, [0], axis), math.prod(shape[axis:][1:])
    lines, places, in_doubt, *fields = np.broadcast_arrays(
        firsts, at.value, at.low != at.high, *updates
    )
    inside = (places >= 0) & (places < size)
    targets = lines[inside] + stride * places[inside]
    arriving = Bounds(*(field[inside] for field in fields))
    counts = np.bincount(targets, minlength=slots.size).reshape(shape)

    def combined(how: Any, start: Array, more: Array) -> Array:
        flat = start.flatten()
        how.at(flat, targets, more)
        return flat.reshape(shape)

    def total(terms: Array) -> Array:
        terms = terms.astype(np.int64) if terms.dtype == bool else terms
        return combined(np.add, terms[: slots.size], terms[slots.size :])

    def landed(field: Array, more: Array) -> Array:
        flat = field.flatten()
        flat[targets] = more
        return flat.reshape(shape)

    if how == "add":  # one after another, so that the error may grow with each
        terms = Bounds(*(np.concatenate([a.ravel(), b]) for a, b in zip(base, arriving)))
        found = arithmetic.add_up(terms, total, counts * arithmetic.epsilon)
    else:
        value, *last = map(landed, base, arriving)
        found = Bounds(value, *map(combined, (np.fmin, np.fmax, np.logical_or), last, arriving[1:]))
    return found.unknown(np.broadcast_to(np.isin(firsts, lines[in_doubt]), shape))


def _standings(values: Array, is_nan: Array, positions: Array) -> Array:
    """Each element's place on the last axis: NaN first, then the largest, then the earliest."""
    falling = np.where(is_nan, 0, -values) if values.dtype.kind == "f" else ~values
    return np.argsort(np.lexsort((positions, falling, ~is_nan)))


def ranked(source: Bounds, axis: int, count: int) -> Bounds:
    """The positions of the largest elements. One is certain if no rounding can change the order."""
    value, low, high, nan = (np.moveaxis(field, axis, -1) for field in source)
    positions = np.broadcast_to(np.arange(value.shape[-1]), value.shape)
    order = np.argsort(_standings(value, value != value, positions))
    ends = (np.concatenate(pair, -1) for pair in ((high, low), (nan, low != low), [positions] * 2))
    best, worst = (np.take_along_axis(n, order, -1) for n in np.split(_standings(*ends), 2, -1))
    chasing = np.minimum.accumulate(best[..., ::-1], -1)[..., ::-1]
    overtaken = np.maximum.accumulate(worst, -1)[..., :-1] > chasing[..., 1:]
    overtaken = np.pad(overtaken, [(0, 0)] * (value.ndim - 1) + [(1, 1)])
    in_doubt = overtaken[..., :-1] | overtaken[..., 1:]
    found = Bounds.exactly(order).spanning(in_doubt, 0, value.shape[-1] - 1).broadcast(order.shape)
    return found.map(lambda field: np.moveaxis(field[..., :count], -1, axis))
