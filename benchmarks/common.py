"""What every table shares: its options, its runner and its output."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from opgen.tools.bench import peers, report
from opgen.tools.bench.cases import Case
from opgen.tools.bench.devices import Host, open_device
from opgen.tools.bench.runner import Result, Runner

ROOT = Path(__file__).resolve().parents[1]


class Table(NamedTuple):
    markdown: str
    data: Any  # for JSON


def _names(text: str) -> list[str]:
    return [name for name in text.split(",") if name not in ("", "none")]


def _sizes(text: str) -> list[int]:
    return [report.parse_size(size) for size in text.split(",")]


def parser(description: str | None, sizes: str | None = None) -> argparse.ArgumentParser:
    found = argparse.ArgumentParser(description=description)
    if sizes:
        found.add_argument("--sizes", type=_sizes, default=sizes, help=f"default: {sizes}")
    found.add_argument("--threads", type=int, default=2)
    found.add_argument("--rounds", type=int, default=7, help="0 only compiles and checks")
    found.add_argument("--json", type=Path, metavar="FILE", help="also write the figures there")
    return found


def add_subsets(found: argparse.ArgumentParser) -> argparse.ArgumentParser:
    found.add_argument("--ops", type=_names, help="such as elu,gelu_tanh")
    found.add_argument("--peers", type=_names, help=f"of {','.join(peers.TITLES)}; or none")
    found.add_argument("--directions", type=_names, default="forward,backward")
    return found


def host(options: argparse.Namespace, backend: str = "cpu") -> Host:
    device = open_device(backend, options.threads)
    device.confine()
    return device


def runner(options: argparse.Namespace, device: Host, only: Sequence[str] | None = None) -> Runner:
    """`only` names the peers that a table is about, unless the options name others."""
    names = options.peers
    if names is None and only is not None:
        names = [name for name in only if name in peers.usable(device)]
    return Runner(device, peers.load(names, device), options.rounds)


def run_cases(runner: Runner, cases: Iterable[Case]) -> list[Result]:
    """Reports each on stderr as it ends, so that a run that is cut short leaves its figures."""
    results = []
    for case in cases:
        results.append(result := runner.run(case))
        times = [f"{name} {report.time_text(each.median)}" for name, each in result.timings.items()]
        forwards = (result.forwards or {}).items()
        times += [f"{name}'s forward {report.time_text(each.median)}" for name, each in forwards]
        times += [f"{name} left out ({reason})" for name, reason in result.left_out.items()]
        where = f"{report.label(result)}, {report.size_text(result.elements)}"
        print(f"{where}: {', '.join(times)}", file=sys.stderr, flush=True)
    return results


def plain(groups: Mapping[str, Sequence[Result]]) -> dict[str, Any]:
    return {title: [each.plain() for each in results] for title, results in groups.items()}


def publish(options: argparse.Namespace, table: Table) -> None:
    if not options.rounds:
        print("Compiled and checked. With no rounds there are no figures.")
        table = table._replace(markdown="")
    print(table.markdown, end="\n\n", flush=True)
    if options.json:
        options.json.write_text(json.dumps(table.data, indent=1) + "\n")
