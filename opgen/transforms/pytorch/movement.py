"""The rows for operators that move elements."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from opgen.ir import build, meta
from opgen.ir.node import Kind, Node
from opgen.ir.structural import Piece
from opgen.language import limits
from opgen.transforms.pytorch.operators import Operator, Rows, axes_of
from opgen.transforms.pytorch.tensors import Invalid, Unsupported


def _cat(op: Operator, /, tensors: Sequence[Any], dim: int) -> Node:
    if len(tensors) > limits.PIECES:
        raise Unsupported(f"it joins more than {limits.PIECES} tensors")
    return build.concat(axes_of(tensors[0], dim), meta.FALSE, *map(op.operand, tensors))


def _stack(op: Operator, /, tensors: Sequence[Any], dim: int) -> Node:
    return _cat(op, [each.unsqueeze(dim) for each in tensors], dim)


def _position(tensor: Any, dim: int, extra: int = 0) -> int:
    rank = max(tensor.ndim + extra, 1)
    if not -rank <= dim < rank:
        raise IndexError(f"dimension {dim} is out of range for a tensor of {tensor.ndim} axes")
    return dim % rank


def _size(op: Operator, tensor: Any, dim: int) -> int:
    """The size of one axis, to which this ties the trace."""
    _position(tensor, dim)
    size: int = op.trace.pin(meta.size(tensor.node.shape, axes_of(tensor, dim)))
    return size


def _rearranged(tensor: Any, order: Sequence[int | None]) -> Node:
    return build.rearrange(tensor.read(), meta.literal(tuple(order), Kind.ORDER))


def _permute(op: Operator, /, self: Any, dims: Sequence[int]) -> Node:
    order = [_position(self, dim) for dim in dims]
    if sorted(order) != list(range(self.ndim)):
        raise Invalid(f"{dims} is no order of {self.ndim} axes")
    return _rearranged(self, order)


def _transpose(op: Operator, /, self: Any, dim0: int, dim1: int) -> Node:
    first, second = _position(self, dim0), _position(self, dim1)
    return _rearranged(self, [{first: second, second: first}.get(a, a) for a in range(self.ndim)])


def _unsqueeze(op: Operator, /, self: Any, dim: int) -> Node:
    at = _position(self, dim, 1)
    return _rearranged(self, [*range(at), None, *range(at, self.ndim)])


def _squeeze(op: Operator, /, self: Any, dim: Any = None) -> Node:
    listed = range(self.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    ones = [_position(self, each) for each in listed if _size(op, self, each) == 1]
    return _rearranged(self, [axis for axis in range(self.ndim) if axis not in ones])


def _paired(shape: Sequence[int]) -> tuple[int, ...]:
    return (*shape[:-2], 2 * shape[-2])


def _view(op: Operator, /, self: Any, size: Any = None, shape: Any = None) -> Node:
    op.trace.pin(self.node.shape)
    wanted = torch.empty(self.shape, device="meta").view(shape if size is None else size).shape
    last = partial(meta.axis, meta.const(-1))
    if self.shape[-1:] == (2,) and self.ndim > 1 and wanted == _paired(self.shape):
        pair = [each.read() for each in self.unbind(-1)]
        return build.concat(last(pair[0].shape), meta.TRUE, *pair)
    if wanted[-1:] == (2,) and len(wanted) > 1 and self.shape == _paired(wanted):
        halves: Node = torch.stack([self[..., ::2], self[..., 1::2]], -1).read()  # type: ignore[attr-defined]
        return halves
    if [n for n in wanted if n != 1] != [n for n in self.shape if n != 1]:
        raise Unsupported("a new shape can only add or drop axes of 1, or a last axis of 2")
    axes = (axis for axis, n in enumerate(self.shape) if n != 1)
    return _rearranged(self, [None if n == 1 else next(axes) for n in wanted])


def _sized(op: Operator, shape: Node, dim: int, size: int) -> Node:
    along = meta.axis(meta.const(dim), shape)
    return meta.host("sized", Kind.SHAPE, shape, along, op.trace.constant("size", size, Kind.INT))


def _expand(op: Operator, /, self: Any, size: Sequence[int], **_: Any) -> Node:
    wanted = torch.empty(self.shape, device="meta").expand(size).shape
    node = _rearranged(self, [None] * (len(size) - self.ndim) + [*range(self.ndim)])
    shape = node.shape
    for dim in range(-len(size), 0):
        kept = -dim <= self.ndim and (size[dim] == -1 or _size(op, self, dim) == wanted[dim])
        shape = shape if kept else _sized(op, shape, dim, wanted[dim])
    return build.broadcast(node, shape)


def _broadcast(op: Operator, /, self: Any, other: Any) -> Node:
    torch.empty(self.shape, device="meta").expand(other.shape)
    return build.broadcast(self.read(), meta.broadcast_shapes([self.node.shape, other.node.shape]))


def _pieces(op: Operator, node: Node, dim: int, sizes: Sequence[int]) -> list[Node]:
    along = meta.axis(meta.const(dim), node.shape)
    if len(sizes) > limits.PIECES:
        raise Unsupported(f"it makes more than {limits.PIECES} pieces")
    if len(set(sizes)) == 1:
        return build.split(node, len(sizes), along, meta.FALSE) if len(sizes) > 1 else [node]
    shapes = tuple(_sized(op, node.shape, dim, size) for size in sizes)
    return [build.make(Piece(node, along, meta.FALSE, shapes, at)) for at in range(len(sizes))]


def _split(op: Operator, /, self: Any, split_sizes: Sequence[int], dim: int) -> list[Node]:
    if sum(split_sizes) != _size(op, self, dim) or min(split_sizes) < 0:
        raise Invalid(f"the sizes {split_sizes} do not add up to {self.shape[dim]}")
    return _pieces(op, self.read(), dim, split_sizes)


def _split_evenly(op: Operator, /, self: Any, dim: int, **given: Any) -> list[Node]:
    size, run = _size(op, self, dim), getattr(torch, op.name)
    pieces = run(torch.empty(size, device="meta"), *given.values())
    return _pieces(op, self.read(), dim, [len(piece) for piece in pieces])


def _slice(op: Operator, /, self: Any, dim: int, start: Any, end: Any, step: int) -> Node:
    size = _size(op, self, dim)
    taken = range(size)[start:end:step]
    step = step if len(taken) > 1 else 1
    span = len(taken) * step  # it is every `step`-th element of a window this long
    first = min(taken.start, size - span)
    if first < 0 or step > limits.PIECES:
        raise Unsupported(f"its step must divide the size, and be at most {limits.PIECES}")
    before, after = [first] * bool(first), [size - first - span] * (first + span < size)
    window = _pieces(op, self.read(), dim, [*before, span, *after])[len(before)]
    if step == 1:
        return window
    along = meta.axis(meta.const(dim), window.shape)
    return build.split(window, step, along, meta.TRUE)[taken.start - first]


def _select(op: Operator, /, self: Any, dim: int, index: int) -> Node:
    at = range(_size(op, self, dim))[index]
    piece = _slice(op, self, dim, at, at + 1, 1)
    return build.squeeze(piece, meta.axes(meta.const(dim), piece.shape))


def _unbind(op: Operator, /, self: Any, dim: int) -> list[Node]:
    pieces = _pieces(op, self.read(), dim, [1] * _size(op, self, dim))
    return [build.squeeze(each, meta.axes(meta.const(dim), each.shape)) for each in pieces]


def _pad(op: Operator, /, self: Any, pad: Sequence[int], value: float) -> Node:
    """A negative amount cuts elements off."""
    ends = [(-1 - at, *pad[2 * at : 2 * at + 2]) for at in range(len(pad) // 2)]
    for dim, before, after in ends:
        if min(before, after) < 0:
            first = max(-before, 0)
            self = self.narrow(dim, first, _size(op, self, dim) - first + min(after, 0))
    node = op.operand(self)
    for dim, *amounts in ends:
        head, tail = (
            [build.broadcast(op.operand(value), _sized(op, node.shape, dim, n))] if n > 0 else []
            for n in amounts
        )
        if head or tail:
            along = meta.axis(meta.const(dim), node.shape)
            node = build.concat(along, meta.FALSE, *head, node, *tail)
    return node


JOINS: Rows = {"cat": _cat, "stack": _stack, "constant_pad_nd": _pad}
VIEWS: Rows = {
    "alias": lambda op, self: self.read(),
    "detach": lambda op, self: build.stop_gradient(self.read()),
    "permute": _permute,
    "transpose": _transpose,
    "unsqueeze": _unsqueeze,
    "squeeze": _squeeze,
    **dict.fromkeys(("view", "reshape", "_unsafe_view"), _view),
    "expand": _expand,
    "expand_as": _broadcast,
    "split_with_sizes": _split,
    **dict.fromkeys(("split", "chunk"), _split_evenly),
    "slice": _slice,
    "select": _select,
    "unbind": _unbind,
}
