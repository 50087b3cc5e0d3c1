"""Storage types. Graphs know them by name, so that ml_dtypes loads only for bfloat16."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np

from opgen.ir.node import Kind

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
KINDS = {"bool": Kind.BOOL} | dict.fromkeys(INTEGERS, Kind.INT) | dict.fromkeys(FLOATS, Kind.REAL)
ITEM_BYTES = {"bool": 1} | {name: int(name.lstrip("abfilnotu")) // 8 for name in FLOATS + INTEGERS}


@cache
def to_numpy(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes

        bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return bfloat16
    return np.dtype(name)


@cache
def name_of(dtype: np.dtype[Any]) -> str | None:
    """None for a type that kernels cannot read."""
    return dtype.name if dtype.name in KINDS else None


def held_by_all(value: float) -> bool:
    """Whether every float type holds a number exactly."""
    if not math.isfinite(value):
        return True
    eight_bits = (math.frexp(value)[0] * 256).is_integer()
    return eight_bits and abs(value) < 2**16 and (value * 2.0**24).is_integer()


def promote(*names: str | None) -> str | None:
    """The float type that holds them all. None, the type of a Python scalar, never widens."""
    found = {name for name in names if name is not None}
    if len(found) <= 1:
        return next(iter(found), None)
    return "float64" if "float64" in found else "float32"
