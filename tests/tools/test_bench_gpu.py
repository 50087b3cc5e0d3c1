"""The GPU benchmark and report, as far as they can run with no GPU."""

import json
import os
import re
import runpy
import subprocess
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
STEPS = ["smoke", "arrays", "rows", "sanitizer", "ops", "set", "language"]

# The stand-in driver keeps no time, so each pair of events is given as 8 ms apart.
SITE = """
import os, sys
from importlib.machinery import PathFinder
hidden = os.environ["HIDDEN"].split()

class Finder(PathFinder):
    def find_spec(name, *more):
        return None if name in hidden else PathFinder.find_spec(name, *more)

    def find_distributions(*context):
        return (d for d in PathFinder.find_distributions(*context) if d.name not in hidden)

sys.meta_path[sys.meta_path.index(PathFinder)] = Finder
if "benchmarks.gpu_set" in sys.orig_argv:
    from cuda.bindings import driver
    driver.cuEventElapsedTime = lambda start, end: (0, 8.0)
"""
SANITIZER = """#!/bin/sh
while [ "${1#--}" != "$1" ]; do shift; done
[ -z "$REFUSAL" ] || { echo "$REFUSAL"; exit 1; }
exec "$@"
"""

# Tests for pytest, and items for `gpu_items.run`. A barrier that a thread misses is a sticky error.
TROUBLE = """
import os, signal, time
import numpy as np
from opgen import ops
from opgen.codegen.code import Code

def test_wrong():
    raise ValueError("planted".upper())

def test_crash():
    os.kill(os.getpid(), signal.SIGKILL)

def test_sticky():
    key, source = Code.key, Code.source
    Code.key = lambda *a: [*key(*a), "divergent"]
    Code.source = lambda *a: source(*a).replace("__syncthreads", "if (threadIdx.x) __syncthreads")
    try:
        ops.softmax(np.ones((4, 4096), "f"), backend="cuda")
    finally:
        Code.key, Code.source = key, source

def test_later():
    assert ops.elu([2.0], backend="cuda") == 2

def test_endless():
    time.sleep(600)

def test_last():
    pass

if __name__ == "__main__":
    from benchmarks import gpu_items
    raise SystemExit(bool(gpu_items.run({k: v for k, v in globals().items() if "test_" in k})))
"""

ON_CPU_TENSORS = """
import torch
from benchmarks import common, gpu_set
from opgen.tools.bench.devices import TorchGpu

class Event:
    def __init__(self, enable_timing): self.recorded = False
    def record(self): self.recorded = True
    def synchronize(self): pass
    def elapsed_time(self, end): return 8.0 * self.recorded * end.recorded

torch.cuda.Event = Event
device = TorchGpu(2)
device.backend = device.torch_device = "cpu"
device.describe = lambda: "no GPU"
options = gpu_set.parser().parse_args()
common.publish(options, gpu_set.measure(options, device))
"""


def python(*arguments, env=None):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return runpy.run_path(str(ROOT / "scripts" / "gpu_report.py"))


@pytest.fixture
def host(tmp_path):
    """The environment of a host with the stand-in driver and sanitizer, and no platformdirs."""
    standin = runpy.run_path(str(ROOT / "tests" / "cuda" / "standin.py"))
    if reason := standin["missing"]():
        pytest.skip(reason)
    (tmp_path / "sitecustomize.py").write_text(SITE)
    (tmp_path / "compute-sanitizer").write_text(SANITIZER)
    (tmp_path / "compute-sanitizer").chmod(0o755)
    found = standin["environment"]() | {"HIDDEN": "platformdirs"}
    found = {name: value for name, value in found.items() if not name.startswith("PYTEST_")}
    return found | {name: f"{tmp_path}{os.pathsep}{found[name]}" for name in ("PATH", "PYTHONPATH")}


def report(host, folder, *arguments):
    """The exit status and the report."""
    options = [f"--output={folder}", "--workers=1", "--size=16K", "--limit=900"]
    done = python("scripts/gpu_report.py", *options, *arguments, env=host)
    assert not done.stderr
    return done.returncode, (folder / "report.md").read_text()


@pytest.mark.peers
def test_every_step_runs_apart_into_one_folder(host, tmp_path):
    subsets = {
        "smoke": ["test_elu"],
        "arrays": ["slow_producer", "graph_with_out", "test_libraries_mix"],
        "rows": ["launches", "rms_norm bfloat16 4x4096", "softmax float32 4x50257"],
        "sanitizer": ["elu float32"],
        "ops": ["test_back_ends_agree[elu]", "test_elu_compiles_nothing"],
        "set": ["elu float32", "chain bfloat16"],
        "language": ["test_compositions"],
    }
    folder = tmp_path / "results"
    for step in STEPS:
        status, text = report(host, folder, step, *(f"--only={each}" for each in subsets[step]))
        assert status == 0, text
        assert text.count("NOT RUN") == len(STEPS) - 1 - STEPS.index(step)
    assert len(list(folder.iterdir())) == 8
    assert re.findall(r"\| (\w+) \| passed \| \d+ \|", text) == STEPS
    for part in (
        "cuda       works",
        "| nvrtc | passed | 1 passed |",
        "| pycuda | passed | 1 passed |",
        "skipped (cupy does not run on the stand-in driver)",
        "| `ops.sigmoid(x)` |",
        "| rms_norm bfloat16 backward | 4x4096 |",
        "| softmax forward | 4x50257 |",
        "| racecheck | passed | 1 passed |",
        "| fused chain bfloat16 backward | 16K |",
    ):
        assert part in text


@pytest.mark.peers
def test_a_host_without_pycuda_whose_sanitizer_refuses(host, tmp_path):
    host |= {"HIDDEN": "platformdirs pycuda", "REFUSAL": "Device not supported"}
    only = ["--only=test_elu", "--only=elu float32", "--only=test_values_and_gradients[bare-elu"]
    status, text = report(host, tmp_path / "results", "smoke", "sanitizer", "arrays", "set", *only)
    assert status == 1
    for part in (
        "| smoke | passed in part |",
        "| pycuda | NOT RUN | PyCUDA is not installed |",
        "| compute-sanitizer | NOT RUN |",
        "Device not supported",
        "| arrays | passed |",
        "| set | passed |",
    ):
        assert part in text


@pytest.mark.peers
@pytest.mark.parametrize("runner", ["pytest", "items"])
def test_faults_spoil_nothing_else_and_a_kill_loses_nothing(script, host, tmp_path, runner):
    from gpu_run import steps

    trouble = tmp_path / "test_trouble.py"
    trouble.write_text(TROUBLE)
    host["PYTHONPATH"] += f"{os.pathsep}{ROOT / 'scripts'}"
    log = tmp_path / "arrays.log"
    jobs = script["Jobs"](log, host, 900)
    jobs.record("", "step", title="Trouble")

    def work():
        if runner == "pytest":
            steps._pytest(jobs, "job", 1, str(trouble))
        else:
            jobs.run("job", [sys.executable, str(trouble)])

    with ThreadPoolExecutor() as pool:
        running = pool.submit(work)
        while not (running.done() or re.search(r'"began".*test_endless', log.read_text())):
            time.sleep(0.1)
        before = script["summary"].markdown({"arrays": log})
        jobs.stop()
    after = script["summary"].markdown({"arrays": log})
    for text in (before, after):
        assert "3 failed, 1 passed, 1 cut short, 1 not reached" in text
        assert "ValueError: PLANTED" in text
        assert "has spoilt this process" in text
        assert re.search(r"1 not reached: `\S*test_last`", text)


def test_a_step_is_stopped_at_its_limit_and_the_next_is_not_begun(script, tmp_path):
    log = tmp_path / "set.log"
    jobs = script["Jobs"](log, os.environ, 1)
    jobs.record("", "step", title="Slow")
    for name in ("endless", "next"):
        assert not jobs.run(name, [sys.executable, "-c", "import time; time.sleep(600)"])
    text = script["summary"].markdown({"set": log})
    assert "| set | OUT OF TIME |" in text
    assert "| next | NOT RUN | the step's time was up |" in text


def test_the_limits_suit_a_short_loan():
    listed = re.findall(r"^(\w+) +(\d+) s", python("scripts/gpu_report.py", "--list").stdout, re.M)
    limits = [int(seconds) for _, seconds in listed]
    assert [name for name, _ in listed] == STEPS
    assert limits[0] <= 60 and max(limits) < 8 * 60 and sum(limits) <= 25 * 60


@pytest.mark.peers
def test_the_benchmark_runs_on_tensors(tmp_path):
    pytest.importorskip("torch")
    path = tmp_path / "figures.json"
    options = ["--sizes=4K", "--rounds=1", "--ops=dropout,chain", f"--json={path}", "--peers=torch"]
    done = python("-c", ON_CPU_TENSORS, *options)
    assert done.returncode == 0, done.stderr
    data = json.loads(path.read_text())
    assert not data["failures"], done.stderr
    counts = {title: len(rows) for title, rows in data["results"].items()}
    assert counts == {"4K float32": 2, "4K bfloat16": 2, "The fused chain": 4}
    rows = [row for rows in data["results"].values() for row in rows]
    assert all(list(row["timings"]) == ["opgen", "torch"] for row in rows)


@pytest.mark.exhaustive
def test_the_sanitizers_workload_is_right_on_the_simulator():
    done = python("-m", "benchmarks.gpu_workload", "--backend=cuda-sim")
    assert done.returncode == 0, done.stderr
    assert "softmax float32 backward: agrees" in done.stdout


@pytest.mark.parametrize("command", [["scripts/gpu_report.py"], ["-m", "benchmarks.gpu_set"]])
def test_with_no_gpu_it_says_so_and_fails(command):
    hidden = {name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"}
    done = python(*command, env=hidden | {"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 1
    assert "no gpu" in done.stderr.lower()
    assert "Traceback" not in done.stderr


def test_only_missing_packages_are_unpacked(script, tmp_path):
    for name in ("pytest", "not_installed"):
        with zipfile.ZipFile(tmp_path / f"{name}-1.0-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}/__init__.py", "")
    script["unpack_wheels"](tmp_path, tmp_path / "site")
    assert [path.name for path in (tmp_path / "site").iterdir()] == ["not_installed"]
