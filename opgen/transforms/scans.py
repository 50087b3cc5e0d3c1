"""The running totals that NumPy and PyTorch have, as the language's `recur` and `cummax`."""

from __future__ import annotations

import math
from collections.abc import Callable

from opgen.ir import build
from opgen.ir.meta import const
from opgen.ir.node import Kind, Node
from opgen.language import indexing
from opgen.transforms.axes import along


def reversed_order(v: Node) -> Node:
    """Values that sort the other way round. Doing it twice undoes it."""
    if v.kind is Kind.REAL:
        return build.apply("negative", v)
    return build.typed(build.formula("~v", v=v), v.dtype)


def _sum(v: Node, axis: int) -> Node:
    return indexing.recur(const(1), v, const(axis))


def _product(v: Node, axis: int) -> Node:
    nothing = const(-0.0 if v.kind is Kind.REAL else 0)  # Adding -0.0 keeps the sign of a zero.
    t = build.index(v.shape, along(v, axis))
    first = build.formula("where(t == 0, v, nothing)", t=t, v=v, nothing=nothing)
    return indexing.recur(v, first, const(axis))


def _maximum(v: Node, axis: int) -> Node:
    return indexing.cummax(v, const(axis))


def _minimum(v: Node, axis: int) -> Node:
    return reversed_order(_maximum(reversed_order(v), axis))


def _logsumexp(v: Node, axis: int) -> Node:
    """The sum is kept relative to the running maximum, so that it cannot overflow."""
    v = build.convert(v, Kind.REAL)
    top = build.stop_gradient(_maximum(v, axis))
    earlier = indexing.shift(top, const(1), const(axis), const(-math.inf))
    decay = build.formula("where(a == b, 1, exp(a - b))", a=earlier, b=top)
    offset = build.formula("where(isfinite(top), top, 0)", top=top)
    total = indexing.recur(decay, build.formula("exp(v - m)", v=v, m=offset), const(axis))
    return build.formula("log(total) + m", total=total, m=offset)


SCANS: dict[str, Callable[[Node, int], Node]] = {
    "cumsum": _sum,
    "cumprod": _product,
    "cummax": _maximum,
    "cummin": _minimum,
    "logcumsumexp": _logsumexp,
}
