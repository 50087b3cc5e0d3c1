"""The rows for operators that move elements."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from opgen.ir import build, meta
from opgen.ir.node import Kind, Node
from opgen.ir.structural import Piece
from opgen.language import limits
from opgen.transforms import axes, parts, reshaping
from opgen.transforms.parts import Part, sliced
from opgen.transforms.pytorch.operators import Operator, Rows, axes_of, position
from opgen.transforms.pytorch.tensors import Invalid, Unsupported

_PADDING_LIMITS = {
    "constant": "size + minimum(before, 0) + minimum(after, 0) >= 0",
    "reflect": "(maximum(before, after) < size) & (size + before + after > 0)",
    "replicate": "size + before + after > 0",
    "circular": "(maximum(before, after) <= size) & (size + before + after >= 0)",
}


def _cat(op: Operator, /, tensors: Sequence[Any], dim: int) -> Node:
    if len(tensors) > limits.PIECES:
        raise Unsupported(f"it joins more than {limits.PIECES} tensors")
    return build.concat(axes_of(tensors[0], dim), meta.FALSE, *map(op.operand, tensors))


def _stack(op: Operator, /, tensors: Sequence[Any], dim: int) -> Node:
    return _cat(op, [each.unsqueeze(dim) for each in tensors], dim)


def _size(op: Operator, tensor: Any, dim: int) -> int:
    """The size of one axis, to which this ties the trace."""
    position(tensor, dim)
    size: int = op.trace.pin(meta.size(tensor.node.shape, axes_of(tensor, dim)))
    return size


def _rearranged(tensor: Any, order: Sequence[int | None]) -> Node:
    return axes.rearranged(tensor.read(), order)


def _permute(op: Operator, /, self: Any, dims: Sequence[int]) -> Node:
    order = [position(self, dim) for dim in dims]
    if sorted(order) != list(range(self.ndim)):
        raise Invalid(f"{dims} is no order of {self.ndim} axes")
    return _rearranged(self, order)


def _transpose(op: Operator, /, self: Any, dim0: int, dim1: int) -> Node:
    first, second = position(self, dim0), position(self, dim1)
    return _rearranged(self, [{first: second, second: first}.get(a, a) for a in range(self.ndim)])


def _unsqueeze(op: Operator, /, self: Any, dim: int) -> Node:
    at = position(self, dim, 1)
    return _rearranged(self, [*range(at), None, *range(at, self.ndim)])


def _squeeze(op: Operator, /, self: Any, dim: Any = None) -> Node:
    listed = range(self.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    ones = [position(self, each) for each in listed if _size(op, self, each) == 1]
    return _rearranged(self, [axis for axis in range(self.ndim) if axis not in ones])


def _view(op: Operator, /, self: Any, size: Any = None, shape: Any = None) -> Node:
    sizes = axes.whole_numbers(op.trace, shape if size is None else size)
    try:
        return reshaping.reshaped(op.trace, self.read(), sizes)
    except ValueError as problem:
        raise Invalid(str(problem)) from None


def _flatten(op: Operator, /, self: Any, start_dim: int, end_dim: int) -> Node:
    first, last = position(self, start_dim), position(self, end_dim)
    if first > last:
        raise Invalid("flatten's start_dim cannot come after its end_dim")
    return reshaping.merged(op.trace, self.read(), first, min(last - first + 1, self.ndim))


def _unflatten(op: Operator, /, self: Any, dim: int, sizes: Sequence[int]) -> Node:
    given = axes.whole_numbers(op.trace, sizes)
    return reshaping.divided(op.trace, self.read(), position(self, dim), given)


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
        edges = [meta.const(at) for at in itertools.accumulate(sizes, initial=0)]
        return [sliced(node, dim, start, stop) for start, stop in itertools.pairwise(edges)]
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
    if step <= 0:
        raise Invalid("slice step must be positive")
    start, end = (at if at is None else axes.whole_number(op.trace, at) for at in (start, end))
    return Part(op.trace, self.read()).slice(position(self, dim), start, end, step).node


def _narrow(op: Operator, /, self: Any, dim: int, start: Any, length: int) -> Node:
    x, at = self.read(), position(self, dim)
    given = {"start": axes.whole_number(op.trace, start), "size": axes.length(x, at)}
    axes.require(op.trace, IndexError, "narrow", "abs(start) <= size", **given)
    first, count = parts.from_start(*given.values()), axes.whole_number(op.trace, length)
    given |= {"start": first, "length": count}
    axes.require(op.trace, Invalid, "narrow", "(length >= 0) & (length <= size - start)", **given)
    return Part(op.trace, x).slice(at, first, build.apply("add", first, count)).node


def _select(op: Operator, /, self: Any, dim: int, index: int) -> Node:
    return parts.subscript(
        op.trace, self.read(), (*[slice(None)] * position(self, dim), index)
    ).node


def _unbind(op: Operator, /, self: Any, dim: int) -> list[Node]:
    pieces = _pieces(op, self.read(), dim, [1] * _size(op, self, dim))
    return [build.squeeze(each, meta.axes(meta.const(dim), each.shape)) for each in pieces]


def _pad(
    op: Operator, /, self: Any, pad: Sequence[int], value: Any, mode: str = "constant"
) -> Node:
    """A negative amount cuts elements off."""
    trace, x = op.trace, op.trace.lift(self)
    fill = parts.stored_like(trace, 0 if value is None else value, x)
    for axis, before, after in zip(reversed(range(self.ndim)), pad[::2], pad[1::2]):
        size, ends = axes.length(x, axis), [trace.lift(before), trace.lift(after)]
        widths = [trace.lift(max(amount, 0)) for amount in (before, after)]
        test = _PADDING_LIMITS[mode]
        axes.require(trace, Invalid, "pad", test, size=size, before=ends[0], after=ends[1])
        if mode in ("reflect", "replicate"):  # These may repeat elements that are cut off.
            x = reshaping.extended(trace, x, axis, ends, "edge" if mode == "replicate" else mode)
            continue
        if min(before, after) < 0:
            x = sliced(x, axis, trace.lift(max(-before, 0)), ends[1] if after < 0 else None)
        if mode == "circular":
            x = reshaping.extended(trace, x, axis, widths, "wrap")
        else:
            x = reshaping.padded(x, axis, widths, [fill, fill])
    return x


def _flip(op: Operator, /, self: Any, dims: Sequence[int]) -> Node:
    x: Node = self.read()
    for dim in dims if self.ndim else ():
        x = sliced(x, dim, None, None, -1)
    return x


def _roll(op: Operator, /, self: Any, shifts: Sequence[int], dims: Sequence[int]) -> Node:
    given = axes.whole_numbers(op.trace, shifts)
    return reshaping.rolled(op.trace, self.read(), given, dims or None)


def _repeat(op: Operator, /, self: Any, repeats: Sequence[int]) -> Node:
    return reshaping.tiled(op.trace, self.read(), axes.whole_numbers(op.trace, repeats))


def _repeat_interleave(
    op: Operator, /, repeats: Any, self: Any = None, dim: Any = None, output_size: Any = None
) -> Node:
    if isinstance(repeats, torch.Tensor):
        raise Unsupported("its shape depends on the counts in a tensor")
    x = reshaping.raveled(op.trace, self.read()) if dim is None else self.read()
    at = 0 if dim is None else position(self, dim)
    return reshaping.repeated(op.trace, x, at, axes.whole_number(op.trace, repeats))


def _diff(op: Operator, /, self: Any, n: int, dim: int, prepend: Any, append: Any) -> Node:
    pieces = [each for each in (prepend, self, append) if each is not None]
    x = _cat(op, pieces, dim) if n and pieces[1:] else op.operand(self)
    for _ in range(n):
        sides = sliced(x, dim, meta.const(1), None), sliced(x, dim, None, meta.const(-1))
        x = build.apply("not_equal" if x.kind is Kind.BOOL else "subtract", *sides)
    return x


COPIES: Rows = {
    "cat": _cat,
    "stack": _stack,
    **dict.fromkeys(("pad", "constant_pad_nd"), _pad),
    "flip": _flip,
    "roll": _roll,
    "repeat": _repeat,
    "repeat_interleave": _repeat_interleave,
    "diff": _diff,
}
VIEWS: Rows = {
    "alias": lambda op, self: self.read(),
    "detach": lambda op, self: build.stop_gradient(self.read()),
    "permute": _permute,
    "transpose": _transpose,
    "unsqueeze": _unsqueeze,
    "squeeze": _squeeze,
    **dict.fromkeys(("view", "reshape", "_unsafe_view"), _view),
    "flatten": _flatten,
    "unflatten": _unflatten,
    "expand": _expand,
    "expand_as": _broadcast,
    "split_with_sizes": _split,
    **dict.fromkeys(("split", "chunk"), _split_evenly),
    "slice": _slice,
    "narrow": _narrow,
    "select": _select,
    "unbind": _unbind,
}
