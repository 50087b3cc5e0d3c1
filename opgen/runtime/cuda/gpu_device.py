"""A GPU's primary context, with the kernels loaded into it and the memory allocated from it."""

import contextlib
import ctypes
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from opgen.bridges.device_arrays import DEFAULT_STREAM
from opgen.errors import BackendUnavailable, CompileError
from opgen.runtime import cache
from opgen.runtime.cuda.driver import Driver, function_handle
from opgen.runtime.cuda.interface import Device, Kernel
from opgen.runtime.cuda.nvcc import find_nvcc, nvcc_options

__all__ = ["Allocation", "Gpu", "cuda", "describe_gpus", "get_driver", "get_gpu"]

_SIMULATOR_ADVICE = "The back end 'cuda-sim' runs the same kernels without a GPU."
_FORK_ADVICE = (
    "CUDA does not work in a child forked after CUDA started. "
    "Start workers with multiprocessing's 'spawn' or 'forkserver' method."
)

try:
    import pycuda.driver as cuda
except ImportError as error:
    if isinstance(error, ModuleNotFoundError):
        _advice = "PyCUDA is not installed: run `pip install pycuda`."
    else:
        _advice = f"PyCUDA cannot load the NVIDIA driver ({error}): install or update the driver."
    raise BackendUnavailable(f"{_advice} {_SIMULATOR_ADVICE}") from None


class _Process:
    """What this process has started of CUDA."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.driver: Driver | None = None
        self.gpus: dict[int, Gpu] = {}
        self.forked = False

    def after_fork(self) -> None:
        self.lock = threading.Lock()
        self.forked = self.driver is not None


_process = _Process()
os.register_at_fork(after_in_child=_process.after_fork)


def get_driver() -> Driver:
    """Return the driver, starting CUDA on the first call."""
    if _process.forked:
        raise BackendUnavailable(_FORK_ADVICE)
    if _process.driver is None:
        try:
            cuda.init()
        except cuda.Error as error:
            # This is the driver's answer where another library started CUDA before a fork.
            advice = _FORK_ADVICE if "initialization error" in str(error) else _SIMULATOR_ADVICE
            raise BackendUnavailable(f"CUDA found no usable GPU ({error}). {advice}") from None
        _process.driver = Driver()
    return _process.driver


def get_gpu(ordinal: int) -> "Gpu":
    """Return the one object for a device."""
    if gpu := _process.gpus.get(ordinal):
        return gpu
    with _process.lock:
        if ordinal not in _process.gpus:
            _process.gpus[ordinal] = Gpu(get_driver(), ordinal)
        return _process.gpus[ordinal]


def describe_gpus() -> str:
    """Name the GPUs and the tools, without creating a context."""
    get_driver()
    devices = [cuda.Device(ordinal) for ordinal in range(cuda.Device.count())]
    names = ", ".join(f"{device.name()} ({_arch(device)})" for device in devices)
    import pycuda

    return f"{names}; PyCUDA {pycuda.VERSION_TEXT}; {find_nvcc()}"


def _arch(device: Any) -> str:
    major, minor = device.compute_capability()
    return f"sm_{major}{minor}"


def _immortal(value: Any) -> Any:
    # PyCUDA's destructors call the driver, and warn when that happens in another thread, in a
    # forked child or after the driver has shut down. The driver cleans up at exit anyway.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


class GpuKernel(Kernel):
    """A function of a module that PyCUDA has loaded."""

    def __init__(self, name: str, function: Any, driver: Driver) -> None:
        super().__init__(name)
        self._function = function
        self._driver = driver
        self._handle = 0

    def launch(self, grid: int, block: tuple[int, int], params: bytes, stream: int) -> None:
        if not 0 < grid < 2**31:
            raise RuntimeError(f"kernel {self.name}: a grid holds 1 to 2^31 - 1 blocks, not {grid}")
        if stream != DEFAULT_STREAM:
            self._handle = self._handle or function_handle(self._function, self.name)
            self._driver.launch(self._handle, grid, block, params, stream)
            return
        try:
            # `prepared_call` ends in this, after a driver call and a repacking that are not needed.
            self._function._launch_kernel((grid,), block, params, 0, None)
        except cuda.Error as error:
            raise RuntimeError(f"CUDA could not launch the kernel {self.name}: {error}") from None


class Gpu(Device):
    """A device, used through the primary context that torch, CuPy and others share."""

    def __init__(self, driver: Driver, ordinal: int) -> None:
        super().__init__()
        device = cuda.Device(ordinal)
        self.driver = driver
        self.arch = _arch(device)
        self.has_memory_pools = driver.has_memory_pools(ordinal)
        self._pycuda_context = _immortal(device.retain_primary_context())
        self.context: int = self._pycuda_context.handle

    @contextlib.contextmanager
    def known_to_pycuda(self) -> Iterator[None]:
        """Put the context on PyCUDA's own stack too, as its modules and allocators require.

        Sessions push through the driver, because PyCUDA's pop leaves its own last context
        current, whichever device another library had chosen since. Use this inside a session.
        """
        current = cuda.Context.get_current()
        # Memory remembers the context object, and only that object's thread can free it.
        push = current is None or current.handle != self.context
        if push:
            self._pycuda_context.push()
        try:
            yield
        finally:
            if push:
                cuda.Context.pop()
            self.driver.set_current(self.context)

    def _load(self, key: Sequence[str], source: Callable[[], str], name: str) -> Kernel:
        nvcc = find_nvcc()
        options = nvcc_options(self.arch)

        def build(target: Path) -> None:
            from pycuda.compiler import compile_plain

            try:
                # PyCUDA's own cache runs the preprocessor on each hit, and its writes can tear.
                cubin = compile_plain(source(), options, keep=False, nvcc=str(nvcc), cache_dir=None)
            except cuda.CompileError as error:
                raise CompileError(str(error)) from None
            target.write_bytes(cubin)

        status = nvcc.stat()
        identity = f"{nvcc.resolve()} {status.st_size} {status.st_mtime_ns}"
        cubin = cache.fetch([identity, *options, *key], ".cubin", build).read_bytes()
        with self.known_to_pycuda():
            try:
                module = _immortal(cuda.module_from_buffer(cubin))
            except cuda.Error as error:
                raise BackendUnavailable(
                    f"The NVIDIA driver refused a kernel from {nvcc} ({error}). If that nvcc is "
                    "newer than the driver, update the driver or set CUDA_HOME to an older toolkit."
                ) from None
            return GpuKernel(name, module.get_function(name), self.driver)


class Allocation(cuda.PointerHolderBase):  # type: ignore[misc]
    """Device memory that is allocated and freed in stream order, so that neither waits.

    It takes the place of `mem_alloc`'s, whose free waits for the whole device and leaks in any
    thread but the context's.
    """

    gpudata = 0
    """The address, under the name by which PyCUDA accepts an object as a kernel's argument."""

    def __init__(self, gpu: Gpu, size: int, stream: int) -> None:
        super().__init__()
        self._process = _process  # A module's globals may be gone when this is collected.
        self._gpu = gpu
        self.stream = stream
        self.gpudata = gpu.driver.allocate(size, stream if gpu.has_memory_pools else None)

    def get_pointer(self) -> int:
        return self.gpudata

    def free(self) -> None:
        """Release the memory once the work now on `stream` is done."""
        pointer, self.gpudata = self.gpudata, 0
        if pointer and not self._process.forked:
            gpu = self._gpu
            gpu.driver.free(gpu.context, pointer, self.stream if gpu.has_memory_pools else None)

    __int__ = __index__ = get_pointer
    __del__ = free
