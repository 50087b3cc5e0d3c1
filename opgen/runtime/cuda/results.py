"""Results that opgen allocates itself. They belong to the default stream, and say so."""

from __future__ import annotations

import math
from typing import Any, NoReturn

import numpy as np

from opgen.runtime.cuda import dlpack, driver
from opgen.runtime.cuda.driver import Gpu, Memory, check, cuda
from opgen.runtime.views import DEFAULT_STREAM, Layout, Made, View

_NO_STREAM = -1  # from a reader that does its own ordering


class Exported:
    """Lets any library read an array whose kernel may still be queued."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    _pointer: int
    _gpu: Gpu

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        # The type string of float8_e5m2 is one that NumPy itself cannot read.
        typestr = self.dtype.str.replace("f1", "V1") if self.dtype.itemsize == 1 else self.dtype.str
        layout = {"shape": self.shape, "strides": self.strides, "typestr": typestr}
        return layout | {"data": (self._pointer, False), "stream": DEFAULT_STREAM, "version": 3}

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._gpu.ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: object = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        pointer, gpu = self._pointer, self._gpu
        if copy or dl_device not in (None, (dlpack.CUDA, gpu.ordinal)):
            raise BufferError("this array is lent where it lies, and cannot be copied on the way")
        if stream not in (None, 0, DEFAULT_STREAM, _NO_STREAM):
            with gpu:
                driver.order(DEFAULT_STREAM, stream)
        library: Any = None
        view = View(self, library, pointer, self.shape, self.strides, self.dtype, True, None, None)
        return dlpack.lend(view, gpu.ordinal)


class DeviceArray(Exported):
    """A result for a library that opgen cannot allocate from, where PyCUDA is not installed."""

    def __init__(self, gpu: Gpu, layout: Layout) -> None:
        self._layout, self._memory = layout, Memory(gpu, layout.size)
        self._pointer, self._gpu = self._memory.pointer, gpu
        self.shape, self.dtype, self.strides, self.nbytes = layout
        self.ndim, self.size = len(self.shape), math.prod(self.shape)

    def __reduce__(self) -> NoReturn:
        raise TypeError("an array in a GPU's memory cannot be copied or pickled: use its get()")

    def get(self) -> np.ndarray[Any, Any]:
        """A copy on the host. It waits for the kernels."""
        array, pointer = self._layout.on_host(), self._pointer
        if pointer:
            with self._gpu:
                check(cuda.cuMemcpyDtoH(array.ctypes.data, pointer, array.nbytes), "copy an array")
        return array


def empty(gpu: Gpu, like: object, layout: Layout) -> Made:
    array = DeviceArray(gpu, layout)
    return array, array._pointer, DEFAULT_STREAM
