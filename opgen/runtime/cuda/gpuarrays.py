"""PyCUDA's GPUArrays, on the default stream and from the allocator of the one that leads."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

import pycuda.driver
from pycuda import gpuarray

from opgen.runtime.cuda import driver
from opgen.runtime.cuda.driver import Gpu, Memory, check, cuda
from opgen.runtime.cuda.results import Exported
from opgen.runtime.views import DEFAULT_STREAM, ArrayLibrary, Layout, Made, View, checked

_contexts: dict[Gpu, Any] = {}


class GPUArray(Exported, gpuarray.GPUArray):  # type: ignore[misc]
    """PyCUDA's own would name no stream, and so claim to be ready while its kernel is queued."""

    def __reduce__(self) -> tuple[Any, ...]:
        return gpuarray.to_gpu, (self.get(),)  # as PyCUDA has it, for its own class alone

    @property
    def _pointer(self) -> int:  # type: ignore[override]
        return 0 if self.gpudata is None else int(self.gpudata)

    @property
    def _gpu(self) -> Gpu:  # type: ignore[override]
        pointer = self._pointer
        return driver.get_gpu(driver.locate(pointer)[0] if pointer else driver.current_ordinal())


class _Allocation(pycuda.driver.PointerHolderBase):  # type: ignore[misc]
    """It takes the place of `mem_alloc`'s, whose free waits for the whole device, and leaks in any
    thread but the context's."""

    def __init__(self, memory: Memory) -> None:
        super().__init__()
        self._memory, self.free = memory, memory.free

    def get_pointer(self) -> int:
        return self._memory.pointer

    gpudata = property(get_pointer)  # the name by which PyCUDA takes it as a kernel's argument
    __int__ = __index__ = get_pointer


def read(array: Any) -> View:
    library = LIBRARY if array.allocator is pycuda.driver.mem_alloc else _POOLED
    pointer = 0 if array.gpudata is None else int(array.gpudata)
    layout = array.shape, array.strides, array.dtype
    return checked(View(array, library, pointer, *layout, True, None, DEFAULT_STREAM))


def _wrap(memory: Any, allocator: Any, layout: Layout) -> Made:
    array = GPUArray(layout.shape, layout.dtype, allocator, None, memory, layout.strides)
    return array, 0 if memory is None else int(memory), DEFAULT_STREAM


def empty(gpu: Gpu, like: View, layout: Layout) -> Made:
    memory = _Allocation(Memory(gpu, layout.size)) if layout.size else None
    return _wrap(memory, pycuda.driver.mem_alloc, layout)


@contextlib.contextmanager
def _known_to_pycuda(gpu: Gpu) -> Iterator[None]:
    """Puts the current context on PyCUDA's own stack too, as its allocators require."""
    current = pycuda.driver.Context.get_current()
    # Memory remembers the context object, and only that object's thread can free it.
    if current is not None and current.handle == gpu.context:
        yield
        return
    if gpu not in _contexts:
        _contexts[gpu] = pycuda.driver.Device(gpu.ordinal).retain_primary_context()
        # Its destructor would call the driver, and warn in another thread or in a forked child.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_contexts[gpu]))
    _contexts[gpu].push()
    try:
        yield
    finally:
        pycuda.driver.Context.pop()  # This leaves PyCUDA's last context current, whichever was.
        check(cuda.cuCtxSetCurrent(gpu.context), "make a context current")


def _empty_from_pool(gpu: Gpu, like: View, layout: Layout) -> Made:
    allocator = like.array.allocator
    with _known_to_pycuda(gpu):
        return _wrap(allocator(layout.size) if layout.size else None, allocator, layout)


LIBRARY = ArrayLibrary(empty)
# PyCUDA's pools ignore streams. They are safe, since GPUArrays lead on the default one.
_POOLED = ArrayLibrary(_empty_from_pool, serves_temporaries=True)
