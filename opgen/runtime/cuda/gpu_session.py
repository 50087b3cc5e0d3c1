"""`cuda`: one call on a GPU, on the caller's device, stream and allocator.

One array leads: the first of torch, CuPy or PyCUDA, else the first device array. Kernels run on
its stream, and results are of its kind (GPUArrays, for a library that opgen does not know).
Other arrays' streams are joined by events, before and after, so the host never waits.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opgen.bridges.device_arrays import (
    DEFAULT_STREAM,
    FOREIGN,
    PYCUDA,
    AllocatingLibrary,
    Library,
    View,
    library_of,
)
from opgen.runtime.cuda.gpu_device import Allocation, Gpu, cuda, get_driver, get_gpu
from opgen.runtime.cuda.interface import Kernel, Session, host_empty


@dataclass(slots=True)
class _Buffer:
    """A handle to memory that becomes a GPUArray or a host array only if it is a result."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...]
    memory: Any


@functools.cache
def _gpuarray_type() -> Any:
    from pycuda.gpuarray import GPUArray  # slow, and only callers with GPUArrays need it

    return GPUArray


class GpuSession(Session):
    """Keeps the primary context current while it is open."""

    device: Gpu

    def __init__(self, arrays: Sequence[object]) -> None:
        self._driver = get_driver()
        self._arrays: list[tuple[Any, Library]] = []
        self._leader: Any = None
        self._library: Library | None = None
        host_shape = None
        for array in arrays:
            library = library_of(array)
            if library is None:
                host_shape = getattr(array, "shape", None) or host_shape
                continue
            self._arrays.append((array, library))
            if self._library is None or (self._library is FOREIGN and library is not FOREIGN):
                self._leader, self._library = array, library
        if host_shape and self._arrays:
            raise TypeError(
                f"a host array of shape {tuple(host_shape)} is mixed with device arrays: "
                "copy it to the device first"
            )
        self._views: dict[int, View] = {}  # by the id of an array in `_arrays`
        self.device = self._find_device()
        self._stream = DEFAULT_STREAM
        self._other_streams: set[int] = set()
        self._alive: list[object] = []
        self._temporaries: set[Allocation] = set()

    def _find_device(self) -> Gpu:
        found = None
        for array, library in self._arrays:
            ordinal = library.ordinal(array)
            if ordinal is None:
                view = self._views[id(array)] = library.describe(array)
                ordinal = self._locate(view)
            if found is None:
                found = ordinal
            elif ordinal is not None and ordinal != found:
                raise ValueError(
                    f"the arrays are on different devices, cuda:{found} and cuda:{ordinal}: "
                    "copy them to one"
                )
        return get_gpu(self._driver.current_ordinal() if found is None else found)

    def _locate(self, view: View) -> int | None:
        if 0 in view.shape:
            return None
        ordinal, context = self._driver.locate(view.pointer)
        if context and context != get_gpu(ordinal).context:
            raise ValueError(
                "a device array belongs to a private CUDA context, and opgen uses the primary one: "
                "import pycuda.autoprimaryctx in place of pycuda.autoinit, "
                "or call retain_primary_context() in place of make_context()"
            )
        return ordinal

    def __enter__(self) -> Session:
        self._driver.push(self.device.context)
        try:
            if self._library is not None:
                self._join_streams(self._library)
        except BaseException:
            self._driver.pop()
            raise
        return self

    def _join_streams(self, leading: Library) -> None:
        own = self._stream = leading.stream(self._leader) or DEFAULT_STREAM
        for array, library in self._arrays:
            # A known library has one current stream; a foreign array may name its own.
            if array is self._leader or (library is leading and library is not FOREIGN):
                continue
            stream = library.stream(array)
            if stream is not None and stream != own and stream not in self._other_streams:
                self._driver.order(stream, own)
                self._other_streams.add(stream)

    def __exit__(self, *exception: object) -> None:
        try:
            for memory in self._temporaries:
                memory.free()
            # What their owners do next, be it to read, overwrite or free, follows the kernels.
            for stream in self._other_streams:
                self._driver.order(self._stream, stream)
        finally:
            self._driver.pop()
            self._alive.clear()

    @property
    def capturing(self) -> bool:
        return self._stream != DEFAULT_STREAM and self._driver.is_capturing(self._stream)

    def view(self, array: object) -> View:
        if view := self._views.get(id(array)):
            return view
        if library := library_of(array):
            return library.describe(array)
        host = np.asarray(array)
        if host.ndim:
            return self._upload(host)
        _, pointer = self.empty((), host.dtype, ())
        self._driver.write_scalar(pointer, host.tobytes(), self._stream)
        return View(pointer, (), (), host.dtype, False)

    def _upload(self, host: NDArray[Any]) -> View:
        # A broadcast axis is sent once, and gaps not at all.
        dense = host[tuple(slice(None if stride else 1) for stride in host.strides)]
        if not dense.flags.forc:
            dense = dense.copy(order="K")
        _, pointer = self.empty(dense.shape, dense.dtype, dense.strides)
        if dense.size:
            cuda.memcpy_htod(pointer, dense.ravel(order="K").view(np.uint8))
        strides = tuple(new if old else 0 for old, new in zip(host.strides, dense.strides))
        return View(pointer, host.shape, strides, host.dtype, False)

    def empty(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[int, ...]
    ) -> tuple[object, int]:
        dtype = np.dtype(dtype)
        if isinstance(self._library, AllocatingLibrary):
            array, pointer = self._library.empty(self._leader, shape, dtype, strides)
            self._alive.append(array)
            return array, pointer
        size = math.prod(shape) * dtype.itemsize
        if size == 0:
            return _Buffer(shape, dtype, strides, None), 0
        allocator = self._allocator()
        if allocator is cuda.mem_alloc:
            memory = Allocation(self.device, size, self._stream)
            self._temporaries.add(memory)
        else:
            # PyCUDA's pools ignore streams. They are safe as GPUArrays lead on the default one.
            with self.device.known_to_pycuda():
                memory = allocator(size)
            self._alive.append(memory)
        return _Buffer(shape, dtype, strides, memory), int(memory)

    def _allocator(self) -> Any:
        return self._leader.allocator if self._library is PYCUDA else cuda.mem_alloc

    def launch(self, kernel: Kernel, grid: int, block: tuple[int, int], params: bytes) -> None:
        kernel.launch(grid, block, params, self._stream)  # type: ignore[attr-defined]

    def result(self, handle: object) -> object:
        if not isinstance(handle, _Buffer):
            return handle
        if self._library is None:
            array, memory = host_empty(handle.shape, handle.dtype, handle.strides)
            if memory.size:
                cuda.memcpy_dtoh(memory, int(handle.memory))
            return array
        if self._stream != DEFAULT_STREAM:
            if self.capturing:
                raise RuntimeError(
                    "opgen cannot allocate a result for this kind of array "
                    "under CUDA graph capture: pass out="
                )
            self._other_streams.add(DEFAULT_STREAM)  # where a GPUArray is read and freed
        if isinstance(handle.memory, Allocation):
            self._temporaries.discard(handle.memory)
            handle.memory.stream = DEFAULT_STREAM
        return _gpuarray_type()(
            handle.shape, handle.dtype, self._allocator(), None, handle.memory, handle.strides
        )
