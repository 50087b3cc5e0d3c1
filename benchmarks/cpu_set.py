"""The set on the CPU, against the fastest of NumPy, PyTorch eager, torch.compile and jax.jit."""

from __future__ import annotations

import argparse
import ctypes
import ctypes.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import common, workloads
from opgen.tools.bench import report
from opgen.tools.bench.cases import Case
from opgen.tools.bench.devices import Host
from opgen.tools.bench.runner import Result

LARGE = 2**24


def _cases(options: argparse.Namespace, elements: int, device: Host) -> Iterator[Case]:
    for dtype in options.dtypes.split(","):
        for name in workloads.chosen(options.ops):
            if dtype not in workloads.HALF_TYPES or name in workloads.IN_HALF_TYPES:
                yield from workloads.cases(name, elements, dtype, device, options.directions)


def _has_tcmalloc() -> bool:
    return hasattr(ctypes.CDLL(None), "tc_malloc")


def _on_tcmalloc(options: argparse.Namespace, sizes: list[int]) -> dict[str, list[Result]]:
    """The same run in a process where freed memory stays mapped, which leaves the kernels alone."""
    library = ctypes.util.find_library("tcmalloc_minimal") or ctypes.util.find_library("tcmalloc")
    if library is None:
        print("tcmalloc is not installed (libtcmalloc-minimal4), so its run is left out.\n")
        return {}
    environment = os.environ | {"LD_PRELOAD": library, "TCMALLOC_RELEASE_RATE": "0"}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "results.json")
        command = [sys.executable, "-m", "benchmarks.cpu_set", "--allocator=default"]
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


def measure(options: argparse.Namespace) -> common.Table:
    runner = common.runner(options, common.host(options))
    suffix = ", tcmalloc" * _has_tcmalloc()
    groups = {
        report.size_text(size) + suffix: common.run_cases(
            runner, _cases(options, size, runner.device)
        )
        for size in (options.sizes if options.allocator != "tcmalloc" else ())
    }
    again = [size for size in options.sizes if size >= LARGE or options.allocator == "tcmalloc"]
    if again and options.allocator != "default":
        groups |= _on_tcmalloc(options, again)
    setting = runner.setting()
    parts = ["## The set on the CPU", report.setting_text(setting), report.summary_table(groups)]
    for title, results in groups.items():
        parts += [f"### {title}", report.cases_table(results, ["torch"])]
    if options.plot and groups:
        report.plot(groups, setting["machine"], options.plot)
    data = setting | {"tcmalloc": _has_tcmalloc(), "results": common.plain(groups)}
    return common.Table("\n\n".join(parts), data)


def parser() -> argparse.ArgumentParser:
    found = common.add_subsets(common.parser(__doc__, "64,256K,16M"))
    found.add_argument("--dtypes", default="float32,bfloat16,float16")
    found.add_argument(
        "--allocator",
        choices=["default", "tcmalloc", "both"],
        default="both",
        help="both: sizes from 16M run on tcmalloc too",
    )
    found.add_argument("--plot", type=Path, metavar="FILE", help="write a chart, PNG or SVG")
    return found


if __name__ == "__main__":
    arguments = parser().parse_args()
    common.publish(arguments, measure(arguments))
