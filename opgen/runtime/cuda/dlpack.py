"""Reading and writing DLPack's capsules, by which array libraries lend each other memory."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any

from opgen.ir import dtypes
from opgen.runtime.views import ArrayLibrary, Layout, View, ghost

CUDA = 2  # DLDeviceType
_CODES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}  # DLDataTypeCode
_FLOAT8_CODES = {10: "float8_e4m3fn", 12: "float8_e5m2"}
_READ_ONLY_OR_COPIED = 0b11


class DlTensor(ctypes.Structure):
    _fields_ = (
        *(("data", c_void_p), ("device_type", c_int32), ("device", c_int32), ("ndim", c_int32)),
        *(("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)),
        *(("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("offset", c_uint64)),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        *(("major", c_uint32), ("minor", c_uint32), ("owner", c_void_p), ("deleter", c_void_p)),
        *(("flags", c_uint64), ("tensor", DlTensor)),
    )


# Prototypes of our own: `ctypes.pythonapi` shares its functions' types with all other users.
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_address_in = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def type_code(dtype: str) -> tuple[int, int]:
    """DLPack's code and bits for one of opgen's dtypes."""
    codes = {name: code for code, name in (_CODES | _FLOAT8_CODES).items()}
    kind = dtype if dtype in codes else dtype.rstrip("0123456789")
    return codes[kind], 8 * dtypes.ITEM_BYTES[dtype]


def borrow(array: Any, library: ArrayLibrary, stream: int, writable: bool) -> View:
    """Has `stream` wait for the array. The view's `loan` is the capsule, which keeps it valid.

    `writable` serves where the capsule is too old to say.
    """
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # It dates from before versions.
        capsule = array.__dlpack__(stream=stream)
    if (name := _name_of(capsule)) == b"dltensor_versioned":
        versioned = _Versioned.from_address(_address_in(capsule, name))
        if versioned.major != 1:
            raise TypeError(f"version {versioned.major} of DLPack is not supported")
        tensor, writable = versioned.tensor, not versioned.flags & _READ_ONLY_OR_COPIED
    else:
        tensor = DlTensor.from_address(_address_in(capsule, b"dltensor"))
    kind = _CODES.get(tensor.code) if tensor.lanes == 1 else None
    float8 = _FLOAT8_CODES.get(tensor.code) if (tensor.lanes, tensor.bits) == (1, 8) else None
    try:
        dtype = dtypes.to_numpy(float8 or ("bool" if kind == "bool" else f"{kind}{tensor.bits}"))
    except TypeError:
        shown = getattr(array, "dtype", f"DLPack's type {tensor.code}")
        raise TypeError(f"device arrays of {shown} are not supported") from None
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    steps = tensor.strides[: tensor.ndim] if tensor.strides else None
    strides = Layout.of(shape, dtype, steps and [step * dtype.itemsize for step in steps]).strides
    memory = (tensor.data or 0) + tensor.offset, shape, strides, dtype, writable
    device = tensor.device if tensor.device_type == CUDA else None  # Managed memory names none.
    return View(array, library, *memory, device, stream, capsule)


def lend(view: View, device: int) -> object:
    """A capsule that keeps the view alive. NumPy makes it, and it is then told where it lies."""
    capsule = ghost(view).view(f"u{view.dtype.itemsize}").__dlpack__()
    tensor = DlTensor.from_address(_address_in(capsule, b"dltensor"))
    names = view.dtype.name, view.dtype.name.rstrip("0123456789")
    tensor.code = next(code for code, name in (_CODES | _FLOAT8_CODES).items() if name in names)
    tensor.data, tensor.device_type, tensor.device = view.pointer, CUDA, device
    return capsule
