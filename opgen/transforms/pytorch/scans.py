"""The rows for operators that go along an axis in order: running totals, and ranks."""

from __future__ import annotations

import math
from typing import Any

from opgen.ir import build, shapes
from opgen.ir.meta import const
from opgen.ir.node import Kind, Node
from opgen.language import indexing
from opgen.transforms import axes
from opgen.transforms.parts import sliced
from opgen.transforms.pytorch.operators import Operator, Rows, position
from opgen.transforms.pytorch.tensors import Invalid, Unsupported
from opgen.transforms.scans import SCANS, reversed_order


def _positions(x: Node, at: int) -> Node:
    return build.index(x.shape, axes.along(x, at))


def _total(op: Operator, /, self: Any, dim: int, dtype: Any = None) -> Node:
    x = op.operand(self) if op.is_real else op.exact(self, dtype or self.dtype)
    return SCANS[op.name](x, position(self, dim)) if self.ndim else x


def _extreme(op: Operator, /, self: Any, dim: int) -> tuple[Node, Node]:
    """Of several that tie, the latest counts."""
    x, at = op.exact(self, self.dtype), position(self, dim)
    if not self.ndim:
        return x, const(0)
    top = SCANS[op.name](x, at)
    leads = build.formula("where((x == top) | (x != x), t, 0)", x=x, top=top, t=_positions(x, at))
    return top, SCANS["cummax"](leads, at)


def _smallest(x: Node, k: Node, at: int) -> Node:
    """NaN comes last, after inf. No float can stand for it, so those two are ranked apart."""
    if x.kind is not Kind.REAL:
        return indexing.argtopk(reversed_order(x), k, const(at))
    given = {"x": x, "inf": const(math.inf)}
    first = indexing.argtopk(build.formula("where(x < inf, -x, -inf)", **given), k, const(at))
    last = indexing.argtopk(
        build.formula("where(x < inf, 0.0, 1.0 + (x == x))", **given), k, const(at)
    )
    count = build.reduce("sum", build.formula("x < inf", **given), axes.along(x, at))
    after = indexing.shift(last, count, const(at))
    return build.formula("where(t < n, a, b)", t=_positions(first, at), n=count, a=first, b=after)


def _topk(op: Operator, /, self: Any, k: int, dim: int, largest: bool, sorted: bool) -> Any:
    x, at = op.exact(self, self.dtype), position(self, dim)
    size = axes.length(x, at) if self.ndim else const(1)
    axes.require(op.trace, Invalid, "topk", "(0 <= k) & (k <= size)", k=const(k), size=size)
    if k > shapes.MOST_RANKED:
        raise Unsupported(f"its k must be at most {shapes.MOST_RANKED}")
    if not self.ndim:
        return x, const(0)
    if not k:
        return tuple(sliced(each, at, None, const(0)) for each in (x, _positions(x, at)))
    found = indexing.argtopk(x, const(k), const(at)) if largest else _smallest(x, const(k), at)
    return indexing.gather(x, found, const(at), const(False)), found


ROWS: Rows = {
    "cumsum": _total,
    "cumprod": _total,
    "logcumsumexp": _total,
    "cummax": _extreme,
    "cummin": _extreme,
    "topk": _topk,
}
