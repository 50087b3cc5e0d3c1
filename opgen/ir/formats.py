"""The float formats: how a number rounds to each one's bits, and which number some bits are."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

Array = Any  # an ndarray or a NumPy scalar


class Format(NamedTuple):
    """A *code* is a number's bits without the sign. Codes are in the order of their sizes."""

    exponent_bits: int
    mantissa_bits: int
    highest: int  # the code of the largest finite number
    overflow: int  # the code that larger numbers round to
    nan: int | None

    @property
    def sign_bit(self) -> int:
        return self.exponent_bits + self.mantissa_bits

    @property
    def least_exponent(self) -> int:
        """That of the smallest normal number."""
        return 2 - (1 << (self.exponent_bits - 1))

    @property
    def infinity(self) -> int | None:
        return self.highest + 1 if self.nan and self.nan > self.highest + 1 else None


# A format with no sign, no zero and no mantissa: code `c` is 2 ** (c - 127).
POWERS_OF_TWO = "float8_e8m0fnu"
# In the order of `FORMATS` in runtime/native/evaluate.c.
FORMATS = {
    "float16": Format(5, 10, 0x7BFF, 0x7C00, 0x7E00),
    "bfloat16": Format(8, 7, 0x7F7F, 0x7F80, 0x7FC0),
    "float8_e4m3fn": Format(4, 3, 0x7E, 0x7E, 0x7F),
    "float8_e5m2": Format(5, 2, 0x7B, 0x7B, 0x7E),
    "float4_e2m1fn": Format(2, 1, 0x7, 0x7, None),
}
NAMES = (*FORMATS, POWERS_OF_TWO, "float32", "float64")


def to_bits(x: Array, name: str | None) -> Array:
    """The bits of the nearest number of a format, as int64. None stands for float64."""
    if name == "float32":
        return np.asarray(x, np.float32).view(np.uint32).astype(np.int64)
    x = np.array(x, np.float64)
    if name is None or name == "float64":
        return x.view(np.int64)
    if name == POWERS_OF_TWO:
        fraction, exponent = np.frexp(np.clip(np.nan_to_num(x), 2.0**-127, 2.0**127))
        return np.where(x >= 0, exponent.astype(np.int64) + 126 + (fraction >= 0.75), 0xFF)
    form = FORMATS[name]
    size = np.fmin(np.abs(x), 2.0**128)
    exponent = np.frexp(np.maximum(size, 2.0**form.least_exponent))[1] - 1
    steps = np.rint(np.ldexp(size, form.mantissa_bits - exponent)).astype(np.int64)
    code = np.minimum(steps + (exponent - form.least_exponent << form.mantissa_bits), form.overflow)
    code = np.where(np.isnan(x), form.nan or 0, code)
    negative = np.signbit(x) & (form.nan is not None or ~np.isnan(x))
    return code | negative.astype(np.int64) << form.sign_bit


def from_bits(bits: Array, name: str | None, real: Any = np.float64) -> Array:
    """The numbers that the low bits of ints are in a format."""
    bits = np.array(bits, np.int64)
    if name == "float32":
        return bits.astype(np.uint32).view(np.float32).astype(real)
    if name is None or name == "float64":
        return bits.view(np.float64).astype(real)
    if name == POWERS_OF_TWO:
        code = bits & 0xFF
        return np.where(code == 0xFF, math.nan, np.ldexp(1.0, code - 127)).astype(real)
    form = FORMATS[name]
    code = bits & (1 << form.sign_bit) - 1
    binade = np.maximum(code >> form.mantissa_bits, 1) - 1
    steps = (code - (binade << form.mantissa_bits)).astype(np.float64)
    size = np.ldexp(steps, binade + form.least_exponent - form.mantissa_bits)
    beyond = np.where(code == (form.infinity or -1), math.inf, math.nan)
    size = np.where(code > form.highest, beyond, size)
    return np.copysign(size, 0.5 - (bits >> form.sign_bit & 1)).astype(real)


def largest(name: str) -> float:
    return float(from_bits(FORMATS[name].highest, name))
