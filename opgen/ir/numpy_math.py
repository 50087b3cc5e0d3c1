"""The primitives that NumPy lacks or spells differently. Generated modules import it as `nm`.

Each function keeps its arguments' float type. Callers silence NumPy's floating-point warnings.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opgen.ir import dtypes
from opgen.ir.formats import from_bits as from_bits
from opgen.ir.formats import to_bits as to_bits

Array = Any  # an ndarray or a NumPy scalar


def _from_libm(function: Callable[[float], float], x: Array) -> Array:
    x = np.asarray(x)
    values = np.fromiter(map(function, x.flat), np.float64, x.size)
    return values.reshape(x.shape).astype(x.dtype)


def wide(x: Array, rest: Array = 0.0) -> Array:
    """In the next wider type. `rest` is what a float32 has lost of the number it stands for."""
    if np.result_type(x) != np.float32:
        return np.asarray(x, np.longdouble)
    x = np.asarray(x, np.float64)
    return x + rest if rest and np.isfinite(rest) else x


def erf(x: Array) -> Array:
    return _from_libm(math.erf, x)


def erfc(x: Array) -> Array:
    return _from_libm(math.erfc, x)


def twice_normal_cdf(x: Array) -> Array:
    return precise_erfc(-x * np.sqrt(x.dtype.type(0.5)))


def gelu(x: Array) -> Array:
    return x * (0.5 * twice_normal_cdf(x))


def tanh_gelu(x: Array) -> Array:
    return x * gelu_sigmoid(x)


def gelu_slope(x: Array) -> Array:
    return 0.5 * twice_normal_cdf(x) + x * gaussian(x) / np.sqrt(8 * np.arctan(x.dtype.type(1)))


def precise_erfc(x: Array) -> Array:
    """As `erfc`, but it makes up for rounding a wider argument to float64."""
    near = x.astype(np.float64)
    lost = np.where(abs(x) < 40, x - near, 0)
    return erfc(near) - 2 / math.sqrt(math.pi) * np.exp(-np.square(x)) * lost


def gaussian(x: Array) -> Array:
    return np.exp(-0.5 * np.square(x))


def cube(x: Array) -> Array:
    return x * x * x


def power(x: Array, y: Array) -> Array:
    """C's pow. NumPy takes a square root for a scalar 0.5, which differs at -0 and -inf."""
    if np.any(y == 0.5):
        x = np.where((y == 0.5) & ((x == 0) | np.isinf(x)), abs(x), np.result_type(x, y).type(x))
    return np.power(x, y)


def rsqrt(x: Array) -> Array:
    return 1 / np.sqrt(x)


def sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return np.where(x > 0, 1, small) / (1 + small)


def sigmoid_slope(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return small / np.square(1 + small)


def _gelu_cubic(x: Array) -> Array:
    real = x.dtype.type
    return np.sqrt(2 / np.arctan(real(1))) * x * (1 + real("0.044715") * np.square(x))


def gelu_sigmoid(x: Array) -> Array:
    return sigmoid(_gelu_cubic(x))


def gelu_sigmoid_slope(x: Array) -> Array:
    return sigmoid_slope(_gelu_cubic(x))


def softplus(x: Array) -> Array:
    return np.logaddexp(x, 0)


def tanh_softplus(x: Array) -> Array:
    return np.tanh(softplus(x))


def tanh_softplus_slope(x: Array) -> Array:
    return sigmoid_slope(2 * softplus(x))


def xlogy(x: Array, y: Array) -> Array:
    real = np.result_type(x, y).type
    return np.where((x == 0) & ~np.isnan(y), 0, x * np.log(real(y)))


def clip(x: Array, low: Array, high: Array) -> Array:
    real = np.result_type(x, low, high).type
    return np.minimum(np.maximum(real(x), low), high)


def stored(x: Array, dtype: str) -> Array:
    """As an array of a storage type, which may be `x` itself."""
    if dtype in dtypes.FLOAT8:
        return np.asarray(to_bits(x, dtype), np.uint8).view(dtypes.to_numpy(dtype))
    return x.astype(dtypes.to_numpy(dtype), copy=False)


def cast(x: Array, dtype: str | None) -> Array:
    """Round to a storage type and carry on in the type of `x`."""
    x = np.asarray(x)
    return x if dtype is None else stored(x, dtype).astype(x.dtype)


def saturate(x: Array, dtype: str) -> Array:
    """Truncate to an integer type's range, as int64. NaN becomes 0."""
    low, high = np.iinfo(dtype).min, min(np.iinfo(dtype).max, 2**63 - 1)
    x = np.asarray(x, np.promote_types(np.asarray(x).dtype, np.float64))
    inside = np.where((x > low) & (x < high), x, 0).astype(np.int64)
    return np.where(x <= low, low, np.where(x >= high, high, inside))


def lookup(at: Array, entries: Sequence[float], real: Any = np.float64) -> Array:
    """Negative positions count from the end, and those beyond give NaN, or 0 among ints."""
    is_real, count = isinstance(entries[0], float), len(entries)
    table = np.array([*entries, math.nan if is_real else 0], real if is_real else np.int64)
    return table[np.where((at >= -count) & (at < count), at % count, count)]


def reduce_sum(x: Array, axes: tuple[int, ...]) -> Array:
    x = np.asarray(x)
    wide = np.promote_types(x.dtype, np.float64) if x.dtype.kind == "f" else x.dtype
    return np.sum(x, axes, wide, keepdims=True).astype(x.dtype)


def reduce_max(x: Array, axes: tuple[int, ...]) -> Array:
    lowest = -np.inf if np.asarray(x).dtype.kind == "f" else -(2**63)
    return np.max(x, axes, keepdims=True, initial=lowest)


def reduce_min(x: Array, axes: tuple[int, ...]) -> Array:
    highest = np.inf if np.asarray(x).dtype.kind == "f" else 2**63 - 1
    return np.min(x, axes, keepdims=True, initial=highest)


def spread(x: Array, *shapes: tuple[int, ...]) -> Array:
    return np.broadcast_to(x, np.broadcast_shapes(np.shape(x), *shapes))


def sum_to(x: Array, shape: tuple[int, ...]) -> Array:
    """Undo broadcasting: sum over each axis that `shape` lacks or has with size 1."""
    full = np.broadcast_shapes(np.shape(x), shape)
    padded = (1,) * (len(full) - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != full[axis])
    x = np.broadcast_to(x, full)
    return np.reshape(reduce_sum(x, axes) if axes else x, shape)


def rearrange(x: Array, order: Sequence[int | None]) -> Array:
    """Axis i of the result is axis order[i] of `x`, or is new. Axes left out have size 1."""
    x = np.asarray(x)
    taken = [axis for axis in order if axis is not None]
    dropped = [axis for axis in range(x.ndim) if axis not in taken]
    shape = [1 if axis is None else x.shape[axis] for axis in order]
    return x.transpose(taken + dropped).reshape(shape)


def piece(
    x: Array, axis: tuple[int], interleaved: bool, *shapes: tuple[int, ...], position: int
) -> Array:
    """One of the pieces, of the given shapes, that `x` is the concatenation of."""
    start = sum(shape[axis[0]] for shape in shapes[:position])
    span = slice(start, start + shapes[position][axis[0]])
    step = slice(position, None, len(shapes))
    return x[_at(axis, step if interleaved else span)]


def concat(axis: tuple[int], interleaved: bool, *pieces: Array) -> Array:
    if not interleaved:
        return np.concatenate(pieces, axis[0])
    shape = list(pieces[0].shape)
    shape[axis[0]] *= len(pieces)
    return np.stack(pieces, axis[0]).reshape(shape)


def _positions(size: int) -> Array:
    start = getattr(size, "start", 0)  # a size may belong to a chunk of a larger array
    return np.arange(start, start + size, dtype=np.int64)


def index(shape: tuple[int, ...], axes: tuple[int, ...]) -> Array:
    """Each element's position along an axis, or along several in C order."""
    found: Array = np.int64(0)
    for axis in sorted(axes):
        size = shape[axis]
        found = found * getattr(size, "total", size) + _positions(size).reshape(-1, *[1] * (~axis))
    return np.broadcast_to(found, shape)


def _at(axis: tuple[int], part: slice) -> tuple[Any, ...]:
    return (..., part) + (slice(None),) * ~axis[0]


def sliced(x: Array, axis: tuple[int], start: int, stop: int, step: int) -> Array:
    return x[_at(axis, slice(start, stop, step))]


def embed(
    x: Array, axis: tuple[int], start: int, stop: int, step: int, shape: tuple[int, ...]
) -> Array:
    """Zeros of `shape`, with `x` in one slice of them."""
    result = np.zeros(shape, x.dtype)
    result[_at(axis, slice(start, stop, step))] = x
    return result


def regroup(x: Array, axis: tuple[int], shape: tuple[int, ...]) -> Array:
    """`axis` as two, or it and the one before it as one."""
    return np.reshape(x, shape)


def gather(x: Array, i: Array, axis: tuple[int]) -> Array:
    """`x` at the positions `i` along the axis, and 0 where it has no such position."""
    rank = max(np.ndim(x), np.ndim(i))
    x, i = (np.array(each, ndmin=rank, copy=None) for each in (x, i))
    inside = (i >= 0) & (i < x.shape[axis[0]])
    if not x.shape[axis[0]]:
        x = x.sum(axis, x.dtype, keepdims=True)
    return np.where(inside, np.take_along_axis(x, np.where(inside, i, 0), axis[0]), x.dtype.type(0))


def shift(x: Array, by: Array, axis: tuple[int]) -> Array:
    """`x[t - by]` along the axis, and 0 where it has no such position."""
    return gather(x, np.arange(x.shape[axis[0]]).reshape(-1, *[1] * ~axis[0]) - by, axis)


def _wide(x: Array) -> Array:
    """A copy to add into."""
    return np.array(x, np.promote_types(x.dtype, np.float64) if x.dtype.kind == "f" else x.dtype)


def scatter(base: Array, i: Array, x: Array, axis: tuple[int], how: str) -> Array:
    """`base`, with `x` added or put at the positions `i` along the axis, where it has them."""
    places = list(np.indices(base.shape, sparse=True))
    places[axis[0]] = i
    x, *places = np.broadcast_arrays(x, *places)
    inside = (places[axis[0]] >= 0) & (places[axis[0]] < base.shape[axis[0]])
    slots = tuple(each[inside] for each in places)
    result = _wide(base) if how == "add" else np.array(base)
    if how == "add":
        np.add.at(result, slots, x[inside])
    else:
        result[slots] = x[inside]
    return result.astype(base.dtype, copy=False)


def argtopk(x: Array, axis: tuple[int], k: int) -> Array:
    """Largest first, with NaN above all, and the lowest position first among equals."""
    keys = (-x, ~np.isnan(x)) if x.dtype.kind == "f" else (~x,)
    return sliced(np.lexsort(keys, axis[0]), axis, 0, k, 1).astype(np.int64)


def recur(a: Array, b: Array, axis: tuple[int], reverse: bool) -> Array:
    """`h[t] = a[t] * h[t - 1] + b[t]` along the axis, from `h[0] = b[0]`; or from the other end."""
    a, b = np.broadcast_arrays(a, b)
    result, order = _wide(b), slice(None, None, -1 if reverse else 1)
    h, a = (np.moveaxis(each, axis[0], 0)[order] for each in (result, a))
    if np.all(a == 1):
        np.cumsum(h, 0, out=h)
    else:
        for t in range(1, len(h)):
            h[t] += a[t] * h[t - 1]
    return result.astype(b.dtype, copy=False)


def cummax(x: Array, axis: tuple[int]) -> Array:
    return np.maximum.accumulate(x, axis[0])


def philox(counter: Sequence[Array], key: tuple[int, int]) -> list[Array]:
    """Philox4x32-10. Words are held in uint64."""
    words: list[Array] = [np.asarray(word, np.uint64) for word in counter]
    c0, c1, c2, c3 = words
    k0, k1 = key
    for _ in range(10):
        p0, p1 = c0 * np.uint64(0xD2511F53), c2 * np.uint64(0xCD9E8D57)
        c0, c1, c2, c3 = (
            (p1 >> 32) ^ c1 ^ k0,
            p1 & 0xFFFFFFFF,
            (p0 >> 32) ^ c3 ^ k1,
            p0 & 0xFFFFFFFF,
        )
        k0, k1 = (k0 + 0x9E3779B9) & 0xFFFFFFFF, (k1 + 0xBB67AE85) & 0xFFFFFFFF
    return [c0, c1, c2, c3]


def uniform(seed: int, shape: tuple[int, ...], draw: int, real: Any) -> Array:
    """Draw number `draw` of the random stream, over `shape`."""

    def words(blocks: Array) -> Array:
        counter = (blocks & 0xFFFFFFFF, blocks >> 32, draw, 0)
        return np.stack(philox(counter, (seed & 0xFFFFFFFF, seed >> 32)), axis=-1)

    totals = [getattr(size, "total", size) for size in shape]
    count = math.prod(shape)
    if totals == list(shape):
        word = words(np.arange((count + 3) // 4)).ravel()[:count]
    else:
        element = np.zeros(1, np.int64)
        for size, total in zip(shape, totals):
            element = np.add.outer(element * total, _positions(size)).ravel()
        word = words(element // 4)[np.arange(count), element % 4]
    return (word >> 8).astype(real).reshape(shape) * real(2**-24)
