"""A moved cache serves `cuda` on the stand-in driver, where no compiler of any kind is left."""

import re
import subprocess
import sys

import pytest
import standin

pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.skipif(bool(standin.missing()), reason=str(standin.missing())),
]

CALLS = """
import numpy as np
import opgen
from opgen import ops
from opgen.runtime import backends
x = np.linspace(-3, 3, 600, dtype="f").reshape(20, 30)
runs, run = [], backends.run
backends.run = lambda *arguments: runs.append(1) or run(*arguments)
y = ops.elu(x, backend="cuda")
assert np.allclose(y, np.where(x > 0, x, np.expm1(x)))

from opgen.runtime.cuda import driver, results
from opgen.runtime.views import Layout
gpu = driver.get_gpu(0)
with gpu:
    array, pointer, _ = results.empty(gpu, None, Layout.of(x.shape, x.dtype))
    driver.check(driver.cuda.cuMemcpyHtoD(pointer, x.ctypes.data, x.nbytes), "copy")
    for _ in range(3):
        assert np.array_equal(ops.elu(array).get(), y)
assert len(runs) == 2, "the dispatcher did not take the repeated calls"
"""
NO_COMPILERS = """
import sys
import cuda.bindings.driver
sys.modules.update(dict.fromkeys(["pycuda", "ziglang", "cuda.bindings.nvrtc"]))
"""
MISS = """
from opgen.tools import doctor
print(doctor.report())
for op, gpu.arch in [(ops.relu, "sm_99"), (ops.elu, "sm_80")]:
    gpu._kernels.clear()
    try:
        op(x[:4], backend="cuda")
    except opgen.BackendUnavailable as problem:
        print(repr(str(problem)))
"""


@pytest.mark.parametrize("name", ["nvrtc", pytest.param("pycuda", marks=pytest.mark.peers)])
def test_a_moved_cache_serves_a_gpu_with_no_compiler(name, tmp_path):
    if name == "pycuda":
        pytest.importorskip("pycuda")
    gpu = standin.environment()

    def run(script, environment):
        command = [sys.executable, "-W", "error::UserWarning", "-c", script]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run(CALLS, gpu | {"OPGEN_CUDA_COMPILER": name, "OPGEN_CACHE_DIR": str(tmp_path / "filled")})
    moved = (tmp_path / "filled").rename(tmp_path / "moved")
    bare = {setting: gpu[setting] for setting in ("LD_LIBRARY_PATH", "PYTHONPATH")}
    bare |= {"PATH": "", "OPGEN_CACHE_DIR": str(moved)}
    printed = run(NO_COMPILERS + CALLS + MISS, bare)
    assert re.search(r"\ncuda +works from the cache alone, with 1 kernel\(s\)\. NVRTC", printed)
    assert re.search(r"\ncached +1 cuda kernel\(s\) for sm_99: elu_forward\n", printed)
    for op, arch in (("relu", "sm_99"), ("elu", "sm_80")):
        assert re.search(rf"\b{op}: NVRTC is not installed.*kernel for {arch}\. To warm", printed)
