"""The real PyCUDA on the stand-in driver, with a process for each test."""

import contextlib
import ctypes
import itertools
import os
import struct
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import standin
from numpy.testing import assert_array_equal
from small_kernels import BLOCK_SUM, DOUBLE, add, compile_text, kernel_text, run

import opgen
from opgen import ops
from opgen.errors import BackendUnavailable, CompileError
from opgen.runtime.cuda.session import open_session, probe

pytestmark = [
    pytest.mark.peers,
    pytest.mark.skipif(bool(standin.missing()), reason=str(standin.missing())),
]

X = np.arange(600, dtype=np.float32).reshape(20, 30)
NON_BLOCKING = 1
SCENARIOS = {}
kept_until_exit = []


def on_standin(scenario):
    """Make a test that runs `scenario` in a process, which must then exit without a word."""
    SCENARIOS[scenario.__name__] = scenario

    def test():
        done = subprocess.run(
            [sys.executable, "-W", "error::UserWarning", __file__, scenario.__name__],
            env=standin.environment(),
            capture_output=True,
            text=True,
        )
        assert (done.returncode, done.stderr) == (0, ""), done.stderr

    return test


def start():
    """Set PyCUDA up as its users do."""
    import pycuda.autoprimaryctx  # noqa: F401
    from pycuda import driver, gpuarray

    return driver, gpuarray


@contextlib.contextmanager
def driver_does(**expected):
    before = standin.counters()
    yield
    after = standin.counters()
    done = {name: after[name] - before[name] for name in expected}
    assert done == expected, done


class Foreign:
    """A view of a GPUArray that offers nothing but the array interface."""

    def __init__(self, base, stream=None, offset=0, **changes):
        self.base = base
        self.__cuda_array_interface__ = {
            **base.__cuda_array_interface__,
            "data": (base.ptr + offset, False),
            "stream": stream and stream.handle,
            **changes,
        }


def produce_lazily(values):
    """Return an array that holds `values` only after a side stream has run, and that stream."""
    driver, gpuarray = start()
    stream = driver.Stream(NON_BLOCKING)
    source, target = gpuarray.to_gpu(values), gpuarray.empty(values.shape, values.dtype)
    driver.memcpy_dtod_async(target.ptr, source.ptr, source.nbytes, stream)
    kept_until_exit.extend([source, target, stream])
    assert np.isnan(target.get()).all()
    return target, stream


@on_standin
def test_host_arrays_of_any_layout_go_both_ways():
    for x in (X, X.T, X[::-1, ::3], np.broadcast_to(X[:, :1], X.shape), X[:1]):
        y = add(x, x[::-1], through_temporary=True)
        assert type(y) is np.ndarray
        assert_array_equal(y, 2 * (x + x[::-1]))
    for x in (X.reshape(4, 5, 30).transpose(1, 2, 0), X[:0], np.array(3, np.float32)):
        assert_array_equal(run(DOUBLE, x, backend="cuda"), 2 * x, strict=True)
    assert_array_equal(run(BLOCK_SUM, np.ones(256, np.float32), backend="cuda"), 128)
    with driver_does(copied_bytes=120), open_session("cuda", [X]) as session:
        assert session.view(np.broadcast_to(X[0], (1000, 30))).strides == (0, 4)
    assert standin.library().standin_context_depth() == 0


@on_standin
def test_gpuarrays_need_no_copy_sync_or_event():
    driver, gpuarray = start()
    x = gpuarray.to_gpu(X)
    with driver_does(syncs=0, copies=0, events=0, launches=3):
        y = add(add(x, x), x[::-1], through_temporary=True)
    assert type(y) is gpuarray.GPUArray
    with driver_does(frees=2):
        assert_array_equal(y.get(), 2 * (2 * X + X[::-1]))
    assert_array_equal(y[3:5].get(), y.get()[3:5])
    assert add(x, x, out=x) is x
    assert_array_equal(x.get(), 2 * X)
    assert run(DOUBLE, x[:0], backend="cuda").shape == (0, 30)

    # The result works in the user's own kernels, in each way that PyCUDA takes an array.
    with open_session("cuda", [x]) as session:
        function = compile_text(session, DOUBLE)._function
    for argument in (y, y.gpudata):
        expected = 2 * y.get()
        function(argument, argument, np.int64(600), block=(128, 1, 1), grid=(5, 1))
        assert_array_equal(driver.from_device(y.gpudata, X.shape, X.dtype), expected)
    kept_until_exit.append(y)


@on_standin
def test_host_scalars_join_device_arrays_without_a_copy():
    _, gpuarray = start()
    x = gpuarray.to_gpu(X)
    with driver_does(syncs=0, copies=0):
        y = add(x, np.array(0.1, np.float32))
    assert_array_equal(y.get(), X + np.float32(0.1))
    for dtype in (np.bool_, np.float16, ml_dtypes.bfloat16, np.float64, np.int64):
        scalar = np.array(-7.1).astype(dtype)
        with open_session("cuda", [x, scalar]) as session:
            pointer = session.view(scalar).pointer
            assert gpuarray.GPUArray((), dtype, gpudata=pointer).get() == scalar


@on_standin
def test_the_callers_pool_serves_results_and_temporaries():
    _, gpuarray = start()
    from pycuda.tools import DeviceMemoryPool

    pool = DeviceMemoryPool()
    x = gpuarray.to_gpu(X, allocator=pool.allocate)
    with driver_does(syncs=0, allocations=3):
        first = add(x, x, through_temporary=True)
        second = add(first, x, through_temporary=True)
    assert (pool.active_blocks, pool.held_blocks) == (3, 1)
    assert second.allocator == pool.allocate
    assert_array_equal(second.get(), 10 * X)


@on_standin
def test_a_foreign_view_waits_for_its_lazy_producer():
    base, stream = produce_lazily(X)
    view = Foreign(base, stream, offset=19 * 120 + 4, shape=(20, 10), strides=(-120, 12))
    with driver_does(syncs=0, copies=0):
        y = add(view, view, through_temporary=True)
    assert_array_equal(y.get(), 4 * X[::-1, 1::3])


@on_standin
def test_work_stays_on_the_foreign_stream():
    base, stream = produce_lazily(X)
    x = Foreign(base, stream, strides=None)
    with driver_does(syncs=0, events=0):
        add(x, x, out=x, through_temporary=True)
    assert np.isnan(base.get()).all()
    with driver_does(frees=1):
        stream.synchronize()
    assert_array_equal(base.get(), 4 * X)


@on_standin
def test_other_streams_are_ordered_before_and_after():
    driver, gpuarray = start()
    for leader in (gpuarray.to_gpu(X), Foreign(*produce_lazily(X))):
        base, stream = produce_lazily(3 * X)
        with driver_does(syncs=0):
            y = add(leader, Foreign(base, stream))
        driver.memset_d32_async(base.ptr, 0, base.size, stream)  # The owner reuses its array.
        stream.synchronize()
        assert_array_equal(y.get(), 4 * X)


@on_standin
def test_ops_keep_gpuarrays_on_the_device_with_no_copy_or_sync():
    _, gpuarray = start()
    x, w = gpuarray.to_gpu(X), gpuarray.to_gpu(X[0].copy())

    def step(_=None):
        y = ops.dropout(ops.layer_norm(x, w), 0.25, seed=3)[0]
        return y, ops.layer_norm_grad(x, w, None, y)[1], fused(x, w)

    fused = opgen.grad(lambda x, w: ops.silu(x * w), 1)
    step()
    with driver_does(syncs=0, copies=0), ThreadPoolExecutor(4) as pool:
        results = list(pool.map(step, range(8)))
    y = ops.dropout(ops.layer_norm(X, X[0]), 0.25, seed=3)[0]
    expected = y, ops.layer_norm_grad(X, X[0], None, y)[1], fused(X, X[0])
    for found in results:
        for got, wanted in zip(found, expected):
            assert isinstance(got, gpuarray.GPUArray)
            np.testing.assert_allclose(got.get(), wanted, rtol=1e-4, atol=1e-4)


@on_standin
def test_a_repeated_call_notices_every_change():
    _, gpuarray = start()
    square = X[:, :20].copy() - 300
    for _ in range(3):
        for host, alpha, turned in itertools.product((square, -square), (0.5, 0.0), (False, True)):
            x = gpuarray.to_gpu(host)
            x, host = (x.T, host.T) if turned else (x, host)
            assert_array_equal(ops.leaky_relu(x, alpha).get(), np.maximum(host, alpha * host))
    x = gpuarray.to_gpu(X)
    for seed in (1, 2, 1, 2):
        expected = ops.dropout(X, seed=seed, backend="numpy")[1]
        assert_array_equal(ops.dropout(x, seed=seed)[1].get(), expected)
    assert len({ops.dropout(x)[1].get().tobytes() for _ in range(3)}) == 3
    with pytest.raises(ValueError, match="device arrays run on `cuda`"):
        ops.dropout(x, backend="cpu")
    assert_array_equal(ops.leaky_relu(X, 0.5), X)
    alive = weakref.ref(x)
    del x
    assert alive() is None


@on_standin
def test_ops_write_to_device_arrays_that_overlap_their_inputs():
    _, gpuarray = start()
    x = gpuarray.to_gpu(X - 300)
    with driver_does(launches=1, allocations=0):
        assert ops.relu(x, out=x) is x
    ops.leaky_relu(x[:-1], out=x[1:])
    assert_array_equal(x.get()[1:], np.maximum(X - 300, 0)[:-1])
    with pytest.raises(ValueError, match="device arrays run on `cuda`"):
        ops.relu(x, backend="cpu")
    with pytest.raises((TypeError, ValueError), match="host"):
        ops.swiglu(x, X)


@on_standin
def test_a_random_op_refuses_under_graph_capture():
    driver, gpuarray = start()
    stream, x = driver.Stream(NON_BLOCKING), gpuarray.to_gpu(X)
    on_stream = Foreign(x, stream)
    standin.library().standin_set_capturing(ctypes.c_void_p(stream.handle), True)
    with pytest.raises(RuntimeError, match="CUDA graph"):
        ops.drop_path(on_stream, out=on_stream)


@on_standin
def test_capture_is_seen():
    base, stream = produce_lazily(X)
    x = Foreign(base, stream)
    for capturing in (False, True):
        standin.library().standin_set_capturing(ctypes.c_void_p(stream.handle), capturing)
        with open_session("cuda", [x]) as session:
            assert session.capturing is capturing
    with driver_does(launches=1, events=0, syncs=0):
        add(x, x, out=x)
    with pytest.raises(RuntimeError, match="graph capture: pass out="):
        add(x, x)


@on_standin
def test_threads_launch_and_free_without_a_context():
    driver, gpuarray = start()
    x = gpuarray.to_gpu(X)

    def work(offset):
        return add(add(x, np.array(offset, np.float32)), x), add(X, X + offset)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(32)))
        for offset in range(32):
            assert_array_equal(results[offset][0].get(), 2 * X + offset)
            assert_array_equal(results[offset][1], 2 * X + offset)
        pool.submit(results.clear).result()
    driver.Context.synchronize()
    counters = standin.counters()
    assert counters["allocations"] - counters["frees"] == 1


@on_standin
def test_exit_is_clean_after_cuda_started_in_a_thread():
    with ThreadPoolExecutor(1) as pool:
        assert_array_equal(pool.submit(add, X, X).result(), 2 * X)
    assert_array_equal(add(X, X), 2 * X)


@on_standin
def test_each_array_runs_on_its_own_device():
    driver, gpuarray = start()
    first = gpuarray.to_gpu(X)
    other = driver.Device(1).retain_primary_context()
    other.push()
    second = gpuarray.to_gpu(X)
    other.pop()
    y = add(second, second, through_temporary=True)
    assert driver.Context.get_device() == driver.Device(0)
    with pytest.raises(ValueError, match="different devices, cuda:0 and cuda:1"):
        add(first, y)
    other.push()
    assert_array_equal(y.get(), 4 * X)
    other.pop()

    # torch and CuPy change the device behind PyCUDA's back, and their choice must survive.
    standin.library().cuCtxSetCurrent(ctypes.c_void_p(other.handle))
    assert run(DOUBLE, first, backend="cuda").shape == X.shape
    assert driver.Context.get_device() == driver.Device(1)


@on_standin
def test_arrays_that_cannot_be_used_are_refused():
    driver, gpuarray = start()
    x = gpuarray.to_gpu(X)
    with pytest.raises(TypeError, match=r"host array of shape \(20, 30\) is mixed"):
        add(x, X)
    with pytest.raises(ValueError, match="not memory known to CUDA"):
        add(x, Foreign(x, data=(X.ctypes.data, False)))
    private = driver.Device(0).make_context()
    hidden = gpuarray.to_gpu(X)
    with pytest.raises(ValueError, match="autoprimaryctx"):
        add(hidden, hidden)
    assert_array_equal(add(X, X), 2 * X)
    assert_array_equal(hidden.get(), X)
    private.pop()


@on_standin
def test_failures_leave_no_context_current():
    with pytest.raises(CompileError, match="undeclared_name"):
        run(kernel_text("undeclared_name();"), X, backend="cuda")
    for grid, block, size in ((0, (32, 1), 24), (1, (512, 1), 24), (1, (32, 1), 16)):
        with pytest.raises(RuntimeError, match="kernel probe"), open_session("cuda", []) as session:
            session.launch(compile_text(session, DOUBLE), grid, block, struct.pack(f"{size}x"))
    with pytest.raises(MemoryError, match=f"{2**42} bytes"), open_session("cuda", []) as session:
        session.empty((2**40,), np.dtype(np.float32), (4,))
    assert standin.library().standin_context_depth() == 0
    assert_array_equal(add(X, X), 2 * X)


def exit_code_of_child(expect_error):
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    refused = pytest.raises(BackendUnavailable, match=r"forked after CUDA started.*spawn")
    with refused if expect_error else contextlib.nullcontext():
        assert_array_equal(add(X, X), 2 * X)
    sys.exit(7)  # A full exit, so that destructors run.


@on_standin
def test_a_child_forked_after_cuda_started_gets_a_clear_error():
    import pycuda.driver

    assert exit_code_of_child(expect_error=False) == 7
    pycuda.driver.init()  # as another library would
    assert exit_code_of_child(expect_error=True) == 7
    with open_session("cuda", []) as session:
        kept_until_exit.append(session.empty((4,), np.dtype(np.float32), (4,)))
    assert_array_equal(add(X, X), 2 * X)
    assert exit_code_of_child(expect_error=True) == 7
    assert_array_equal(add(X, X), 2 * X)


@on_standin
def test_cubins_are_cached_on_disk():
    with open_session("cuda", []) as session:
        kernel = compile_text(session, DOUBLE)
        assert session.device.compile([DOUBLE], pytest.fail, "probe") is kernel
        session.device._kernels.clear()
        assert session.device.compile([DOUBLE], pytest.fail, "probe") is not kernel


@on_standin
def test_probe():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with pytest.raises(BackendUnavailable, match=r"no usable GPU.*cuda-sim"):
        probe("cuda")
    del os.environ["CUDA_VISIBLE_DEVICES"]
    description = probe("cuda")
    assert "Stand-in GPU 0 (sm_99), Stand-in GPU 1 (sm_99)" in description
    assert str(Path(os.environ["CUDA_HOME"], "bin", "nvcc")) in description


if __name__ == "__main__":
    SCENARIOS[sys.argv[1]]()
