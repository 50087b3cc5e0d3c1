"""Runs a set of cases at each size, and the large ones again in a process on tcmalloc.

There freed memory stays mapped, so no contender pays for page faults and the kernels alone compare.
"""

from __future__ import annotations

import argparse
import ctypes
import ctypes.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from benchmarks import common
from opgen.tools.bench import report
from opgen.tools.bench.cases import Case
from opgen.tools.bench.devices import Host
from opgen.tools.bench.runner import Result

LARGE = 2**24
SUFFIX = ", tcmalloc"

Groups = dict[str, list[Result]]


def parser(description: str | None, sizes: str, dtypes: str) -> argparse.ArgumentParser:
    found = common.add_subsets(common.parser(description, sizes))
    found.add_argument("--dtypes", default=dtypes)
    found.add_argument(
        "--allocator",
        choices=["default", "tcmalloc", "both"],
        default="both",
        help="both: sizes from 16M run on tcmalloc too",
    )
    found.add_argument("--times", action="store_true", help="also print every contender's times")
    return found


def _has_tcmalloc() -> bool:
    return hasattr(ctypes.CDLL(None), "tc_malloc")


def _on_tcmalloc(options: argparse.Namespace, module: str, sizes: list[int]) -> Groups:
    library = ctypes.util.find_library("tcmalloc_minimal") or ctypes.util.find_library("tcmalloc")
    if library is None:
        print("tcmalloc is not installed (libtcmalloc-minimal4), so its run is left out.\n")
        return {}
    environment = os.environ | {"LD_PRELOAD": library, "TCMALLOC_RELEASE_RATE": "0"}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "results.json")
        command = [sys.executable, "-m", f"benchmarks.{module}", "--allocator=default"]
        command += [f"--json={path}", f"--sizes={','.join(map(str, sizes))}"]
        command += [
            f"--{name}={getattr(options, name)}" for name in ("threads", "rounds", "dtypes")
        ]
        for name in ("ops", "peers", "directions"):
            if getattr(options, name) is not None:
                command.append(f"--{name}={','.join(getattr(options, name))}")
        subprocess.run(
            command, env=environment, cwd=common.ROOT, stdout=subprocess.DEVNULL, check=True
        )
        data = json.loads(path.read_text())
    if not data["tcmalloc"]:
        raise SystemExit(f"{library} could not be preloaded")
    return {title: list(map(Result.from_plain, rows)) for title, rows in data["results"].items()}


def measure(
    options: argparse.Namespace,
    module: str,
    title: str,
    cases: Callable[[argparse.Namespace, int, Host], Iterable[Case]],
    tabulate: Callable[[Groups], str],
) -> tuple[common.Table, Groups]:
    """`module` is the one that calls this, and `tabulate` makes the table after the summary."""
    runner = common.runner(options, common.host(options))
    groups = {
        report.size_text(size) + SUFFIX * _has_tcmalloc(): common.run_cases(
            runner, cases(options, size, runner.device)
        )
        for size in (options.sizes if options.allocator != "tcmalloc" else ())
    }
    again = [size for size in options.sizes if size >= LARGE or options.allocator == "tcmalloc"]
    if again and options.allocator != "default":
        groups |= _on_tcmalloc(options, module, again)
    setting, results = runner.setting(), [each for group in groups.values() for each in group]
    parts = [f"## {title}", report.setting_text(setting), report.summary_table(groups)]
    if results:
        parts += [tabulate(groups), report.notes(results)]
    for size, group in groups.items() if options.times else ():
        parts += [f"### {size}", report.cases_table(group, ["torch"])]
    data = setting | {"tcmalloc": _has_tcmalloc(), "results": common.plain(groups)}
    return common.Table("\n\n".join(filter(None, parts)), data), groups
