"""The rows for operators that combine elements along axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from opgen.bridges.pytorch import private
from opgen.ir import build, dtypes, meta
from opgen.ir.node import Kind, Node
from opgen.language import indexing
from opgen.transforms.pytorch.operators import Operator, Rows, axes_of


def _mean(x: Node, axes: Node, correction: float = 0) -> Node:
    count = meta.size(x.shape, axes)
    if correction:
        count = build.formula("maximum(n - c, 0)", n=count, c=meta.const(correction))
    return build.apply("divide", build.reduce("sum", x, axes), count)


def _variance(x: Node, axes: Node, correction: Any = None, unbiased: bool = True) -> Node:
    squares = build.formula("square(x - mean)", x=x, mean=_mean(x, axes))
    return _mean(squares, axes, int(unbiased) if correction is None else correction)


def _root(total: Node, order: float = 2) -> Node:
    """As in PyTorch, a norm or a deviation of 0 has a gradient of 0."""
    return build.formula("where(s == 0, 0, s ** p)", s=total, p=meta.const(1 / order))


def _norm(x: Node, axes: Node, ord: float) -> Node:
    if math.isinf(ord):
        return build.reduce("max" if ord > 0 else "min", build.apply("abs", x), axes)
    text = {0: "x != 0", 2: "square(x)"}.get(ord, "where(x == 0, 0 ** p, abs(x) ** p)")  # type: ignore[call-overload]
    total = build.reduce("sum", build.formula(text, x=x, p=meta.const(ord)), axes)
    return total if ord in (0, 1) else _root(total, ord)


_REDUCTIONS: dict[str, Callable[..., Node]] = {
    "sum": partial(build.reduce, "sum"),
    "amax": partial(build.reduce, "max"),
    "amin": partial(build.reduce, "min"),
    "any": lambda x, axes: build.reduce("max", build.convert(x, Kind.BOOL), axes),
    "all": lambda x, axes: build.reduce("min", build.convert(x, Kind.BOOL), axes),
    "mean": _mean,
    "logsumexp": build.logsumexp,
    "var": _variance,
    "std": lambda x, axes, **given: _root(_variance(x, axes, **given)),
    "linalg_vector_norm": _norm,
}


def _reduce(
    op: Operator,
    /,
    self: Any,
    dim: Any = None,
    keepdim: bool = False,
    dtype: Any = None,
    **more: Any,
) -> Node:
    axes = axes_of(self, dim)
    x = op.operand(self) if op.dtype in dtypes.ALL_FLOATS else op.exact(self, dtype or self.dtype)
    total = _REDUCTIONS[op.name](x, axes, **more)
    return total if keepdim else build.squeeze(total, axes)


def _variance_and_mean(op: Operator, /, self: Any, dim: Any = None, **more: Any) -> Any:
    spread = _reduce(op._replace(name=op.name[:3]), self, dim, **more)
    return spread, _reduce(op._replace(name="mean"), self, dim, more.get("keepdim", False))


def _extreme(
    op: Operator, /, self: Any, dim: Any = None, keepdim: bool = False, other: Any = None
) -> Any:
    """`max`, `min` and their positions. The first of several that tie takes all the gradient."""
    how, x, axes = op.name[-3:], self.read(), axes_of(self, dim)
    if other is not None:
        return build.apply(f"{how}imum", op.operand(self), op.operand(other))
    top = build.reduce(how, x, axes)
    if dim is None and op.name == how:
        return build.squeeze(top, axes)
    filled = meta.host("filled_axes", Kind.AXES, axes, x.shape)
    first = indexing.position_of(how, op.exact(self, self.dtype), filled)
    if x.kind is Kind.REAL:
        chosen = build.formula(
            "where(at == first, x, 0)", at=build.index(x.shape, axes), first=first, x=x
        )
        top = build.surrogate(top, build.reduce("sum", chosen, axes))
    values, positions = (each if keepdim else build.squeeze(each, axes) for each in (top, first))
    op.trace.gave_pair |= op.name == how
    return (values, positions) if op.name == how else positions


def _softmax(op: Operator, /, self: Any, dim: int, **_: Any) -> Node:
    x, axes = op.operand(self), axes_of(self, dim)
    shifted = build.apply("subtract", x, build.stop_gradient(build.reduce("max", x, axes)))
    total = build.reduce("sum", build.apply("exp", shifted), axes)
    text = "exp(x) / total" if op.name == "_softmax" else "x - log(total)"
    return build.formula(text, x=shifted, total=total)


def _binary_loss(op: Operator, /, self: Any, target: Any, weight: Any, reduction: int) -> Node:
    """The decomposition's gradient has the wrong sign at 0 and 1, where PyTorch's has a bound."""
    inside, fixed = self * (1 - self) >= 1e-12, self.detach()
    decomposition = private.decompositions[torch.ops.aten.binary_cross_entropy.default]
    loss = op.operand(decomposition(torch.where(inside, self, fixed), target, None, 0))
    text = "w * (loss + where(inside, 0, (x - fixed) * (fixed - t) * 1e12))"
    given = {"w": 1 if weight is None else weight, "x": self, "fixed": fixed, "t": target.detach()}
    nodes = {name: op.operand(value) for name, value in given.items()}
    loss = build.formula(text, loss=loss, inside=inside.read(), **nodes)
    axes = meta.axes(meta.ABSENT, loss.shape)
    how = (None, "mean", "sum")[reduction]
    return build.squeeze(_REDUCTIONS[how](loss, axes), axes) if how else loss


ROWS: Rows = {
    **dict.fromkeys(_REDUCTIONS, _reduce),
    **dict.fromkeys(("max", "min", "argmax", "argmin"), _extreme),
    **dict.fromkeys(("var_mean", "std_mean"), _variance_and_mean),
    "_softmax": _softmax,
    "_log_softmax": _softmax,
    "binary_cross_entropy": _binary_loss,
}
