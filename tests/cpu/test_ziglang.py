"""opgen with the ziglang wheel as its only compiler: kernels, the executor and the dispatcher."""

import subprocess
import sys
from pathlib import Path

import other_machines
import pytest

pytestmark = pytest.mark.exhaustive

SCRIPT = """
import sys
from opgen import ops
from opgen.runtime.compiler import find_compiler
from opgen.runtime.native import loader
from opgen.tools.check import cases, run
from opgen.tools.check.subject import Subject

backend, *calls = sys.argv[1:]
for name, dtype in (call.split(":") for call in calls):
    subject = Subject(getattr(ops, name))
    case = cases.branch_cases(subject)[0]._replace(dtype=dtype)
    report = run.run(subject, run.kernel_trials(subject, [backend], [case]))
    assert not report.failures, report.message
    assert {tally.verdict for tally in report.summary().values()} == {"ok"}
assert "ziglang" in find_compiler().command[0]
assert loader.extension(), "there is no dispatcher"
"""
CALLS = {
    "cpu": "sigmoid:float64 gelu:float32 rms_norm:float16 dropout:bfloat16 topk_softmax:float32",
    # Only the second has shared memory.
    "cuda-sim": "sigmoid:float64 layer_norm:float16",
}


@pytest.mark.parametrize("backend", CALLS)
def test_ops_match_higher_precision(backend, tmp_path, tmp_path_factory):
    environment = {
        "PATH": "",
        "PYTHONPATH": str(other_machines.ziglang_folder()),
        "OPGEN_CACHE_DIR": str(tmp_path),
        # zig first builds some libraries of its own, and these tests can share those.
        "HOME": str(tmp_path_factory.getbasetemp()),
    }
    done = subprocess.run(
        [
            sys.executable,
            "-W",
            "error::UserWarning",
            "-c",
            SCRIPT,
            backend,
            *CALLS[backend].split(),
        ],
        cwd=Path(__file__).parents[2],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
