"""Other libraries' GPU arrays: where their data lies, and on which stream it is being worked.

No library is imported here. A value can only be a tensor if torch is loaded already.
"""

import functools
import math
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

DEFAULT_STREAM = 0
_LEGACY_STREAM = 1  # the array interface's name for the default stream


class View(NamedTuple):
    """The memory of an array. `pointer` is its first element's, and `strides` are in bytes."""

    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    writable: bool


class Library:
    """Reads any array through `__cuda_array_interface__`. Subclasses know one library better."""

    def describe(self, array: Any) -> View:
        interface = array.__cuda_array_interface__
        if interface.get("mask") is not None:
            raise TypeError("masked device arrays are not supported")
        dtype = np.dtype(interface["typestr"])
        if dtype.kind == "V" and dtype.itemsize == 2 and len(interface.get("descr", ())) <= 1:
            dtype = _numpy_dtype("bfloat16")  # It has no type string, and is exported as raw bytes.
        shape = tuple(map(int, interface["shape"]))
        strides = interface.get("strides")
        if strides is None:
            strides = [dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        pointer, read_only = interface["data"]
        return _checked(int(pointer or 0), shape, tuple(map(int, strides)), dtype, not read_only)

    def ordinal(self, array: Any) -> int | None:
        """Return the number of the array's device, or None if only the driver can tell."""
        return None

    def stream(self, array: Any) -> int | None:
        """Return the stream to order with, if any. The array's device is the current one."""
        stream = array.__cuda_array_interface__.get("stream")
        if stream is None:
            return None
        return DEFAULT_STREAM if stream == _LEGACY_STREAM else int(stream)


class AllocatingLibrary(Library):
    """A library whose allocator reuses memory in the order of its current stream."""

    def empty(
        self, like: Any, shape: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[int, ...]
    ) -> tuple[object, int]:
        """Return a dense array on the device of `like`, and its pointer."""
        raise NotImplementedError


class _PyCuda(Library):
    def describe(self, array: Any) -> View:
        pointer = 0 if array.gpudata is None else int(array.gpudata)
        return _checked(pointer, array.shape, array.strides, array.dtype, True)

    def stream(self, array: Any) -> int:
        return DEFAULT_STREAM


class _CuPy(AllocatingLibrary):
    def describe(self, array: Any) -> View:
        return _checked(array.data.ptr, array.shape, array.strides, array.dtype, True)

    def ordinal(self, array: Any) -> int | None:
        ordinal: int = array.data.device_id
        return ordinal if ordinal >= 0 else None

    def stream(self, array: Any) -> int:
        stream: int = sys.modules["cupy"].cuda.get_current_stream().ptr
        return DEFAULT_STREAM if stream == _LEGACY_STREAM else stream

    def empty(
        self, like: Any, shape: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[int, ...]
    ) -> tuple[object, int]:
        cupy = sys.modules["cupy"]
        memory = cupy.cuda.alloc(math.prod(shape) * dtype.itemsize)
        return cupy.ndarray(shape, dtype, memory, strides), memory.ptr


class _Torch(AllocatingLibrary):
    # A tensor's own array interface names no stream, and raises if the tensor requires grad.
    def describe(self, array: Any) -> View:
        if array.is_neg():
            raise TypeError("the tensor is negated lazily: pass `tensor.resolve_neg()`")
        dtype = _numpy_dtype(array.dtype)
        size = dtype.itemsize
        strides = tuple([stride * size for stride in array.stride()])
        return View(array.data_ptr(), tuple(array.shape), strides, dtype, True)

    def ordinal(self, array: Any) -> int:
        ordinal: int = array.get_device()
        return ordinal

    def stream(self, array: Any) -> int:
        # torch.compile's kernels call this too; `current_stream()` costs as much as a launch.
        stream: int = sys.modules["torch"]._C._cuda_getCurrentRawStream(array.get_device())
        return stream

    def empty(
        self, like: Any, shape: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[int, ...]
    ) -> tuple[object, int]:
        size = dtype.itemsize
        tensor = sys.modules["torch"].empty_strided(
            shape,
            [stride // size for stride in strides],
            dtype=_torch_dtype(dtype),
            device=like.device,
        )
        return tensor, tensor.data_ptr()


FOREIGN = Library()
PYCUDA = _PyCuda()
CUPY = _CuPy()
TORCH = _Torch()
_KNOWN = (
    ("torch", "Tensor", TORCH),
    ("cupy", "ndarray", CUPY),
    ("pycuda.gpuarray", "GPUArray", PYCUDA),
)


def library_of(value: Any) -> Library | None:
    """Return the library that reads `value`, or None if it is not a device array."""
    library = _library_of_type(value.__class__)
    if library is TORCH:
        return library if value.is_cuda else None
    if library is FOREIGN:
        interface = getattr(value, "__cuda_array_interface__", None)
        return library if isinstance(interface, Mapping) else None
    return library


def is_device_array(value: object) -> bool:
    """Say whether `value` is an array in the memory of a CUDA device."""
    return library_of(value) is not None


def describe(value: object) -> View:
    """Return the memory of a device array, without touching the device."""
    library = library_of(value)
    if library is None:
        raise TypeError(f"expected a device array, got {type(value).__name__}")
    return library.describe(value)


@functools.lru_cache(maxsize=256)
def _library_of_type(kind: type) -> Library | None:
    if kind is np.ndarray:
        return None
    for module, name, library in _KNOWN:
        if issubclass(kind, getattr(sys.modules.get(module), name, ())):
            return library
    return FOREIGN


def _checked(
    pointer: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: np.dtype[Any],
    writable: bool,
) -> View:
    if not dtype.isnative:
        raise TypeError(f"device arrays must be in native byte order, got {dtype.str}")
    # A misaligned access would end every use of the device in this process.
    offsets = pointer
    for size, stride in zip(shape, strides):
        if size > 1:
            offsets |= stride
    if offsets % dtype.alignment and 0 not in shape:
        raise ValueError(
            f"the device array is not aligned for {dtype}: address {pointer:#x}, strides {strides}"
        )
    return View(pointer, shape, strides, dtype, writable)


@functools.cache
def _numpy_dtype(torch_dtype: object) -> np.dtype[Any]:
    name = str(torch_dtype).removeprefix("torch.")
    if name == "bfloat16":
        import ml_dtypes

        bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return bfloat16
    try:
        return np.dtype(name)
    except TypeError:
        raise TypeError(f"tensors of {torch_dtype} are not supported") from None


@functools.cache
def _torch_dtype(dtype: np.dtype[Any]) -> Any:
    return getattr(sys.modules["torch"], dtype.name)
