"""`python -m benchmarks.static_cuda` runs, with Liger and without."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
CASE = ["--ops=rms_norm", "--columns=4096", "--directions=forward"]
WITHOUT_TRITON = (
    "import sys; sys.modules['triton'] = None; from benchmarks.static_cuda import main; main()"
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVIDIA's wheels need Linux")


def run(command, folder):
    path = folder / "figures.json"
    command = [sys.executable, *command, *CASE, f"--json={path}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("Static evidence, not a timing")
    (row,) = json.loads(path.read_text())["results"]
    return done.stdout, row


def test_without_triton_it_says_what_to_install(tmp_path):
    text, row = run(["-c", WITHOUT_TRITON], tmp_path)
    assert "pip install" in text
    assert (row["opgen"]["launches"], row["liger"]) == (1, None)


@pytest.mark.peers
def test_beside_liger(tmp_path):
    _, row = run(["-m", "benchmarks.static_cuda"], tmp_path)
    if not row["liger"]:
        pytest.skip("Triton and liger-kernel are not installed")
    for figures in row["opgen"], row["liger"]:
        assert 5 < figures["instructions"] < 30
        assert (figures["spills"], figures["launches"]) == (0, 1)
