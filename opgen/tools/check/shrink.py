"""Makes a failing sample as small and as plain as it can be while it still fails."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from opgen.ir.node import Kind
from opgen.tools.check.comparison import Comparison, Judge
from opgen.tools.check.precise import Array
from opgen.tools.check.subject import Subject
from opgen.tools.check.values import Sample
from opgen.tools.samples import Indices, Shapes, Use

_TRIES = 120
_FEW = 8  # elements of an array that are simplified one by one


def _mapped(sample: Sample, change: Callable[[str, Array], Array]) -> Sample:
    def changed(values: dict[str, Any]) -> dict[str, Any]:
        return {n: change(n, x) if isinstance(x, np.ndarray) else x for n, x in values.items()}

    return sample._replace(inputs=changed(sample.inputs), cotangents=changed(sample.cotangents))


def _replaced(sample: Sample, name: str, new: Array) -> Sample:
    return _mapped(sample, lambda other, old: new if other == name else old)


def _arrays(sample: Sample) -> dict[str, Array]:
    return {n: x for n, x in sample.arguments.items() if isinstance(x, np.ndarray)}


def smallest_wrong(sample: Sample, comparison: Comparison) -> tuple[int, ...]:
    """The index of the wrong element whose input is smallest."""
    wrong = np.asarray(comparison.wrong)
    aligned = [x for x in _arrays(sample).values() if x.shape == wrong.shape]
    sizes = np.abs(aligned[0].astype(np.float64)) if aligned else np.zeros(wrong.shape)
    places = np.flatnonzero(wrong)
    flat = places[np.argsort(np.ravel(sizes)[places], kind="stable")[0]]
    return tuple(map(int, np.unravel_index(flat, wrong.shape)))


def _indices(subject: Subject, sample: Sample) -> Indices:
    return subject.sampler.indices(sample.attrs, _shapes(sample))


def _shapes(sample: Sample) -> Shapes:
    return {name: np.shape(x) for name, x in sample.inputs.items() if x is not None}


def _moved(indices: Array, size: int, kept: range) -> Array:
    """Into what is kept of their axis. Those just beyond an end stay as far beyond it."""
    at, lost = indices.astype(np.int64), size - len(kept)
    inside = np.where(at < 0, at % size - kept.start, at - kept.start) % len(kept)
    moved = np.where(at < 0, inside - len(kept), inside)
    moved = np.where(at >= size, at - lost, np.where(at < -size, at + lost, moved))
    is_near = (at >= -2 * size) & (at <= 2 * size)
    return np.where(is_near, moved, at).astype(indices.dtype)


def _cut(
    sample: Sample, uses: Mapping[str, Use], size: int, start: int, stop: int, halves: bool
) -> Sample:
    """Keeps a part of each axis of this size, and with `halves` of each half as long."""

    def cut(name: str, x: Array) -> Array:
        parts = {size: slice(start, stop)}
        if halves and size > 2:
            parts[size // 2] = slice(start // 2, start // 2 + (stop - start) // 2)
        x = x[(..., *(parts.get(length, slice(None)) for length in x.shape))]
        follows = name in uses and size in uses[name].sizes
        return _moved(x, size, range(size)[start:stop]) if follows else x

    return _mapped(sample, cut)


def _smaller(subject: Subject, sample: Sample, comparison: Comparison) -> Iterator[Sample]:
    if sample.layout != "contiguous":
        yield sample._replace(layout="contiguous")
    shape, index = np.shape(comparison.wrong), smallest_wrong(sample, comparison)
    if any(size > 1 for size in shape):

        def element(_: str, x: Array) -> Array:
            tail = index[len(index) - x.ndim :] if x.ndim <= len(index) else ()
            return x[
                (..., *(slice(at, at + 1) if n > at else slice(1) for at, n in zip(tail, x.shape)))
            ]

        yield _mapped(sample, element)
    sizes = {size for x in _arrays(sample).values() for size in x.shape if size > 1}
    uses = _indices(subject, sample).uses
    for size in sorted(sizes, reverse=True):
        at = index[shape.index(size)] if size in shape else 0
        spans = [(at, at + 1), (at - at % 2, at - at % 2 + 2), (0, size // 2), (size // 2, size)]
        for start, stop in dict.fromkeys([*spans, (0, size - 1)] if size < 8 else spans):
            if min(stop, size) - start < size:
                yield _cut(sample, uses, size, start, stop, halves=False)
                if size % 2 == 0 and size // 2 in sizes and stop - start > 1:
                    yield _cut(sample, uses, size, start, stop, halves=True)


def _plainer(x: Array, is_cotangent: bool) -> Iterator[Array]:
    values = x.astype(np.float64)
    if is_cotangent:
        yield np.ones_like(values)
    elif x.size == 1:
        yield from (np.full_like(values, plain) for plain in (1, -1))
    for digits in (1, 2, 3) if x.size <= _FEW else ():
        yield np.reshape([float(f"{value:.{digits}g}") for value in values.flat], x.shape)


def shrink(
    subject: Subject, judge: Judge, sample: Sample, comparison: Comparison
) -> tuple[Sample, Comparison]:
    if comparison.problem:
        return sample, comparison
    tries, virtues = _TRIES, _virtues(subject, sample)

    def failure(trial: Sample) -> Comparison | None:
        nonlocal tries
        if tries <= 0 or not _is_valid(subject, trial) or not virtues <= _virtues(subject, trial):
            return None
        tries -= 1
        alike = (c for c in judge(trial) if c.key == comparison.key and c.failed)
        return next((each for each in alike if not each.problem), None)

    while True:
        trials = ((trial, failure(trial)) for trial in _smaller(subject, sample, comparison))
        better = next(((trial, found) for trial, found in trials if found), None)
        if better is None:
            break
        sample, comparison = better
    for name, x in _arrays(sample).items():
        for plain in _plainer(x, name in sample.cotangents) if x.dtype.kind not in "iub" else ():
            trial = _replaced(sample, name, plain.astype(x.dtype))
            if found := failure(trial):
                sample, comparison = trial, found
                break
    return sample, comparison


def _virtues(subject: Subject, sample: Sample) -> set[str]:
    """A smaller sample keeps these, or it might fail for a reason of its own."""
    indices = _indices(subject, sample)
    held = {"inside": indices.are_inside, "unique": indices.are_unique}
    return {name for name, holds in held.items() if holds(sample.inputs)}


def _is_valid(subject: Subject, sample: Sample) -> bool:
    found = subject.sampler.output_shapes(sample.attrs, _shapes(sample))
    if found is None:
        return False
    outputs = subject.operation.forward.outputs
    floats = [shape for shape, out in zip(found, outputs) if out.value.kind is Kind.REAL]
    return all(x.shape == shape for x, shape in zip(sample.cotangents.values(), floats))
