"""Device arrays of libraries that opgen does not know, read by DLPack or the array interface."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from opgen.ir import dtypes
from opgen.runtime.cuda import dlpack, driver, results
from opgen.runtime.views import DEFAULT_STREAM, ArrayLibrary, Layout, Made, View, checked


class _Loan:
    """Keeps an array's memory, after a call has let go of it, until that call's kernels are done.

    Its library does not know of those kernels, and would be free to use the memory again.
    """

    def __init__(self, view: View) -> None:
        self._view, self._gpus = view, driver.gpus

    def __del__(self) -> None:
        for gpu in list(self._gpus.values()):
            if self._view.device in (None, gpu.ordinal):
                with contextlib.suppress(RuntimeError):  # A lost context runs no more kernels.
                    gpu.hold(self._view.loan)


def _from_interface(array: Any, interface: Mapping[str, Any], stream: int | None) -> View:
    if interface.get("mask") is not None:
        raise TypeError("masked device arrays are not supported")
    # The interface cannot name a float8, so only the array itself can say which one it holds.
    own = str(getattr(array, "dtype", "")).rpartition(".")[2]
    is_float8 = own in dtypes.FLOAT8 and interface["typestr"][1:] in ("V1", "f1")
    dtype = dtypes.to_numpy(own) if is_float8 else np.dtype(interface["typestr"])
    if dtype.kind == "V" and dtype.itemsize == 2 and len(interface.get("descr", ())) <= 1:
        dtype = dtypes.to_numpy("bfloat16")  # It has no type string, and is exported as raw bytes.
    shape = tuple(map(int, interface["shape"]))
    strides = Layout.of(shape, dtype, interface.get("strides")).strides
    (pointer, read_only), library = interface["data"], _ORDERED if stream else _BLIND
    memory = int(pointer or 0), shape, strides, dtype, not read_only
    return View(array, library, *memory, None, stream)


def read(array: Any, interface: Mapping[str, Any], lends: bool) -> View | None:
    """`interface` may be empty. None is for an array that can only be copied to the host."""
    named = interface.get("stream")  # DLPack has no way to name the array's own stream.
    stream = None if named is None else int(named) or DEFAULT_STREAM
    if lends:
        library, writable = _ORDERED if stream else _BLIND, not interface.get("data", (0, True))[1]
        try:
            view = checked(dlpack.borrow(array, library, stream or DEFAULT_STREAM, writable))
            return view if stream else view._replace(loan=_Loan(view))
        except (BufferError, RuntimeError):  # TensorFlow, for one, takes no stream.
            if not interface and not hasattr(array, "__array__"):
                raise
    return checked(_from_interface(array, interface, stream)) if interface else None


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


_ORDERED = ArrayLibrary(_empty, foreign=True)
_BLIND = ArrayLibrary(_empty, foreign=True, blind=True)
