"""Rewrites a derived gradient into what the language can say, and a person would."""

from __future__ import annotations

from dataclasses import replace

from opgen.codegen.positions import FIRST, LAST, given_axis, position, unwrapped
from opgen.ir import build, meta
from opgen.ir.indexing import Embed, Gather, Scatter, Shift, Slice
from opgen.ir.meta import FALSE, const
from opgen.ir.node import Kind, Node, walk
from opgen.ir.rewrite import Rewriter, rebuild
from opgen.ir.structural import Broadcast, Concat, Rearrange, SumTo, structure
from opgen.language import indexing
from opgen.language.values import as_number

_ONE = const(1)


def _plain_shape(root: Node) -> Node:
    """With a scatter's shape as its base's, so that more equal shapes are one node."""

    def parts(shape: Node) -> list[Node]:
        is_made = shape.op in ("scattered", "gathered", "shifted", "broadcast_shapes", "select")
        return [arg for arg in shape.args if is_made and arg.kind is Kind.SHAPE]

    done: dict[Node, Node] = {}
    for shape in walk([root], parts):
        args = [done[arg] if arg in parts(shape) else arg for arg in shape.args]
        done[shape] = args[0] if shape.op == "scattered" else rebuild(shape, args)
    return done[root]


def _is_same(shape: Node, other: Node) -> bool:
    return _plain_shape(shape) is _plain_shape(other)


def _widens_to(spread: Node, target: Node) -> bool:
    """Whether a sum to `target` would broadcast the operand just so by itself."""
    return _is_same(spread.shape, meta.broadcast_shapes([spread.args[0].shape, target]))


def _zeros(like: Node, shape: Node) -> Node:
    return build.broadcast(FALSE if like.kind is Kind.BOOL else const(0.0), shape)


def _embedded(op: Embed) -> Node:
    """The language has no such function: it is a reversal, a concatenation or a scatter."""

    def part(whole: Node, start: Node, stop: Node, step: Node = _ONE) -> Node:
        return build.make(Slice(whole, op.axis, start, stop, step))

    zeros = _zeros(op.source, op.target)
    if op.step is _ONE:
        before = [part(zeros, FIRST, op.start)] if op.start is not FIRST else []
        rest = part(zeros, op.start, LAST) if before else zeros
        after = part(rest, meta.size(op.source.shape, op.axis), LAST) if before else None
        after = after or part(zeros, op.stop, LAST)
        pieces = (*before, op.source, *([after] if op.stop is not LAST else []))
        return build.make(Concat(op.axis, FALSE, pieces)) if pieces[1:] else op.source
    whole = indexing.sliced(op.source, op.axis, meta.ABSENT, meta.ABSENT, const(-1))
    if whole.args[2:] == op.switches():
        return whole
    places = part(build.index(op.target, op.axis), *op.switches())
    return build.make(Scatter(zeros, places, op.source, op.axis, "put"))


def _counted_from_end(axis: Node) -> Node:
    """For an array that may have more axes than the one that the axis was counted on."""
    at, shape = as_number(given_axis(axis)), axis.args[1]
    from_end = build.apply("subtract", at, meta.host("ndim", Kind.INT, shape))
    return meta.axis(build.select(build.formula("at < 0", at=at), at, from_end), shape)


def _rows_added(op: Rearrange) -> Node | None:
    """The gradient of `table[ids]` needs none of the axes that the subscript has added."""
    sent = structure(op.source)
    if op.order.op != "inverse_order" or not isinstance(sent, Scatter) or position(sent.axis) != 0:
        return None
    (made, table), ids, rows = op.order.args, unwrapped(sent.indices), sent.updates
    is_subscript = made.op == "expand_order" and given_axis(sent.axis).op == "subtract"
    if not is_subscript or not build.is_zero(sent.base) or ids is sent.indices:
        return None
    if made.args[0].op != "axes_range" or made.args[0].args[1] is not given_axis(sent.axis):
        return None
    if rows.op == "where" and rows.args[0] is Gather(sent.base, sent.indices, sent.axis).inside(
        build
    ):
        rows = rows.args[1]
    if rows.op != "rearrange" or rows.args[1].op != "inverse_order" or ids.op != "rearrange":
        return None
    axis, rank = meta.axis(FIRST, table), meta.host("ndim", Kind.INT, table)
    wrapped = build.formula("where(i < 0, i + n, i)", i=ids.args[0], n=meta.size(table, axis))
    later = indexing.axes_range(build.apply("subtract", _ONE, rank), FIRST)
    places = build.rearrange(wrapped, meta.host("expand_order", Kind.ORDER, later, wrapped.shape))
    return build.make(Scatter(_zeros(rows, table), places, rows.args[0], axis, "add"))


class Plain(Rewriter):
    """The values keep their shapes, though not always the nodes for those."""

    def needs(self, node: Node) -> tuple[Node, ...]:
        return () if node.host or node in self.done else node.args

    def rewrite(self, node: Node) -> Node:
        node = node if node.host else super().rewrite(node)
        match op := structure(node):
            case Broadcast(source, target) | SumTo(source, target) if _is_same(
                source.shape, target
            ):
                return source
            case SumTo(source, target) if source.op == "broadcast" and _widens_to(source, target):
                return build.sum_to(source.args[0], target)
            case Embed():
                return _embedded(op)
            case Shift(source, _, axis) if not _is_same(source.shape, axis.args[1]):
                return build.make(replace(op, axis=_counted_from_end(axis)))
            case Rearrange():
                return _rows_added(op) or node
        return node
