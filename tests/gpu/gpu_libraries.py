"""One adapter for each library of device arrays, so that a test is written once for all."""

import contextlib
import ctypes
import os
from importlib import import_module

import numpy as np
import pytest

STAND_IN = "OPGEN_STANDIN_DRIVER" in os.environ
_STALL = 1_000_000  # microseconds
_NON_BLOCKING = 1


def cuda(name, *arguments):
    status, *results = getattr(import_module("cuda.bindings.driver"), name)(*arguments)
    assert not status, f"{name}: {status!r}"
    return results[0] if results else None


class Library:
    """`put` returns when the data has arrived. `get` waits only as the library's users would."""

    stream = 0  # the current one

    def __init__(self):
        cuda("cuInit", 0)
        cuda("cuCtxSetCurrent", cuda("cuDevicePrimaryCtxRetain", cuda("cuDeviceGet", 0)))

    def put(self, array):
        placed = self._put(np.array(array, order="C"))
        cuda("cuCtxSynchronize")
        return placed

    def get(self, result):
        assert isinstance(result, self.kind)
        return result.get()

    def view(self, array, select):
        return select(array)

    def pointer(self, array):
        return array.__cuda_array_interface__["data"][0]

    def assign(self, target, source):
        """Queues a copy between contiguous arrays."""
        pointers = self.pointer(target), self.pointer(source)
        cuda("cuMemcpyDtoDAsync", *pointers, source.nbytes, self.stream)

    def stall(self):
        """Holds up what is queued next. The stand-in runs nothing until it is waited for."""
        if STAND_IN:
            return
        sleep, stream = ctypes.CDLL(None).usleep, ctypes.c_void_p(self.stream)
        launch = ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc
        assert launch(stream, sleep, ctypes.c_void_p(_STALL)) == 0

    def is_busy(self):
        (status,) = import_module("cuda.bindings.driver").cuStreamQuery(self.stream)
        return status.name == "CUDA_ERROR_NOT_READY"

    def close(self):
        cuda("cuCtxSynchronize")


class BareArray:
    """All that opgen may expect of an unknown library. `layout` is a view of a host twin."""

    def __init__(self, library, pointer, layout):
        self.library, self.pointer, self.layout = library, pointer, layout
        self.nbytes = layout.nbytes

    @property
    def __cuda_array_interface__(self):
        return {
            "shape": self.layout.shape,
            "typestr": self.layout.dtype.str,
            "strides": self.layout.strides,
            "data": (self.pointer, False),
            "stream": self.library.stream or 1,
            "version": 3,
        }


class Bare(Library):
    """Memory is freed at the end, since a free would wait for every stream."""

    def __init__(self):
        super().__init__()
        self.pointers = []

    def _put(self, array):
        self.pointers.append(pointer := int(cuda("cuMemAlloc", max(array.nbytes, 1))))
        if array.size:
            cuda("cuMemcpyHtoD", pointer, array.ravel().view(np.uint8), array.nbytes)
        return BareArray(self, pointer, array)

    def get(self, result):
        if not isinstance(result, BareArray):
            return result.get()
        host = np.empty_like(result.layout, order="C")
        cuda("cuStreamSynchronize", self.stream)
        cuda("cuMemcpyDtoH", host.ravel().view(np.uint8), result.pointer, host.nbytes)
        return host

    def view(self, array, select):
        layout = select(array.layout)
        return BareArray(
            self, array.pointer + layout.ctypes.data - array.layout.ctypes.data, layout
        )

    @contextlib.contextmanager
    def side_stream(self):
        self.stream = int(cuda("cuStreamCreate", _NON_BLOCKING))
        try:
            yield
        finally:
            self.stream = 0

    def capture(self, work):
        """On a side stream. Returns the results of `work`, and a function that replays it."""
        modes = import_module("cuda.bindings.driver").CUstreamCaptureMode
        cuda("cuStreamBeginCapture", self.stream, modes.CU_STREAM_CAPTURE_MODE_GLOBAL)
        try:
            results = work()
        finally:
            graph = cuda("cuStreamEndCapture", self.stream)
        ready = cuda("cuGraphInstantiate", graph, 0)
        return results, lambda: cuda("cuGraphLaunch", ready, self.stream)

    def close(self):
        super().close()
        for pointer in self.pointers:
            cuda("cuMemFree", pointer)


class PyCuda(Library):
    def __init__(self):
        self.module = pytest.importorskip("pycuda.gpuarray", reason="PyCUDA is not installed")
        self.kind = self.module.GPUArray
        import_module("pycuda.autoprimaryctx")
        super().__init__()

    # PyCUDA copies through the buffer protocol, which has no bfloat16.
    def _put(self, array):
        if array.dtype.name != "bfloat16":
            return self.module.to_gpu(array)
        return self.module.to_gpu(array.view(np.uint16)).view(array.dtype)

    def get(self, result):
        if result.dtype.name != "bfloat16":
            return super().get(result)
        return super().get(result.view(np.uint16)).view(result.dtype)


def _needing_a_real_gpu(name):
    if STAND_IN:
        pytest.skip(f"{name} does not run on the stand-in driver")
    return pytest.importorskip(name, reason=f"{name} is not installed")


class CuPy(Library):
    def __init__(self):
        self.module = _needing_a_real_gpu("cupy")
        self.kind = self.module.ndarray
        super().__init__()

    @property
    def stream(self):
        return self.module.cuda.get_current_stream().ptr

    def _put(self, array):
        return self.module.asarray(array)

    def side_stream(self):
        return self.module.cuda.Stream(non_blocking=True)

    def capture(self, work):
        stream = self.module.cuda.get_current_stream()
        stream.begin_capture()
        try:
            results = work()
        finally:
            graph = stream.end_capture()
        return results, graph.launch


class Torch(Library):
    device = "cuda"

    def __init__(self):
        self.module = _needing_a_real_gpu("torch")
        if not self.module.cuda.is_available():
            pytest.skip("this torch has no CUDA")
        super().__init__()

    @property
    def stream(self):
        return self.module.cuda.current_stream().cuda_stream

    def _put(self, array):
        torch = self.module
        if array.dtype.name != "bfloat16":
            return torch.from_numpy(array).to(self.device)
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(self.device)

    def get(self, result):
        assert result.device.type == self.device
        host = result.detach().cpu()
        if host.dtype != self.module.bfloat16:
            return host.numpy()
        return host.view(self.module.int16).numpy().view(import_module("ml_dtypes").bfloat16)

    def pointer(self, array):
        return array.data_ptr()

    def side_stream(self):
        return self.module.cuda.stream(self.module.cuda.Stream())

    def capture(self, work):
        graph = self.module.cuda.CUDAGraph()
        with self.module.cuda.graph(graph, stream=self.module.cuda.current_stream()):
            results = work()
        return results, graph.replay


class Jax(Library):
    def __init__(self):
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        self.module = _needing_a_real_gpu("jax")
        if self.module.default_backend() != "gpu":
            pytest.skip("this JAX has no CUDA")
        self.module.config.update("jax_enable_x64", True)
        super().__init__()

    def _put(self, array):
        return self.module.device_put(array).block_until_ready()

    def get(self, result):
        assert isinstance(result, self.module.Array)
        return np.asarray(result)

    def close(self):
        self.module.config.update("jax_enable_x64", False)
        super().close()


LIBRARIES = {"torch": Torch, "cupy": CuPy, "bare": Bare, "pycuda": PyCuda, "jax": Jax}
WRITABLE = ["torch", "cupy", "bare", "pycuda"]  # JAX has no views either
WITH_STREAMS = ["torch", "cupy", "bare"]


def among(names):
    """Runs a test with only these as its `library`."""
    return pytest.mark.parametrize("library", names, indirect=True)
