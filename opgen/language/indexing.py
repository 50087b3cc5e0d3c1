"""The functions of the language that work with positions: lookups, regrouping, scans and ranks."""

from __future__ import annotations

import math
from collections.abc import Callable

from opgen.ir import build, integers, meta
from opgen.ir.build import FormulaError
from opgen.ir.indexing import Gather, Regroup, Scatter, Shift, Slice, TopK
from opgen.ir.meta import ABSENT, FALSE, const
from opgen.ir.node import Kind, Node
from opgen.ir.scans import CumMax, Recur
from opgen.language import arithmetic, limits
from opgen.language.values import Value, as_number, axes_value, flag, single

_ZERO = const(0)


def one_axis(axis: Value, v: Node) -> Node:
    given = axes_value(axis)
    checked = given.op in ("axis", "indexed_axis") and given.args[1] is v.shape
    return given if checked else meta.axis(given, v.shape)


def positions(node: Node, what: str) -> Node:
    """An int or an array of ints."""
    node = arithmetic.as_int(as_number(node))
    if node.op == "const" and node.kind is Kind.REAL and node.param.is_integer():
        node = const(int(node.param))
    if node.kind is Kind.BOOL:
        raise FormulaError(f"{what} must be an int, not a bool", "to choose by a mask, use `where`")
    if node.kind is not Kind.INT:
        hint = "divide with `//`, give the input `dtype: int`, or write cast(v, int64)"
        raise FormulaError(f"{what} must be an int, not a float", hint)
    return node


def host_int(value: Value, what: str) -> Node:
    if not single(value).host:
        raise FormulaError(f"{what} must not depend on an array's values")
    return positions(single(value), what)


def _filled(op: Gather | Shift, fill: Node) -> Node:
    found, fill = build.make(op), as_number(fill)
    if fill.op == "const" and str(fill.param) in ("0", "0.0", "False"):
        return build.convert(found, max(found.kind, fill.kind))
    return arithmetic.apply("where", op.inside(build), found, fill)


def gather(v: Node, i: Node, axis: Value, fill: Node = ABSENT) -> Node:
    default = const({Kind.REAL: math.nan, Kind.INT: 0, Kind.BOOL: False}[v.kind])
    fill = build.select(meta.is_none(fill), default, fill)
    return _filled(Gather(v, positions(i, "an index"), one_axis(axis, v)), fill)


def shift(v: Node, by: Node, axis: Value, fill: Node = FALSE) -> Node:
    by = integers.capped(positions(by, "a shift"))
    return _filled(Shift(v, by, one_axis(axis, v)), fill)


def scatter(
    base: Node, i: Node, v: Node, axis: Value, add: Node = FALSE, unique: Node = FALSE
) -> Node:
    i, along, add = positions(i, "an index"), one_axis(axis, base), flag(add, "add")
    kind = max(base.kind, v.kind)

    def send(into: Node, updates: Node, how: str) -> Node:
        return build.make(Scatter(into, i, updates, along, how))

    nothing = const({Kind.REAL: -0.0, Kind.INT: 0, Kind.BOOL: False}[kind])
    counted = build.convert(v, max(kind, Kind.INT))  # as in any sum
    summed = send(build.select(add, base, send(base, nothing, "put")), counted, "add")
    increased = build.apply("add", build.make(Gather(base, i, along)), v)
    landed = build.select(add, send(base, increased, "put"), send(base, v, "put"))
    result = build.select(flag(unique, "unique"), landed, summed)
    return _keeping_uint64(result, base, v)


def _keeping_uint64(result: Node, *operands: Node) -> Node:
    if result.kind is not Kind.INT:
        return result
    return integers.as_unsigned(result, integers.all_unsigned(*operands))


def sliced(v: Node, along: Node, start: Node, stop: Node, step: Node) -> Node:
    """`v[start:stop:step]`, where each bound may be None."""

    def given(bound: Node, default: Node) -> Node:
        if bound is ABSENT:
            return default
        return build.select(meta.is_none(bound), default, host_int(bound, "a slice's bound"))

    step = given(step, const(1))
    forwards = build.formula("step > 0", step=step)
    start = given(start, build.select(forwards, _ZERO, const(-1)))
    stop = given(stop, build.select(forwards, const(integers.HIGHEST), const(integers.LOWEST)))
    return build.make(Slice(v, along, start, stop, step))


def split_at(v: Node, cuts: tuple[Node, ...], axis: Value) -> tuple[Node, ...]:
    if len(cuts) >= limits.PIECES:
        raise FormulaError(f"`split` makes at most {limits.PIECES} pieces")
    along = one_axis(axis, v)
    edges = [meta.host("cut", Kind.INT, host_int(at, "a cut"), v.shape, along) for at in cuts]
    return tuple(
        sliced(v, along, start, stop, ABSENT)
        for start, stop in zip([ABSENT, *edges], [*edges, ABSENT])
    )


def unflatten(v: Node, axis: Value, sizes: Value) -> Node:
    if not isinstance(sizes, tuple) or len(sizes) != 2:
        raise FormulaError("`unflatten` makes two axes", "write unflatten(v, axis, (-1, width))")
    along, pair = one_axis(axis, v), [host_int(size, "a size") for size in sizes]
    target = meta.host("unflattened", Kind.SHAPE, v.shape, along, *pair)
    return build.make(Regroup(v, along, target))


def flatten(v: Node, axis: Value) -> Node:
    minor = meta.host("next_axis", Kind.AXES, axes_value(axis), v.shape)
    return build.make(Regroup(v, minor, meta.host("flattened", Kind.SHAPE, v.shape, minor)))


def recur(a: Node, b: Node, axis: Value, reverse: Node = FALSE) -> Node:
    along = meta.axis(axes_value(axis), meta.broadcast_shapes([a.shape, b.shape]))
    return _keeping_uint64(build.make(Recur(a, b, along, flag(reverse, "reverse"))), a, b)


def _flipped(v: Node, condition: Node) -> Node:
    """An int with its top bit changed, in the calls where the condition holds."""
    return build.select(condition, build.apply("add", v, const(integers.LOWEST)), v)


def _ordered(v: Node) -> Node:
    """A uint64, as the int64 that sorts as it does."""
    return _flipped(v, meta.is_uint64(v.dtype)) if v.kind is Kind.INT else v


def cummax(v: Node, axis: Value) -> Node:
    found = build.make(CumMax(_ordered(v), one_axis(axis, v)))
    if v.kind is not Kind.INT:
        return found
    unsigned = meta.is_uint64(v.dtype)
    return integers.as_unsigned(_flipped(found, unsigned), unsigned)


def argtopk(v: Node, k: Node, axis: Value) -> Node:
    return build.make(TopK(_ordered(v), one_axis(axis, v), host_int(k, "k")))


def position_of(how: str, v: Node, axes: Node) -> Node:
    """The first position of the `max` or `min`, counted in C order over the axes."""
    v = _ordered(build.convert(v, max(v.kind, Kind.INT)))
    hit = build.formula("x == top", x=v, top=build.stop_gradient(build.reduce(how, v, axes)))
    if v.kind is Kind.REAL:
        hit = build.formula("hit | isnan(x)", hit=hit, x=v)
    at, beyond = build.index(v.shape, axes), meta.size(v.shape, axes)
    return build.reduce("min", build.formula("where(hit, at, n)", hit=hit, at=at, n=beyond), axes)


def arange(n: Value) -> Node:
    shape = meta.host("line", Kind.SHAPE, host_int(n, "the length of `arange`"))
    return build.index(shape, meta.axis(const(-1), shape))


def axes_range(start: Node, stop: Node) -> Node:
    return meta.host("axes_range", Kind.AXES, host_int(start, "an axis"), host_int(stop, "an axis"))


FUNCTIONS: dict[str, Callable[..., Node]] = {
    function.__name__: function
    for function in (gather, scatter, shift, unflatten, flatten, recur, cummax, argtopk, arange)
} | {"range": axes_range}
