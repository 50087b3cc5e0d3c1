"""The set on the CPU, against the fastest of the installed peers."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks import allocators, common, workloads
from opgen.tools.bench import report
from opgen.tools.bench.cases import Case
from opgen.tools.bench.devices import Host
from opgen.tools.bench.runner import OURS, Result


def _cases(options: argparse.Namespace, elements: int, device: Host) -> Iterator[Case]:
    for dtype in options.dtypes.split(","):
        for name in workloads.chosen(options.ops):
            if dtype not in workloads.HALF_TYPES or name in workloads.IN_HALF_TYPES:
                yield from workloads.cases(name, elements, dtype, device, options.directions)


def _by_case(groups: Mapping[str, Sequence[Result]]) -> str:
    """A row for each case. PyTorch's columns and opgen's own are of the two largest sizes."""
    found = {title: {report.label(each): each for each in rows} for title, rows in groups.items()}
    sizes = [title for title in found if not title.endswith(allocators.SUFFIX)] or list(found)
    eager = sorted(sizes, key=lambda title: groups[title][0].elements)[-2:]
    rows = [
        [
            case,
            *(report.score_text(results.get(case)) for results in found.values()),
            *(report.score_text(found[title].get(case), "torch") for title in eager),
            report.timing_text(largest.timings[OURS]),
            f"{largest.bandwidth / largest.limit:.0%}",
        ]
        for case, largest in found[eager[-1]].items()
    ]
    header = ["Case", *found, *(f"Eager, {title}" for title in eager)]
    return report.table([*header, f"Our time, {eager[-1]}", "Of a copy"], rows)


def measure(options: argparse.Namespace) -> common.Table:
    table, groups = allocators.measure(options, "cpu_set", "The set", _cases, _by_case)
    if options.plot and groups:
        report.plot(groups, table.data["machine"], options.plot)
    return table


def parser() -> argparse.ArgumentParser:
    found = allocators.parser(__doc__, "64,256K,16M", "float32,bfloat16,float16")
    found.add_argument("--plot", type=Path, metavar="FILE", help="write a chart, PNG or SVG")
    return found


if __name__ == "__main__":
    arguments = parser().parse_args()
    common.publish(arguments, measure(arguments))
