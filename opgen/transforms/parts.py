"""The part of a traced array that a subscript names, to be read or to be replaced."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opgen.ir import build, integers, meta
from opgen.ir.indexing import Regroup, Scatter, Slice
from opgen.ir.meta import const
from opgen.ir.node import Kind, Node
from opgen.ir.structural import Piece
from opgen.language import indexing, limits
from opgen.transforms import axes
from opgen.transforms.axes import along, length
from opgen.transforms.diagnostics import refuse
from opgen.transforms.tracer import Recorder, Tracer

_INDICES = "only ints, slices, `...`, None and arrays of ints are valid indices"


def span(v: Node, axis: int, start: Node | None, stop: Node | None, step: int = 1) -> Slice:
    first, beyond = (0, integers.HIGHEST) if step > 0 else (-1, integers.LOWEST)
    return Slice(v, along(v, axis), start or const(first), stop or const(beyond), const(step))


def sliced(v: Node, axis: int, start: Node | None, stop: Node | None, step: int = 1) -> Node:
    return build.make(span(v, axis, start, stop, step))


def _as_piece(trace: Recorder, op: Slice) -> Piece | None:
    """A half, or every k-th element, as one of equal pieces. That ties the trace to the size.

    One loop serves all such pieces, and their gradients are joined, not added.
    """
    size = meta.size(op.source.shape, op.axis)
    total, start, stop, step = map(trace.example, (size, *op.switches()))
    taken, count = range(total)[start:stop:step], max(step, 2)
    if not 0 < step <= limits.PIECES or not taken or len(taken) * count != total:
        return None
    position, offset = divmod(taken.start, len(taken) if step == 1 else 1)
    if offset:
        return None
    for each in (size, op.start, op.stop):
        trace.pin(each)
    shape = meta.host("piece_shape", Kind.SHAPE, op.source.shape, op.axis, param=count)
    return Piece(op.source, op.axis, const(step > 1), (shape,) * count, position)


def from_start(i: Node, size: Node) -> Node:
    """A negative position counts from the end."""
    if i.op == "const":
        return build.apply("add", i, size) if i.param < 0 else i
    return build.formula("where(i < 0, i + n, i)", i=integers.capped(i), n=size)


def require_inside(trace: Recorder, i: Node, size: Node) -> None:
    test = "(-size <= index) & (index < size)"
    axes.require(trace, IndexError, "indexing", test, index=i, size=size)


def stored_like(trace: Recorder, value: Any, like: Node) -> Node:
    """A value as an element of the array `like` would hold it."""
    node, dtype = trace.lift(value), trace.example(like.dtype) or "float64"
    fits = like.kind is node.kind is Kind.REAL and trace.example(node.dtype) == dtype
    return node if fits else trace.types.astype(node, dtype)


def positions(trace: Recorder, value: Any, size: Node | None, device: Any = None) -> Node:
    """An index. Where its values are at hand, they are checked against the size of their axis."""
    ends: Sequence[Any] = [value] if isinstance(value, np.generic) else []
    if isinstance(value, list | tuple | range):
        value = np.asarray(value) if np.size(value) else np.zeros(np.shape(value), np.int64)
        i = trace.capture(trace.torch.tensor(value, device) if device else value, constant=True)
        ends = (value.min(), value.max()) if value.size else ()
    elif type(value) is int:
        i = axes.whole_number(trace, value)
    elif isinstance(value, Tracer | int) or hasattr(value, "dtype"):
        i = trace.lift(value)
    else:
        raise IndexError(_INDICES)
    if i.kind is Kind.BOOL:
        refuse("a mask as an index gives a shape that depends on the data", "use `where`")
    if i.kind is not Kind.INT:
        raise IndexError(_INDICES)
    if size is None:
        return i
    for end in [i] if i.host else [axes.whole_number(trace, end) for end in ends]:
        require_inside(trace, end, size)
    if isinstance(value, np.ndarray):  # Its elements may change without a new trace.
        np.broadcast_to(False, trace.example(size))[value]
    return i


class Part:
    """Each step narrows `node`, and remembers how to put a new value for it back."""

    def __init__(self, trace: Recorder, whole: Node) -> None:
        self._trace, self.node, self.is_view = trace, whole, True
        self._undo: list[Callable[[Node, str], Node]] = []
        self._looked_up: Node | None = None

    @property
    def rank(self) -> int:
        return axes.rank(self._trace, self.node)

    def rearrange(self, order: Sequence[int | None]) -> Part:
        if [*order] != [*range(self.rank)]:
            forth = meta.literal(tuple(order), Kind.ORDER)
            back = meta.host("inverse_order", Kind.ORDER, forth, self.node.shape)
            self.node = build.rearrange(self.node, forth)
            self._undo.append(lambda new, _: build.rearrange(new, back))
        return self

    def slice(self, axis: int, start: Node | None, stop: Node | None, step: int = 1) -> Part:
        op = span(self.node, axis, start, stop, step)
        if piece := _as_piece(self._trace, op):
            return self._piece(piece)

        def undo(new: Node, _: str) -> Node:
            covered = build.make(op.transpose([build.broadcast(meta.TRUE, op.shape())], 0))
            return build.apply("where", covered, build.make(op.transpose([new], 0)), op.source)

        self.node = build.make(op)
        self._undo.append(undo)
        return self

    def _piece(self, op: Piece) -> Part:
        def undo(new: Node, _: str) -> Node:
            pieces = [new if at == op.position else each for at, each in enumerate(op.siblings())]
            return build.broadcast(build.make(op.transpose(pieces, 0)), op.source.shape)

        self.node = build.make(op)
        self._undo.append(undo)
        return self

    def crop(self, sizes: dict[int, Node]) -> Part:
        """The first elements along some axes. Where the traced call takes all, so do most others.

        Those calls then skip this step, which would cost a scatter one more pass.
        """
        whole, corner, same = self.node, Part(self._trace, self.node), meta.TRUE
        for axis, size in sizes.items():
            if size is not length(whole, axis):
                corner.slice(axis, None, size)
                same = build.formula("same & (n == m)", same=same, n=size, m=length(whole, axis))
        skips = same if self._trace.example(same) else meta.FALSE
        self.node = build.select(skips, whole, corner.node)
        self._undo.append(lambda new, _: build.select(skips, new, corner._restored(new, "put")))
        return self

    def merge(self, axis: int) -> Part:
        """An axis and the next, as one."""
        shape, minor = self.node.shape, along(self.node, axis + 1)
        self.node = indexing.flatten(self.node, const(axis))
        self._undo.append(lambda new, _: build.make(Regroup(new, minor, shape)))
        return self

    def gather(self, axis: int, i: Node) -> Part:
        """As the language's. A negative position is outside."""
        base, over = self.node, along(self.node, axis)
        self.node, self.is_view = indexing.gather(base, i, over), False
        self._looked_up = self.node
        self._undo.append(lambda new, how: build.make(Scatter(base, i, new, over, how)))
        return self

    def elements(self, axis: int, i: Node) -> Node:
        """What `gather` finds. The gradient of one element from each row needs no scatter."""
        trace, base = self._trace, self.node
        found, over = self.gather(axis, i).node, along(base, axis)
        rows = tuple(1 if at == axis else n for at, n in enumerate(trace.example(base.shape)))
        if base.kind is not Kind.REAL or trace.example(i.shape) != rows:
            return found
        trace.pin(length(i, axis))
        hits = build.formula("where(t == i, x, 0)", t=build.index(base.shape, over), i=i, x=base)
        return build.surrogate(found, build.reduce("sum", hits, over))

    def take(self, axis: int, i: Node) -> Part:
        """The axes of `i` in the place of one."""
        rank, count = self.rank, axes.rank(self._trace, i)
        if i.host:
            self.slice(axis, i, build.formula("i + 1", i=i))
        else:
            new = [None] * (count - 1)
            self.rearrange([*range(axis), *new, *range(axis, rank)])
            self.gather(axis + len(new), axes.laid(self._trace, i, rank - axis - 1))
        return self if count else self.rearrange([at for at in range(rank) if at != axis])

    def pick(self, axis: int, i: Node) -> Part:
        """As `take`, with negative positions counted from the end."""
        return self.take(axis, from_start(i, length(self.node, axis)))

    def pick_together(self, indices: dict[int, Node], in_front: bool) -> Part:
        """Arrays for several axes, which broadcast against each other."""
        if in_front:
            self.rearrange([*indices, *(at for at in range(self.rank) if at not in indices)])
        first, (i, *others) = 0 if in_front else min(indices), indices.values()
        i = from_start(i, length(self.node, first))
        for j in others:
            rows, columns = length(self.node, first), length(self.node, first + 1)
            text = "where((i >= 0) & (i < m) & (j >= 0) & (j < n), i * n + j, -1)"
            i = build.formula(text, i=i, j=from_start(j, columns), m=rows, n=columns)
            self.merge(first)
        return self.take(first, i)

    def replaced(self, value: Node, how: str = "put") -> Node:
        """The whole array, with `value` in this part."""
        trace, count = self._trace, axes.rank(self._trace, value)
        extra = max(count - self.rank, 0)
        if extra and all(trace.pin(length(value, axis)) == 1 for axis in range(extra)):
            value = axes.rearranged(value, range(extra, count))
        return self._restored(axes.fitted(trace, value, self.node.shape, "assigning"), how)

    def _restored(self, value: Node, how: str) -> Node:
        for undo in reversed(self._undo):
            value, how = undo(value, how), "put"  # Only the last step can name an element twice.
        return value

    def increased(self, value: Node) -> Node:
        """The whole array, with `value` added to this part as often as that names an element."""
        if self.node is not self._looked_up:
            return self.replaced(build.apply("add", self.node, value))
        return self.replaced(value, "add")


def subscript(trace: Recorder, v: Node, index: Any, device: Any = None) -> Part:
    """`v[index]`, by PyTorch's rules if there is a `device`.

    NumPy differs in that it counts an int among the arrays, to decide where their axes go.
    """
    items, part = [*index] if isinstance(index, tuple) else [index], Part(trace, v)
    named = sum(item is not None and item is not ... for item in items)
    ellipses = [at for at, item in enumerate(items) if item is ...]
    if ellipses[1:]:
        raise IndexError("an index can only have a single `...`")
    if named > part.rank:
        raise IndexError(f"too many indices for an array of {part.rank} axes")
    picking = [n for n, it in enumerate(items) if not (it is None or isinstance(it, slice))]
    picking = [at for at in picking if at not in ellipses]
    middle = ellipses[0] if ellipses else len(items)
    items[middle : middle + 1] = [slice(None)] * (part.rank - named)
    sources = iter(range(part.rank))
    order = [None if item is None else next(sources) for item in items]

    picks = {}
    for at, (item, axis) in enumerate(zip(items, order)):
        if isinstance(item, slice) and axis is not None:
            _slice(trace, part, axis, item)
        elif axis is not None:
            picks[at] = positions(trace, item, length(v, axis), device)
    part.rearrange(order)
    single = [at for at, i in picks.items() if not axes.rank(trace, i)]
    for at in reversed(single):
        part.pick(at, picks[at])
    many = {at - sum(n < at for n in single): i for at, i in picks.items() if at not in single}
    if many:
        places = [*many] if device else picking
        part.pick_together(many, in_front=places[-1] - places[0] >= len(places))
    trace.example(part.node.shape)
    return part


def _slice(trace: Recorder, part: Part, axis: int, item: slice) -> None:
    step = 1 if item.step is None else trace.pin(axes.whole_number(trace, item.step))
    if not step:
        raise ValueError("slice step cannot be zero")
    ends = [
        end if end is None else axes.whole_number(trace, end) for end in (item.start, item.stop)
    ]
    if step != 1 or any(ends):
        part.slice(axis, ends[0], ends[1], step)


def assigned(target: Tracer, index: Any, value: Any, device: Any = None) -> Node:
    """What `target[index] = value` leaves. One value may also go wherever a mask is true."""
    trace, whole = target.trace, target.node
    new = stored_like(trace, value, whole)
    only = index[0] if isinstance(index, tuple) and len(index) == 1 else index
    mask = trace.lift(only) if isinstance(only, Tracer | np.ndarray) else meta.ABSENT
    if mask.kind is Kind.BOOL and not axes.rank(trace, new):
        result = build.apply("where", _mask(trace, mask, target.read()), new, whole)
    else:
        part = subscript(trace, whole, index, device)
        if not target.is_behind_only(value, part.node):
            target.read()
        result = part.replaced(new)
    return trace.types.moved(result, whole, new)


def _mask(trace: Recorder, mask: Node, v: Node) -> Node:
    """Laid along the first axes of `v`."""
    count, rank = axes.rank(trace, mask), axes.rank(trace, v)
    if count > rank:
        raise IndexError(f"too many indices for an array of {rank} axes")
    for axis in range(count):
        sizes = {"mask": length(mask, axis), "size": length(v, axis)}
        axes.require(trace, IndexError, "indexing", "mask == size", **sizes)
    return axes.laid(trace, mask, rank - count)
