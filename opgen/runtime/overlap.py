"""Checks `out=` arrays: their types, and how they share memory with each other and the inputs."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from opgen.ir import dtypes

Array = np.ndarray[Any, Any]


def _overlaps_itself(array: Array) -> bool:
    if array.flags.forc or not array.size:
        return False
    axes = sorted(
        (abs(stride), size) for stride, size in zip(array.strides, array.shape) if size > 1
    )
    reach = array.itemsize
    for stride, size in axes:
        if stride < reach:
            break
        reach += stride * (size - 1)
    else:
        return False
    if axes[0][0] < array.itemsize:
        return True
    offsets = np.zeros(1, np.int64)  # interleaved axes: only listing the addresses tells
    for stride, size in axes:
        offsets = np.add.outer(offsets, np.arange(size) * stride).ravel()
    return bool(np.diff(np.sort(offsets)).min() < array.itemsize)


def unpack(op: str, out: object, count: int) -> list[Any]:
    """One entry for each output."""
    given = list(out) if isinstance(out, tuple) else [out] * (1 if out is not None else count)
    if len(given) != count:
        error = ValueError if isinstance(out, tuple) else TypeError
        raise error(f"{op}: `out` must be a tuple of {count} arrays or Nones, one for each output")
    return given


def check_outputs(
    op: str,
    names: Sequence[str],
    given: Sequence[Array | None],
    expected: Sequence[tuple[tuple[int, ...], str] | None],
) -> None:
    for name, array, wanted in zip(names, given, expected):
        if array is None:
            continue
        what = f"{op}: `out` for {name}"
        if not isinstance(array, np.ndarray) or hasattr(array, "mask"):
            raise TypeError(f"{what} must be an array like the inputs, not {type(array).__name__}")
        if wanted is None:
            raise ValueError(f"{what} must be None, as that result is")
        if array.shape != wanted[0]:
            raise ValueError(f"{what} must have shape {wanted[0]}, not {array.shape}")
        if dtypes.name_of(array.dtype) != wanted[1]:
            raise TypeError(f"{what} must have dtype {wanted[1]}, not {array.dtype}")
        if not array.flags.writeable:
            raise ValueError(f"{what} is read-only")
        if _overlaps_itself(array):
            raise ValueError(f"{what} overlaps itself")
    present = [(name, array) for name, array in zip(names, given) if array is not None]
    for (first, one), (second, other) in combinations(present, 2):
        if np.shares_memory(one, other):
            raise ValueError(f"{op}: the `out` arrays for {first} and {second} overlap")


def check_items(op: str, items: Sequence[tuple[Sequence[Array], Sequence[Array]]]) -> None:
    """Each item has the arrays that it reads and those that it writes. Only reads may be shared."""
    spans = [
        (*byte_bounds(array), at, written, array)
        for at, arrays in enumerate(items)
        for written in (False, True)
        for array in arrays[written]
    ]
    earlier: dict[bool, list[tuple[int, int, Array]]] = {False: [], True: []}
    for first, end, at, written, array in sorted(spans, key=lambda span: span[0]):
        for kind in (False, True) if written else (True,):
            earlier[kind] = [each for each in earlier[kind] if each[0] > first]
            for _, other_at, other in earlier[kind]:
                if at != other_at and np.shares_memory(array, other):
                    writer, victim = (at, other_at) if written else (other_at, at)
                    raise ValueError(
                        f"{op}: `out` of item {writer} overlaps item {victim}'s arrays"
                    )
        earlier[written].append((end, at, array))


def must_copy(source: Array, target: Array, in_place: bool) -> bool:
    """Whether writing `target` could change `source` before it is read."""
    if not np.may_share_memory(source, target):
        return False
    if not in_place or source.itemsize != target.itemsize:
        return True
    return source is not target and source.ctypes.data != target.ctypes.data
