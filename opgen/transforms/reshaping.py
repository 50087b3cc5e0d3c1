"""New shapes for a traced array, for NumPy and PyTorch alike: regrouped, repeated or padded."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from opgen.ir import build, meta
from opgen.ir.indexing import Gather
from opgen.ir.meta import const
from opgen.ir.node import Node
from opgen.language import indexing
from opgen.transforms import axes
from opgen.transforms.axes import along, length, product
from opgen.transforms.parts import Part
from opgen.transforms.tracer import Recorder

_REST = const(-1)
# Where a padded axis takes its element `t` from, counted from the first of the `n` that it had.
_PADDINGS = {
    "edge": "minimum(maximum(t, 0), n - 1)",
    "wrap": "t % n",
    "reflect": "n - 1 - abs(t % maximum(2 * n - 2, 1) - (n - 1))",
    "symmetric": "minimum(t % (2 * n), 2 * n - 1 - t % (2 * n))",
}
PADDINGS = tuple(_PADDINGS)


def _is_pair(trace: Recorder, size: Node) -> bool:
    """A last axis of 2 is taken for two interleaved arrays, which one loop serves."""
    return bool(trace.example(size) == 2 and trace.pin(size))


def merged(trace: Recorder, v: Node, first: int, count: int) -> Node:
    """So many axes as one, which for none of them is a new one."""
    if not count:
        return axes.rearranged(v, [*range(first), None, *range(first, axes.rank(trace, v))])
    for axis in reversed(range(first, first + count - 1)):
        if axis + 2 == axes.rank(trace, v) and _is_pair(trace, length(v, -1)):
            pair = [Part(trace, v).take(axis + 1, const(at)).node for at in (0, 1)]
            v = build.concat(along(pair[0], -1), meta.TRUE, *pair)
        else:
            v = indexing.flatten(v, const(axis))
    return v


def raveled(trace: Recorder, v: Node) -> Node:
    return merged(trace, v, 0, axes.rank(trace, v))


def divided(trace: Recorder, v: Node, axis: int, sizes: Sequence[Node]) -> Node:
    """One axis as any number of them, of which one may have the size -1."""
    if _REST not in sizes and len(sizes) < 2:
        given = {"size": length(v, axis), "new": product(sizes)}
        axes.require(trace, ValueError, "a new shape", "size == new", **given)
    if not sizes:
        return axes.rearranged(v, [at for at in range(axes.rank(trace, v)) if at != axis])
    is_last = axis + 1 == axes.rank(trace, v)
    if sizes[1:] and is_last and trace.example(length(v, -1)) and _is_pair(trace, sizes[-1]):
        pair = build.split(v, 2, along(v, axis), meta.TRUE)
        pair = [axes.laid(trace, divided(trace, each, axis, sizes[:-1]), 1) for each in pair]
        return build.concat(along(pair[0], -1), meta.FALSE, *pair)
    for at in range(len(sizes) - 1):
        rest = _REST if _REST in sizes[at + 1 :] else product(sizes[at + 1 :])
        v = indexing.unflatten(v, const(axis + at), (sizes[at], rest))
    return v


def _groups(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The shortest runs of axes, one from each shape, that hold equally many elements."""
    if 0 in old:
        yield len(old), len(new)
        return
    while old or new:
        i, j = int(bool(old)), int(bool(new))
        if i and j and old[0] != new[0] and 1 in (old[0], new[0]):
            i, j = int(old[0] == 1), int(new[0] == 1)
        while (left := math.prod(old[:i])) != (right := math.prod(new[:j])):
            i, j = i + (left < right), j + (right < left)
        yield i, j
        old, new = old[i:], new[j:]


def _is_size_of(trace: Recorder, size: Node, v: Node, axis: int) -> bool:
    """Whether a size was read from that axis, or from the one that the axis comes from."""
    if size.op != "size":
        return False
    shape, over = map(trace.example, size.args)
    if len(over) != 1 or shape[over[0]] is not trace.example(v.shape)[axis]:
        return False
    if size.args[0] is not v.shape:  # In another call, one of them may have been broadcast.
        axes.require(
            trace, ValueError, "a new shape", "size == new", size=length(v, axis), new=size
        )
    return True


def reshaped(trace: Recorder, v: Node, sizes: Sequence[Node]) -> Node:
    """Only the axes that must merge or divide do.

    Which those are depends on the sizes. An axis that is given its own traced size stays in every
    call. Of the other runs of axes, one follows from the total, and the trace is tied to the rest.
    """
    old = trace.example(v.shape)
    sizes = [const(trace.pin(n)) if trace.example(n) < 0 else n for n in sizes]
    new = [trace.example(size) for size in sizes]
    given, known = tuple(new), math.prod(size for size in new if size != -1)
    if new.count(-1) == 1 and known:
        new[new.index(-1)] = math.prod(old) // known
    if min(new, default=0) < 0 or math.prod(new) != math.prod(old):
        raise ValueError(f"cannot reshape an array of shape {old} into shape {given}")

    most, head, tail = min(len(old), len(new)), 0, 0
    while head < most and _is_size_of(trace, sizes[head], v, head):
        head += 1
    while head + tail < most and _is_size_of(trace, sizes[~tail], v, ~tail):
        tail += 1
    old, new = old[head : len(old) - tail], new[head : len(new) - tail]
    if not math.prod(trace.example(v.shape)) and 0 not in old:
        trace.pin(v.shape)  # The runs need not match: the array is empty whatever they hold.
        return divided(trace, raveled(trace, v), 0, sizes)
    runs, i, j = [], head, head
    for count, new_count in _groups(old, new):
        runs.append((i, count, sizes[j : j + new_count]))
        i, j = i + count, j + new_count
    free = max(runs, key=lambda run: (_REST in run[2], run[1] + len(run[2])), default=None)
    for first, count, parts in (run for run in runs if run is not free):
        for size in (*parts, *(length(v, first + at) for at in range(count))):
            trace.pin(size)
    for first, count, parts in reversed(runs):
        v = divided(trace, merged(trace, v, first, count), first, parts)
    return v


def stretched(trace: Recorder, v: Node, axis: int, size: Node) -> Node:
    """With a new axis of that size, along which it repeats."""
    axes.require(trace, ValueError, "repeating", "count >= 0", count=size)
    v = merged(trace, v, axis, 0)
    return build.broadcast(v, axes.resized(v, axis, size))


def repeated(trace: Recorder, v: Node, axis: int, count: Node) -> Node:
    """Each element so many times in a row."""
    return merged(trace, stretched(trace, v, axis + 1, count), axis, 2)


def tiled(trace: Recorder, v: Node, counts: Sequence[Node]) -> Node:
    """Each of the last axes so many times over."""
    while axes.rank(trace, v) < len(counts):
        v = merged(trace, v, 0, 0)
    for axis, count in enumerate(counts, axes.rank(trace, v) - len(counts)):
        if count is not const(1):
            v = merged(trace, stretched(trace, v, axis, count), axis, 2)
    return v


def rolled(trace: Recorder, v: Node, shifts: Sequence[Node], over: Sequence[int] | None) -> Node:
    """With no axes, as if the array were flat."""
    if over is None:
        sizes = [length(v, axis) for axis in range(axes.rank(trace, v))]
        return divided(trace, rolled(trace, raveled(trace, v), shifts, [0] * len(shifts)), 0, sizes)
    for shift, axis in zip(shifts, over, strict=True):
        cut = build.formula("n - by % maximum(n, 1)", n=length(v, axis), by=shift)
        pieces = [Part(trace, v).slice(axis, *ends).node for ends in [(cut, None), (None, cut)]]
        v = build.broadcast(build.concat(along(v, axis), meta.FALSE, *pieces), v.shape)
    return v


def padded(v: Node, axis: int, widths: Sequence[Node], fills: Sequence[Node]) -> Node:
    """With a constant before the axis and one after it."""
    head, tail = (
        [] if width is const(0) else [build.broadcast(fill, axes.resized(v, axis, width))]
        for width, fill in zip(widths, fills)
    )
    return build.concat(along(v, axis), meta.FALSE, *head, v, *tail) if head or tail else v


def extended(trace: Recorder, v: Node, axis: int, widths: Sequence[Node], mode: str) -> Node:
    """Padded with its own elements. `mode` is NumPy's."""
    if all(width is const(0) for width in widths):
        return v
    size, (before, after) = length(v, axis), widths
    total = build.formula("before + n + after", before=before, n=size, after=after)
    axes.require(trace, ValueError, "padding", "(size > 0) | (new == 0)", size=size, new=total)
    t = build.apply("subtract", indexing.arange(total), before)
    i = axes.laid(
        trace, build.formula(_PADDINGS[mode], t=t, n=size), axes.rank(trace, v) - axis - 1
    )
    return build.make(Gather(v, i, along(v, axis)))
