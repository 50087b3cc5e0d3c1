"""Arrays of libraries that opgen does not know, and their streams, on the stand-in driver."""

import copy
import gc
import sys
import weakref
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import standin
from numpy.testing import assert_array_equal
from scenarios import (
    EVERY_PATH,
    Interfaced,
    Lent,
    X,
    add,
    captured,
    cuda,
    driver_does,
    on_standin,
    python_runs,
    side_stream,
    start,
)

import opgen
from opgen import ops

pytestmark = pytest.mark.skipif(bool(standin.missing()), reason=str(standin.missing()))
LONG = np.arange(40000, dtype=np.float32) % 7
centred = opgen.loads("inputs: [x]\noutputs: [y]\nforward: y = x - max(x, -1)")


@on_standin("no pycuda", "no compiler")
def test_a_view_waits_for_its_lazy_producer():
    for _ in range(2):
        x = Interfaced(X, side_stream())
        x.changed(data=(x.pointer + 19 * 120 + 4, False), shape=(20, 10), strides=(-120, 12))
        assert np.isnan(x.now()).all()
        with driver_does(syncs=0, copies=0):
            y = add(x, x)
        assert_array_equal(y.get(), 2 * X[::-1, 1::3])


@on_standin(*EVERY_PATH)
def test_work_stays_on_the_arrays_own_stream():
    for _ in range(2):
        x = Interfaced(LONG, side_stream())
        with driver_does(syncs=0, events=0, allocations=2):
            assert centred(x, out=x) is x
        cuda("cuStreamSynchronize", 0)
        assert np.isnan(x.now()).all()
        with driver_does(frees=2):
            cuda("cuStreamSynchronize", x.stream)
        assert_array_equal(x.now(), LONG - 6)


@on_standin(*EVERY_PATH)
def test_other_streams_are_ordered_before_and_after():
    for stream in (None, side_stream(), side_stream()):
        leader, other = Interfaced(X, stream), Interfaced(3 * X, side_stream())
        with driver_does(syncs=0):
            y = add(leader, other)
        cuda("cuMemsetD32Async", other.pointer, 0, X.size, other.stream)  # Its owner reuses it.
        cuda("cuStreamSynchronize", other.stream)
        assert_array_equal(y.get(), 4 * X)


@on_standin(*EVERY_PATH)
def test_a_graph_replays_a_call_and_a_random_op_refuses():
    x, y = Interfaced(LONG, stream := side_stream()), Interfaced(LONG, stream)
    centred(x, out=y), ops.drop_path(x, out=y), centred(x)
    cuda("cuStreamSynchronize", stream)
    with captured(stream) as replay:
        centred(x, out=y)
        with pytest.raises(RuntimeError, match=r"drop_path.*a CUDA graph would replay one mask"):
            ops.drop_path(x, out=y)
        with pytest.raises(RuntimeError, match="graph capture: pass out="):
            centred(x)
    for values in (2 * LONG, -LONG):
        cuda("cuMemcpyHtoD", x.pointer, values.ctypes.data, values.nbytes)
        replay()
        cuda("cuStreamSynchronize", stream)
        assert_array_equal(y.now(), values - values.max())


@on_standin(*EVERY_PATH)
def test_arrays_that_name_no_stream_may_join_a_capture():
    x, lent, y = Interfaced(X, stream := side_stream()), Lent(2 * X), Interfaced(X)
    add(x, lent, out=y)
    for _ in range(2):
        with captured(stream) as replay:
            add(x, lent, out=y)
            add(x, y, out=x)
        before = x.now()
        replay()
        cuda("cuStreamSynchronize", stream)
        assert_array_equal(x.now(), 2 * before + 2 * X)


@on_standin("no pycuda")
def test_an_array_whose_dlpack_refuses_is_read_in_another_way_if_it_has_one():
    def refuse(self, **_):
        raise RuntimeError("no stream is supported")

    on_gpu = {"__dlpack_device__": lambda self: (2, 0), "__dlpack__": refuse}
    as_host = {"__array__": lambda self, *_, **__: X}
    assert_array_equal(add(type("Both", (Interfaced,), on_gpu)(X), 1.0).get(), X + 1)
    for members in (on_gpu, on_gpu | {"__dlpack_device__": refuse}):
        assert_array_equal(add(type("Host", (), members | as_host)(), 1.0), X + 1)
    with pytest.raises(RuntimeError, match="no stream is supported"):
        add(type("Neither", (), on_gpu)(), 1.0)


@on_standin("no pycuda", "no compiler")
def test_dlpack_comes_before_the_array_interface():
    """As in JAX, the interface names no stream though the array is not ready, or refuses."""
    for dtype in (np.float32, ml_dtypes.bfloat16, np.int32, np.bool_):
        for versioned in (False, True):
            x = Lent(X.astype(dtype), versioned)
            with driver_does(syncs=0, copies=0, launches=1):
                y = add(x, 1.0)
            assert_array_equal(y.get(), add(x.values, 1.0, backend="numpy"), strict=True)
    doubled = opgen.fuse(lambda x: ops.relu(x) * 2)
    assert_array_equal(doubled(Lent(X)).get(), 2 * X)
    with pytest.raises(TypeError, match="must hold real numbers, not complex64"):
        add(Lent(X.astype(np.complex64)), 1.0)


@pytest.mark.exhaustive
@on_standin("no pycuda")
def test_float8_arrays_are_borrowed_and_lent():
    halve = opgen.loads("inputs: [x]\noutputs: {y: {dtype: x}}\nforward: y = x / 2")
    for dtype in (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2):
        values = np.array([[0.5, -3, 448, 12]], dtype)
        named = Interfaced(values)
        named.dtype = values.dtype
        for x in (Lent(values), named):
            y = halve(halve(x))  # the first result is read as a foreign array too
            assert y.dtype == dtype and y.get().astype(float).tolist() == [[0.125, -0.75, 112, 3]]


@on_standin("no pycuda", "no compiler")
def test_a_lent_array_lasts_until_its_kernels_are_done():
    for _ in range(2):
        x = Lent(X)
        alive, y = weakref.ref(x), add(x, x)
        del x
        opgen.release_memory()
        gc.collect()
        assert alive() is not None
        assert_array_equal(y.get(), 2 * X)
        cuda("cuStreamSynchronize", 0)
        opgen.release_memory()
        assert alive() is None


@on_standin(*EVERY_PATH)
def test_an_out_array_that_cannot_be_told_to_wait_is_written_before_the_call_returns():
    for _ in range(2):
        for out in (Interfaced(0 * X), Lent(0 * X, versioned=True, writable=True)):
            assert add(Interfaced(X), 1.0, out=out) is out
            assert_array_equal(out.now(), X + 1)
        for out in (Lent(X), Lent(X, versioned=True)):
            with pytest.raises(ValueError, match="read-only"):
                add(Interfaced(X), 1.0, out=out)


def check_that_a_result_names_its_stream(x):
    for _ in range(2):
        seen, y = Interfaced(X), add(x, 1.0)
        interface = y.__cuda_array_interface__
        seen.pointer = interface["data"][0]
        assert interface["stream"] == 1 and np.isnan(seen.now()).all()
        assert y.__dlpack_device__() == (2, 0)
        capsule = y.__dlpack__(stream=(reader := side_stream()))
        assert Lent.describe(capsule) == (seen.pointer, 2, 0, (20, 30), (30, 1), (2, 32, 1))
        cuda("cuStreamSynchronize", reader)
        assert_array_equal(seen.now(), X + 1)
        with driver_does(frees=0):
            del y
            cuda("cuStreamSynchronize", 0)
        with driver_does(frees=1):
            del capsule
            cuda("cuStreamSynchronize", 0)
    assert_array_equal(add(add(x, 1.0), 1.0).get(), X + 2)


@on_standin("no pycuda")
def test_a_result_never_claims_to_be_ready():
    check_that_a_result_names_its_stream(Interfaced(X))
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.copy(add(Interfaced(X), 1.0))


@pytest.mark.peers
@on_standin()
def test_nor_does_a_gpuarray():
    _, gpuarray = start()
    check_that_a_result_names_its_stream(gpuarray.to_gpu(X))
    check_that_a_result_names_its_stream(Interfaced(X))
    for x in (Interfaced(X), Lent(X)):
        assert isinstance(add(x, x), gpuarray.GPUArray)


@on_standin("no pycuda")
def test_a_repeated_call_with_out_only_reads_its_arrays():
    x, y = Interfaced(LONG, stream := side_stream()), Interfaced(LONG, side_stream())
    for alpha in (1.0, 2.0, 3.0):
        with python_runs() as seen:
            ops.leaky_relu(x, alpha, out=y), centred(x, out=x)
        files = {name.partition(":")[0] for name in seen}
        assert (files == {"device_arrays.py", "foreign.py", "views.py"}) is (alpha > 1), seen
    cuda("cuStreamSynchronize", stream)
    assert_array_equal(y.now(), 3 * (LONG - 6))


@on_standin()
def test_the_bridge_to_cupy_follows_its_current_stream_and_uses_its_allocator():
    """CuPy does not run on the stand-in, so this has the few parts of it that the bridge uses."""
    current, allocated = SimpleNamespace(ptr=0), []

    class Array:
        def __init__(self, shape, dtype, memptr, strides):
            self.shape, self.dtype, self.data, self.strides = shape, dtype, memptr, strides

    def alloc(size):
        allocated.append(size)
        return SimpleNamespace(ptr=int(cuda("cuMemAlloc", size)), device_id=0)

    parts = SimpleNamespace(alloc=alloc, get_current_stream=lambda device_id: current)
    sys.modules["cupy"] = SimpleNamespace(ndarray=Array, cuda=parts)
    for stream in (None, side_stream(), side_stream()):
        current.ptr, source = stream or 0, Interfaced(LONG, stream)
        memory = SimpleNamespace(ptr=source.pointer, device_id=0)
        allocated.clear()
        with driver_does(syncs=0, events=0, allocations=3):
            y = centred(Array(LONG.shape, LONG.dtype, memory, (4,)))
        assert type(y) is Array and len(allocated) == 3
        cuda("cuStreamSynchronize", current.ptr)
        source.pointer = y.data.ptr
        assert_array_equal(source.now(), LONG - 6)


@pytest.mark.peers
@on_standin()
def test_the_bridge_to_pytorch_hands_over_views_of_its_tensors():
    """The stand-in's kernels run on the host, so CPU tensors can play CUDA's."""
    import torch

    from opgen.bridges.pytorch import memory, native

    stream, read = side_stream(), memory._view

    def on_device(tensor):
        return read(tensor)._replace(device=0, stream=stream)

    memory._lend, native.connect = on_device, lambda: False  # C would see that they are not
    for dtype in (torch.float32, torch.bfloat16) * 2:
        x = torch.tensor(X - 300, dtype=dtype).T.requires_grad_()
        with driver_does(launches=3, syncs=0, events=0, allocations=0):
            y = ops.leaky_relu(x, 0.5)
            (dx,) = torch.autograd.grad(y, x, dy := torch.ones_like(y))
            out = ops.relu(plain := x.detach().clone(), out=plain)
        cuda("cuStreamSynchronize", stream)
        assert out is plain and torch.equal(out, x.relu()) and y.stride() == x.stride()
        assert torch.equal(y, torch.nn.functional.leaky_relu(x, 0.5))
        assert torch.equal(dx, torch.where(x > 0, dy, dy / 2))
