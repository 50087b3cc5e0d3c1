"""Reading other libraries' arrays, and finding nvcc. None of this needs a driver."""

import subprocess
import sys
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from small_kernels import BLOCK_SUM, kernel_text
from standin import ROOT

from opgen.bridges.device_arrays import FOREIGN, TORCH, View, describe, is_device_array
from opgen.errors import BackendUnavailable, CompileError
from opgen.runtime.cuda.nvcc import compile_cubin, find_nvcc


def foreign(**changes):
    interface = {"shape": (2, 3), "typestr": "<f4", "data": (4096, False), "version": 3}
    return SimpleNamespace(__cuda_array_interface__={**interface, **changes})


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, (4096, (2, 3), (12, 4), np.float32, True)),
        ({"strides": [4, -8], "data": (64, True)}, (64, (2, 3), (4, -8), np.float32, False)),
        ({"shape": (), "typestr": "<f8"}, (4096, (), (), np.float64, True)),
        ({"shape": (0,), "data": (None, False)}, (0, (0,), (4,), np.float32, True)),
        ({"typestr": "<V2"}, (4096, (2, 3), (6, 2), ml_dtypes.bfloat16, True)),
        ({"shape": (1,), "strides": (3,)}, (4096, (1,), (3,), np.float32, True)),
    ],
)
def test_describe(changes, expected):
    assert is_device_array(foreign(**changes))
    assert describe(foreign(**changes)) == View(*expected)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"mask": object()}, TypeError, "masked"),
        ({"typestr": ">f4"}, TypeError, "byte order"),
        ({"data": (4098, False)}, ValueError, "not aligned"),
        ({"strides": (12, 2)}, ValueError, "not aligned"),
    ],
)
def test_arrays_that_no_kernel_can_read(changes, error, message):
    with pytest.raises(error, match=message):
        describe(foreign(**changes))


@pytest.mark.parametrize(("named", "used"), [(None, None), (1, 0), (2, 2), (0x7F00, 0x7F00)])
def test_streams(named, used):
    assert FOREIGN.stream(foreign(stream=named)) == used


@pytest.mark.parametrize("value", [np.ones(3), np.float32(1), 1.0, [1], None, SimpleNamespace()])
def test_host_values(value):
    assert not is_device_array(value)
    with pytest.raises(TypeError, match="expected a device array"):
        describe(value)


@pytest.mark.peers
def test_tensors_are_read_and_allocated_as_on_any_device():
    torch = pytest.importorskip("torch")
    base = torch.ones(4, 6, dtype=torch.bfloat16, requires_grad=True)
    assert not is_device_array(base)
    view = TORCH.describe(base[1:, ::2].T)
    assert view == View(base.data_ptr() + 12, (3, 3), (4, 12), ml_dtypes.bfloat16, True)
    for dtype in map(np.dtype, (bool, np.uint8, np.int64, np.float16, ml_dtypes.bfloat16)):
        strides = (dtype.itemsize, 2 * dtype.itemsize)
        tensor, pointer = TORCH.empty(base, (2, 3), dtype, strides)
        assert TORCH.describe(tensor) == View(pointer, (2, 3), strides, dtype, True)
    with pytest.raises(TypeError, match="resolve_neg"):
        TORCH.describe(torch.ones(2, dtype=torch.complex64).conj().imag)


def test_without_pycuda_the_error_says_what_to_install():
    code = (
        "import sys; sys.modules['pycuda'] = None\n"
        "from opgen.runtime.cuda import nvcc, session; session.open_session('cuda', [])"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert "BackendUnavailable: PyCUDA is not installed: run `pip install" in done.stderr


def test_nvcc_is_sought_in_cuda_home_then_wheels_then_path(tmp_path, monkeypatch):
    places = [tmp_path / name / "bin" / "nvcc" for name in ("home", "site/nvidia/cu13", "path")]
    for place in places:
        place.parent.mkdir(parents=True)
        place.touch(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", str(places[2].parent))
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
    for place in places:
        assert find_nvcc() == place
        place.unlink()
    with pytest.raises(BackendUnavailable, match=r"pip install 'nvidia-cuda-nvcc==13\.0"):
        find_nvcc()


def test_the_real_nvcc_compiles_what_the_simulator_runs():
    try:
        find_nvcc()
    except BackendUnavailable as error:
        pytest.skip(str(error))
    cubin = compile_cubin(BLOCK_SUM, "sm_80")
    machine_is_cuda = int.from_bytes(cubin[18:20], "little") == 190
    assert cubin.startswith(b"\x7fELF") and machine_is_cuda
    with pytest.raises(CompileError, match="undeclared_name"):
        compile_cubin(kernel_text("undeclared_name();"), "sm_80")
