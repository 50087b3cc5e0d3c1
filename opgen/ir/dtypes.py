"""Storage types. Graphs know them by name, so that ml_dtypes loads only for its own types."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np

from opgen.ir import formats
from opgen.ir.node import Kind

HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")  # never inferred, and they saturate
ALL_FLOATS = FLOATS + FLOAT8
FROM_ML_DTYPES = ("bfloat16", *FLOAT8, "float4_e2m1fn", formats.POWERS_OF_TWO)
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
KINDS = {"bool": Kind.BOOL} | dict.fromkeys(INTEGERS, Kind.INT)
KINDS |= dict.fromkeys(ALL_FLOATS, Kind.REAL)
NAMED = tuple(dict.fromkeys([*KINDS, *formats.NAMES]))  # with the formats that no array has
ITEM_BYTES = {"bool": 1} | {name: int(name.lstrip("abfilnotu")) // 8 for name in FLOATS + INTEGERS}
ITEM_BYTES |= dict.fromkeys(FLOAT8, 1)


@cache
def to_numpy(name: str) -> np.dtype[Any]:
    if name in FROM_ML_DTYPES:
        import ml_dtypes

        added: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
        return added
    return np.dtype(name)


@cache
def name_of(dtype: np.dtype[Any]) -> str | None:
    """None for a type that kernels cannot read."""
    return dtype.name if dtype.name in KINDS else None


def held_by_all(value: float) -> bool:
    """Whether each of `FLOATS` holds a number exactly."""
    if not math.isfinite(value):
        return True
    eight_bits = (math.frexp(value)[0] * 256).is_integer()
    return eight_bits and abs(value) < 2**16 and (value * 2.0**24).is_integer()


def held_by_float8(value: float) -> bool:
    """Whether both of `FLOAT8` hold a number exactly."""
    three_bits = (math.frexp(value)[0] * 8).is_integer()
    return math.isnan(value) or (three_bits and abs(value) <= 448 and (value * 2**9).is_integer())


def promote(*names: str | None) -> str | None:
    """The one of `FLOATS` that holds them all. None, the type of a Python scalar, never widens."""
    found = {name for name in names if name is not None}
    found = found.difference(FLOAT8) or {"float32" for _ in found}
    if len(found) <= 1:
        return next(iter(found), None)
    return "float64" if "float64" in found else "float32"
