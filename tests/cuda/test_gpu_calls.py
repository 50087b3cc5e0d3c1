"""Calls on PyCUDA's arrays and on host arrays, on the stand-in driver."""

import contextlib
import copy
import ctypes
import itertools
import os
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import standin
from numpy.testing import assert_allclose, assert_array_equal
from scenarios import (
    EVERY_PATH,
    Interfaced,
    X,
    add,
    driver_does,
    kept_until_exit,
    on_standin,
    python_runs,
    start,
)
from small_kernels import DOUBLE

import opgen
from opgen import ops
from opgen.errors import BackendUnavailable, CompileError
from opgen.runtime.backends import probe

pytestmark = [
    pytest.mark.peers,
    pytest.mark.skipif(bool(standin.missing()), reason=str(standin.missing())),
]

LONG = np.arange(40000, dtype=np.float32) % 7
# A row this long is summed by two launches, with a temporary between them.
total = opgen.loads("name: total\ninputs: [x]\noutputs: [y]\nforward: y = sum(x, -1)")


@on_standin(*EVERY_PATH, "no pycuda")
def test_host_arrays_of_any_layout_go_both_ways():
    for x in (X, X.T, X[::-1, ::3], X[:0], np.array(3, np.float32)):
        y = add(x, x, backend="cuda")
        assert type(y) is np.ndarray
        assert_array_equal(y, x + x, strict=True)
    assert add(X.T, X.T, backend="cuda").strides == X.T.strides
    assert total(LONG, backend="cuda") == LONG.sum()
    wide, out = np.broadcast_to(X[0], (1000, 30)), np.empty((1000, 30), np.float32)
    with driver_does(copied_bytes=2 * 120 + out.nbytes):
        assert add(wide, wide, out=out, backend="cuda") is out
    assert_array_equal(out, 2 * wide)
    assert standin.library().standin_context_depth() == 0


@on_standin(*EVERY_PATH)
def test_gpuarrays_need_no_copy_sync_or_event():
    _, gpuarray = start()
    x, long = gpuarray.to_gpu(X), gpuarray.to_gpu(LONG)
    for _ in range(2):
        with driver_does(syncs=0, copies=0, events=0, launches=4, allocations=4):
            y, z = add(add(x, x), x[::-1]), total(long)
        assert isinstance(y, gpuarray.GPUArray)
        assert_array_equal(y.get(), 2 * X + X[::-1])
        assert z.get() == LONG.sum()
    assert_array_equal(y[3:5].get(), y.get()[3:5])
    assert add(x, x, out=x) is x
    assert_array_equal(x.get(), 2 * X)
    assert add(x[:0], x[:0]).shape == (0, 30)


@on_standin()
def test_a_result_works_in_the_users_own_kernels():
    driver, gpuarray = start()
    from opgen.runtime.cuda.compilers import find_cuda_compiler

    y = add(gpuarray.to_gpu(X), 1.0)
    cubin = find_cuda_compiler().cubin([DOUBLE], lambda: DOUBLE, standin.ARCH)
    function = driver.module_from_buffer(cubin).get_function("probe")
    for argument in (y, y.gpudata):
        expected = 2 * y.get()
        function(argument, argument, np.int64(600), block=(128, 1, 1), grid=(5, 1))
        assert_array_equal(driver.from_device(y.gpudata, X.shape, X.dtype), expected)
    kept_until_exit.append(y)


@on_standin()
def test_a_result_is_copied_and_pickled_as_any_gpuarray_is():
    _, gpuarray = start()
    y = add(gpuarray.to_gpu(X), 1.0)
    copies = copy.copy(y), copy.deepcopy(y), pickle.loads(pickle.dumps(y))
    add(y, 1.0, out=y)
    for each in copies:
        assert_array_equal(each.get(), X + 1)
    y.gpudata.free()
    assert y.ptr == y.gpudata.gpudata == 0


@on_standin()
def test_host_scalars_join_device_arrays_without_a_copy():
    _, gpuarray = start()
    x = gpuarray.to_gpu(X)
    for dtype in (np.bool_, np.float16, ml_dtypes.bfloat16, np.float32, np.float64, np.int64):
        for value in (-7.1, 0):
            scalar = np.array(value).astype(dtype)
            with driver_does(syncs=0, copies=0):
                y = add(x, scalar)
            assert_array_equal(y.get(), X.astype(y.dtype) + scalar.astype(y.dtype))


@on_standin(*EVERY_PATH)
def test_the_callers_pool_serves_results_and_temporaries():
    _, gpuarray = start()
    from pycuda.tools import DeviceMemoryPool

    pool = DeviceMemoryPool()
    x = gpuarray.to_gpu(LONG, allocator=pool.allocate)
    with driver_does(syncs=0, allocations=3):
        first, second = total(x), total(x)
    assert (pool.active_blocks, pool.held_blocks) == (3, 1)
    assert second.allocator == pool.allocate
    assert first.get() == second.get() == LONG.sum()


@on_standin()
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
            assert_allclose(got.get(), wanted, rtol=1e-4, atol=1e-4)


@on_standin()
def test_a_repeated_launch_runs_python_only_to_read_arrays_and_allocate_results():
    _, gpuarray = start()
    x, long, m, v = (gpuarray.to_gpu(each) for each in (X, LONG, 0 * X, 0 * X))
    reading = {"gpuarrays.py:read", "views.py:checked"}
    for step in (1, 2, 3):
        with python_runs() as in_place:
            ops.adamw(x, x, m, v, step, lr=0.1 / step, out=(x, m, v))
        with python_runs() as allocating:
            results = total(long), ops.dropout(m, 0.1 * step)
        kept_until_exit.append(results)
        assert (in_place == reading) is (step > 1), in_place
    files = {name.partition(":")[0] for name in allocating - reading}
    assert files == {"gpuarrays.py", "driver.py"}, allocating
    assert {name for name in allocating if "driver.py" in name} == {
        "driver.py:__init__",
        "driver.py:check",
    }
    p, first, second = X.astype(float), 0, 0
    for step in (1, 2, 3):
        first, second = 0.9 * first + 0.1 * p, 0.999 * second + 0.001 * p * p
        change = first / (1 - 0.9**step) / (np.sqrt(second / (1 - 0.999**step)) + 1e-8)
        p = p * (1 - 0.001 / step) - 0.1 / step * change
    assert_allclose(x.get(), p, rtol=1e-5)


@on_standin(*EVERY_PATH)
def test_a_repeated_call_notices_every_change():
    _, gpuarray = start()
    square = X[:, :20].copy() - 300
    for _ in range(3):
        for host, alpha, turned in itertools.product((square, -square), (0.5, 0.0), (False, True)):
            x = gpuarray.to_gpu(host)
            x, host = (x.T, host.T) if turned else (x, host)
            assert_array_equal(ops.leaky_relu(x, alpha).get(), np.maximum(host, alpha * host))
    x = gpuarray.to_gpu(X)
    for seed, p in itertools.product((1, 2, 1, 2), (0.5, 0.1)):
        expected = ops.dropout(X, p, seed=seed, backend="numpy")[1]
        assert_array_equal(ops.dropout(x, p, seed=seed)[1].get(), expected)
    assert len({ops.dropout(x)[1].get().tobytes() for _ in range(3)}) == 3
    with pytest.raises(ValueError, match=r"dropout requires 0 <= p <= 1, but got p = 1\.5"):
        ops.dropout(x, 1.5)
    with pytest.raises(ValueError, match="device arrays run on `cuda`"):
        ops.dropout(x, backend="cpu")
    assert_array_equal(ops.leaky_relu(X, 0.5, backend="numpy"), X)
    alive = weakref.ref(x)
    del x
    assert alive() is None


@on_standin(*EVERY_PATH)
def test_ops_write_to_device_arrays_that_overlap_their_inputs():
    _, gpuarray = start()
    for source, target in itertools.product([0, 1, 10] * 2, repeat=2):
        x, expected = gpuarray.to_gpu(X), X.copy()
        expected[target : target + 10] = X[source : source + 10] + 1
        out = x[target : target + 10]
        copied = abs(source - target) in (1, 9)
        with driver_does(launches=1 + copied, allocations=copied):
            assert add(x[source : source + 10], 1.0, out=out) is out
        assert_array_equal(x.get(), expected)


@on_standin()
def test_threads_launch_and_free_without_a_context():
    driver, gpuarray = start()
    x = gpuarray.to_gpu(X)

    def work(offset):
        return add(add(x, np.array(offset, np.float32)), x), add(X, X + offset, backend="cuda")

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(32)))
        for offset in range(32):
            assert_array_equal(results[offset][0].get(), 2 * X + offset)
            assert_array_equal(results[offset][1], 2 * X + offset)
        pool.submit(results.clear).result()
    driver.Context.synchronize()
    counters = standin.counters()
    assert counters["allocations"] - counters["frees"] == 1


@on_standin()
def test_exit_is_clean_after_cuda_started_in_a_thread():
    with ThreadPoolExecutor(1) as pool:
        assert_array_equal(pool.submit(add, X, X, backend="cuda").result(), 2 * X)
    assert_array_equal(add(X, X, backend="cuda"), 2 * X)


@on_standin(*EVERY_PATH)
def test_each_array_runs_on_its_own_device():
    driver, gpuarray = start()
    first = gpuarray.to_gpu(LONG)
    other = driver.Device(1).retain_primary_context()  # It has no memory pools.
    other.push()
    second = gpuarray.to_gpu(2 * LONG)
    other.pop()
    for _ in range(2):
        y, z = total(first), total(second)
        assert driver.Context.get_device() == driver.Device(0)
        assert (y.get(), z.__dlpack_device__()) == (LONG.sum(), (2, 1))
        other.push()
        assert z.get() == 2 * LONG.sum()
        other.pop()
    add(first, first)
    with pytest.raises(ValueError, match="different devices, cuda:0 and cuda:1"):
        add(first, second)

    # torch and CuPy change the device behind PyCUDA's back, and their choice must survive.
    standin.library().cuCtxSetCurrent(ctypes.c_void_p(other.handle))
    assert add(first, first).shape == LONG.shape
    assert driver.Context.get_device() == driver.Device(1)


@on_standin()
def test_arrays_that_cannot_be_used_are_refused_even_after_a_like_call():
    driver, gpuarray = start()
    x = gpuarray.to_gpu(X)
    add(x, x), add(x, Interfaced(X)), add(x, x, out=Interfaced(X))
    for arguments, out in (((x, X), None), ((x, x), X.copy()), ((X, X), x)):
        with pytest.raises(TypeError, match=r"host array of shape \(20, 30\) is mixed"):
            add(*arguments, out=out)
    with pytest.raises(ValueError, match="not memory known to CUDA"):
        add(x, Interfaced(X).changed(data=(X.ctypes.data, False)))
    with pytest.raises(ValueError, match="not aligned"):
        add(x, Interfaced(X).changed(data=(x.ptr + 2, False)))
    with pytest.raises(ValueError, match="read-only"):
        add(x, x, out=Interfaced(X).changed(data=(x.ptr, True)))
    private = driver.Device(0).make_context()
    hidden = gpuarray.to_gpu(X)
    for pair in ((hidden, hidden), (x, hidden)):
        with pytest.raises(ValueError, match="autoprimaryctx"):
            add(*pair)
    assert_array_equal(add(X, X, backend="cuda"), 2 * X)
    assert_array_equal(hidden.get(), X)
    private.pop()


@on_standin(*EVERY_PATH)
def test_failures_leave_no_context_current():
    from opgen.codegen.code import Code

    huge = np.broadcast_to(np.float32(1), 2**40)
    with pytest.raises(MemoryError, match=f"{2**42} bytes"):
        add(huge, huge, backend="cuda")
    key, source = Code.key, Code.source
    for number, (old, new, error, message) in enumerate(
        [
            ("namespace opgen {", "undeclared_name;", CompileError, "undeclared_name"),
            ("__launch_bounds__(128", "__launch_bounds__(32", RuntimeError, "launch a kernel"),
        ]
    ):
        Code.key = lambda *args, new=new: [*key(*args), new]
        Code.source = lambda *args, old=old, new=new: source(*args).replace(old, new)
        with pytest.raises(error, match=message):
            add(X[number:], X[number:], backend="cuda")
    Code.key, Code.source = key, source
    assert standin.library().standin_context_depth() == 0
    assert_array_equal(add(X, X, backend="cuda"), 2 * X)


def exit_code_of_child(x, expect_error):
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    refused = pytest.raises(BackendUnavailable, match=r"forked after CUDA started.*spawn")
    with refused if expect_error else contextlib.nullcontext():
        assert add(x, x, backend="cuda").shape == X.shape
    sys.exit(7)  # A full exit, so that destructors run.


@on_standin()
def test_a_child_forked_after_cuda_started_gets_a_clear_error():
    import pycuda.driver

    assert exit_code_of_child(X, expect_error=False) == 7
    pycuda.driver.init()  # as another library would
    assert exit_code_of_child(X, expect_error=True) == 7
    x = Interfaced(X)
    kept_until_exit.append(add(x, x))
    assert exit_code_of_child(x, expect_error=True) == 7
    assert_array_equal(add(x, x).get(), 2 * X)


@on_standin()
def test_a_kernel_is_loaded_once():
    """Two serve every length: one for whole packs, and one for the rest."""
    x = np.arange(20_000, dtype=np.float32)
    for length in 8, 9:
        add(x[:length], x[:length], backend="cuda")
    with driver_does(modules=0):
        for length in 7, 1024, 1031, 20_000:
            assert_array_equal(add(x[:length], x[:length], backend="cuda"), 2 * x[:length])


@on_standin()
def test_probe():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with pytest.raises(BackendUnavailable, match=r"no usable GPU.*cuda-sim"):
        probe("cuda")
    del os.environ["CUDA_VISIBLE_DEVICES"]
    for setting, name in (("", "PyCUDA"), ("nvrtc", "NVRTC"), ("pycuda", "PyCUDA")):
        os.environ["OPGEN_CUDA_COMPILER"] = setting
        assert probe("cuda").startswith(f"Stand-in GPU 0 (sm_99), Stand-in GPU 1 (sm_99); {name}")


@on_standin()
def test_a_list_takes_one_launch_for_each_variant():
    _, gpuarray = start()
    hosts = [np.arange(64 * size, dtype=kind) for size in range(1, 21) for kind in ("f4", "f8")]
    arrays = [gpuarray.to_gpu(each) for each in hosts]
    add(first := gpuarray.to_gpu(hosts[0]), first, out=first)  # a route without listed kernels
    for _ in range(2):
        with driver_does(launches=2, syncs=0):
            add.each(arrays, arrays, out=arrays)
    for array, host in zip(arrays, hosts):
        assert_array_equal(array.get(), 4 * host)


@pytest.mark.exhaustive
@on_standin("no compiler")
def test_lookups_scans_and_scatters_need_no_executor():
    ids, dy = np.array([3, 19, 3]), X[:3]
    window = opgen.loads("inputs: [x]\noutputs: [y]\nforward: y = recur(1, shift(x, 2, -1), -1)")
    assert_array_equal(window(X, backend="cuda")[:, 2:], np.cumsum(X, -1)[:, :-2])
    assert_array_equal(opgen.ops.embedding(ids, X, backend="cuda"), X[ids])
    dweight = opgen.ops.embedding_grad(ids, X, dy, backend="cuda")
    assert_array_equal(dweight[[3, 19, 0]], [dy[0] + dy[2], dy[1], np.zeros(30)])
