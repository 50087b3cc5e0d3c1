"""layer_norm's peak extra memory, against the size of its outputs, and its time. Linux only."""

from __future__ import annotations

import argparse
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import opgen
from benchmarks import common, workloads
from opgen import ops
from opgen.tools.bench import agreement, report
from opgen.tools.bench.cases import DIRECTIONS, random_array
from opgen.tools.bench.timing import Thunk, race


def _status(field: str) -> int:
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024


def _one(elements: int, direction: str, threads: int, rounds: int) -> dict[str, Any]:
    """Runs in a fresh process, where no memory that was freed before can hide a temporary."""
    opgen.set_num_threads(threads)
    rows, length = workloads.matrix(elements)

    def filled(stream: int) -> Any:
        return np.resize(random_array((min(rows, 1024), length), "float32", stream), (rows, length))

    arrays = [filled(0), *(random_array([length], "float32", stream) for stream in (1, 2))]
    if direction == "forward":
        call = partial(ops.layer_norm, *arrays)
    else:
        call = partial(ops.layer_norm_grad, *arrays, filled(3))
    return {"elements": rows * length, "direction": direction, **peak_and_time(call, rounds)}


def peak_and_time(call: Thunk, rounds: int) -> dict[str, Any]:
    call()  # compiles, and starts the threads
    opgen.release_memory()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak to the present size
    before = _status("VmRSS")
    results = agreement.flatten(call())
    peak, outputs = _status("VmHWM") - before, sum(each.nbytes for each in results)
    del results
    seconds = race({"opgen": call}, max(rounds, 1))["opgen"].median
    return {"peak_bytes": peak, "output_bytes": outputs, "seconds": seconds}


def measure(options: argparse.Namespace) -> common.Table:
    machine, data = common.host(options).describe(), []
    for direction in DIRECTIONS:
        for size in options.sizes:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                job = fresh.submit(_one, size, direction, options.threads, options.rounds)
                data.append(job.result())
    rows = [
        [
            *(each["direction"], report.size_text(each["elements"])),
            *(f"{each[key] / 2**20:.1f} MiB" for key in ("output_bytes", "peak_bytes")),
            report.ratio_text(each["peak_bytes"] / each["output_bytes"]),
            *(report.time_text(each["seconds"]), f"{each['seconds'] / each['elements'] * 1e9:.2f}"),
        ]
        for each in data
    ]
    header = ["layer_norm", "Elements", "Outputs", "Peak extra memory", "Peak / outputs", "Time"]
    table = report.table([*header, "ns per element"], rows)
    return common.Table(f"## Memory\n\n{table}", {"machine": machine, "rows": data})


def parser() -> argparse.ArgumentParser:
    return common.parser(__doc__, "16M,160M")


if __name__ == "__main__":
    arguments = parser().parse_args()
    common.publish(arguments, measure(arguments))
