"""The stand-in driver, as cuda.bindings sees it. The expected answers are from CUDA's manual."""

import functools
import os
import subprocess
import sys

import numpy as np
import pytest
import standin
from numpy.testing import assert_array_equal
from small_kernels import DOUBLE, kernel_text

from opgen.errors import CompileError
from opgen.runtime.cuda.compilers import find_cuda_compiler
from opgen.runtime.cuda.simulator import build_library

pytestmark = pytest.mark.skipif(bool(standin.missing()), reason=str(standin.missing()))

X = np.arange(64, dtype=np.float32)
BLOCKING, NON_BLOCKING = 0, 1
SCENARIOS = {}


def run(function, **variables):
    """Run a scenario in a process of its own, with the driver started and as its argument."""
    done = subprocess.run(
        [sys.executable, __file__, function.__name__],
        env=standin.environment() | variables,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def scenario(function):
    return SCENARIOS.setdefault(function.__name__, function)


def on_standin(function):
    scenario(function)
    return lambda: run(function)


class Driver:
    """cuda.bindings.driver without the prefix `cu`, where a call returns its result or raises."""

    def __init__(self):
        from cuda.bindings import driver

        self.api = driver
        self.Init(0)
        self.context = self.DevicePrimaryCtxRetain(0)
        self.CtxPushCurrent(self.context)

    def __getattr__(self, name):
        def call(*arguments):
            status, *results = getattr(self.api, f"cu{name}")(*arguments)
            if status:
                raise RuntimeError(self.GetErrorName(status).decode())
            return results[0] if results else None

        return call

    @functools.cached_property
    def kernel(self):
        image = build_library([DOUBLE], lambda: DOUBLE, "probe").read_bytes()
        return self.ModuleGetFunction(self.ModuleLoadData(image), b"probe")

    def double(self, x, y, stream):
        params = np.array([int(x), int(y), X.size], np.uint64)
        arguments = np.array([params.ctypes.data], np.uint64)
        self.LaunchKernel(self.kernel, 1, 1, 1, X.size, 1, 1, 0, stream, arguments.ctypes.data, 0)

    def upload(self, values):
        pointer = self.MemAlloc(values.nbytes)
        self.MemcpyHtoD(pointer, values, values.nbytes)
        return pointer

    def download(self, pointer, stream):
        values = np.zeros_like(X)
        self.MemcpyDtoHAsync(values, pointer, X.nbytes, stream)
        self.StreamSynchronize(stream)
        return values

    def capturing_stream(self, flags=NON_BLOCKING):
        stream = self.StreamCreate(flags)
        self.StreamBeginCapture(stream, self.api.CUstreamCaptureMode(0))
        return stream

    def event_on(self, stream):
        event = self.EventCreate(0)
        self.EventRecord(event, stream)
        return event


def refused(name):
    return pytest.raises(RuntimeError, match=f"^CUDA_ERROR_{name}$")


@on_standin
def test_work_is_pending_until_something_waits(cu):
    assert int(cu.CtxGetCurrent()) == int(cu.context)
    capability = [cu.DeviceGetAttribute(cu.api.CUdevice_attribute(n), 0) for n in (75, 76)]
    assert "sm_{}{}".format(*capability) == standin.ARCH
    stream, x, host = cu.StreamCreate(NON_BLOCKING), cu.MemAlloc(X.nbytes), X.copy()
    cu.EventQuery(cu.event_on(stream))
    cu.MemcpyHtoDAsync(x, host, X.nbytes, stream)
    host[:] = 0
    cu.double(x, x, stream)
    event = cu.event_on(stream)
    with refused("NOT_READY"):
        cu.EventQuery(event)
    with refused("NOT_READY"):
        cu.StreamQuery(stream)
    assert (standin.counters()["syncs"], standin.counters()["modules"]) == (0, 1)
    assert_array_equal(cu.download(x, stream), 2 * X)
    cu.EventQuery(event)
    cu.StreamQuery(stream)


@on_standin
def test_a_graph_replays_its_work_and_its_memory(cu):
    x, side = cu.upload(X), cu.StreamCreate(NON_BLOCKING)
    stream = cu.capturing_stream()
    temporary = cu.MemAllocAsync(X.nbytes, stream)
    cu.double(x, temporary, stream)
    cu.StreamWaitEvent(side, cu.event_on(stream), 0)
    cu.MemsetD32Async(int(temporary) + 4, 0, 1, side)
    cu.StreamWaitEvent(stream, cu.event_on(side), 0)
    cu.MemcpyDtoDAsync(x, temporary, X.nbytes, stream)
    cu.MemFreeAsync(temporary, stream)
    graph = cu.StreamEndCapture(stream)
    executable = cu.GraphInstantiate(graph, 0)
    cu.GraphDestroy(graph)
    assert_array_equal(cu.download(x, stream), X)
    for _ in range(3):
        cu.GraphLaunch(executable, side)
    cu.GraphExecDestroy(executable)
    assert_array_equal(cu.download(x, side), np.where(X == 1, 0, 8 * X))
    assert (standin.counters()["allocations"], standin.counters()["frees"]) == (4, 3)


@on_standin
def test_memory_that_a_graph_leaves_must_be_freed_before_its_next_launch(cu):
    x = cu.upload(X)
    stream = cu.capturing_stream()
    with refused("INVALID_VALUE"):
        cu.MemFreeAsync(x, stream)
    y = cu.MemAllocAsync(X.nbytes, stream)
    cu.double(x, y, stream)
    executable = cu.GraphInstantiate(cu.StreamEndCapture(stream), 0)
    cu.GraphLaunch(executable, stream)
    with refused("INVALID_VALUE"):
        cu.GraphLaunch(executable, stream)
    cu.MemFreeAsync(y, stream)
    cu.GraphLaunch(executable, stream)
    assert_array_equal(cu.download(y, stream), 2 * X)


@on_standin
def test_what_a_capture_forbids_invalidates_it(cu):
    x = cu.upload(X)
    outside = cu.event_on(cu.StreamCreate(NON_BLOCKING))
    for error, misuse in [
        ("STREAM_CAPTURE_UNSUPPORTED", cu.StreamSynchronize),
        ("STREAM_CAPTURE_UNSUPPORTED", cu.StreamQuery),
        ("STREAM_CAPTURE_UNSUPPORTED", lambda _: cu.CtxSynchronize()),
        ("STREAM_CAPTURE_UNSUPPORTED", lambda _: cu.MemAlloc(4)),
        ("CAPTURED_EVENT", lambda stream: cu.EventSynchronize(cu.event_on(stream))),
        ("STREAM_CAPTURE_ISOLATION", lambda stream: cu.StreamWaitEvent(stream, outside, 0)),
        ("STREAM_CAPTURE_IMPLICIT", lambda stream: cu.StreamWaitEvent(0, cu.event_on(stream), 0)),
        ("STREAM_CAPTURE_IMPLICIT", lambda _: cu.double(x, x, 0)),
    ]:
        stream = cu.capturing_stream(BLOCKING)
        with refused(error):
            misuse(stream)
        assert cu.StreamIsCapturing(stream).name == "CU_STREAM_CAPTURE_STATUS_INVALIDATED"
        with refused("STREAM_CAPTURE_INVALIDATED"):
            cu.StreamEndCapture(stream)
    stream, side = cu.capturing_stream(), cu.StreamCreate(NON_BLOCKING)
    cu.StreamWaitEvent(side, cu.event_on(stream), 0)
    cu.double(x, x, side)
    with refused("STREAM_CAPTURE_UNJOINED"):
        cu.StreamEndCapture(stream)
    assert_array_equal(cu.download(x, side), X)


@scenario
def compile_and_run(cu):
    compiler = find_cuda_compiler()
    assert compiler.name == os.environ["OPGEN_CUDA_COMPILER"]
    image = compiler.cubin([DOUBLE], lambda: DOUBLE, standin.ARCH)
    cu.kernel = cu.ModuleGetFunction(cu.ModuleLoadData(image), b"probe")
    x = cu.upload(X)
    cu.double(x, x, 0)
    assert_array_equal(cu.download(x, 0), 2 * X)
    assert ".target sm_80" in compiler.ptx(DOUBLE, "sm_80")

    only_on_a_gpu = kernel_text("__threadfence_system();")
    with pytest.raises(CompileError, match="__threadfence_system"):
        compiler.cubin([only_on_a_gpu], lambda: only_on_a_gpu, standin.ARCH)
    if compiler.name == "nvrtc":
        only_on_the_host = kernel_text("p.y[0] = __builtin_inff();")
        with pytest.raises(CompileError, match='"__builtin_inff" is undefined'):
            compiler.cubin([only_on_the_host], lambda: only_on_the_host, standin.ARCH)


@pytest.mark.parametrize("name", ["nvrtc", pytest.param("pycuda", marks=pytest.mark.peers)])
def test_each_compiler_gives_kernels_that_run_with_no_host_compiler_in_sight(name, tmp_path):
    if name == "pycuda":
        pytest.importorskip("pycuda")
    hidden = dict.fromkeys(["CXX", "CC", "PATH"], str(tmp_path / "missing"))
    run(compile_and_run, OPGEN_CUDA_COMPILER=name, OPGEN_CACHE_DIR=str(tmp_path), **hidden)


def test_nvrtc_does_not_start_the_driver():
    code = """
import opgen
from cuda.bindings import driver
opgen.show(opgen.ops.relu, target="ptx")
print(driver.cuDeviceGetCount()[0].name)
"""
    environment = standin.environment() | {"OPGEN_CUDA_COMPILER": "nvrtc"}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output == "CUDA_ERROR_NOT_INITIALIZED\n"


if __name__ == "__main__":
    SCENARIOS[sys.argv[1]](Driver())
