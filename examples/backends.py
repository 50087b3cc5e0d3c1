"""Calls elu and dropout3d, forward and backward, on every back end that works here."""

import timeit
from collections.abc import Callable
from typing import Any

import numpy as np

import opgen
from opgen import ops

rng = np.random.default_rng(0)
x, dy = rng.standard_normal((2, 8, 32, 4, 16, 16), np.float32)
_, mask = ops.dropout3d(x, 0.3, seed=7, backend="numpy")

CALLS: dict[str, Callable[[str], Any]] = {
    "elu": lambda backend: ops.elu(x, 0.5, backend=backend),
    "elu_grad": lambda backend: ops.elu_grad(x, dy, 0.5, backend=backend),
    "dropout3d": lambda backend: ops.dropout3d(x, 0.3, seed=7, backend=backend)[0],
    "dropout3d_grad": lambda backend: ops.dropout3d_grad(mask, dy, 0.3, backend=backend),
}


def report(backend: str) -> None:
    for name, call in CALLS.items():
        difference = np.abs(call(backend) - call("numpy")).max()
        seconds = min(timeit.repeat(lambda: call(backend), number=1, repeat=10))  # noqa: B023
        verdict = "agrees" if difference < 1e-5 else "DIFFERS"
        print(f"{backend:<10}{name:<16}{verdict} to {difference:.1e}{seconds * 1e6:>10.0f} us")


print(f"float32 {x.shape}, against the numpy back end; `cuda` times include the copies")
for each in ("numpy", "cpu", "cuda-sim", "cuda"):
    try:
        report(each)
    except opgen.BackendUnavailable as problem:
        print(f"{each:<10}unavailable: {problem}")
