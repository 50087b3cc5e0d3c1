"""Tells device arrays from all other values, and reads them. It imports no library of arrays."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from opgen import registry
from opgen.runtime.views import ArrayLibrary, View

_ON_HOST = frozenset({np.ndarray, float, int, bool, str, tuple, list, type(None)})
_DLPACK_CUDA = (2, 13)  # DLDeviceType: a device's memory, and managed memory


@functools.lru_cache(maxsize=256)
def _registered(kind: type) -> ArrayLibrary | None:
    library: ArrayLibrary | None = registry.find(registry.libraries, [kind])
    return library


def _is_foreign(value: Any) -> bool:
    try:
        if hasattr(value, "__dlpack__") and value.__dlpack_device__()[0] in _DLPACK_CUDA:
            return True
    except (AttributeError, BufferError, TypeError, ValueError):
        pass  # It is on no one device, as a sharded JAX array is, or it is no array at all.
    return isinstance(getattr(value, "__cuda_array_interface__", None), Mapping)


def read(value: Any) -> View | None:
    """The view of a device array; None for anything else."""
    kind = value.__class__
    if kind in _ON_HOST or isinstance(value, np.generic):
        return None
    if type(value) is View:
        return value
    if library := _registered(kind):
        return library.read(value)
    if not _is_foreign(value):
        return None
    from opgen.runtime.cuda import foreign

    return foreign.read(value)
