"""What each step runs, most informative first."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

from gpu_run.jobs import Jobs, together

_PYTHON = (sys.executable, "-m")
_TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")
_VERSIONS = """
import importlib.metadata as m, os, platform, re
print(platform.platform(), "- Python", platform.python_version(), "-", os.cpu_count(), "cores")
wanted = "cuda|cupy|jax|ml.dtypes|numpy|nvidia.cuda|pycuda|pytest|torch$|triton"
names = {f"{d.name} {d.version}" for d in m.distributions() if re.match(wanted, d.name or "")}
print(", ".join(sorted(names)))
"""
_ALLOCATE = """
import ctypes as c, sys
driver, handle = c.CDLL("libcuda.so.1"), c.c_void_p()
sys.exit(
    driver.cuInit(0) or driver.cuDevicePrimaryCtxRetain(c.byref(handle), 0)
    or driver.cuCtxSetCurrent(handle) or driver.cuMemAlloc_v2(c.byref(handle), c.c_size_t(256))
    or None
)
"""


class Settings(NamedTuple):
    workers: int
    size: str  # of the benchmark's large arrays


class Step(NamedTuple):
    run: Callable[[Jobs, Settings], None]
    seconds: int
    about: str


def _pytest(jobs: Jobs, job: str, workers: int, *arguments: str, **variables: str) -> None:
    command = [*_PYTHON, "pytest", "-q", "--no-summary", "--tb=short", "-p", "no:cacheprovider"]
    command += ["-p", "gpu_run.plugin", "--continue-on-collection-errors", f"-n{max(workers, 1)}"]
    command += ["--dist=worksteal", "--max-worker-restart=1000", *arguments]
    jobs.run(job, command, 0, 1, OPGEN_TEST_BACKENDS="cuda", **variables)


def _shares(jobs: Jobs, job: str, command: Sequence[str], count: int) -> list[Callable[[], bool]]:
    count = max(count, 1)
    return [partial(jobs.run, f"{job}/{at}", command, at, count) for at in range(count)]


def _which(jobs: Jobs, program: str) -> str | None:
    return shutil.which(program, path=jobs.environment["PATH"])


def _smoke(jobs: Jobs, settings: Settings) -> None:
    calls: list[Callable[[], object]] = [
        partial(jobs.run, "versions", [sys.executable, "-c", _VERSIONS]),
        partial(jobs.run, "doctor", [*_PYTHON, "opgen", "doctor"]),
    ]
    if program := _which(jobs, "nvidia-smi"):
        calls.append(partial(jobs.run, "nvidia-smi", [program]))
    for compiler in ("nvrtc", "pycuda"):
        if compiler == "pycuda" and not find_spec("pycuda"):
            jobs.leave_out(compiler, "PyCUDA is not installed")
            continue
        test = jobs, compiler, min(settings.workers // 2, 6), "tests/gpu/test_first_ops.py"
        calls.append(partial(_pytest, *test, OPGEN_CUDA_COMPILER=compiler))
    together(*calls)


def _tests(arguments: Sequence[str], jobs: Jobs, settings: Settings) -> None:
    _pytest(jobs, "tests", settings.workers, *arguments)


def _benchmark(tables: Sequence[str], jobs: Jobs, settings: Settings) -> None:
    """Several processes fill the compilers' caches, and then one has the GPU to itself."""
    command = [*_PYTHON, "benchmarks.gpu_set", f"--sizes={settings.size}", "--tables", *tables]
    count = min(settings.workers, 8)  # each holds up to 5 GB of the GPU's memory
    with jobs.within(0.4):
        together(*_shares(jobs, "compile", [*command, "--rounds=0"], count))
    jobs.run("time", command)


def _sanitizer(jobs: Jobs, settings: Settings) -> None:
    program = _which(jobs, "compute-sanitizer")
    if program is None:
        jobs.leave_out("compute-sanitizer", "it was not found")
        return
    # opgen asks the driver about pointers and contexts, and handles the errors it gets.
    watch = [program, "--error-exitcode=1", "--report-api-errors=no", "--print-limit=20"]
    if not jobs.run("probe", [*watch, sys.executable, "-c", _ALLOCATE]):
        jobs.leave_out("compute-sanitizer", "it fails here even on a program with no kernel")
        return
    workload = [*_PYTHON, "benchmarks.gpu_workload"]
    # A plain run compiles the kernels first, so that the sanitizer has no compiler to follow.
    together(*_shares(jobs, "compile", workload, settings.workers))
    count = settings.workers // len(_TOOLS)
    shares = [_shares(jobs, tool, [*watch, f"--tool={tool}", *workload], count) for tool in _TOOLS]
    together(*(call for calls in shares for call in calls))


_ARRAYS = ["tests/gpu", "--ignore=tests/gpu/test_first_ops.py"]
_OPS = ["tests/test_every_op.py", "tests/library", "tests/kernels", "-m", "not exhaustive"]
_OPS += ["-k", "(test_every_op.py and not each_branch) or (cuda and not sim)"]
_LANGUAGE = ["tests/transforms", "tests/language", "tests/build", "tests/bridges"]
_LANGUAGE += ["-m", "gpu and not exhaustive"]

# With the report, their logs make eight files.
STEPS = {
    "smoke": Step(_smoke, 60, "versions, doctor, and five ops with gradients under each compiler"),
    "arrays": Step(
        partial(_tests, _ARRAYS), 210, "tensors, CuPy, PyCUDA and JAX; streams and graph capture"
    ),
    "rows": Step(
        partial(_benchmark, ["launches", "rows"]), 360, "times of a call, long rows and few rows"
    ),
    "sanitizer": Step(_sanitizer, 150, "each form of kernel under compute-sanitizer's four tools"),
    "ops": Step(partial(_tests, _OPS), 330, "every op, layout and schedule, on host arrays"),
    "set": Step(
        partial(_benchmark, ["models", "set"]),
        240,
        "times of lookups and scans, and of the CPU's set",
    ),
    "language": Step(partial(_tests, _LANGUAGE), 150, "the language and the transforms"),
}
