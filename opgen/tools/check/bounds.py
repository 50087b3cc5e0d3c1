"""Interval arithmetic that encloses whatever a correctly rounding kernel may compute.

Beside each exact value travels the range that rounding, overflow and underflow can move it to, and
whether they can make it NaN. Where a formula is ill-conditioned the range is wide, and where it is
not, the range is a few ULP: a result outside it is the kernel's fault.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from opgen.tools.check import precise
from opgen.tools.check.precise import Array

_FUNCTION_ULPS = 8  # the vector and CUDA libraries promise 4 or 5
_ULPS = {
    **dict.fromkeys(("add", "subtract", "multiply", "square", "sqrt", "remainder", "to_real"), 1),
    **dict.fromkeys(("divide", "floor_divide", "cube", "rsqrt"), 2),
    **dict.fromkeys(("negative", "abs", "sign", "copysign", "minimum", "maximum", "clip"), 0),
    **dict.fromkeys(("floor", "ceil", "rint", "trunc"), 0),
}
_KEEP_INTEGERS = ("add", "subtract", "multiply", "square", "remainder", "to_real")
_SMALL_INTEGER = 2**20
_NEVER_ZERO = ("exp", "exp2", "erfc", "sigmoid", "sigmoid_slope", "logaddexp")
# Between these points, and the ends of its range, a function is monotonic in each argument.
_TURNS = {
    **dict.fromkeys(("multiply", "divide", "floor_divide", "square", "abs", "hypot"), (0,)),
    **dict.fromkeys(("sqrt", "rsqrt", "log", "log2", "cosh", "sigmoid_slope"), (0,)),
    **dict.fromkeys(("copysign", "atan2", "isinf", "isfinite", "to_bool"), (0,)),
    **dict.fromkeys(("asin", "acos", "atanh", "acosh", "log1p"), (-1, 1)),
    **dict.fromkeys(("pow", "xlogy"), (-1, 0, 1)),
}
_READ_THE_SIGN = ("divide", "floor_divide", "rsqrt", "pow", "copysign", "atan2")  # of 0 and NaN
# Where IEEE 754 signals a division by zero: which argument, and at which values.
_POLES = {
    **dict.fromkeys(("divide", "floor_divide"), (1, (0,))),
    **dict.fromkeys(("rsqrt", "log", "log2", "pow"), (0, (0,))),
    "log1p": (0, (-1,)),
    "atanh": (0, (-1, 1)),
}
_ERRATIC_ON_INTEGERS = (
    "remainder",
    "floor_divide",
    "bitwise_and",
    "bitwise_or",
    "cast",
    "bitwise_xor",
    "left_shift",
    "right_shift",
)


class Bounds(NamedTuple):
    """The fields broadcast together. Where the result can only be NaN, so are `low` and `high`."""

    value: Array
    low: Array
    high: Array
    nan: Array  # whether it may be NaN

    @staticmethod
    def exactly(value: Array) -> Bounds:
        return Bounds(value, value, value, value != value)

    @property
    def is_real(self) -> bool:
        return bool(self.value.dtype.kind == "f")

    def map(self, function: Callable[[Array], Array]) -> Bounds:
        value, nan = function(self.value), function(self.nan)
        if self.low is self.value and self.high is self.value:
            return Bounds(value, value, value, nan)
        return Bounds(value, function(self.low), function(self.high), nan)

    def broadcast(self, shape: Sequence[int]) -> Bounds:
        return self.map(lambda field: np.broadcast_to(field, shape))

    def widened(self, margin: Array) -> Bounds:
        margin = np.where(np.isnan(margin), 0, margin)
        low, high = np.fmin(self.low - margin, self.low), np.fmax(self.high + margin, self.high)
        return self._replace(low=low, high=high)

    def spanning(self, where: Array, low: Array, high: Array, nan: Array = False) -> Bounds:
        """With another range in some places."""
        if not np.any(where):
            return self
        low, high = np.where(where, low, self.low), np.where(where, high, self.high)
        return Bounds(self.value, low, high, self.nan | (where & nan))

    def unknown(self, where: Array) -> Bounds:
        """With any value at all in some places."""
        if self.is_real:
            return self.spanning(where, -np.inf, np.inf, True)
        is_bool = self.value.dtype == bool
        return self.spanning(where, *((False, True) if is_bool else (-(2**63), 2**63 - 1)))

    def admits(self, other: Bounds) -> Array:
        """Where the two can be the same number, or both NaN."""
        return ((self.low <= other.high) & (other.low <= self.high)) | (self.nan & other.nan)

    def within(self, relative: float, absolute: float = 0) -> Array:
        """Where it is a number that is known to this accuracy."""
        if not self.is_real:
            return self.low == self.high
        narrow = self.high - self.low <= relative * np.abs(self.value) + absolute
        return ((narrow & np.isfinite(self.value)) | (self.low == self.high)) & ~self.nan


def _candidates(name: str, arg: Bounds) -> list[Array]:
    """The values of an argument at which the result can be extreme."""
    # The zeros of an input have a known sign. That of a NaN is never relied on.
    if arg.low is arg.high is arg.value and not (name == "copysign" and np.any(arg.nan)):
        return [arg.value]
    low, high = arg.low, arg.high
    found = [low] if low is high else [low, high]
    for turn in _TURNS.get(name, ()):
        signed = turn == 0 and name in _READ_THE_SIGN and arg.is_real
        inside = (low <= 0) & (high >= 0) if signed else (low < turn) & (high > turn)
        if np.any(inside):
            found += [
                np.where(inside, point, low) for point in ((0.0, -0.0) if signed else (turn,))
            ]
    if np.any(arg.nan):
        signs = (np.nan, -np.nan) if name == "copysign" else (np.nan,)
        found += [np.where(arg.nan, nan, low) for nan in signs]
    return found


def image(name: str, function: Callable[..., Array], args: Sequence[Bounds]) -> Bounds:
    """The range of a piecewise monotonic function, before its own rounding."""
    value = function(*(arg.value for arg in args))
    points = list(itertools.product(*(_candidates(name, arg) for arg in args)))
    if len(points) == 1 and all(point is arg.value for point, arg in zip(points[0], args)):
        results = [np.copy(value)]
    else:
        results = [function(*point) for point in points]
    low, high = reduce(np.fmin, results), reduce(np.fmax, results)
    found = Bounds(value, low, high, reduce(np.logical_or, [each != each for each in results]))
    if found.value.dtype.kind == "i":
        loose = [arg for arg in args if arg.value.dtype.kind == "i" and arg.low is not arg.high]
        for arg in loose:
            may_wrap = (arg.low < -(2**31)) | (arg.high > 2**31) | (name in _ERRATIC_ON_INTEGERS)
            found = found.spanning((arg.low != arg.high) & may_wrap, -(2**63), 2**63 - 1)
    return found


def choose(condition: Bounds, then: Bounds, otherwise: Bounds) -> Bounds:
    """`where`. A condition that rounding can tip allows both branches."""

    def pick(when: Array, field: str) -> Array:
        return np.where(when, getattr(then, field), getattr(otherwise, field))

    least, most = condition.low, condition.high
    return Bounds(
        pick(condition.value, "value"),
        np.fmin(pick(least, "low"), pick(most, "low")),
        np.fmax(pick(least, "high"), pick(most, "high")),
        pick(least, "nan") | pick(most, "nan"),
    )


def divides_by_zero(name: str, args: Sequence[Bounds]) -> Array:
    """Where a primitive on reals may meet a pole."""
    if name not in _POLES:
        return np.False_
    at, poles = _POLES[name]
    found = reduce(np.logical_or, [(args[at].low <= p) & (args[at].high >= p) for p in poles])
    return found & (args[1].low < 0) if name == "pow" else found


def _is_whole(arg: Bounds) -> Array:
    return (arg.low == arg.high) & (arg.low == np.rint(arg.low))


def _between_corners(name: str, args: Sequence[Bounds], found: Bounds) -> Bounds:
    """Adds what a function does between the points that `image` tries."""
    x, y = args[0], args[-1]
    if name in ("equal", "not_equal"):
        overlap = (x.low <= y.high) & (y.low <= x.high)
        return found.spanning(overlap & ((x.low != x.high) | (y.low != y.high)), False, True)
    if name in ("sin", "cos"):
        slope = np.cos if name == "sin" else (lambda v: -np.sin(v))
        first, last = slope(x.low), slope(x.high)
        found = found.spanning((first > 0) & (last < 0), found.low, 1)
        found = found.spanning((first < 0) & (last > 0), -1, found.high)
        return found.spanning(x.high - x.low > 3, -1, 1)
    if name == "tan":
        pole = (x.high - x.low > 3) | (np.tan(x.low) > np.tan(x.high))
        return found.spanning(pole, -np.inf, np.inf)
    if name in ("floor_divide", "remainder") and found.is_real:
        unbounded = (x.low < x.high) & np.isinf(x.high - x.low)  # whose ends give only NaN
        found = found.spanning(unbounded, -np.inf, np.inf, True)
    if name == "remainder" and found.is_real:
        turns = image("floor_divide", np.floor_divide, args)
        inexact = (x.low < x.high) | (y.low < y.high)
        jumps = inexact & ((turns.low != turns.high) | turns.nan | np.isinf(turns.low))
        divisor_may_vanish = (y.low <= 0) & (y.high >= 0)
        return found.spanning(
            jumps, np.minimum(y.low, 0), np.maximum(y.high, 0), divisor_may_vanish
        )
    if name == "pow":  # a negative number has a power at integers only
        on_and_off = (x.low < 0) & (y.low < y.high) & (np.floor(y.high) >= y.low)
        return found.spanning(on_and_off, -np.inf, np.inf, True)
    return found


class Arithmetic(NamedTuple):
    """How the arithmetic under test rounds, and the wider type that it is judged in."""

    wide: Any
    epsilon: float
    smallest: float
    largest: float
    # Between two formulas, and not a formula and its kernel: constants may be spelt differently,
    # and the values that a cast or an overflow replaces still count.
    lenient: bool = False

    def constant(self, number: float) -> Bounds:
        """A host value, which kernels receive rounded."""
        value = self.wide(number)
        if self.lenient:
            exact = not math.isfinite(number) or float(np.float32(number)) == number
            return Bounds.exactly(value) if exact else self.round(Bounds.exactly(value), 1)
        held = self.wide(np.float32(number)) if self.epsilon > 2**-52 else value
        if held == value or value != value:
            return Bounds.exactly(value)
        return Bounds(value, min(value, held), max(value, held), np.False_)

    def round(self, found: Bounds, ulps: Array, may_underflow: bool = False) -> Bounds:
        """Allows for an error of so many ULP, which never changes a sign, and for overflow."""
        relative, absolute = self.wide(self.epsilon) * ulps, self.wide(self.smallest) * ulps

        def lower(end: Array) -> Array:
            moved = end * (1 - np.sign(end) * relative) - absolute
            moved = np.where(end >= 0, np.maximum(moved, 0), moved)
            moved = np.where(moved < -self.largest, -np.inf, moved)
            capped = np.minimum(moved, self.largest)
            return capped if self.lenient else np.where(np.isinf(end), end, capped)

        high = -lower(-found.high)
        if may_underflow:
            high = np.where(high == 0, absolute, high)
        return Bounds(found.value, lower(found.low), high, found.nan)

    def apply(self, name: str, args: Sequence[Bounds]) -> Bounds:
        """A pointwise primitive."""
        if name == "where":
            return choose(*args)
        to_real = name == "to_real"
        function = (lambda x: np.asarray(x, self.wide)) if to_real else precise.function(name)
        found = _between_corners(name, args, image(name, function, args))
        ulps: Array = _ULPS.get(name, _FUNCTION_ULPS)
        if not found.is_real or not ulps:
            return found
        if name == "floor_divide":
            ulps = ulps * (np.fmax(-found.low, found.high) > _SMALL_INTEGER)
        elif name in _KEEP_INTEGERS:
            whole = np.fmax(-found.low, found.high) < _SMALL_INTEGER
            for arg in args:
                whole = whole & (_is_whole(arg) if arg.is_real else True)
            ulps = ulps * ~whole
        elif name == "logaddexp":  # the larger argument cancels against a logarithm below 0.7
            lost = np.clip(-np.maximum(args[0].low, args[1].low), 0, 1)
            found = found.widened(lost * ulps * self.epsilon)
        return self.round(found, ulps, name in _NEVER_ZERO)

    def store(self, found: Bounds, dtype: str | None) -> Bounds:
        """Rounds a real, or wraps an int, to a storage type."""
        if dtype is None or dtype == "bool":
            return found
        if found.is_real and dtype.endswith("16") and self.epsilon <= 2**-52:
            # The conversion may go through float32, and so round twice.
            found = self.round(found, 2**-23 / self.epsilon)
        stored = image("cast", lambda x: precise.rounded(x, dtype), [found])
        if self.lenient and found.is_real:
            low, high = np.fmin(stored.low, found.low), np.fmax(stored.high, found.high)
            return stored._replace(low=low, high=high)
        return stored

    def reduce(self, how: str, terms: Bounds, axes: tuple[int, ...]) -> Bounds:
        """Keeps the axes. All the fields of `terms` have the full shape."""
        if how != "sum":
            far = np.inf if terms.is_real else 2**63 - 1
            initial = far if how == "min" else -far - 1
            extreme = getattr(np, how)
            ends = (extreme(field, axes, keepdims=True, initial=initial) for field in terms[:3])
            value, low, high = ends
            return Bounds(value, low, high, np.any(terms.nan, axes, keepdims=True))
        count = math.prod(terms.value.shape[axis] for axis in axes)
        # Any order of summation is allowed, but for a long serial one that drifts.
        error = self.epsilon * min(count, 8 + math.sqrt(count)) if count > 1 else 0
        return self.add_up(terms, lambda values: np.sum(values, axes, keepdims=True), error)

    def add_up(
        self, terms: Bounds, total: Callable[[Array], Array], error: Array, scale: Array = None
    ) -> Bounds:
        """Sums of terms, as `total` groups them.

        `error` is relative to `scale`, which by default is the sum of the terms' sizes.
        """
        found = Bounds(
            total(terms.value), total(terms.low), total(terms.high), total(terms.nan) > 0
        )
        if not terms.is_real:
            huge = (terms.low != terms.high) & ((terms.low < -(2**31)) | (terms.high > 2**31))
            return found.unknown(total(huge) > 0)
        if not np.any(error):
            return found
        if scale is None:
            sizes = np.fmax(-terms.low, terms.high)
            scale = total(np.where(np.isfinite(sizes), sizes, 0))
        found = found.widened(error * scale)
        up = total(np.maximum(terms.high, 0)) * (1 + error) > self.largest
        down = total(np.minimum(terms.low, 0)) * (1 + error) < -self.largest
        found = found.spanning(up, np.minimum(found.low, self.largest), np.inf)
        found = found.spanning(down, -np.inf, np.maximum(found.high, -self.largest))
        found = found.spanning(up & down, -np.inf, np.inf, True)
        for infinity, end in ((np.inf, terms.low), (-np.inf, terms.high)):
            certain = (total(end == infinity) > 0) & (up | down)
            found = found.spanning(certain, infinity, infinity)
        return found


def _of(dtype: Any, wide: Any) -> Arithmetic:
    info = np.finfo(dtype)
    return Arithmetic(wide, float(info.eps), float(info.smallest_subnormal), float(info.max))


FLOAT32 = _of(np.float32, np.float64)
FLOAT64 = _of(np.float64, np.longdouble)
# float64, judged in itself: the bounds are those of its own rounding.
DIFFERENCES = _of(np.float64, np.float64)._replace(epsilon=2**-51, lenient=True)
# Two formulas agree if they do so to float32's precision, over float64's range.
FORMULAS = DIFFERENCES._replace(epsilon=2**-23)
