"""GPUs, through NVIDIA's cuda-bindings: their contexts, their kernels and their memory.

Launches are the executor's. Handles are plain ints here.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from opgen.errors import BackendUnavailable
from opgen.runtime.cuda import compilers
from opgen.runtime.executable import Device, DeviceKind
from opgen.runtime.views import DEFAULT_STREAM

__all__ = ["Gpu", "Memory", "check", "cuda"]

_SIMULATOR_ADVICE = "The back end 'cuda-sim' runs the same kernels without a GPU."
_FORK_ADVICE = (
    "CUDA does not work in a child forked after CUDA started. "
    "Start workers with multiprocessing's 'spawn' or 'forkserver' method."
)

try:
    from cuda.bindings import driver as cuda
except ImportError as error:
    raise BackendUnavailable(
        f'cuda-bindings cannot be imported ({error}): run `pip install "opgen[nvrtc]"`. '
        + _SIMULATOR_ADVICE
    ) from None

gpus: dict[int, Gpu] = {}  # those that have been opened


def _explain(status: Any) -> str:
    return f"{(cuda.cuGetErrorString(status)[1] or b'').decode()} (error {int(status)})"


def check(answer: Sequence[Any], action: str) -> Any:
    """The last result of a call of the driver, whose status comes first."""
    if status := answer[0]:
        error = MemoryError if status == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY else RuntimeError
        raise error(f"CUDA could not {action}: {_explain(status)}")
    return answer[-1]


@functools.cache
def _starter() -> int:
    """Starts CUDA, and gives the process that did."""
    try:
        (status,) = cuda.cuInit(0)
    except (RuntimeError, OSError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise BackendUnavailable(
            f"The NVIDIA driver cannot be loaded ({reason}). {_SIMULATOR_ADVICE}"
        ) from None
    if status:
        # This is the driver's answer where another library started CUDA before a fork.
        forked = status == cuda.CUresult.CUDA_ERROR_NOT_INITIALIZED
        advice = _FORK_ADVICE if forked else _SIMULATOR_ADVICE
        raise BackendUnavailable(f"CUDA found no usable GPU: {_explain(status)}. {advice}")
    return os.getpid()


def start() -> None:
    if _starter() != os.getpid():
        raise BackendUnavailable(_FORK_ADVICE)


def _attribute(ordinal: int, name: str) -> int:
    attribute = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(check(cuda.cuDeviceGetAttribute(attribute, ordinal), "describe a GPU"))


def _arch(ordinal: int) -> str:
    major, minor = (_attribute(ordinal, f"COMPUTE_CAPABILITY_{n}") for n in ("MAJOR", "MINOR"))
    return f"sm_{major}{minor}"


def listed() -> list[tuple[str, str]]:
    """The name and the arch of each GPU, found without creating a context."""
    start()
    found = []
    for ordinal in range(check(cuda.cuDeviceGetCount(), "count the GPUs")):
        name = check(cuda.cuDeviceGetName(256, ordinal), "name a GPU").partition(b"\0")[0]
        found.append((name.decode(), _arch(ordinal)))
    return found


def describe() -> str:
    """Names the GPUs and the compiler."""
    names = ", ".join(f"{name} ({arch})" for name, arch in listed())
    return f"{names}; {compilers.find_cuda_compiler().description}"


def current_ordinal() -> int:
    """The device that this thread is using, or 0 if it uses none."""
    status, device = cuda.cuCtxGetDevice()
    return 0 if status else int(device)


def locate(pointer: int) -> tuple[int, int]:
    """The device of `pointer`, and its context, which is 0 for pooled memory."""
    names = "CONTEXT", "MEMORY_TYPE", "DEVICE_ORDINAL"
    asked = [getattr(cuda.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}") for name in names]
    answer = cuda.cuPointerGetAttributes(len(asked), asked, pointer)
    context, known, ordinal = map(int, check(answer, "find an array's device"))
    if not known:
        raise ValueError(f"the device array's address {pointer:#x} is not memory known to CUDA")
    return ordinal, context


def is_capturing(stream: int) -> bool:
    state = stream != DEFAULT_STREAM and check(cuda.cuStreamIsCapturing(stream), "query a stream")
    return bool(state)


def _record(stream: int) -> Any:
    event = check(cuda.cuEventCreate(cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING), "make an event")
    check(cuda.cuEventRecord(event, stream), "record an event")
    return event


def order(first: int, then: int) -> None:
    """Makes later work on the stream `then` wait for what `first` holds now."""
    event = _record(first)
    answer = cuda.cuStreamWaitEvent(then, event, 0)
    cuda.cuEventDestroy(event)  # The driver keeps it until the wait is over.
    check(answer, "order two streams")


def _load_module(image: bytes) -> Any:
    status, module = cuda.cuModuleLoadData(image)
    if status and status != cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise OSError(_explain(status))
    return check([status, module], "load a kernel")


class Gpu(Device):
    """It is used through the primary context, which PyTorch, CuPy and others share.

    A `with` block makes that context current, as loading a kernel or allocating requires.
    """

    def __init__(self, ordinal: int) -> None:
        self.ordinal, self.arch = ordinal, _arch(ordinal)
        self.context = int(check(cuda.cuDevicePrimaryCtxRetain(ordinal), "open a GPU"))
        self.has_memory_pools = bool(_attribute(ordinal, "MEMORY_POOLS_SUPPORTED"))
        self._loans, self._process = deque[tuple[Any, object]](), os.getpid()
        super().__init__(DeviceKind.CUDA, self._load_kernel, self.context, self.has_memory_pools)

    def usable(self, process: Any = os.getpid, exiting: Any = sys.is_finalizing) -> bool:
        """For destructors, which also run in a forked child, and when the globals are gone."""
        return process() == self._process and not exiting()

    def __enter__(self) -> None:
        check(cuda.cuCtxPushCurrent(self.context), "make a context current")

    def __exit__(self, *exception: object) -> None:
        cuda.cuCtxPopCurrent()

    def _load_kernel(self, key: Sequence[str], source: Callable[[], str], name: str) -> int:
        module = compilers.load_kernel(key, source, name, self.arch, _load_module)
        return int(check(cuda.cuModuleGetFunction(module, name.encode()), "find a kernel"))

    def _fetch(self, key: Sequence[str], source: Callable[[], str], name: str) -> None:
        # Only the caller's thread has the context, so this leaves the loading to it.
        compilers.load_kernel(key, source, name, self.arch, bytes)

    def hold(self, *loans: object) -> None:
        """Keeps `loans` until the work now on the default stream is done, and drops older ones."""
        if not self.usable():
            return
        # In any other mode, asking about an event would spoil a graph that is being captured.
        relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        mode = check(cuda.cuThreadExchangeStreamCaptureMode(relaxed), "ask about an event")
        try:
            with self, contextlib.suppress(IndexError):  # That is raised when none are left.
                if loans:
                    self._loans.append((_record(DEFAULT_STREAM), loans))
                while not cuda.cuEventQuery((oldest := self._loans.popleft())[0])[0]:
                    cuda.cuEventDestroy(oldest[0])
                self._loans.appendleft(oldest)
        finally:
            cuda.cuThreadExchangeStreamCaptureMode(mode)


def get_gpu(ordinal: int) -> Gpu:
    """The one object for a device."""
    start()
    return gpus.get(ordinal) or gpus.setdefault(ordinal, Gpu(ordinal))


class Memory:
    """Device memory that is allocated and freed in the order of a stream, so that neither waits."""

    pointer = 0

    def __init__(self, gpu: Gpu, size: int, stream: int = DEFAULT_STREAM) -> None:
        self.gpu, self._stream = gpu, stream
        if size:
            pooled = gpu.has_memory_pools
            answer = cuda.cuMemAllocAsync(size, stream) if pooled else cuda.cuMemAlloc(size)
            self.pointer = int(check(answer, f"allocate {size} bytes"))

    def free(self) -> None:
        """From any thread. It fails only when the context is lost, and then silently."""
        pointer, self.pointer = self.pointer, 0
        if pointer and self.gpu.usable() and not cuda.cuCtxPushCurrent(self.gpu.context)[0]:
            if self.gpu.has_memory_pools:
                cuda.cuMemFreeAsync(pointer, self._stream)
            else:
                cuda.cuMemFree(pointer)
            cuda.cuCtxPopCurrent()

    __del__ = free
