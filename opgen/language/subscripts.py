"""What `v[...]` means for an array: NumPy's rules, on a graph that knows no ranks."""

from __future__ import annotations

from collections.abc import Sequence
from types import EllipsisType
from typing import NamedTuple

from opgen.ir import build, meta
from opgen.ir.build import FormulaError
from opgen.ir.meta import ABSENT, const
from opgen.ir.node import Kind, Node
from opgen.language import indexing


class Span(NamedTuple):
    start: Node = ABSENT
    stop: Node = ABSENT
    step: Node = ABSENT


Item = Node | Span | EllipsisType  # A node is an index, or ABSENT for a new axis.
_WHOLE = Span()


def _expanded(v: Node, axes: Node) -> Node:
    return build.rearrange(v, meta.host("expand_order", Kind.ORDER, axes, v.shape))


def _wrapped(i: Node, v: Node, along: Node) -> Node:
    """A negative index counts from the end."""
    negative = build.apply("less", i, const(0))
    later = build.apply("add", i, meta.size(v.shape, along))
    if i.host:
        return build.select(negative, later, i)
    return build.select(meta.is_uint64(i.dtype), i, build.apply("where", negative, later, i))


def pick(v: Node, i: Node, along: Node) -> Node:
    """`i` has size 1 along the axis, which the result therefore drops."""
    found = indexing.gather(v, _wrapped(i, v, along), along)
    return build.squeeze(found, along)


def take(v: Node, i: Node, axis: Node, in_front: bool = False) -> Node:
    """The axes of `i` in the place of an axis, given as a negative int; or else before all."""
    i, rank = indexing.positions(i, "an index"), meta.host("ndim", Kind.INT, i.shape)
    if in_front:
        first = build.apply("negative", meta.host("ndim", Kind.INT, v.shape))
    else:
        first = axis
        v = _expanded(v, indexing.axes_range(build.apply("subtract", axis, rank), axis))
    return pick(v, _expanded(i, indexing.axes_range(first, const(0))), meta.axis(axis, v.shape))


def subscript(v: Node, items: Sequence[Item]) -> Node:
    if sum(item is ... for item in items) > 1:
        raise FormulaError("a subscript takes at most one `...`")
    indices = [at for at, item in enumerate(items) if isinstance(item, Node) and item is not ABSENT]
    middle = next((at for at, item in enumerate(items) if item is ...), len(items))
    placed = {
        at if at < middle else at - len(items): item
        for at, item in enumerate(items)
        if item is not ...
    }
    if new := [const(at) for at, item in placed.items() if item is ABSENT]:
        v = _expanded(v, meta.host("axes_tuple", Kind.AXES, *new) if new[1:] else new[0])
    count = len(placed)

    def axis(at: int) -> Node:
        return meta.host("indexed_axis", Kind.AXES, const(at), v.shape, param=count)

    spans = {at: item for at, item in placed.items() if isinstance(item, Span)}
    parts = {at: span for at, span in spans.items() if span != _WHOLE}
    outermost = (max(placed), min(placed)) if placed else ()
    if not (parts or indices) and any(at in spans for at in outermost if at != 0 or not new):
        parts = dict([*spans.items()][:1])  # takes all, and checks that there are so many axes
    for at, span in parts.items():
        v = indexing.sliced(v, axis(at), *span)

    picks = {
        at: indexing.positions(item, "an index")
        for at, item in placed.items()
        if isinstance(item, Node) and item is not ABSENT
    }
    arrays = [at for at, item in picks.items() if not item.host]
    if len(arrays) > 1:
        raise FormulaError("a subscript takes at most one array", "use `gather`, axis by axis")
    for at in sorted(picks.keys() - arrays, key=abs, reverse=True):  # Others keep their numbers.
        v, count = pick(v, picks[at], axis(at)), count - 1
    for at in arrays:
        place = at - sum(0 <= other < at for other in picks) + sum(at < n < 0 for n in picks)
        rank = meta.host("indexed_ndim", Kind.INT, v.shape, param=count)
        from_end = const(place)
        if at >= 0:
            from_end = build.apply("subtract", from_end, rank)
        elif count > -place:  # It stays as it is, but the call checks that there are so many axes.
            from_end = build.apply("minimum", from_end, rank)
        v = take(v, picks[at], from_end, in_front=indices[-1] - indices[0] >= len(indices))
    return v
