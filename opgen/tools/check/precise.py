"""The primitives in float64 or long double, with none of the back ends' code."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from opgen.ir import dtypes

Array = Any  # an ndarray or a NumPy scalar

_SERIES_END = 1.5  # erfc is still 0.03 here, so 1 - erf costs it five bits


def _gaussian(x: Array) -> Array:
    """exp(-x * x) / sqrt(pi). The head's square is exact, so the exponent is not rounded."""
    head = np.rint(x * 1024) / 1024
    pi = 4 * np.arctan(x.dtype.type(1))
    return np.exp(-head * head) * np.exp((head - x) * (head + x)) / np.sqrt(pi)


def _erf_and_erfc(x: Array) -> tuple[Array, Array]:
    """Neither NumPy nor `math` has them in long double: a series, then a continued fraction."""
    x = np.asarray(x)
    if np.finfo(x.dtype).eps >= 2**-52:
        erf, erfc = (np.vectorize(each, otypes=[x.dtype])(x) for each in (math.erf, math.erfc))
        return erf, erfc
    size = np.minimum(np.abs(x), 200).ravel()
    near = size < _SERIES_END
    small, large = size[near], size[~near]
    series, twice_square = np.ones_like(small), 2 * small * small
    for n in range(30, 0, -1):
        series = 1 + series * twice_square / (2 * n + 1)
    fraction = large
    for n in range(130, 0, -1):
        fraction = large + (n / 2) / fraction
    erf, erfc = np.empty_like(size), np.empty_like(size)
    erf[near], erfc[~near] = 2 * small * series * _gaussian(small), _gaussian(large) / fraction
    erf[~near], erfc[near] = 1 - erfc[~near], 1 - erf[near]
    erf, erfc = erf.reshape(x.shape), erfc.reshape(x.shape)
    return np.copysign(erf, x), np.where(x < 0, 2 - erfc, erfc)


def _logaddexp(x: Array, y: Array) -> Array:
    gap = np.where(x == y, 0, np.abs(x - y))
    return np.maximum(x, y) + np.log1p(np.exp(-gap))


FUNCTIONS: dict[str, Callable[..., Array]] = {
    "pow": np.power,
    "cube": lambda x: x * x * x,
    "clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": lambda x: _erf_and_erfc(x)[0],
    "erfc": lambda x: _erf_and_erfc(x)[1],
    "xlogy": lambda x, y: np.where((x == 0) & (y == y), 0, x * np.log(y)),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "sigmoid_slope": lambda x: 1 / (2 + 2 * np.cosh(x)),
    "logaddexp": _logaddexp,
    "to_bool": lambda x: x != 0,
    "to_int": lambda x: np.asarray(x).astype(np.int64),
    **{
        f"a{name}": getattr(np, f"arc{name}")
        for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")
    },
}


def function(name: str) -> Callable[..., Array]:
    """The rest have NumPy's names, and run in the C library's wider routines."""
    found: Callable[..., Array] = FUNCTIONS.get(name) or getattr(np, name)
    return found


def limits(dtype: str) -> Any:
    """NumPy's `finfo`, for the formats of ml_dtypes too."""
    finfo: Any = ml_dtypes.finfo
    return finfo(getattr(ml_dtypes, dtype, dtype))


def _nearest(x: Array, name: str) -> Array:
    """In a float format, and rounded once. The formats of a byte or less saturate."""
    info = limits(name)
    size = np.minimum(np.abs(x), float(info.max)) if info.bits <= 8 else np.abs(x)
    _, exponent = np.frexp(np.maximum(size, float(info.tiny)))
    place = np.ldexp(np.asarray(x).dtype.type(float(info.eps)), exponent - 1)
    return np.copysign(np.rint(size / place) * place, x).astype(np.float64).astype(info.dtype)


def to_bits(x: Array, name: str) -> Array:
    if name == "float8_e8m0fnu":  # it has no zero
        x = np.where(x < 0, np.nan, np.maximum(x, 2.0**-127))
    stored = np.asarray(_nearest(x, name))
    return stored.view(f"u{stored.itemsize}").astype(np.int64)


def from_bits(bits: Array, name: str) -> Array:
    info = limits(name)
    low = np.asarray(bits).astype(np.uint64) & np.uint64(2**info.bits - 1)
    return np.asarray(low, f"u{info.dtype.itemsize}").view(info.dtype).astype(np.float64)


def rounded(x: Array, dtype: str) -> Array:
    """The nearest values of a storage type, in the type of `x`."""
    x = np.asarray(x)
    if dtype in dtypes.FLOAT8:
        return _nearest(x, dtype).astype(np.float64).astype(x.dtype)
    narrow = x.astype(np.float64) if x.dtype.kind == "f" else x
    stored = narrow.astype(dtypes.to_numpy(dtype))
    return (stored.astype(np.float64) if x.dtype.kind == "f" else stored).astype(x.dtype)


def saturated(x: Array, dtype: str) -> Array:
    low, high = int(np.iinfo(dtype).min), min(int(np.iinfo(dtype).max), 2**63 - 1)
    under, over = x <= float(low), x >= float(high)
    whole = np.where(under | over | np.isnan(x), 0, x).astype(np.int64)
    return np.where(under, low, np.where(over, high, whole))


def uniform(seed: int, shape: tuple[int, ...], draw: int) -> Array:
    """The random stream, from its definition: Philox4x32-10, and 24 bits of each word."""
    count, mask = math.prod(shape), 2**32 - 1
    blocks: Array = np.arange((count + 3) // 4, dtype=np.uint64)
    a, b, c, d = blocks & mask, blocks >> 32, np.full_like(blocks, draw), np.zeros_like(blocks)
    for step in range(10):
        first = (seed + step * 0x9E3779B9) & mask
        second = ((seed >> 32) + step * 0xBB67AE85) & mask
        left, right = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = right >> 32 ^ b ^ first, right & mask, left >> 32 ^ d ^ second, left & mask
    words = np.stack([a, b, c, d], axis=1).ravel()[:count]
    return ((words >> 8) / 2**24).reshape(shape)
