"""Tells device arrays from all other values, and reads them. It imports no library of arrays."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from opgen import registry
from opgen.runtime.views import View

_ON_HOST = (np.ndarray, np.generic, float, int, str, list, type(None))
_DLPACK_CUDA = (2, 13)  # DLDeviceType: a device's memory, and managed memory


def _read_foreign(value: Any) -> View | None:
    # Libraries refuse either protocol in many ways, as JAX does for bfloat16 and for shards.
    interface, lends = None, False
    with contextlib.suppress(Exception):
        lends = hasattr(value, "__dlpack__") and value.__dlpack_device__()[0] in _DLPACK_CUDA
    with contextlib.suppress(Exception if lends else AttributeError):
        interface = value.__cuda_array_interface__
    if not lends and not isinstance(interface, Mapping):
        return None
    from opgen.runtime.cuda import foreign

    return foreign.read(value, interface or {}, lends)


@functools.lru_cache(maxsize=256)
def reader_of(kind: type) -> Callable[[Any], View | None]:
    return registry.find(registry.readers, [kind]) or _read_foreign


def read(value: Any) -> View | None:
    """The view of a device array; None for anything else."""
    if type(value) is View:
        return value
    return None if isinstance(value, _ON_HOST) else reader_of(value.__class__)(value)
