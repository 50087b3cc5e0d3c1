"""What a repeated call on GPUArrays costs the host, and which of opgen's Python it runs.

It needs PyCUDA, and a GPU or the stand-in driver. No kernel's time is in it.

    python tests/cuda/standin.py python -m benchmarks.launch
"""

from __future__ import annotations

import argparse
import itertools
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np

import opgen
from benchmarks import common
from opgen import ops
from opgen.tools.bench import report
from opgen.tools.bench.timing import summarise, wall_clock

_CALLS = 200  # in a round: too few to fill the driver's queue


def python_files(call: Callable[[], Any]) -> list[str]:
    """Those of opgen's files that one call runs, but for the generated function."""
    package, seen = Path(opgen.__file__).parent, set[Path]()

    def note(frame: FrameType, event: str, _: object) -> None:
        seen.add(Path(frame.f_code.co_filename))

    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(None)
    return sorted(path.name for path in seen if path.is_relative_to(package))


def measure(options: argparse.Namespace) -> common.Table:
    import pycuda.autoprimaryctx
    from pycuda import gpuarray

    x, y, m, v = (gpuarray.to_gpu(np.ones((4, 16), np.float32)) for _ in range(4))
    steps = itertools.count(1)
    calls: dict[str, Callable[[], Any]] = {
        "`ops.elu(x, out=y)`": lambda: ops.elu(x, out=y),
        "`ops.elu(x)`": lambda: ops.elu(x),
        "`ops.adamw(..., out=...)`, one `step`": lambda: ops.adamw(y, x, m, v, 1, out=(y, m, v)),
        "The same, new `step`": lambda: ops.adamw(y, x, m, v, next(steps), out=(y, m, v)),
    }
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _, (name, call) in itertools.product(range(options.rounds + 1), calls.items()):
        samples[name].append(wall_clock(call, _CALLS) / _CALLS)
        pycuda.autoprimaryctx.context.synchronize()
    timings = {name: summarise(times[1:] or times) for name, times in samples.items()}
    rows = [
        [name, report.timing_text(timings[name]), ", ".join(python_files(call))]
        for name, call in calls.items()
    ]
    table = report.table(["Call", "Host time", "Python that runs"], rows)
    machine = pycuda.autoprimaryctx.device.name()
    data = {"machine": machine, "timings": {name: t._asdict() for name, t in timings.items()}}
    return common.Table(f"## Launches on {machine}\n\n{table}", data)


if __name__ == "__main__":
    arguments = common.parser(__doc__).parse_args()
    common.publish(arguments, measure(arguments))
