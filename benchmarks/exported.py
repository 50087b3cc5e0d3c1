"""An exported C library beside the Python calls of the same ops. It needs CMake."""

from __future__ import annotations

import argparse
import ctypes
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import common
from opgen import ops
from opgen.runtime.compiler import library
from opgen.runtime.cuda.dlpack import DlTensor
from opgen.tools.bench import report
from opgen.tools.bench.cases import random_array
from opgen.tools.bench.timing import Thunk, race

# Each op's inputs beside x, which have its last axis, and its float attributes.
_OPS: dict[str, tuple[tuple[str, ...], tuple[float, ...]]] = {
    "silu": ((), ()),
    "rms_norm": (("weight",), (1e-6,)),
    "softmax": ((), ()),
}
_SHAPES = [
    *((4, 512, 4096), (1, 997, 1031), (8, 32, 1024), (64, 1024, 128), (1, 1, 4_000_037)),
    *((3, 1, 1_000_003), (1009, 1013, 7), (4096, 1024, 1), (500_000, 1, 16)),
]
_REPEATS = 1000  # of a small call, in C
_LOOPS = """
void pointwise(int (*function)(void*, void*, void*), void** arrays, int count) {
  while (count--) function(arrays[0], arrays[2], 0);
}

typedef int Norm(void*, void*, void*, double, void*);
void norm(Norm* function, void** arrays, int count, int kinds) {
  for (int at = 0; count--; at = at + 3 < 3 * kinds ? at + 3 : 0) {
    function(arrays[at], arrays[at + 1], arrays[at + 2], 1e-6, 0);
  }
}
"""


def _built(place: Path, name: str, names: Sequence[str]) -> Path:
    flags = ["--shape", "x=B,T,D", "--shape", "weight=D"]
    for command in (
        [sys.executable, "-m", "opgen", "export", *names, "-o", name, *flags],
        ["cmake", "-S", name, "-B", f"{name}-build"],
        ["cmake", "--build", f"{name}-build", "-j", "2"],
    ):
        subprocess.run(command, cwd=place, check=True, stdout=sys.stderr)
    return place / f"{name}-build" / f"lib{name}.so"


def _tensor(array: np.ndarray[Any, Any]) -> Any:
    shape = (ctypes.c_int64 * array.ndim)(*array.shape)
    return ctypes.pointer(DlTensor(array.ctypes.data, 1, 0, array.ndim, 2, 32, 1, shape, None, 0))


def _large_cases(
    built: ctypes.CDLL, shape: tuple[int, ...]
) -> Iterator[tuple[str, dict[str, Thunk]]]:
    x, row = random_array(shape, "float32"), random_array(shape[-1:], "float32")
    dy = x[::-1].copy()
    for name, (others, numbers) in _OPS.items():
        inputs = [x, *[row] * len(others)]
        for symbol, given, like in (name, inputs, [x]), (f"{name}_grad", [*inputs, dy], inputs):
            out = tuple(map(np.empty_like, like))
            arguments = [*map(_tensor, (*given, *out)), *map(ctypes.c_double, numbers), None]
            ours = partial(built[f"timed_{symbol}"], *arguments)
            theirs = partial(getattr(ops, symbol), *given, out=out if out[1:] else out[0])
            theirs()
            expected = [each.copy() for each in out]
            if ours() or not all(np.allclose(a, b, 1e-3, 1e-3) for a, b in zip(out, expected)):
                raise RuntimeError(f"{symbol} differs between C and Python at {shape}")
            yield symbol, {"c": ours, "python": theirs}


def _small_calls(built: ctypes.CDLL, rounds: int) -> dict[str, float]:
    loops = ctypes.CDLL(str(library([_LOOPS], lambda: _LOOPS, ["-O2"], "c")))
    x, out = random_array((64,), "float32"), np.empty(64, np.float32)

    def arrays(*shapes: tuple[int, ...]) -> Any:
        given = [_tensor(a) for s in shapes for a in (x.reshape(s), x[: s[-1]], out.reshape(s))]
        return (ctypes.POINTER(DlTensor) * len(given))(*given)

    def norm(*shapes: tuple[int, ...]) -> Thunk:
        return partial(loops.norm, built.timed_rms_norm, arrays(*shapes), _REPEATS, len(shapes))

    many = [(b, 64 // d // b, d) for d in (64, 32, 16, 8) for b in (1, 2, 4, 8) if b * d <= 64]
    calls: dict[str, Thunk] = {
        "`np.exp(x)`": partial(np.exp, x),
        "`silu`": partial(loops.pointwise, built.timed_silu, arrays((1, 4, 16)), _REPEATS),
        "`rms_norm` of one row": norm((1, 1, 64)),
        "`rms_norm` of four rows": norm((1, 4, 16)),
        "`rms_norm`, with sizes that the thread has not kept": norm(*many),
    }
    timings = race(calls, rounds)
    return {
        name: each.median / (1 if "np." in name else _REPEATS) for name, each in timings.items()
    }


def measure(options: argparse.Namespace) -> common.Table:
    device, rounds = common.host(options), max(options.rounds, 1)
    with tempfile.TemporaryDirectory() as place:
        size = _built(Path(place), "norm", ["rms_norm"]).stat().st_size
        built = ctypes.CDLL(str(_built(Path(place), "timed", [*_OPS])))
    built.timed_set_num_threads(options.threads)
    ratios: dict[tuple[int, ...], dict[str, float]] = {shape: {} for shape in _SHAPES}
    for shape in _SHAPES:
        for symbol, calls in _large_cases(built, shape):
            timings = race(calls, rounds)
            ratios[shape][symbol] = timings["c"].median / timings["python"].median
    every = [each for found in ratios.values() for each in found.values()]
    rows = [
        [str(shape), *map(report.ratio_text, found.values())] for shape, found in ratios.items()
    ]
    mean = statistics.geometric_mean(every)
    small = _small_calls(built, rounds)
    quick = [
        [name, report.time_text(each), report.ratio_text(each / small["`np.exp(x)`"])]
        for name, each in small.items()
    ]
    parts = [
        "## An exported library\n\nIts time over that of the Python call with `out=`:",
        report.table(["Shape", *(f"`{name}`" for name in ratios[_SHAPES[0]])], rows),
        f"The geometric mean is {mean:.2f}, and the worst {max(every):.2f}.",
        report.table(["Call on 64 elements", "Time", "Over `np.exp`"], quick),
        f"The library of `rms_norm` and its gradient in float32 has {size:,} bytes.",
    ]
    data = {"machine": device.describe(), "small": small, "bytes": size}
    return common.Table(
        "\n\n".join(parts), data | {"ratios": {str(k): v for k, v in ratios.items()}}
    )


if __name__ == "__main__":
    arguments = common.parser(__doc__).parse_args()
    common.publish(arguments, measure(arguments))
