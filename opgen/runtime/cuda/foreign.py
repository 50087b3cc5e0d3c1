"""Device arrays of libraries that opgen does not know, read by DLPack or the array interface."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from opgen.ir import dtypes
from opgen.runtime.cuda import dlpack, driver, results
from opgen.runtime.views import (
    DEFAULT_STREAM,
    ArrayLibrary,
    Layout,
    Made,
    View,
    checked,
    dense_strides,
)


class _Loan:
    """Keeps an array's memory, after a call has let go of it, until that call's kernels are done.

    Its library does not know of those kernels, and would be free to use the memory again.
    """

    def __init__(self, view: View) -> None:
        self._view, self._gpus = view, driver.gpus

    def __del__(self) -> None:
        if gpu := self._gpus.get(self._view.device or 0):
            with contextlib.suppress(RuntimeError):  # A lost context runs no more kernels.
                gpu.hold(self._view.loan)


def _named_stream(interface: Mapping[str, Any]) -> int | None:
    stream = interface.get("stream")
    return None if stream is None else int(stream) or DEFAULT_STREAM


def _from_dlpack(array: Any) -> View:
    interface: Mapping[str, Any] = {}
    # DLPack cannot name the array's own stream. Libraries refuse this interface in many ways.
    with contextlib.suppress(Exception):
        interface = array.__cuda_array_interface__
    named = _named_stream(interface)
    writable = not interface.get("data", (0, True))[1]
    view = dlpack.borrow(array, _ORDERED if named else _BLIND, named or DEFAULT_STREAM, writable)
    return view if named else view._replace(loan=_Loan(view))


def _from_interface(array: Any) -> View:
    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError("masked device arrays are not supported")
    dtype = np.dtype(interface["typestr"])
    if dtype.kind == "V" and dtype.itemsize == 2 and len(interface.get("descr", ())) <= 1:
        dtype = dtypes.to_numpy("bfloat16")  # It has no type string, and is exported as raw bytes.
    shape, strides = tuple(map(int, interface["shape"])), interface.get("strides")
    strides = dense_strides(shape, dtype.itemsize) if strides is None else tuple(map(int, strides))
    (pointer, read_only), stream = interface["data"], _named_stream(interface)
    library = _ORDERED if stream else _BLIND
    return View(
        array, library, int(pointer or 0), shape, strides, dtype, not read_only, None, stream
    )


def read(array: Any) -> View:
    return checked(_from_dlpack(array) if hasattr(array, "__dlpack__") else _from_interface(array))


@functools.cache
def _allocator() -> Callable[[driver.Gpu, View, Layout], Made]:
    try:
        from opgen.runtime.cuda import gpuarrays
    except ImportError:
        return results.empty
    return gpuarrays.empty


def _empty(gpu: driver.Gpu, like: View, layout: Layout) -> Made:
    if driver.is_capturing(like.stream or DEFAULT_STREAM):
        raise RuntimeError(
            "opgen cannot allocate a result for this kind of array "
            "under CUDA graph capture: pass out="
        )
    return _allocator()(gpu, like, layout)


_ORDERED = ArrayLibrary(read, _empty, foreign=True)
_BLIND = ArrayLibrary(read, _empty, foreign=True, blind=True)
