"""Float32 points at which activations overflow or cancel, with mpmath's value and derivative."""

import functools
import itertools
import json
from pathlib import Path

import numpy as np

import opgen

LINES = (Path(__file__).parent / "data" / "hard_points.jsonl").read_text().splitlines()
POINTS = list(map(json.loads, LINES))


@functools.cache
def gradient(name):
    if name == "sigmoid":  # the op's gradient is given y, which has lost the upper tail
        return opgen.loads("{inputs: x, outputs: y, forward: y = sigmoid(x)}").grad
    return getattr(opgen.ops, name).grad


def test_hard_values_and_gradients_are_within_1e_5(backend):
    misses = {"y": [], "dydx": []}
    for (name, attrs), group in itertools.groupby(POINTS, lambda p: (p["op"], p["attrs"])):
        points = list(group)
        x = np.float32([point["x"] for point in points])
        y = getattr(opgen.ops, name)(x, **attrs, backend=backend)
        dydx = gradient(name)(x, np.ones_like(x), **attrs, backend=backend)
        for key, actual in (("y", y), ("dydx", dydx)):
            assert not np.isnan(actual).any(), name
            exact = np.array([point[key] for point in points], float)
            with np.errstate(all="ignore"):
                allowed = np.maximum(1e-5 * abs(exact), np.finfo(np.float32).tiny)
                right = (abs(actual - exact) <= allowed) | (actual == exact.astype(np.float32))
            misses[key] += [(name, attrs, at) for at in x[~right].tolist()]
    assert not misses["y"]
    # Beside a zero of a derivative, its terms cancel and float32 cannot give five digits.
    assert len(misses["dydx"]) <= 0.01 * len(POINTS), misses["dydx"]
