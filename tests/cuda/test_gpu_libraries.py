"""Sessions with torch's and CuPy's arrays, on a real GPU."""

import os

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from small_kernels import BLOCK_SUM, DOUBLE, add, kernel_text, run

from opgen.errors import BackendUnavailable
from opgen.runtime.cuda.session import open_session, probe

pytestmark = pytest.mark.gpu

X = np.arange(600, dtype=np.float32).reshape(20, 30)
LONG_DELAY = 2**31  # in cycles of the GPU


@pytest.fixture(autouse=True)
def real_gpu():
    if "OPGEN_STANDIN_DRIVER" in os.environ:
        pytest.skip("needs a real GPU, not the stand-in driver")
    try:
        probe("cuda")
    except BackendUnavailable as error:
        pytest.skip(f"needs a real GPU: {error}")


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("needs a build of torch for CUDA")
    return module


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def test_the_gpu_agrees_with_the_simulator():
    x = np.random.default_rng(0).standard_normal(4096, np.float32)
    assert_array_equal(run(BLOCK_SUM, x, backend="cuda"), run(BLOCK_SUM, x))


def test_tensors_come_from_torchs_allocator(torch):
    x = torch.tensor(X, device="cuda", requires_grad=True)
    before = torch.cuda.memory_allocated()
    y = add(x.T, x.T + 1, through_temporary=True)
    assert torch.cuda.memory_allocated() >= before + X.nbytes
    assert_array_equal((y + 1).cpu(), 4 * X.T + 3)
    assert run(DOUBLE, x[:0], backend="cuda").shape == (0, 30)
    assert run(DOUBLE, x[0, 1], backend="cuda").item() == 2


def test_bfloat16_tensors(torch):
    x = torch.tensor(X, device="cuda", dtype=torch.bfloat16)
    text = kernel_text("if (i < p.n) p.y[i] = __bfloat162float(p.x[i]);", "__nv_bfloat16")
    assert torch.equal(run(text, x, backend="cuda"), x.float())


def test_torchs_side_stream_is_followed_without_waiting(torch):
    source = torch.tensor(X, device="cuda")
    x = torch.zeros_like(source)
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        add(source, source, through_temporary=True)  # Loading kernels may wait for the device.
        torch.cuda.synchronize()
        torch.cuda._sleep(LONG_DELAY)
        x.copy_(source)
        y = add(x, x, through_temporary=True)
        assert not stream.query()
        assert_array_equal(y.cpu(), 4 * X)


def test_torch_graphs_capture_and_replay(torch):
    x = torch.zeros(X.shape, device="cuda")
    half = np.array(0.5, np.float32)
    add(x, half, through_temporary=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with open_session("cuda", [x]) as session:
            assert session.capturing
        y = add(x, half, through_temporary=True)
    for scale in (1, 2):
        x.copy_(torch.tensor(scale * X))
        graph.replay()
        assert_array_equal(y.cpu(), 2 * scale * X + 1)


def test_tensors_on_a_second_device(torch):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = torch.tensor(X, device="cuda:1")
    y = add(x, x)
    assert (y.device, torch.cuda.current_device()) == (x.device, 0)
    assert_array_equal(y.cpu(), 2 * X)
    with pytest.raises(ValueError, match="different devices"):
        add(x, x.to("cuda:0"))


def test_cupy_arrays_on_a_side_stream(cupy):
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.asarray(X) + 1
        before = cupy.get_default_memory_pool().used_bytes()
        y = add(x[::-1], x, through_temporary=True)
        assert type(y) is cupy.ndarray
        assert cupy.get_default_memory_pool().used_bytes() >= before + X.nbytes
        assert_array_equal(y.get(), 2 * (X[::-1] + X + 2))
        assert run(DOUBLE, x.T, backend="cuda").strides == x.T.strides


def test_torch_and_cupy_mix(torch, cupy):
    with cupy.cuda.Stream(non_blocking=True), torch.cuda.stream(torch.cuda.Stream()):
        y = add(torch.tensor(X, device="cuda"), cupy.asarray(X) * 2)
        assert_array_equal(y.cpu(), 3 * X)
