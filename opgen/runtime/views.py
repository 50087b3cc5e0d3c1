"""How the runtime sees a device array, whichever library it is of."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

# The driver, DLPack and the array interface all know CUDA's legacy default stream by this number.
DEFAULT_STREAM = 1

Made = tuple[Any, int, int | None]  # a new array, its address, and the stream that it belongs to


class Layout(NamedTuple):
    """An array to allocate. It is dense in some order of its axes. Strides and size count bytes."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...]
    size: int

    @classmethod
    def of(cls, shape: tuple[int, ...], dtype: Any, strides: Sequence[int] | None = None) -> Layout:
        """Without strides, it is in C order."""
        if strides is None:
            strides = [dtype.itemsize * math.prod(shape[at + 1 :]) for at in range(len(shape))]
        return cls(shape, dtype, tuple(map(int, strides)), math.prod(shape) * dtype.itemsize)

    def on_host(self) -> np.ndarray[Any, Any]:
        """`np.empty`, with these strides."""
        return np.ndarray(self.shape, self.dtype, strides=self.strides if self.size else None)


class ArrayLibrary(NamedTuple):
    """A kind of device array. Each is a constant: the dispatcher knows it by its address."""

    empty: Callable[[Any, View, Layout], Made]  # takes the `Gpu`, which is current, and the leader
    serves_temporaries: bool = False  # its allocator is safe to use in the order of its stream
    foreign: bool = False  # results cannot be of its own kind, so it leads only among its like
    blind: bool = False  # it cannot be told to wait for a kernel that writes to one of its arrays


class View(NamedTuple):
    """The fields are in the order that native/python/key.c reads them in."""

    array: Any
    library: ArrayLibrary
    pointer: int  # of its first element
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: np.dtype[Any]
    writable: bool
    device: int | None  # None where only the driver can tell
    stream: int | None  # on which it is being worked; None if it is ready on all
    loan: object = None  # what else must last while it is used


def checked(view: View) -> View:
    """Refuses what no kernel can read. A misaligned access would end every use of the device."""
    _, _, offsets, shape, strides, dtype, *_ = view
    if not dtype.isnative:
        raise TypeError(f"device arrays must be in native byte order, got {dtype.str}")
    for size, stride in zip(shape, strides):
        if size > 1:
            offsets |= stride
    if offsets % dtype.alignment and 0 not in shape:
        raise ValueError(
            f"the device array is not aligned for {dtype}: "
            f"address {view.pointer:#x}, strides {strides}"
        )
    return view


def ghost(view: View) -> np.ndarray[Any, Any]:
    """An ndarray with the view's addresses, which it keeps alive. On a GPU it must not be read."""
    interface = {
        "version": 3,
        "data": (view.pointer or 1, not view.writable),
        "shape": view.shape,
        "strides": view.strides,
        "typestr": f"|V{view.dtype.itemsize}",
    }
    raw = np.asarray(SimpleNamespace(__array_interface__=interface, view=view))
    array: np.ndarray[Any, Any] = raw.view(view.dtype)
    return array
