"""What the host nodes for shapes, axes and orders evaluate to.

Axes are tuples of negative numbers, so that they stay right when broadcasting adds leading axes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, cast

from opgen.ir.sizes import RunTimeInt, choose, happens, is_one, least, most

Axes = tuple[int, ...]
Order = tuple[int | None, ...]

MOST_AXES = 64
MOST_RANKED = 32  # the largest k of `argtopk`


class ShapeError(ValueError):
    """Shapes or axes that don't fit. The caller adds the op and its arguments."""


class Measured:
    """An axis. Broadcasting joins those that it lines up; the planner gives each family one loop.

    It may be a window, from `start`, on a longer one of length `total`: see `window`.
    """

    start: int = 0
    total: int
    _parent: Measured | None = None

    @property
    def family(self) -> int:
        return id(self._root())

    def _root(self) -> Measured:
        while self._parent is not None:
            self = self._parent
        return self

    def join(self, other: Measured) -> None:
        mine, theirs = self._root(), other._root()
        if mine is not theirs:
            theirs._parent = mine


class Dim(Measured, int):
    """A size that remembers which axis it measures."""

    def __new__(cls, size: int, start: int = 0, total: int | None = None) -> Dim:
        if isinstance(size, RunTimeInt):
            axis: Dim = size.as_axis()
            return axis
        self = super().__new__(cls, size)
        self.start, self.total = start, int(size if total is None else total)
        return self


Shape = tuple[Dim, ...]


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: list[Dim] = []
    for shape in shapes:
        result[:0] = shape[: max(len(shape) - len(result), 0)]
        for axis in range(-len(shape), 0):
            if is_one(result[axis].total):
                result[axis] = shape[axis]
            elif not is_one(shape[axis].total):
                if shape[axis] != result[axis]:
                    raise ShapeError(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
                result[axis].join(shape[axis])
    return tuple(result)


def fits(shape: Shape, target: Shape) -> bool:
    """Whether `shape` broadcasts to exactly `target`."""
    try:
        return broadcast_shapes(target, shape) == target
    except ShapeError:
        return False


def _normalise(value: int | Sequence[int], rank: int, what: object) -> Axes:
    listed = (value,) if isinstance(value, int | RunTimeInt) else tuple(value)
    for axis in listed:
        if not -rank <= axis < rank:
            raise ShapeError(f"axis {axis} is out of range for {what}")
    found = tuple(int(axis) % rank - rank for axis in listed)
    if len(set(found)) < len(found):
        raise ShapeError(f"axis {listed} names an axis twice for {what}")
    return found


def axes(value: int | Sequence[int] | None, shape: Shape) -> Axes:
    if value is None:
        return tuple(range(-len(shape), 0))
    if not shape and value in (0, -1):  # as NumPy's and PyTorch's reductions allow
        return ()
    return _normalise(value, len(shape), f"shape {shape}")


def axis(value: int | Sequence[int] | None, shape: Shape) -> Axes:
    found = axes(value, shape)
    if len(found) != 1:
        raise ShapeError(f"axis {value} must name one axis of shape {shape}")
    return found


def axis_number(value: object) -> int:
    if not isinstance(value, int | RunTimeInt):
        raise ShapeError(f"the formula computes with axis {value}, which is not one number")
    return cast(int, value)


def reduced(shape: Shape, over: Axes) -> Shape:
    return tuple(Dim(1) if at in over else shape[at] for at in range(-len(shape), 0))


def kept(shape: Shape, along: Axes) -> Shape:
    return tuple(shape[at] if at in along else Dim(1) for at in range(-len(shape), 0))


def rearranged(shape: Shape, order: Order) -> Shape:
    return tuple(Dim(1) if source is None else shape[source] for source in order)


def laid(target: Shape, shape: Shape, order: Order) -> Shape:
    result = rearranged(shape, order)
    broadcast_shapes(target, result)
    return result


def along_order(value: int | Sequence[int] | None, target: Shape, shape: Shape) -> Order:
    """Lays an array of `shape` along some axes of `target`. One element fits anywhere."""
    if all(is_one(size.total) for size in shape):
        return ()
    along = axes(value, target)
    places = dict(zip(reversed(along), reversed(range(len(shape)))))
    order = tuple(places.get(at) for at in range(-len(target), 0))
    if len(shape) > len(along) or not fits(rearranged(shape, order), target):
        wanted = tuple(target[at] for at in along)
        raise ShapeError(
            f"shape {shape} does not lie along axis {value} of {target}, which takes {wanted}"
        )
    return order


def expand_order(value: int | Sequence[int] | None, shape: Shape) -> Order:
    if value is None:
        raise ShapeError("expand_dims needs an axis, not None")
    rank = len(shape) + (1 if isinstance(value, int | RunTimeInt) else len(value))
    new = _normalise(value, rank, f"the {rank} axes that expanding shape {shape} gives")
    sources = iter(range(len(shape)))
    return tuple(None if at in new else next(sources) for at in range(-rank, 0))


def squeeze_order(over: Axes, shape: Shape) -> Order:
    return tuple(at + len(shape) for at in range(-len(shape), 0) if at not in over)


def move_order(source: int, destination: int, shape: Shape) -> Order:
    rank = len(shape)
    old, new = (_normalise(at, rank, f"shape {shape}")[0] + rank for at in (source, destination))
    order = [at for at in range(rank) if at != old]
    order.insert(new, old)
    return tuple(order)


def inverse_order(order: Order, source: Shape) -> Order:
    return tuple(order.index(at) if at in order else None for at in range(len(source)))


def _axis_name(at: int, shape: Shape) -> str:
    return "axis -1" if at == -1 else f"axis {at + len(shape)}"


def piece_shape(shape: Shape, along: Axes, count: int) -> Shape:
    (at,) = along
    if shape[at] % count:
        raise ShapeError(
            f"{_axis_name(at, shape)} of shape {shape} does not split into {count} equal pieces"
        )
    return tuple(
        Dim(shape[at] // count) if other == at else shape[other] for other in range(-len(shape), 0)
    )


def sized(shape: Shape, along: Axes, size: int) -> Shape:
    return tuple(Dim(size) if at in along else shape[at] for at in range(-len(shape), 0))


def _differ(values: Sequence[Any]) -> bool:
    """A set would tell recorded sizes apart without a guard."""
    return any(each != values[0] for each in values)


def concat_shape(along: Axes, interleaved: bool, *shapes: Shape) -> Shape:
    (at,) = along
    rest = [reduced(shape, along) for shape in shapes]
    if _differ(shapes if interleaved else rest):
        listed = " and ".join(map(str, shapes))
        raise ShapeError(f"shapes {listed} do not join along {_axis_name(at, shapes[0])}")
    result = list(broadcast_shapes(*rest))
    result[at] = Dim(sum(shape[at] for shape in shapes))
    return tuple(result)


def _whole_number(value: int | None, what: str) -> int:
    if value is None:
        raise ShapeError(f"{what} is None")
    return value


def line(size: int | None) -> Shape:
    return (Dim(max(_whole_number(size, "the length of `arange`"), 0)),)


def span(size: int, start: int, stop: int, step: int) -> tuple[int, int]:
    """The first of the positions that a slice takes, and their number."""
    if step == 0:
        raise ShapeError("the step of a slice is 0")
    low, high = (0, +size) if step > 0 else (-1, size - 1)
    first, end = (
        choose(at < 0, most(least(at, 0) + size, low), least(at, high)) for at in (start, stop)
    )
    count = -((first - end) // step)
    return (first, count) if count > 0 else (0, 0)


def sliced(shape: Shape, along: Axes, start: int, stop: int, step: int) -> Shape:
    _, count = span(size := shape[along[0]], start, stop, step)
    takes_all = happens(count == size) and (step == 1 or happens(size <= 1))
    return shape if takes_all else sized(shape, along, count)


def cut(position: int | None, shape: Shape, along: Axes) -> int:
    """Where `split` may cut."""
    (at,), position = along, _whole_number(position, "a cut")
    if abs(position) > shape[at].total:
        raise ShapeError(f"{_axis_name(at, shape)} of shape {shape} has no cut at {position}")
    return position


def indexed_ndim(shape: Shape, count: int) -> int:
    """Of an array whose subscript names `count` axes."""
    if count > len(shape):
        raise ShapeError(f"a subscript names {count} axes of shape {shape}")
    return len(shape)


def indexed_axis(position: int, shape: Shape, count: int) -> Axes:
    indexed_ndim(shape, count)
    return axis(position, shape)


def axes_range(start: int | None, stop: int | None) -> Axes:
    found = range(*(_whole_number(at, "an end of `range`") for at in (start, stop)))
    if found[MOST_AXES:]:
        raise ShapeError(f"{found} has more than {MOST_AXES} axes")
    return tuple(found)


def filled_axes(value: int | Sequence[int] | None, shape: Shape) -> Axes:
    found = axes(value, shape)
    if any(shape[at].total == 0 for at in found):
        raise ShapeError(f"an empty axis of shape {shape} has no largest or smallest element")
    return found


def next_axis(value: int | Sequence[int] | None, shape: Shape) -> Axes:
    (at,) = axis(value, shape)
    if at == -1:
        raise ShapeError(f"axis {value} of shape {shape} has no axis after it to merge with")
    return (at + 1,)


def flattened(shape: Shape, minor: Axes) -> Shape:
    at = minor[0] + len(shape)
    return (*shape[: at - 1], Dim(shape[at - 1] * shape[at]), *shape[at + 1 :])


def unflattened(shape: Shape, along: Axes, major: int | None, minor: int | None) -> Shape:
    at, sizes = along[0] + len(shape), [_whole_number(n, "a size") for n in (major, minor)]
    for own, other in (0, 1), (1, 0):
        if sizes[other] > 0 and sizes[own] == -1:
            sizes[own] = shape[at] // sizes[other]
    if any(size < 0 for size in sizes) or sizes[0] * sizes[1] != shape[at]:
        name = _axis_name(along[0], shape)
        raise ShapeError(f"{name} of shape {shape} does not unflatten to ({major}, {minor})")
    return (*shape[:at], *map(Dim, sizes), *shape[at + 1 :])


def gathered(shape: Shape, along: Axes, *others: Shape) -> Shape:
    """The broadcast shape, in which the first takes no part along the axis."""
    try:
        return broadcast_shapes(reduced(shape, along), *others)
    except ShapeError:
        listed = " and ".join(map(str, (shape, *others)))
        name = _axis_name(along[0], shape)
        raise ShapeError(f"shapes {listed} do not broadcast beside {name}") from None


def scattered(shape: Shape, along: Axes, indices: Shape, updates: Shape) -> Shape:
    gathered(shape, along, broadcast_shapes(indices, updates))
    return shape


def shifted(shape: Shape, along: Axes, by: Shape) -> Shape:
    (at,) = along
    if -at <= len(by) and by[at].total != 1:
        name = _axis_name(at, shape)
        raise ShapeError(f"a shift of shape {by} must have size 1 along {name} of shape {shape}")
    return broadcast_shapes(shape, by)


def top_shape(shape: Shape, along: Axes, count: int | None) -> Shape:
    (at,), count = along, _whole_number(count, "k")
    if not 1 <= count <= MOST_RANKED or count > shape[at].total:
        where = f"the size of {_axis_name(at, shape)} of shape {shape}"
        raise ShapeError(f"k = {count} must be from 1 to {MOST_RANKED}, and at most {where}")
    return sized(shape, along, count)


def window(shape: Shape, place: tuple[int, int], at: int) -> Shape:
    """The shape of a chunk of a longer array, given its start on one axis and the whole length."""
    if place[1] == 1 != shape[at]:  # it would broadcast
        raise ShapeError(f"shape {shape} is no chunk of an axis of length 1")
    return tuple(Dim(size, *place) if axis == at else size for axis, size in enumerate(shape))


def batch_shape(*shapes: Shape) -> Shape:
    """The last axis, which all the mapped arguments must share."""
    sizes = [shape[-1] for shape in shapes]
    if _differ(sizes):
        raise ShapeError(f"the mapped axes have different sizes: {sizes}")
    return broadcast_shapes(*[(size,) for size in sizes])


FUNCTIONS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        *(broadcast_shapes, fits, axes, axis, axis_number, reduced, kept, rearranged, laid),
        *(along_order, expand_order, squeeze_order, move_order, inverse_order),
        *(piece_shape, sized, concat_shape, window, batch_shape),
        *(line, sliced, cut, indexed_axis, filled_axes, next_axis, flattened, unflattened),
        *(gathered, scattered, shifted, top_shape, indexed_ndim, axes_range),
    )
} | {
    "ndim": len,
    "size": lambda shape, along: math.prod(shape[at].total for at in along),
    "window_start": lambda shape, along: shape[along[0]].start,
    "axes_tuple": lambda *values: values,
    "join_shapes": lambda first, second: first + second,
    "sample_shape": lambda shape: shape[:-1],
    "batch_axes": lambda along: tuple(at - 1 for at in along),
    "batch_order": lambda order, source: (*order, len(source)),
}
