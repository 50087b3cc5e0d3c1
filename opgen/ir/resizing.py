"""The shape functions that compute sizes, for those who must follow an axis through them.

Such an axis starts a new family, so it cannot be cut into chunks. Compiled code needs its size as a
formula of other sizes, which may be symbols there.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opgen.ir import meta
from opgen.ir.evaluate import Evaluator
from opgen.ir.integers import HIGHEST, LOWEST
from opgen.ir.node import Node
from opgen.ir.shapes import Axes, Dim, Shape

Least = Callable[[Any, Any], Any]  # `min` of two ints or symbols

_ALL = tuple(map(meta.const, (0, HIGHEST, 1)))


class Resized(NamedTuple):
    """`sizes` takes a `Least`, the lengths of the axes `read`, and the function's int arguments."""

    made: Axes  # of the result
    read: Sequence[Dim]
    sizes: Callable[..., Sequence[Any]]


def takes_all(bounds: Sequence[Node]) -> bool:
    """Whether a slice's start, stop and step are those of `:`."""
    return tuple(bounds) == _ALL


def _at_least_0(least: Least, value: Any) -> Any:
    return -least(-value, 0)


def _slice_length(least: Least, length: Any, start: Any, stop: Any, step: Any) -> list[Any]:
    if step < 0:  # the same elements, counted from the other end
        start, stop, step = -1 - start, -1 - stop, -step

    def position(bound: Any) -> Any:
        if type(bound) is int and not LOWEST < bound < HIGHEST:
            return length if bound > 0 else 0
        return length - least(length, -bound) if bound < 0 else least(bound, length)

    return [(_at_least_0(least, position(stop) - position(start)) + step - 1) // step]


def _two_sizes(least: Least, length: Any, major: Any, minor: Any) -> list[Any]:
    return [length // minor if major < 0 else major, length // major if minor < 0 else minor]


def _one_axis(sizes: Callable[..., Sequence[Any]]) -> Callable[..., Resized]:
    return lambda shape, along, *_: Resized(along, [shape[along[0]]], sizes)


def _piece(shape: Shape, along: Axes, count: int) -> Resized:
    return Resized(along, [shape[along[0]]], lambda _, length: [length // count])


def _concat(along: Axes, interleaved: bool, *pieces: Shape) -> Resized:
    return Resized(along, [shape[along[0]] for shape in pieces], lambda _, *each: [sum(each)])


def _flattened(shape: Shape, minor: Axes) -> Resized:
    return Resized(minor, [shape[minor[0] - 1], shape[minor[0]]], lambda _, a, b: [a * b])


def _unflattened(shape: Shape, along: Axes, major: int, minor: int) -> Resized:
    return Resized((along[0] - 1, *along), [shape[along[0]]], _two_sizes)


# Each takes the same arguments as its function in `shapes`.
RESIZED: dict[str, Callable[..., Resized]] = {
    "piece_shape": _piece,
    "concat_shape": _concat,
    "flattened": _flattened,
    "unflattened": _unflattened,
    "sliced": _one_axis(_slice_length),
    "top_shape": _one_axis(lambda _, length, count: [count]),
    "sized": lambda _, along, size: Resized(along, [], lambda _, size: [size] * len(along)),
    "line": lambda _: Resized((-1,), [], lambda least, size: [_at_least_0(least, size)]),
    "window": lambda shape, _, at: Resized((at,), [shape[at]], lambda _, length: [length]),
}


def resized(node: Node, evaluate: Evaluator) -> Resized | None:
    """The axes whose sizes a host node computes, if it is a shape that has any."""
    if node.op not in RESIZED or (node.op == "sliced" and takes_all(node.args[2:])):
        return None
    extra = () if node.param is None else (node.param,)
    return RESIZED[node.op](*map(evaluate, node.args), *extra)
