"""The thread pool on aarch64, and its memory ordering.

qemu orders memory as strongly as its host does, so it cannot show a missing barrier.
ThreadSanitizer can, on any processor. Forks are left to tests/runtime/test_executor.py, because
qemu 7 aborts when the child of a threaded program starts a thread.
"""

import subprocess
from pathlib import Path

import other_machines
import pytest

from opgen.runtime import native

pytestmark = pytest.mark.exhaustive


@pytest.fixture(scope="module", params=["aarch64", "thread-sanitizer"])
def stress(request, tmp_path_factory):
    program = tmp_path_factory.mktemp("pool") / "stress"
    if request.param == "aarch64":
        compiler, runner = [other_machines.aarch64_cc()], other_machines.on_aarch64()
    else:
        compiler, runner = ["gcc", "-g", "-fsanitize=thread"], []
    source, folder = Path(__file__).with_name("pool_stress.c"), Path(native.__file__).parent
    options = ["-O2", "-Wall", "-Werror", "-pthread", f"-I{folder}"]
    subprocess.run([*compiler, *options, source, "-o", program, "-lm"], check=True)
    return [*runner, program]


@pytest.mark.parametrize("scenario", ["jobs", "callers", "rounding"])
def test_the_pool_keeps_its_promises(stress, scenario):
    done = subprocess.run([*stress, scenario], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
