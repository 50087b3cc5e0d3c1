"""The GPU benchmark and report, as far as they can run with no GPU."""

import json
import os
import runpy
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SCRIPT = runpy.run_path(str(ROOT / "scripts" / "gpu_report.py"))

# The stand-in driver keeps no time, so each pair of events is given as 8 ms apart.
ON_THE_STAND_IN = """
from benchmarks import gpu_set
from opgen.tools.bench import devices
devices.installed = lambda module: False
devices.PyCudaGpu.milliseconds = lambda self, start, end: 8.0
gpu_set.main()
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


def benchmark(script, tmp_path, *more, env=None):
    path = tmp_path / "figures.json"
    options = ["--sizes=4K", "--rounds=1", "--ops=dropout,chain", f"--json={path}", *more]
    done = python("-c", script, *options, env=env)
    assert done.returncode == 0, done.stderr
    data = json.loads(path.read_text())
    assert not data["failures"], done.stderr
    assert {title: len(rows) for title, rows in data["results"].items()} == {
        "4K float32": 2,
        "4K bfloat16": 2,
        "The fused chain": 4,
    }
    return [row for rows in data["results"].values() for row in rows]


@pytest.mark.peers
def test_the_benchmark_runs_through_pycuda(tmp_path):
    standin = runpy.run_path(str(ROOT / "tests" / "cuda" / "standin.py"))
    if reason := standin["missing"]():
        pytest.skip(reason)
    rows = benchmark(ON_THE_STAND_IN, tmp_path, env=standin["environment"]())
    assert all(list(row["timings"]) == ["opgen"] for row in rows)


@pytest.mark.peers
def test_the_benchmark_runs_on_tensors(tmp_path):
    pytest.importorskip("torch")
    rows = benchmark(ON_CPU_TENSORS, tmp_path, "--peers=torch")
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


def test_the_report_tells_passes_failures_and_overruns_apart(tmp_path):
    steps = SCRIPT["Steps"](os.environ, tmp_path)

    def step(name, code, seconds):
        return steps.run(name, [sys.executable, "-c", code], time.monotonic() + seconds)

    outcomes = [
        step("good", "pass", 600),
        step("bad", "raise SystemExit('race'.upper())", 600),
        step("endless", "import time; time.sleep(600)", 0),
    ]
    text = SCRIPT["markdown"]("Some Card", outcomes)
    for part in ("Some Card", "good | passed", "bad | FAILED", "RACE", "endless | OUT OF TIME"):
        assert part in text


def test_only_missing_packages_are_unpacked(tmp_path):
    for name in ("pytest", "not_installed"):
        with zipfile.ZipFile(tmp_path / f"{name}-1.0-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}/__init__.py", "")
    SCRIPT["unpack_wheels"](tmp_path, tmp_path / "site")
    assert [path.name for path in (tmp_path / "site").iterdir()] == ["not_installed"]
