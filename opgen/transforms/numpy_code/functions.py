"""NumPy's functions that index, reshape, fill and scan.

Each takes the trace and the node of its first array, and then NumPy's own parameters.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from opgen.ir import build, dtypes, meta
from opgen.ir.meta import const
from opgen.ir.node import SCALAR, Kind, Node
from opgen.language import limits
from opgen.transforms import axes, parts, reshaping
from opgen.transforms.axes import length, rank, whole_number, whole_numbers
from opgen.transforms.diagnostics import refuse
from opgen.transforms.parts import Part, sliced, stored_like
from opgen.transforms.scans import SCANS
from opgen.transforms.tracer import Recorder, Tracer

_NEAREST = {"wrap": "i % n", "clip": "minimum(maximum(i, 0), n - 1)"}


def _axis(trace: Recorder, axis: Any, count: int) -> int:
    return normalize_axis_index(trace.pin(whole_number(trace, axis)), count)


def _axes(trace: Recorder, given: Any, count: int, repeats: bool = False) -> tuple[int, ...]:
    listed = [trace.pin(each) for each in whole_numbers(trace, given)]
    return normalize_axis_tuple(listed, count, allow_duplicate=repeats)


def _or_flat(trace: Recorder, a: Node, axis: Any) -> tuple[Node, int]:
    """With no axis, most of these functions work on the flattened array."""
    if axis is None or not rank(trace, a):
        a = reshaping.raveled(trace, a)
    return a, _axis(trace, axis or 0, rank(trace, a))


def dtype_name(dtype: Any) -> str:
    name = dtypes.name_of(np.dtype(dtype))
    if name is None:
        refuse(f"{np.dtype(dtype)} is no type that kernels hold", "use a real type")
    return name


def _in_c_order(order: str) -> None:
    if order != "C":
        refuse(f"order={order!r} cannot be traced", "transpose the array instead")


def _reshape(trace: Recorder, a: Node, shape: Any, order: str = "C") -> Node:
    _in_c_order(order)
    sizes = [const(-1) if trace.example(n) < 0 else n for n in whole_numbers(trace, shape)]
    return reshaping.reshaped(trace, a, sizes)


def _ravel(trace: Recorder, a: Node, order: str = "C") -> Node:
    _in_c_order(order)
    return reshaping.raveled(trace, a)


def _flip(trace: Recorder, a: Node, axis: Any = None) -> Node:
    for at in range(rank(trace, a)) if axis is None else _axes(trace, axis, rank(trace, a)):
        a = sliced(a, at, None, None, -1)
    return a


def _shape(trace: Recorder, sizes: Any) -> Node:
    shape = SCALAR
    for size in whole_numbers(trace, sizes):
        axes.require(trace, ValueError, "a shape", "size >= 0", size=size)
        shape = meta.host("join_shapes", Kind.SHAPE, shape, meta.host("line", Kind.SHAPE, size))
    return shape


def _broadcast_to(trace: Recorder, a: Node, shape: Any) -> Node:
    return axes.fitted(trace, a, _shape(trace, shape), "broadcast_to")


def _full_like(
    trace: Recorder, a: Node, fill_value: Any, dtype: Any = None, *, shape: Any = None
) -> Node:
    like = a if dtype is None else trace.types.astype(const(0), dtype_name(dtype))
    target = a.shape if shape is None else _shape(trace, shape)
    if type(fill_value) is int and fill_value in (0, 1):  # Every type holds these.
        filled = build.broadcast(build.convert(const(fill_value), like.kind), target)
    else:
        filled = axes.fitted(trace, stored_like(trace, fill_value, like), target, "full_like")
    return build.typed(filled, like.dtype)


def _filled(value: int, trace: Recorder, a: Node, dtype: Any = None, *, shape: Any = None) -> Node:
    return _full_like(trace, a, value, dtype, shape=shape)


def _cut(trace: Recorder, a: Node, axis: int, cuts: Sequence[Node]) -> list[Node]:
    return [Part(trace, a).slice(axis, *ends).node for ends in zip([None, *cuts], [*cuts, None])]


def _split(
    trace: Recorder, a: Node, indices_or_sections: Any, axis: Any = 0, *, equal: bool
) -> list[Node]:
    at, given = _axis(trace, axis, rank(trace, a)), axes.plain(trace, indices_or_sections)
    if isinstance(given, list | tuple | range):
        return _cut(trace, a, at, whole_numbers(trace, given))
    count, size = int(given), length(a, at)
    if count < 1:
        raise ValueError("the number of sections must be larger than 0")
    if equal and count <= limits.PIECES:
        return build.split(a, count, axes.along(a, at), meta.FALSE)
    if equal:
        axes.require(trace, ValueError, "split", "size % n == 0", size=size, n=const(count))
    cut = partial(build.formula, "i * (size // n) + minimum(i, size % n)", n=const(count))
    return _cut(trace, a, at, [cut(size=size, i=const(i)) for i in range(1, count)])


def _unstack(trace: Recorder, a: Node, *, axis: Any = 0) -> tuple[Node, ...]:
    at = _axis(trace, axis, rank(trace, a))
    return tuple(Part(trace, a).take(at, const(i)).node for i in range(trace.pin(length(a, at))))


def _take(trace: Recorder, a: Node, indices: Any, axis: Any = None, mode: str = "raise") -> Node:
    a, at = _or_flat(trace, a, axis)
    if isinstance(indices, Tracer) and indices.node.kind is Kind.BOOL:  # These count as 0 and 1.
        indices = trace.wrap(build.convert(indices.read(), Kind.INT), np.ndarray)
    if mode == "raise":
        return Part(trace, a).pick(at, parts.positions(trace, indices, length(a, at))).node
    if mode not in _NEAREST:
        raise ValueError(f"mode must be 'raise', 'wrap' or 'clip', not {mode!r}")
    i = parts.positions(trace, indices, None)
    return Part(trace, a).take(at, build.formula(_NEAREST[mode], i=i, n=length(a, at))).node


def _along_axis(trace: Recorder, a: Node, indices: Any, axis: Any) -> tuple[Part, int, Node]:
    part = Part(trace, a)
    if axis is None:
        part.rearrange([None, *range(part.rank)])
        while part.rank > 1:
            part.merge(0)
    at = _axis(trace, axis or 0, part.rank)
    size = length(part.node, at)
    i = parts.positions(trace, indices, size)
    if rank(trace, i) != part.rank:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    return part, at, parts.from_start(i, size)


def _take_along_axis(trace: Recorder, a: Node, indices: Any, axis: Any = -1) -> Node:
    part, at, i = _along_axis(trace, a, indices, axis)
    return part.elements(at, i)


def _put_along_axis(trace: Recorder, a: Node, indices: Any, values: Any, axis: Any) -> Node:
    part, at, i = _along_axis(trace, a, indices, axis)
    return part.gather(at, i).replaced(stored_like(trace, values, a))


def _add_at(trace: Recorder, a: Node, indices: Any, b: Any) -> Node:
    part, value = parts.subscript(trace, a, indices), trace.lift(b)
    if value.kind > a.kind:
        refuse("np.add.at would convert each partial sum", "convert the values with .astype")
    total = part.increased(build.convert(value, a.kind))
    return trace.types.astype(total, trace.example(a.dtype) or "float64")


def _roll(trace: Recorder, a: Node, shift: Any, axis: Any = None) -> Node:
    shifts = whole_numbers(trace, shift)
    if axis is None:
        return reshaping.rolled(trace, a, shifts, None)
    over = _axes(trace, axis, rank(trace, a), repeats=True)
    picks, over_all = np.broadcast_arrays(np.arange(len(shifts)), over)
    return reshaping.rolled(trace, a, [shifts[at] for at in picks], over_all.tolist())


def _pairs(trace: Recorder, given: Any, count: int) -> list[list[Any]]:
    """For each axis, one value for before it and one for after it."""
    values: list[Any] = []

    def numbered(value: Any) -> Any:
        value = axes.plain(trace, value)
        if isinstance(value, list | tuple):
            return [numbered(each) for each in value]
        values.append(value)
        return len(values) - 1

    return [[values[at] for at in pair] for pair in np.broadcast_to(numbered(given), (count, 2))]


def _pad(
    trace: Recorder, a: Node, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0
) -> Node:
    if mode != "constant" and mode not in reshaping.PADDINGS:
        refuse(f"np.pad cannot be traced with mode={mode!r}", "pad with a constant, or outside")
    count, padded = rank(trace, a), a
    if isinstance(pad_width, dict):
        named = {_axis(trace, at, count): _pairs(trace, w, 1)[0] for at, w in pad_width.items()}
        pad_width = [named.get(at, (0, 0)) for at in range(count)]
    pairs = zip(_pairs(trace, pad_width, count), _pairs(trace, constant_values, count))
    for axis, (amounts, values) in enumerate(pairs):
        widths = whole_numbers(trace, amounts)
        for width in widths:
            axes.require(trace, ValueError, "pad", "width >= 0", width=width)
        if mode == "constant":
            fills = [stored_like(trace, value, a) for value in values]
            if any(rank(trace, fill) for fill in fills):
                refuse("np.pad takes traced constants one by one", "give a tuple of them")
            padded = reshaping.padded(padded, axis, widths, fills)
        else:
            padded = reshaping.extended(trace, padded, axis, widths, mode)
    return padded


def _repeat(trace: Recorder, a: Node, repeats: Any, axis: Any = None) -> Node:
    (a, at), counts = _or_flat(trace, a, axis), whole_numbers(trace, repeats)
    if len(counts) == 1:
        return reshaping.repeated(trace, a, at, counts[0])
    i = np.repeat(np.arange(trace.pin(length(a, at))), [trace.pin(count) for count in counts])
    return Part(trace, a).take(at, trace.capture(i, constant=True)).node


def _tile(trace: Recorder, a: Node, reps: Any) -> Node:
    return reshaping.tiled(trace, a, whole_numbers(trace, reps))


def _joined(trace: Recorder, pieces: Sequence[Node], axis: int) -> Node:
    joined: Node = trace.types.call("concatenate", [tuple(pieces), const(axis)], {})
    return joined


def _stack(trace: Recorder, arrays: Sequence[Node], axis: Any = 0) -> Node:
    at = _axis(trace, axis, rank(trace, arrays[0]) + 1)
    if len({rank(trace, each) for each in arrays}) > 1:
        raise ValueError("all input arrays must have the same shape")
    return _joined(trace, [reshaping.merged(trace, each, at, 0) for each in arrays], at)


def _hstack(trace: Recorder, arrays: Sequence[Node]) -> Node:
    pieces = [reshaping.tiled(trace, each, [const(1)]) for each in arrays]
    return _joined(trace, pieces, int(rank(trace, pieces[0]) > 1))


def _vstack(trace: Recorder, arrays: Sequence[Node]) -> Node:
    return _joined(trace, [reshaping.tiled(trace, each, [const(1)] * 2) for each in arrays], 0)


def _diff(
    trace: Recorder, a: Node, n: Any = 1, axis: Any = -1, prepend: Any = None, append: Any = None
) -> Node:
    if int(n) < 0:
        raise ValueError(f"order must be non-negative but got {n}")
    if not int(n):
        return a
    at = _axis(trace, axis, rank(trace, a))

    def end(value: Any) -> list[Node]:
        if value is None:
            return []
        node = trace.lift(value)
        if node.host:  # NumPy makes an array of it, which then widens the others.
            dtype = dtypes.name_of(np.asarray(trace.example(node)).dtype)
            node = node if isinstance(value, np.generic) else trace.types.astype(node, str(dtype))
        return [node if rank(trace, node) else build.broadcast(node, axes.resized(a, at, const(1)))]

    pieces = [*end(prepend), a, *end(append)]
    a = _joined(trace, pieces, at) if pieces[1:] else a
    for _ in range(int(n)):
        sides = [sliced(a, at, const(1), None), sliced(a, at, None, const(-1))]
        a = trace.types.call("not_equal" if a.kind is Kind.BOOL else "subtract", sides, {})
    return a


def _scan(name: str, trace: Recorder, a: Node, axis: Any = None, dtype: Any = None) -> Node:
    a, at = _or_flat(trace, a, axis)
    wanted = None if dtype is None else dtype_name(dtype)
    a = trace.types.astype(a, wanted) if wanted else a
    total = trace.types.scanned(name, lambda nodes: SCANS[name](nodes[0], at), a)
    return trace.types.astype(total, wanted) if wanted else total


def _accumulate(name: str, trace: Recorder, a: Node, axis: Any = 0, dtype: Any = None) -> Node:
    if not rank(trace, a) or (axis is None and rank(trace, a) > 1):
        raise ValueError("accumulate works along one axis")
    return _scan(name, trace, a, axis, dtype)


def _truths(name: str, trace: Recorder, a: Node, axis: Any = 0) -> Node:
    return _accumulate(name, trace, trace.types.astype(a, "bool"), axis)


def _cumulative(
    name: str,
    trace: Recorder,
    a: Node,
    *,
    axis: Any = None,
    dtype: Any = None,
    include_initial: bool = False,
) -> Node:
    total = _accumulate(name, trace, reshaping.tiled(trace, a, [const(1)]), axis, dtype)
    if not include_initial:
        return total
    at, first = _axis(trace, axis or 0, rank(trace, total)), const(int(name == "cumprod"))
    padded = reshaping.padded(total, at, [const(1), const(0)], [first, first])
    return trace.types.moved(padded, total)


Functions = dict[str, Callable[..., Any]]

# The results of these share the memory of their first array.
VIEWS: Functions = {
    "reshape": _reshape,
    "ravel": _ravel,
    "flip": _flip,
    "flipud": lambda trace, a: _flip(trace, a, 0),
    "fliplr": lambda trace, a: _flip(trace, a, 1),
    "broadcast_to": _broadcast_to,
    "split": partial(_split, equal=True),
    "array_split": partial(_split, equal=False),
    "unstack": _unstack,
}
# These change their first array, and give its new value here.
UPDATES: Functions = {"put_along_axis": _put_along_axis, "add.at": _add_at}
# The results of these have the type of their first array.
MOVES: Functions = (VIEWS | UPDATES) | {
    "take": _take,
    "take_along_axis": _take_along_axis,
    "roll": _roll,
    "pad": _pad,
    "repeat": _repeat,
    "tile": _tile,
}
# These take a sequence of arrays first.
JOINS: Functions = {"stack": _stack, "hstack": _hstack, "vstack": _vstack}
FUNCTIONS: Functions = (MOVES | JOINS) | {
    "full_like": _full_like,
    "ones_like": partial(_filled, 1),
    "zeros_like": partial(_filled, 0),
    "empty_like": partial(_filled, 0),
    "diff": _diff,
    "cumsum": partial(_scan, "cumsum"),
    "cumprod": partial(_scan, "cumprod"),
    "cumulative_sum": partial(_cumulative, "cumsum"),
    "cumulative_prod": partial(_cumulative, "cumprod"),
    "add.accumulate": partial(_accumulate, "cumsum"),
    "multiply.accumulate": partial(_accumulate, "cumprod"),
    "maximum.accumulate": partial(_accumulate, "cummax"),
    "minimum.accumulate": partial(_accumulate, "cummin"),
    "logaddexp.accumulate": partial(_accumulate, "logcumsumexp"),
    "logical_or.accumulate": partial(_truths, "cummax"),
    "logical_and.accumulate": partial(_truths, "cummin"),
}
