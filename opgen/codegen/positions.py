"""Lookups, slices, scans and ranks as a formula writes them.

The language builds several nodes for one `table[ids]` or `argmax`, and these are recognised again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from opgen.codegen.printer import Binding, Text, call
from opgen.ir import build, integers, meta
from opgen.ir.indexing import Gather, Regroup, Scatter, Shift, Slice, TopK
from opgen.ir.meta import FALSE, TRUE, const
from opgen.ir.node import Kind, Node
from opgen.ir.scans import Recur
from opgen.ir.structural import Index, Reduce, structure
from opgen.language import subscripts
from opgen.language.values import as_number

FIRST, LAST = const(0), const(integers.HIGHEST)  # the bounds of a slice that has none


class Spelling(NamedTuple):
    operands: Sequence[Node]
    spell: Callable[..., Text]  # from their texts


def _call(name: str, /, *operands: Node, **keywords: Node) -> Spelling:
    def spell(*texts: Text) -> Text:
        named = (f"{key}={text.code}" for key, text in zip(keywords, texts[len(operands) :]))
        return call(name, *texts[: len(operands)], *named)

    return Spelling([*operands, *keywords.values()], spell)


def given_axis(axis: Node) -> Node:
    """What the formula wrote, before it was checked against a shape."""
    while axis.op in ("axis", "axes", "indexed_axis", "filled_axes"):
        axis = axis.args[0]
    return axis


def position(axis: Node) -> int | None:
    """The axis as a literal. `v[:, i]` counts its axis from the end, for a rank that it checks."""
    axis = given_axis(axis)
    if axis.op == "subtract" and axis.args[1].op == "indexed_ndim":
        axis = axis.args[0]
    return axis.param if axis.op == "const" and isinstance(axis.param, int) else None


def _subscript(v: Text, at: int, item: str) -> Text:
    items = [*[":"] * at, item] if at >= 0 else ["...", item, *[":"] * ~at]
    return Text(f"{v.within(Binding.ATOM)}[{', '.join(items)}]")


def _slice(op: Slice) -> Spelling:
    forwards = build.formula("step > 0", step=op.step)
    ends = (FIRST, const(-1)), (LAST, const(integers.LOWEST))
    defaults = [*(build.select(forwards, *pair) for pair in ends), const(1)]
    is_given = [bound is not default for bound, default in zip(op.switches(), defaults)]
    bounds = [bound for bound, shown in zip(op.switches(), is_given) if shown]
    at = position(op.axis)

    def subscript(v: Text, *texts: Text) -> Text:
        rest = iter(texts)
        parts = [next(rest).within(Binding.LOGICAL) if shown else "" for shown in is_given]
        return _subscript(v, at or 0, ":".join(parts if is_given[2] else parts[:2]))

    def piece(v: Text, axis: Text, *cuts: Text) -> Text:
        pieces = call("split", v, f"[{', '.join(cut.code for cut in cuts)}]", axis)
        return Text(f"{pieces.code}[{int(is_given[0])}]")

    if not bounds:
        return Spelling([op.source], lambda v: v)
    if at is not None:
        return Spelling([op.source, *bounds], subscript)
    if is_given[2]:  # only a traced function has that
        return _call("slice", op.source, *op.switches(), op.axis)
    return Spelling([op.source, op.axis, *bounds], piece)


def _regroup(op: Regroup) -> Spelling | None:
    """The axis was counted on the operand of `flatten` or `unflatten`, which may be the result."""
    if op.axis.op not in ("axis", "next_axis"):
        return None
    axis, counted_on = op.axis.args
    was_flatten, undone = op.axis.op == "next_axis", op.target is counted_on

    def moved(forwards: int, backwards: int) -> Node:
        at = as_number(axis)
        later, earlier = (
            build.apply("add", at, const(n)) if n else at for n in (forwards, backwards)
        )
        return build.select(build.formula("at < 0", at=at), earlier, later)

    if was_flatten != undone:
        return _call("flatten", op.source, moved(0, -1) if undone else axis)
    if undone:
        sizes = [meta.size(op.target, meta.axes(at, op.target)) for at in (axis, moved(1, 1))]
        axis = moved(0, 1)
    else:
        sizes = list(op.target.args[2:])
    return _call("unflatten", op.source, axis, meta.host("axes_tuple", Kind.AXES, *sizes))


def _lookup(op: Gather | Shift, fill: Node | None) -> Spelling:
    """Without a `fill`, it is the node alone, which gives 0."""
    if isinstance(op, Gather) and op.kind() is Kind.REAL:
        fill = const(0) if fill is None else None if str(fill.param) == "nan" else fill
    return _call(op.name, *op.values(), op.axis, **({} if fill is None else {"fill": fill}))


def _scatter(op: Scatter) -> Spelling:
    cleared = structure(op.base)
    if op.how == "put":
        return _call("scatter", *op.values(), op.axis, unique=TRUE)
    if isinstance(cleared, Scatter) and (cleared.indices, cleared.axis) == (op.indices, op.axis):
        nothing = cleared.updates.op == "const" and str(cleared.updates.param) in ("-0.0", "0")
        if cleared.how == "put" and nothing:
            return _call("scatter", cleared.base, op.indices, op.updates, op.axis)
    return _call("scatter", *op.values(), op.axis, add=TRUE)


def _unexpanded(node: Node) -> Node:
    is_expanded = node.op == "rearrange" and node.args[1].op == "expand_order"
    return node.args[0] if is_expanded else node


def unwrapped(index: Node) -> Node:
    """The index of a subscript, before a negative one was counted from the end."""
    while build.is_for_uint64(index):
        index = index.args[2]
    if index.op == "add" and index.host and index.args[1].op == "size":
        return index.args[0]
    return index.args[2] if index.op in ("where", "select") else index


def _taken(node: Node) -> Spelling | None:
    """`v[i]`, `v[:, i]` or `v[..., i]`."""
    if node.op != "rearrange" or node.args[1].op != "squeeze_order":
        return None
    found = node.args[0].args[1] if node.args[0].op == "where" else node.args[0]
    op = structure(found.args[0] if found.op == "broadcast" else found)
    if not isinstance(op, Gather) or (at := position(op.axis)) is None:
        return None
    v, i = op.source, unwrapped(op.indices)
    if i.host:
        is_same = op.axis.op == "indexed_axis" and subscripts.pick(v, i, op.axis) is node
    else:
        v, i = _unexpanded(v), _unexpanded(i)
        is_same = i.kind is Kind.INT and subscripts.take(v, i, given_axis(op.axis)) is node
    return Spelling([v, i], lambda v, i: _subscript(v, at, i.code)) if is_same else None


def extreme_position(node: Node) -> tuple[str, Node] | None:
    """The function and its operand, if the node is what `argmax` or `argmin` makes."""
    op = structure(node)
    if not isinstance(op, Reduce) or op.how != "min" or op.source.op != "where":
        return None
    hit, at, beyond = op.source.args
    if op.axes.op != "filled_axes" or at.op != "index" or beyond.op != "size":
        return None
    hit = hit.args[0] if hit.op == "logical_or" else hit
    top = hit.args[1] if hit.op == "equal" else hit
    top = top.args[0] if top.op == "stop_gradient" else top
    is_own = top.op == "reduce" and top.args[1] is op.axes
    return (f"arg{top.param}", top.args[0]) if is_own else None


def spelling(node: Node) -> Spelling | None:
    """None for a node that is not of these kinds, or is written as a call of its own name."""
    if node.op == "where":
        op = structure(node.args[1])
        is_filled = isinstance(op, Gather | Shift) and op.inside(build) is node.args[0]
        return _lookup(op, node.args[2]) if isinstance(op, Gather | Shift) and is_filled else None
    match op := structure(node):
        case Reduce(axes=axes) if found := extreme_position(node):
            return _call(*found, axes, **({"keepdims": TRUE} if position(axes) is None else {}))
        case Slice():
            return _slice(op)
        case Regroup():
            return _regroup(op)
        case Gather() | Shift():
            return _lookup(op, None)
        case Scatter():
            return _scatter(op)
        case TopK(source, axis, count):
            return _call("argtopk", source, count, axis)
        case Recur(factor, term, axis, reverse):
            return _call(
                "recur", factor, term, axis, **({} if reverse is FALSE else {"reverse": reverse})
            )
        case Index(extent) if extent.op == "line":
            return _call("arange", extent.args[0])
    return _taken(node)
