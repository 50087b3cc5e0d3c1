"""How the time and the peak extra memory of the model ops grow with their size. Linux only."""

from __future__ import annotations

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

from benchmarks import common, memory, model_workloads
from opgen import ops
from opgen.tools.bench import report
from opgen.tools.bench.cases import DIRECTIONS

Figures = dict[str, Any]
TOKENS = 256  # that are written to a cache of each size
IN_PLACE = f"forward, {TOKENS} tokens with out="


def _one(options: argparse.Namespace, name: str, elements: int) -> dict[str, Figures]:
    """Runs in a fresh process, where no memory that was freed before can hide a temporary."""
    workload = model_workloads.workload(name, elements, "float32", common.host(options))
    calls = {case.direction: case.ours(None) for case in workload.cases(name, elements, DIRECTIONS)}
    if name == "kv_cache_write":
        arrays = model_workloads.cache_write(elements, "float32", TOKENS)
        calls[IN_PLACE] = partial(ops.kv_cache_write, *arrays, out=arrays[0], backend="cpu")
    return {what: memory.peak_and_time(call, options.rounds) for what, call in calls.items()}


def _row(case: str, small: Figures, large: Figures) -> list[str]:
    times, peaks = ([each[key] for each in (small, large)] for key in ("seconds", "peak_bytes"))
    return [
        *(case, *map(report.time_text, times), report.ratio_text(times[1] / times[0])),
        *(f"{peak / 2**20:.1f} MiB" for peak in peaks),
        report.ratio_text(peaks[1] / peaks[0] if peaks[0] >= 2**20 else None),
        report.ratio_text(peaks[1] / large["output_bytes"]),
    ]


def measure(options: argparse.Namespace) -> common.Table:
    if len(options.sizes) != 2:
        raise SystemExit("--sizes takes two sizes, such as 8M,80M")
    data: dict[str, list[Figures]] = {}
    for name in model_workloads.chosen(options.ops):
        for size in options.sizes:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                for what, figures in fresh.submit(_one, options, name, size).result().items():
                    data.setdefault(f"{name} {what}", []).append({"elements": size, **figures})
    sizes = list(map(report.size_text, options.sizes))
    header = ["Case", *(f"Time at {size}" for size in sizes), "Growth"]
    header += [*(f"Peak extra memory at {size}" for size in sizes), "Growth", "Peak / outputs"]
    table = report.table(header, [_row(case, *figures) for case, figures in data.items()])
    machine = common.host(options).describe()
    return common.Table(f"## Growth\n\n{table}", {"machine": machine, "cases": data})


def parser() -> argparse.ArgumentParser:
    found = common.parser(__doc__, "7680K,75M")
    found.add_argument("--ops", type=lambda text: text.split(","), help="such as cumsum,embedding")
    return found


if __name__ == "__main__":
    arguments = parser().parse_args()
    common.publish(arguments, measure(arguments))
