#!/usr/bin/env python3
"""Tests and times opgen on a GPU, in steps that can run apart, and writes a Markdown report.

    python3 scripts/gpu_report.py --list
    python3 scripts/gpu_report.py smoke arrays --output FOLDER

Each step appends to FOLDER/STEP.log as it goes, and FOLDER/report.md follows the logs.

It runs from the checkout and needs no network. The host supplies NumPy 2, cuda-bindings, NVRTC,
click, jinja2, ml_dtypes, PyYAML, rich, mpmath, pytest and pytest-xdist. PyTorch, CuPy, JAX, PyCUDA
with nvcc, and compute-sanitizer are used where they are found. Packages that this Python lacks are
unpacked from the wheels in .whl/. To fill that folder, on a machine with a network and for the
host's version of Python:

    scripts/pycuda_wheels.sh .whl 3.12
    pip download --only-binary :all: --python-version 3.12 --no-deps -d .whl NAME ...
"""

from __future__ import annotations

import argparse
import ctypes
import importlib.metadata
import math
import os
import signal
import sys
import tempfile
import threading
import time
import zipfile
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

from gpu_run import summary
from gpu_run.jobs import ROOT, Jobs
from gpu_run.steps import STEPS, Settings

_REFRESH = 5  # seconds between two writings of the report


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
    paths = [str(ROOT), str(ROOT / "scripts"), str(site), found.get("PYTHONPATH", "")]
    toolkit = Path(found.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return found | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PATH": os.pathsep.join([found.get("PATH", os.defpath), str(toolkit)]),
        "PYTHONUNBUFFERED": "1",
        "PYTHONIOENCODING": "utf-8",
        # There is a worker for each core, and JAX would take 75% of the GPU's memory in the first.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "OMP_NUM_THREADS": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }


def _write_report(folder: Path) -> None:
    text = summary.markdown({name: folder / f"{name}.log" for name in STEPS})
    (folder / "report.md").write_text(text, "utf-8")


def _run_step(name: str, jobs: Jobs, settings: Settings, gpu: str) -> bool:
    start = time.monotonic()
    only = f", only {' and '.join(jobs.only)}" if jobs.only else ""
    jobs.record("", "step", title=f"{gpu}, {time.strftime('%Y-%m-%d %H:%M')}{only}")

    def work() -> None:
        STEPS[name].run(jobs, settings)
        jobs.record("", "done", seconds=time.monotonic() - start)

    worker = threading.Thread(target=work, daemon=True)
    worker.start()
    try:
        while worker.is_alive():
            _write_report(jobs.log.parent)
            worker.join(_REFRESH)
    finally:
        jobs.stop()
        _write_report(jobs.log.parent)
    run = summary.read(jobs.log)[-1]
    print(
        f"{name}: {run.verdict}, {time.monotonic() - start:.0f} s\n{run.overview()}\n", flush=True
    )
    return run.verdict.startswith("passed")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("steps", nargs="*", metavar="STEP", help="default: all")
    add("--list", action="store_true", help="name the steps and their limits")
    add("--output", type=Path, default=ROOT / "build" / "gpu", metavar="FOLDER")
    add("--seconds", type=float, default=math.inf, help="a limit for all the steps together")
    add("--limit", type=float, help="seconds for each step, in place of its own limit")
    add("--only", action="append", default=[], metavar="TEXT", help="tests and cases so named")
    add("--workers", type=int, help="default: one for each core, up to 16")
    add("--size", default="64M", help="elements of the benchmark's large arrays")
    return parser


def main() -> None:
    parser, start = _parser(), time.monotonic()
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.steps if name not in STEPS]:
        parser.error(f"no step is named {unknown[0]}; choose from {', '.join(STEPS)}")
    if options.list:
        for name, step in STEPS.items():
            print(f"{name:<10}{step.seconds:>4} s  {step.about}")
        return
    gpu = card()
    if gpu is None:
        sys.exit("No GPU: the NVIDIA driver is missing, or finds no device. Nothing was run.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    settings = Settings(options.workers or min(len(os.sched_getaffinity(0)), 16), options.size)
    output, passed = options.output.resolve(), True
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        unpack_wheels(ROOT / ".whl", Path(folder))
        sys.path.append(folder)
        environment = _environment(Path(folder))
        for name in options.steps or STEPS:
            left = start + options.seconds - time.monotonic()
            seconds = min(options.limit or STEPS[name].seconds, left)
            jobs = Jobs(output / f"{name}.log", environment, seconds, options.only)
            passed &= _run_step(name, jobs, settings, gpu)
    print(f"wrote {output / 'report.md'}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
