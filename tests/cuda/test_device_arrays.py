"""Reading other libraries' arrays. None of this needs a driver."""

import subprocess
import sys
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from standin import ROOT

from opgen.runtime.device_arrays import read
from opgen.runtime.views import Layout


def foreign(**changes):
    interface = {"shape": (2, 3), "typestr": "<f4", "data": (4096, False), "version": 3}
    return SimpleNamespace(__cuda_array_interface__={**interface, **changes})


def memory_of(view):
    return view.pointer, view.shape, view.strides, view.dtype, view.writable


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
    assert memory_of(read(foreign(**changes))) == expected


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
        read(foreign(**changes))


@pytest.mark.parametrize(
    ("named", "used"), [(None, None), (0, 1), (1, 1), (2, 2), (0x7F00, 0x7F00)]
)
def test_streams(named, used):
    assert read(foreign(stream=named)).stream == used


@pytest.mark.parametrize(
    "value", [np.ones(3), np.float32(1), 1.0, [1], None, SimpleNamespace(), np.ma.ones(2)]
)
def test_host_values(value):
    assert read(value) is None


@pytest.mark.peers
def test_jax_arrays_on_the_cpu_are_host_values():
    jnp = pytest.importorskip("jax.numpy")
    assert read(jnp.ones(3, jnp.bfloat16)) is None


@pytest.mark.peers
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "bfloat16", "float64"])
def test_dlpack_capsules_agree_with_pytorchs(dtype):
    torch = pytest.importorskip("torch")
    from opgen.runtime.cuda import dlpack

    base = torch.arange(24).reshape(4, 6).to(getattr(torch, dtype))
    tensor, size = base[1:, ::2].T, base.element_size()
    expected = base.data_ptr() + 6 * size, (3, 3), (2 * size, 6 * size), dtype
    for lend in (tensor.__dlpack__, lambda stream: tensor.__dlpack__()):
        view = dlpack.borrow(SimpleNamespace(__dlpack__=lend), None, None, True)
        assert (*memory_of(view)[:3], view.dtype.name) == expected
    assert memory_of(dlpack.borrow(base[0, 0], None, None, True))[1:3] == ((), ())

    capsule = dlpack.lend(view, 0)
    dlpack.DlTensor.from_address(
        dlpack._address_in(capsule, b"dltensor")
    ).device_type = 1  # the CPU
    assert torch.equal(torch.from_dlpack(capsule), tensor)


@pytest.mark.peers
def test_tensors_are_read_and_allocated_as_on_any_device():
    torch = pytest.importorskip("torch")
    from opgen.bridges.pytorch.memory import LIBRARY, _view

    base = torch.ones(4, 6, dtype=torch.bfloat16, requires_grad=True)
    assert read(base) is None
    view = _view(base[1:, ::2].T)
    assert memory_of(view) == (base.data_ptr() + 12, (3, 3), (4, 12), ml_dtypes.bfloat16, True)
    for dtype in map(np.dtype, (bool, np.uint8, np.int64, np.float16, ml_dtypes.bfloat16)):
        strides = (dtype.itemsize, 2 * dtype.itemsize)
        layout = Layout((2, 3), dtype, strides, 6 * dtype.itemsize)
        tensor, pointer, _ = LIBRARY.empty(None, view, layout)
        assert memory_of(_view(tensor)) == (pointer, (2, 3), strides, dtype, True)


def test_without_cuda_bindings_the_error_says_what_to_install():
    code = "import sys, opgen; sys.modules['cuda'] = None; opgen.ops.relu(1.0, backend='cuda')"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert "BackendUnavailable: cuda-bindings cannot be imported" in done.stderr
    assert 'pip install "opgen[nvrtc]"' in done.stderr
