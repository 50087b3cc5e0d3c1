#!/usr/bin/env python3
"""Runs the GPU tests, compute-sanitizer and the GPU benchmark, and writes a Markdown report.

    python3 scripts/gpu_report.py [--output FOLDER]

It runs from the checkout, needs no network and ends within 10 minutes. Packages that this Python
lacks are unpacked from the wheels in .whl/. To fill that folder, on a machine with a network and
for the host's version of Python:

    scripts/pycuda_wheels.sh .whl 3.12
    pip download --only-binary :all: --python-version 3.12 --no-deps -d .whl \\
        click jinja2 markupsafe ml_dtypes PyYAML mpmath pytest pytest-xdist execnet \\
        iniconfig packaging pluggy pygments rich markdown-it-py mdurl

The host supplies NumPy 2, nvcc, compute-sanitizer and, for the peers, PyTorch with CUDA.
Only the standard library is imported here.
"""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import importlib.metadata
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
_CHECKS_SHARE = 0.6  # of the time; the checks run side by side, and then the benchmark alone
_PROBE = "from opgen.runtime.backends import probe; print(probe('cuda'))"


class Outcome(NamedTuple):
    name: str
    command: Sequence[str]
    status: str
    seconds: float = 0.0
    output: str = ""
    errors: str = ""


class Steps(NamedTuple):
    """Where the commands run, and where their logs go."""

    environment: Mapping[str, str]
    logs: Path

    def run(self, name: str, command: Sequence[str], deadline: float, **more: str) -> Outcome:
        start = time.monotonic()
        paths = [self.logs / f"{name}.{suffix}" for suffix in ("out", "err")]
        with paths[0].open("wb") as output, paths[1].open("wb") as errors:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env={**self.environment, **more},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                start_new_session=True,
            )
            try:
                code = process.wait(max(deadline - start, 0))
                status = f"FAILED (status {code})" if code else "passed"
            except subprocess.TimeoutExpired:
                status = "OUT OF TIME"
            finally:
                # Its workers too, or they would share the GPU with the benchmark.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        seconds = time.monotonic() - start
        print(f"{name}: {status}, {seconds:.0f} s", flush=True)
        texts = [path.read_text(errors="replace") for path in paths]
        return Outcome(name, command, status, seconds, *texts)


def card() -> str | None:
    """The name of the first GPU, from the driver itself."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
    if driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0):
        return None
    return None if driver.cuDeviceGetName(name, len(name), device) else name.value.decode()


def _is_installed(distribution: str) -> bool:
    try:
        importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return False
    return True


def unpack_wheels(wheels: Path, site: Path) -> None:
    """Those that are not installed. A wheel is a zip archive, so this needs no pip."""
    for wheel in sorted(wheels.glob("*.whl")):
        if not _is_installed(wheel.name.partition("-")[0]):
            with zipfile.ZipFile(wheel) as archive:
                for member in archive.infolist():
                    path = Path(archive.extract(member, site))
                    path.chmod(path.stat().st_mode | (member.external_attr >> 16 & 0o111))


def _environment(site: Path) -> dict[str, str]:
    found = {name: value for name, value in os.environ.items() if name != "OPGEN_BACKEND"}
    paths = [str(ROOT), str(site), found.get("PYTHONPATH", "")]
    toolkit = Path(found.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return found | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PATH": os.pathsep.join([found.get("PATH", os.defpath), str(toolkit)]),
        "PYTHONUNBUFFERED": "1",
        "PYTHONIOENCODING": "utf-8",
    }


def _sanitize(steps: Steps, deadline: float) -> list[Outcome]:
    workload = [sys.executable, "-m", "benchmarks.gpu_workload"]
    # A plain run compiles the kernels first, so that the sanitizer has no compiler to follow.
    outcomes = [steps.run("workload", workload, deadline)]
    sanitizer = shutil.which("compute-sanitizer", path=steps.environment["PATH"])
    for tool in ("memcheck", "racecheck"):
        if sanitizer is None:
            outcomes.append(Outcome(tool, [], "NOT RUN (compute-sanitizer was not found)"))
            continue
        # opgen asks the driver about pointers and contexts, and handles the errors it gets.
        options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
        outcomes.append(steps.run(tool, [sanitizer, *options, *workload], deadline))
    return outcomes


def _run_all(steps: Steps, site: Path, start: float, seconds: float) -> list[Outcome]:
    probe = steps.run("probe", [sys.executable, "-c", _PROBE], start + seconds / 10)
    if probe.status != "passed":
        return [probe]
    halfway = start + seconds * _CHECKS_SHARE
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]
    suite = [*pytest, "-m", "not exhaustive", "tests/test_every_op.py", "tests/library"]
    suite.append("tests/kernels")
    if _is_installed("pytest-xdist") or (site / "xdist").is_dir():
        suite += ["-n", str(min(max(len(os.sched_getaffinity(0)) - 3, 1), 16))]
    benchmark = [sys.executable, "-m", "benchmarks.gpu_set"]
    with ThreadPoolExecutor(8) as pool:
        jobs = [
            pool.submit(steps.run, "tests", suite, halfway, OPGEN_TEST_BACKENDS="cuda"),
            pool.submit(steps.run, "gpu-tests", [*pytest, "-m", "gpu"], halfway),
        ]
        sanitized = pool.submit(_sanitize, steps, halfway)
        # These only fill the compilers' caches. A fault in them shows again in the benchmark.
        for dtype in ("float32", "bfloat16"):
            compile_only = [*benchmark, "--rounds=0", f"--dtypes={dtype}"]
            pool.submit(steps.run, f"compile-{dtype}", compile_only, halfway)
    benchmark.append(f"--json={steps.logs / 'benchmark.json'}")
    timed = steps.run("benchmark", benchmark, start + seconds)
    return [probe, *(job.result() for job in jobs), *sanitized.result(), timed]


def markdown(name: str, outcomes: Sequence[Outcome]) -> str:
    lines = [f"# GPU report: {name}", "", "| Step | Result | Seconds |", "|---|---|---|"]
    lines += [f"| {each.name} | {each.status} | {each.seconds:.0f} |" for each in outcomes]
    for each in outcomes:
        if each.name == "benchmark" and each.output.strip():
            lines += ["", each.output.strip()]
            if each.status == "passed":
                continue
        if each.command:
            kept = 8 if each.status == "passed" else 80
            tail = [*each.output.splitlines()[-kept:], *each.errors.splitlines()[-kept:]]
            command = shlex.join([Path(each.command[0]).name, *each.command[1:]])
            lines += ["", f"## {each.name}", "", "```", f"$ {command}", *tail, "```"]
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "gpu", metavar="FOLDER")
    parser.add_argument("--seconds", type=float, default=570, help="the limit for all the steps")
    options, start = parser.parse_args(), time.monotonic()
    name = card()
    if name is None:
        sys.exit("No GPU: the NVIDIA driver is missing, or finds no device. Nothing was run.")
    output = options.output.resolve()
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        site = Path(folder)
        unpack_wheels(ROOT / ".whl", site)
        outcomes = _run_all(Steps(_environment(site), output), site, start, options.seconds)
    (output / "report.md").write_text(markdown(name, outcomes), "utf-8")
    print(f"wrote {output / 'report.md'}")
    sys.exit(any(each.status != "passed" for each in outcomes))


if __name__ == "__main__":
    main()
