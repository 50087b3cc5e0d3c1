"""CuPy's arrays, on its current stream and from its allocator."""

from __future__ import annotations

from typing import Any

import cupy

from opgen.runtime.views import DEFAULT_STREAM, ArrayLibrary, Layout, Made, View, checked


def read(array: Any) -> View:
    memory = array.data
    device = memory.device_id  # -1 for some empty arrays, and then the current device is meant
    stream = cupy.cuda.get_current_stream(device).ptr or DEFAULT_STREAM
    where = device if device >= 0 else None, stream
    return checked(
        View(array, LIBRARY, memory.ptr, array.shape, array.strides, array.dtype, True, *where)
    )


def _empty(gpu: object, like: View, layout: Layout) -> Made:
    memory = cupy.cuda.alloc(layout.size)
    return cupy.ndarray(layout.shape, layout.dtype, memory, layout.strides), memory.ptr, like.stream


LIBRARY = ArrayLibrary(_empty, serves_temporaries=True)
