"""The rows for operators that take or place elements at the positions in a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opgen.ir import build, meta
from opgen.ir.meta import const
from opgen.ir.node import Kind, Node
from opgen.transforms import axes, parts, reshaping
from opgen.transforms.axes import length
from opgen.transforms.parts import Part
from opgen.transforms.pytorch.operators import Operator, Rows, position
from opgen.transforms.pytorch.subscripts import checked_index
from opgen.transforms.pytorch.tensors import Invalid, Unsupported


def _with_an_axis(op: Operator, tensor: Any) -> Node:
    """PyTorch takes a tensor with no axis for one with a single element."""
    return tensor.read() if tensor.ndim else reshaping.raveled(op.trace, tensor.read())


def _corner(op: Operator, x: Node, i: Node, but: int | None) -> Part:
    """As much of `x` as the index covers. These operators do not broadcast."""
    if axes.rank(op.trace, i) != axes.rank(op.trace, x):
        raise Invalid(f"{op.name} needs an index with as many axes as its other tensors")
    sizes = {at: length(i, at) for at in range(axes.rank(op.trace, x)) if at != but}
    for at, size in sizes.items():
        given = {"index": size, "size": length(x, at)}
        axes.require(op.trace, Invalid, f"axis {at} of {op.name}", "index <= size", **given)
    return Part(op.trace, x).crop(sizes)


def _slices(op: Operator, tensor: Any, dim: int, index: Any) -> Part:
    part = Part(op.trace, _with_an_axis(op, tensor))
    return part.take(position(tensor, dim), _with_an_axis(op, index))


def _shaped_like(op: Operator, node: Node, tensor: Any) -> Node:
    return node if tensor.ndim else reshaping.divided(op.trace, node, 0, [])


def _gather(op: Operator, /, self: Any, dim: int, index: Any, sparse_grad: bool) -> Node:
    if sparse_grad:
        raise Unsupported("its gradient would be sparse")
    x, i, at = _with_an_axis(op, self), _with_an_axis(op, index), position(self, dim)
    return _shaped_like(op, _corner(op, x, i, at).elements(at, i), index)


def _index_select(op: Operator, /, self: Any, dim: int, index: Any) -> Node:
    return _shaped_like(op, _slices(op, self, dim, index).node, self)


def _take(op: Operator, /, self: Any, index: Any) -> Node:
    return Part(op.trace, reshaping.raveled(op.trace, self.read())).pick(0, index.read()).node


def _take_along_dim(op: Operator, /, self: Any, indices: Any, dim: int | None) -> Node:
    x, i = self.read(), indices.read()
    if dim is None:
        x, i = (reshaping.raveled(op.trace, each) for each in (x, i))
        return Part(op.trace, x).gather(0, i).node
    at = position(self, dim)
    return Part(op.trace, x).elements(at, build.formula("i % n", i=i, n=length(x, at)))


def _embedding(
    op: Operator,
    /,
    weight: Any,
    indices: Any,
    padding_idx: int,
    scale_grad_by_freq: bool,
    sparse: bool,
) -> Node:
    if sparse:
        raise Unsupported("its gradient would be sparse")
    trace, table, i = op.trace, weight.read(), indices.read()
    rows, i_laid = Part(trace, table).take(0, i).node, axes.laid(trace, i, 1)
    if scale_grad_by_freq:
        zeros = build.broadcast(const(0.0), axes.resized(table, 1, const(1)))
        counts = Part(trace, Part(trace, zeros).take(0, i).increased(const(1.0))).take(0, i).node
        rows = build.surrogate(rows, build.apply("divide", rows, counts))
    if padding_idx < 0:
        return rows
    given = {"i": i_laid, "pad": trace.lift(padding_idx), "fixed": build.stop_gradient(rows)}
    return build.formula("where(i == pad, fixed, rows)", rows=rows, **given)


def _one_hot(op: Operator, /, self: Any, num_classes: int) -> Node:
    if num_classes < 0:
        raise Unsupported("it needs `num_classes`")
    i = axes.laid(op.trace, self.read(), 1)
    shape = axes.resized(i, -1, op.trace.lift(num_classes))
    wide = build.broadcast(i, shape)
    return build.formula("i == at", i=wide, at=build.index(shape, axes.along(wide, -1)))


def _scatter(
    op: Operator, /, self: Any, dim: int, index: Any, reduce: Any = None, **given: Any
) -> Node:
    x, i, at = _with_an_axis(op, self), _with_an_axis(op, index), position(self, dim)
    how, keeps = "add" if op.name == "scatter_add" else reduce, given.get("include_self", True)
    if how not in (None, "add", "sum", "mean"):
        raise Unsupported(f"it can add what it sends, but not combine that by {how!r}")

    def hit(base: Node) -> Part:
        return _corner(op, base, i, at).gather(at, i)

    if "src" in given:
        value = _corner(op, _with_an_axis(op, given["src"]), i, None).node
    else:
        value = parts.stored_like(op.trace, given["value"], x)
    if how is None:
        return _shaped_like(op, hit(x).replaced(value), self)
    total = hit(x if keeps else hit(x).replaced(const(False))).increased(value)
    if how == "mean":
        count = hit(build.broadcast(const(int(keeps)), x.shape)).increased(const(1))
        text = "total / maximum(count, 1)" if op.is_real else "total // maximum(count, 1)"
        total = build.formula(text, total=total, count=count)
    return _shaped_like(op, total, self)


def _index_copy(
    op: Operator, /, self: Any, dim: int, index: Any, source: Any, **given: Any
) -> Node:
    part, value = _slices(op, self, dim, index), _with_an_axis(op, source)
    for at in range(part.rank):
        sizes = {"source": length(value, at), "size": length(part.node, at)}
        axes.require(op.trace, Invalid, f"axis {at} of {op.name}", "source == size", **sizes)
    if op.name == "index_copy":
        return _shaped_like(op, part.replaced(value), self)
    if (alpha := given["alpha"]) != 1:
        value = build.apply("multiply", op.operand(alpha), value)
    return _shaped_like(op, part.increased(value), self)


def _index_fill(op: Operator, /, self: Any, dim: int, index: Any, value: Any) -> Node:
    """As a choice, so that a position that is named twice counts once in the gradient."""
    x, i, at = _with_an_axis(op, self), _with_an_axis(op, index), position(self, dim)
    line = build.broadcast(const(0), meta.host("line", Kind.SHAPE, length(x, at)))
    count = Part(op.trace, line).pick(0, i).increased(const(1))
    given = {"n": axes.laid(op.trace, count, max(self.ndim, 1) - at - 1), "x": x}
    filled = build.formula("where(n > 0, v, x)", v=parts.stored_like(op.trace, value, x), **given)
    return _shaped_like(op, filled, self)


def _subscript(indices: Sequence[Any]) -> Any:
    """In these operators, as in NumPy, an index with no axis counts among the others."""
    return checked_index(tuple(slice(None) if each is None else each for each in indices))


def _index(op: Operator, /, self: Any, indices: Sequence[Any]) -> Node:
    return parts.subscript(op.trace, self.read(), _subscript(indices)).node


def _index_put(
    op: Operator, /, self: Any, indices: Sequence[Any], values: Any, accumulate: bool
) -> Node:
    if not accumulate:
        return parts.assigned(self, _subscript(indices), values)
    part = parts.subscript(op.trace, self.read(), _subscript(indices))
    return part.increased(values.read())


ROWS: Rows = {
    "gather": _gather,
    "index_select": _index_select,
    "take": _take,
    "take_along_dim": _take_along_dim,
    "embedding": _embedding,
    "one_hot": _one_hot,
    **dict.fromkeys(("scatter", "scatter_add", "scatter_reduce"), _scatter),
    **dict.fromkeys(("index_copy", "index_add"), _index_copy),
    "index_fill": _index_fill,
    **dict.fromkeys(("index", "_unsafe_index"), _index),
    **dict.fromkeys(("index_put", "_unsafe_index_put"), _index_put),
}
