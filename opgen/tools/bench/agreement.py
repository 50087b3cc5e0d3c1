"""Decides whether two contenders compute the same thing, from a sample of their results."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opgen.tools.bench.devices import to_host

Sample = list[tuple[tuple[int, ...], Any]]  # each result's shape, and some of its elements

# Of the results' scale. This is no test of accuracy: a peer rounds after every step.
_TOLERANCES = {"float64": 1e-7, "float32": 2e-3, "float16": 2e-2, "bfloat16": 8e-2}
_TOLERANCES |= {"float8_e4m3fn": 0.15, "float8_e5m2": 0.3}
_SAMPLE = 50_000
_SIGMAS = 8


def flatten(results: Any) -> list[Any]:
    several = isinstance(results, tuple | list)
    return [each for each in (results if several else [results]) if each is not None]


def sample(results: Any) -> Sample:
    found = []
    for each in flatten(results):
        shape = tuple(each.shape)
        # An odd step visits every column of rows whose length is a power of two.
        found.append((shape, to_host(each, math.prod(shape) // _SAMPLE | 1)))
    return found


def _moments(values: Any) -> Any:
    values = np.nan_to_num(values, posinf=0, neginf=0)
    return np.array([values.mean(), np.abs(values).mean(), values.std()])


def difference(theirs: Sample, ours: Sequence[Sample], dtype: str) -> str | None:
    """What is wrong, or None. A peer may leave out trailing results, such as a mask.

    Libraries draw different numbers. For a random op, `ours` holds runs with several seeds, and
    the peer's moments must lie within their scatter.
    """
    tolerance = _TOLERANCES[dtype]
    if not 0 < len(theirs) <= len(ours[0]):
        return f"it gives {len(theirs)} results, not {len(ours[0])}"
    for at, ((shape, values), (wanted, expected)) in enumerate(zip(theirs, ours[0])):
        if shape != wanted:
            return f"result {at} has shape {shape}, not {wanted}"
        if not expected.size:
            continue
        scale = np.abs(expected[np.isfinite(expected)]).mean() if np.isfinite(expected).any() else 0
        if any(not np.array_equal(run[at][1], expected, equal_nan=True) for run in ours):
            moments = np.array([_moments(run[at][1]) for run in ours])
            allowed = _SIGMAS * moments.std(0) + tolerance * scale
            if (np.abs(_moments(values) - moments.mean(0)) > allowed).any():
                return f"result {at} has another distribution"
            continue
        close = np.isclose(values, expected, tolerance, tolerance * scale, equal_nan=True)
        # Rounding may put an element on the other side of a step.
        if (wrong := np.count_nonzero(~close)) > close.size // 500:
            return f"result {at} differs in {wrong} of {close.size} elements"
    return None
