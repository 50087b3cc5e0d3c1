"""The `cpu` and `cuda-sim` back ends, which run kernels on host arrays where they lie."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from opgen.plan.terms import Buffer
from opgen.runtime import compiler, executable, processor, shipped
from opgen.runtime.binding import is_plain
from opgen.runtime.executable import Device, DeviceKind, Ready
from opgen.runtime.native import features, loader
from opgen.runtime.numpy_backend import deliver
from opgen.runtime.request import Request
from opgen.runtime.views import Layout

# No contraction into FMAs: a value must not depend on which loop computed it.
FLAGS = (
    *("-std=c++17", "-O2", "-march=native", "-ffp-contract=off"),
    *("-fno-math-errno", "-fno-trapping-math", "-fno-exceptions", "-fno-strict-aliasing"),
)
# The C++ and C libraries would take the linker as long as all else, and the process has the latter.
_LINKING = ("-pipe", *(["-nostdlib"] if sys.platform == "linux" else []))
# GCC then interleaves the vectors of a turn better, which no pragma can ask for. Clang ignores it.
_SCHEDULING = "--param=sched-pressure-algorithm=2"
_NAN_BYTE = 0xFF  # Repeated, it is a NaN in all float types.


def _load(key: Sequence[str], source: Callable[[], str], name: str) -> int:
    features.require_chosen()
    label = shipped.Label.of("cpu", processor.name(), name)
    # ctypes never unloads a library, so the address stays valid.
    flags = (*FLAGS, *_LINKING, _SCHEDULING)
    library = ctypes.CDLL(str(compiler.library(key, source, flags, label=label)))
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


CPU = Device(DeviceKind.CPU, _load)


def _poisoned(layout: Layout) -> np.ndarray[Any, Any]:
    """A simulated kernel's output or temporary, which is aligned as on a GPU."""
    array = layout.on_host()
    if array.ctypes.data % Buffer.ALIGNMENT:  # NumPy's allocator can be replaced, as can malloc.
        room = np.empty(layout.size + Buffer.ALIGNMENT, np.uint8)
        start = -room.ctypes.data % Buffer.ALIGNMENT
        array = np.ndarray(array.shape, array.dtype, room, start, array.strides)
    ctypes.memset(array.ctypes.data, _NAN_BYTE, layout.size)
    return array


def _address(array: np.ndarray[Any, Any] | None) -> int:
    return 0 if array is None else array.ctypes.data


def run(request: Request, device: Device) -> tuple[list[Any], Ready]:
    arrays, out = request.arrays, request.out
    if writes := any(array is not None for array in out):
        request.check_out(out)
        out = [array if array is not None and is_plain(array) else None for array in out]
    ready = executable.find(request, device, (*arrays.values(), *out))
    while writes and (nodes := executable.endangered(ready, arrays, out)):
        arrays |= {node: arrays[node].copy(order="K") for node in nodes}
        ready = executable.find(request, device, (*arrays.values(), *out))
    if request.rehearsal:
        return [], ready
    extension = loader.loaded_extension()
    empty = _poisoned if device is not CPU else extension.empty if extension else Layout.on_host
    if request.lender and device is CPU:
        empty = request.lender.empty
    address = extension.address if extension else _address
    made = [
        layout and empty(layout) if given is None else given
        for layout, given in zip_longest(ready.executable.layouts, out)
    ]
    executable.run(request, ready, [*map(address, (*arrays.values(), *made))])
    return deliver(made[: len(out)], request.out), ready
