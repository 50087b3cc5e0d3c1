"""Times ops on a GPU beside PyTorch and a copy, most informative first.

`rows` has the shapes of language models, `set` the CPU's set and the fused chain on rows of 1024,
`models` the ops that look up, scan and rank, and `launches` the cost of a call.
"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

from benchmarks import common, fused, gpu_items, model_workloads, overhead, workloads
from opgen.errors import BackendUnavailable
from opgen.tools.bench import report
from opgen.tools.bench.cases import Case
from opgen.tools.bench.devices import Host, TorchGraphs
from opgen.tools.bench.peers import TITLES
from opgen.tools.bench.runner import OURS, Result, Runner

CHAIN = "chain"
LAUNCHES = "launches"
TABLES = (LAUNCHES, "rows", "models", "set")


class Item(NamedTuple):
    table: str
    name: str
    dtype: str
    elements: int
    length: int | None = None  # of a row
    replayed: bool = False

    @property
    def shape(self) -> str:
        if self.length is None:
            return report.size_text(self.elements)
        return f"{self.elements // self.length}x{self.length}{' in a graph' * self.replayed}"


def _items(options: argparse.Namespace, graphs: bool) -> Iterator[Item]:
    dtypes = options.dtypes.split(",")
    for size in options.sizes:
        for name, dtype, rows, length in workloads.MODEL_ROWS if "rows" in options.tables else ():
            if dtype in dtypes:
                elements = (rows or max(size // length, 1)) * length
                yield Item("Few rows" if rows else "Long rows", name, dtype, elements, length)
                if rows and graphs:
                    yield Item("Few rows, in a CUDA graph", name, dtype, elements, length, True)
        for dtype in dtypes if "models" in options.tables else ():
            for name in model_workloads.SET:
                yield Item(f"Lookups, scans, quantizers and routers, {dtype}", name, dtype, size)
        for dtype in dtypes if "set" in options.tables else ():
            for name in workloads.SET:
                yield Item(f"{report.size_text(size)} {dtype}", name, dtype, size)
            yield Item("The fused chain", CHAIN, dtype, size)


def _model_cases(
    name: str, elements: int, dtype: str, device: Host, directions: Sequence[str]
) -> Iterator[Case]:
    return model_workloads.workload(name, elements, dtype, device).cases(name, elements, directions)


def _cells(result: Result, shape: str) -> dict[str, str]:
    cells = {"Case": report.label(result), "Shape": shape}
    for name in (OURS, "torch", "compile"):
        timing = report.timing_text(result.timings.get(name)) + "*" * (name in result.formulas)
        cells[TITLES.get(name, name)] = result.left_out.get(name, timing)
    return cells | {
        "Fastest peer / opgen": report.score_text(result),
        "GB/s": f"{result.bandwidth / 1e9:.0f}",
        "Of a copy": f"{result.bandwidth / result.limit:.0%}",
    }


class _Figures:
    """Passes each figure on as soon as it is known."""

    def __init__(self, options: argparse.Namespace, setting: dict[str, Any]) -> None:
        self.options = options
        self.results: dict[str, list[Result]] = {}
        self.cells: dict[str, list[dict[str, str]]] = {}
        self.data: dict[str, Any] = setting | {"results": {}, "failures": []}

    def add(self, table: str, cells: dict[str, str], data: dict[str, Any]) -> None:
        self.cells.setdefault(table, []).append(cells)
        self.data["results"].setdefault(table, []).append(data)
        if self.options.rounds:
            gpu_items.record("row", table=table, cells=cells, data=data)
        if self.options.json:
            self.options.json.write_text(json.dumps(self.data, indent=1) + "\n")

    def time(self, runner: Runner, item: Item) -> None:
        make = fused.cases
        if item.name in model_workloads.SET:
            make = partial(_model_cases, item.name)
        elif item.name != CHAIN:
            make = partial(workloads.cases, item.name, length=item.length)
        for case in make(item.elements, item.dtype, runner.device, self.options.directions):
            (result,) = common.run_cases(runner, [case])
            self.results.setdefault(item.table, []).append(result)
            self.add(item.table, _cells(result, item.shape), result.plain() | {"shape": item.shape})

    def time_launches(self, device: Host) -> None:
        for name, timing in overhead.table(device, self.options.rounds).data["timings"].items():
            cells = {"Call on 64 elements": name, "Time": report.time_text(timing["median"])}
            self.add("The cost of a call", cells, timing | {"name": name})

    def markdown(self) -> str:
        parts = ["## On the GPU", report.setting_text(self.data)]
        parts.append(report.summary_table(self.results))
        for title, rows in self.cells.items():
            lines = [list(row.values()) for row in rows]
            parts += [f"### {title}", report.table(list(rows[0]), lines)]
        failures = [f"- {name} FAILED or did not run" for name in self.data["failures"]]
        return "\n\n".join([*parts, "\n".join(failures)]).strip()


def measure(options: argparse.Namespace, device: Host) -> common.Table:
    """A case that fails is reported, and the rest still run: time on a GPU is dear."""
    names = [*workloads.SET, *model_workloads.SET, CHAIN]
    if unknown := set(options.ops or ()) - set(names):
        raise SystemExit(f"unknown: {', '.join(sorted(unknown))}; choose from {', '.join(names)}")
    runners = {False: common.runner(options, device)}
    if device.torch_device == "cuda" and options.rounds:
        runners[True] = common.runner(options, TorchGraphs(device.threads))
    elif device.torch_device == "cuda":
        # Other processes share the GPU now, so what Inductor would tune here must not be kept.
        config: Any = import_module("torch._inductor.config")
        config.autotune_local_cache = False
    figures = _Figures(options, runners[False].setting())
    work: dict[str, Callable[[], None]] = {}
    if LAUNCHES in options.tables and not options.ops:
        work[LAUNCHES] = partial(figures.time_launches, device)
    for item in _items(options, True in runners):
        if item.name in (options.ops or names):
            time = partial(figures.time, runners[item.replayed], item)
            work[f"{item.name} {item.dtype} {item.shape}"] = time
    figures.data["failures"] = gpu_items.run(work)
    return common.Table(figures.markdown(), figures.data)


def parser() -> argparse.ArgumentParser:
    found = common.add_subsets(common.parser(__doc__, "64M"))
    found.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    found.add_argument("--dtypes", default="bfloat16,float32")
    found.set_defaults(rounds=5)
    return found


def main() -> None:
    options = parser().parse_args()
    try:
        device = common.host(options, "cuda")
    except BackendUnavailable as problem:
        sys.exit(f"There is no GPU to time: {problem}")
    table = measure(options, device)
    common.publish(options, table)
    sys.exit(bool(table.data["failures"]))


if __name__ == "__main__":
    main()
