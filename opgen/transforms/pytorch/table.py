"""The operators of PyTorch that become nodes directly.

A row is here because PyTorch has no decomposition for it, or because the decomposition would fix
the sizes, or give another gradient than PyTorch's at a kink. A row takes the operator's arguments
by their names in its schema. It need not check them: PyTorch has run the call on small tensors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tag, Tensor

from opgen.ir import build, dtypes, meta
from opgen.ir.node import Kind, Node
from opgen.ir.primitives import PRIMITIVES
from opgen.ir.structural import Piece
from opgen.language import limits
from opgen.language.functions import NUMPY_FUNCTIONS
from opgen.transforms.pytorch.tensors import Invalid, Unsupported

if TYPE_CHECKING:
    from opgen.transforms.trace import Trace

# Of the operator's arguments in order: x, y and z.
_FORMULAS = {
    name: f"{name}({', '.join('xyz'[: len(row.derivatives)])})"
    for name, row in PRIMITIVES.items()
    if row.public and name != "clip" and hasattr(torch.ops.aten, name)
} | {
    "add": "x + y",
    "sub": "x - y",
    "mul": "x * y",
    "neg": "-x",
    "reciprocal": "1 / x",
    "floor_divide": "x // y",
    "remainder": "x % y",
    "fmod": "where(x < 0, -(-x % abs(y)), x % abs(y))",
    "sign": "(x > 0) - (x < 0)",
    "signbit": "copysign(1, x) < 0",
    "log10": "log(x) / log(10)",
    "masked_fill": "where(y, z, x)",
    "bitwise_and": "x & y",
    "bitwise_or": "x | y",
    "bitwise_xor": "(x | y) & ~(x & y)",
    "bitwise_not": "~x",
    "logical_not": "x == 0",
    "clone": "x",
    "hardtanh": "where(x <= y, y, where(x >= z, z, x))",
    "hardsigmoid": "where(x <= -3, 0, where(x >= 3, 1, (x + 3) / 6))",
    "hardswish": "where(x <= -3, 0, where(x >= 3, x, x * (x + 3) / 6))",
    "log_sigmoid": "log(sigmoid(x))",
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OTHER_ARITHMETIC = ("div", "truediv", "floordiv", "mod", "pow", "rsub", "clamp", "clip")


def is_pointwise(op: Any) -> bool:
    return Tag.pointwise in op.tags or op.overloadpacket.__name__ in _FORMULAS


def is_arithmetic(function: str) -> bool:
    """Whether a function takes its numbers as operands, so that a size may stay a traced one."""
    name = function.strip("_")
    names = (name, name[1:]) if function.startswith(("__r", "__i")) else (name,)
    return any(each in (*_FORMULAS, *_COMPARISONS, *_OTHER_ARITHMETIC) for each in names)


def dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in dtypes.KINDS:
        raise Unsupported(f"{dtype} is no type that kernels hold")
    return name


def as_array(node: Node, dtype: str) -> Node:
    """`build.typed`, which also makes a 0-d array of a host value that has the type already."""
    if node.host and node.dtype is meta.dtype(dtype):
        node = build.rearrange(node, meta.literal((), Kind.ORDER))
    return build.typed(node, meta.dtype(dtype))


class Operator(NamedTuple):
    """One call of one."""

    trace: Trace
    name: str
    dtype: str | None  # of the first result, unless that is a view
    rounds: bool

    def operand(self, value: Any) -> Node:
        """A tensor or a number, as the kind of the result unless that is bool."""
        node, kind = self.trace.lift(value), dtypes.KINDS[self.dtype or "bool"]
        return node if kind is Kind.BOOL else build.convert(node, kind)

    def exact(self, value: Any, dtype: torch.dtype) -> Node:
        """The value that PyTorch would hold in `dtype`, for work that rounding decides."""
        node, name = self.trace.lift(value), dtype_name(dtype)
        held = not node.host and self.trace.example(node.dtype) == name
        if held and (node.op == "input" or name not in ("float16", "bfloat16")):
            return node
        return build.store_as(node, dtypes.KINDS[name], meta.dtype(name))


class Row(NamedTuple):
    lower: Callable[..., Any]
    is_view: bool = False


def _pointwise(op: Operator, /, **given: Any) -> Node:
    alpha = given.pop("alpha", 1)
    operands = dict(zip("xyz", (op.operand(v) for v in given.values() if v is not None)))
    if alpha != 1:
        operands["y"] = build.apply("multiply", op.operand(alpha), operands["y"])
    return build.formula(_FORMULAS[op.name], **operands)


def _compare(op: Operator, /, self: Any, other: Any) -> Node:
    plain = (
        op.trace.example(v.node) if isinstance(v, Tensor) and v.node.host else v
        for v in (self, other)
    )
    small = [
        torch.empty((1,) * v.ndim, dtype=v.dtype) if isinstance(v, Tensor) else v for v in plain
    ]
    common = torch.result_type(*small)
    x, y = (
        op.trace.lift(v) if _all_host(self, other) else op.exact(v, common) for v in (self, other)
    )
    return build.formula(f"x {_COMPARISONS[op.name]} y", x=x, y=y)


def _all_host(*values: Any) -> bool:
    return all(value.node.host for value in values if isinstance(value, Tensor))


def _divide(op: Operator, /, self: Any, other: Any, rounding_mode: str | None = None) -> Node:
    x, y = op.operand(self), op.operand(other)
    towards_zero = (
        "trunc(x / y)" if x.kind is Kind.REAL else "sign(x) * sign(y) * (abs(x) // abs(y))"
    )
    text = {None: "x / y", "floor": "x // y", "trunc": towards_zero}[rounding_mode]
    return build.formula(text, x=x, y=y)


def _power(op: Operator, /, self: Any, exponent: Any) -> Node:
    x, y = op.operand(self), op.operand(exponent)
    if x.kind is Kind.REAL:
        return build.apply("pow", x, y)
    if not y.host:
        raise Unsupported("a power of integers takes no tensor as its exponent")
    result = build.broadcast(meta.const(1), x.shape)
    for bit in f"{op.trace.pin(y):b}":
        result = build.formula("r * r * x" if bit == "1" else "r * r", r=result, x=x)
    return result


def _clamp(op: Operator, /, self: Any, min: Any = None, max: Any = None) -> Node:
    bounds = (meta.ABSENT if each is None else op.operand(each) for each in (min, max))
    clipped: Node = NUMPY_FUNCTIONS["clip"].call(op.operand(self), *bounds)
    return clipped


def _round(op: Operator, /, self: Any, decimals: int = 0) -> Node:
    x, scale = op.operand(self), op.trace.lift(10.0 ** abs(decimals))
    text = "rint(x * s) / s" if decimals >= 0 else "rint(x / s) * s"
    return build.formula(text, x=x, s=scale) if x.kind is Kind.REAL else x


def _convert(op: Operator, /, self: Any, device: Any = None, **_: Any) -> Node:
    if device is not None and (device.type, device.index) not in (
        (self.device.type, self.device.index),
        (self.device.type, None),
    ):
        raise Unsupported("a traced function runs on one device")
    assert op.dtype
    node, kind = self.read(), dtypes.KINDS[op.dtype]
    if node.kind is Kind.REAL and kind is Kind.INT:  # a narrow type wraps, and does not saturate
        return build.convert(op.exact(self, self.dtype), kind)
    if kind is Kind.REAL and op.rounds and not _holds(op.dtype, dtype_name(self.dtype)):
        return build.store_as(node, kind, meta.dtype(op.dtype))
    return node


def _holds(wide: str, narrow: str) -> bool:
    return narrow == "bool" or (narrow in dtypes.FLOATS and dtypes.promote(wide, narrow) == wide)


def _filled(value: Any, op: Operator, /, self: Any, **given: Any) -> Node:
    value = given.get("fill_value", given.get("value", given.get("src", value)))
    assert op.dtype
    node = build.convert(op.trace.lift(value), dtypes.KINDS[op.dtype])
    return build.broadcast(node, meta.broadcast_shapes([self.node.shape, node.shape]))


def _axes(tensor: Any, dim: Any) -> Node:
    """None and an empty list both mean every axis."""
    listed = [dim] if isinstance(dim, int) else dim
    given = meta.literal(tuple(listed), Kind.AXES) if listed and tensor.ndim else meta.ABSENT
    return meta.axes(given, tensor.node.shape)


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
    axes = _axes(self, dim)
    x = op.operand(self) if dtype is None or dtype.is_floating_point else op.exact(self, dtype)
    total = _REDUCTIONS[op.name](x, axes, **more)
    return total if keepdim else build.squeeze(total, axes)


def _variance_and_mean(op: Operator, /, self: Any, dim: Any = None, **more: Any) -> Any:
    spread = _reduce(op._replace(name=op.name[:3]), self, dim, **more)
    return spread, _reduce(op._replace(name="mean"), self, dim, more.get("keepdim", False))


def _extreme(
    op: Operator, /, self: Any, dim: Any = None, keepdim: bool = False, other: Any = None
) -> Any:
    """`max`, `min` and their positions. The first of several that tie takes all the gradient."""
    how, x, axes = op.name[-3:], self.read(), _axes(self, dim)
    if other is not None:
        return build.apply(f"{how}imum", op.operand(self), op.operand(other))
    top = build.reduce(how, x, axes)
    if dim is None and op.name == how:
        return build.squeeze(top, axes)
    position = meta.const(0)
    for axis in range(self.ndim) if dim is None else [dim] * bool(self.ndim):
        along = _axes(self, axis)
        index, size = build.index(x.shape, along), meta.size(x.shape, along)
        position = build.formula("at * n + i", at=position, n=size, i=index)
    stored = op.exact(self, self.dtype)
    hit = build.formula("(x == top) | (x != x)", x=stored, top=build.reduce(how, stored, axes))
    candidates = build.formula(
        "where(hit, at, n)", hit=hit, at=position, n=meta.size(x.shape, axes)
    )
    first = build.reduce("min", candidates, axes)
    if x.kind is Kind.REAL:
        chosen = build.formula("where(at == first, x, 0)", at=position, first=first, x=x)
        top = build.surrogate(top, build.reduce("sum", chosen, axes))
    values, positions = (each if keepdim else build.squeeze(each, axes) for each in (top, first))
    op.trace.gave_pair |= op.name == how
    return (values, positions) if op.name == how else positions


def _softmax(op: Operator, /, self: Any, dim: int, **_: Any) -> Node:
    x, axes = op.operand(self), _axes(self, dim)
    shifted = build.apply("subtract", x, build.stop_gradient(build.reduce("max", x, axes)))
    total = build.reduce("sum", build.apply("exp", shifted), axes)
    text = "exp(x) / total" if op.name == "_softmax" else "x - log(total)"
    return build.formula(text, x=shifted, total=total)


def _gather(op: Operator, /, self: Any, dim: int, index: Any, **_: Any) -> Node:
    """Of one element in each row, as losses do. A position outside the row gives NaN."""
    wanted = [1 if axis == dim % self.ndim else size for axis, size in enumerate(self.shape)]
    if list(index.shape) != wanted or not self.is_floating_point():
        raise Unsupported("it can only take one float from each row")
    op.trace.pin(index.node.shape), op.trace.pin(self.node.shape)
    x, at, axes = self.read(), index.read(), _axes(self, dim)
    hits = build.formula("where(i == at, x, 0)", i=build.index(x.shape, axes), at=at, x=x)
    found, size = build.reduce("sum", hits, axes), meta.size(x.shape, axes)
    text = "where((at >= 0) & (at < n), found, nan)"
    return build.formula(text, at=at, n=size, found=found, nan=meta.const(math.nan))


def _matmul(op: Operator, /, self: Any, other: Any) -> Node:
    if min(self.ndim, other.ndim) < 2 or (self.shape[-1], other.shape[-2]) != (1, 1):
        raise Unsupported("a matrix product is not pointwise, unless its inner size is 1")
    op.trace.pin(meta.size(self.node.shape, _axes(self, -1)))
    op.trace.pin(meta.size(other.node.shape, _axes(other, -2)))
    return build.apply("multiply", op.operand(self), op.operand(other))


def _cat(op: Operator, /, tensors: Sequence[Any], dim: int) -> Node:
    joined = [each for each in tensors if each.shape != (0,)] or tensors
    if len(joined) < len(tensors):
        op.trace.pin(None)
    if len(joined) > limits.PIECES:
        raise Unsupported(f"it joins more than {limits.PIECES} tensors")
    return build.concat(_axes(joined[0], dim), meta.FALSE, *map(op.operand, joined))


def _position(tensor: Any, dim: int, extra: int = 0) -> int:
    rank = max(tensor.ndim + extra, 1)
    if not -rank <= dim < rank:
        raise IndexError(f"dimension {dim} is out of range for a tensor of {tensor.ndim} axes")
    return dim % rank


def _size(op: Operator, tensor: Any, dim: int) -> int:
    """The size of one axis, to which this ties the trace."""
    _position(tensor, dim)
    size: int = op.trace.pin(meta.size(tensor.node.shape, _axes(tensor, dim)))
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


def _view(
    op: Operator, /, self: Any, size: Any = None, shape: Any = None, dtype: Any = None
) -> Node:
    if dtype is not None:
        raise Unsupported("it reads a tensor's bits")
    op.trace.pin(self.node.shape)
    wanted = torch.empty(self.shape, device="meta").view(shape if size is None else size).shape
    if [n for n in wanted if n != 1] != [n for n in self.shape if n != 1]:
        raise Unsupported("a new shape can only add and drop axes of size 1")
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


_COMPUTED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_FORMULAS, _pointwise),
    **dict.fromkeys(_COMPARISONS, _compare),
    **dict.fromkeys(_REDUCTIONS, _reduce),
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max"), _clamp),
    **dict.fromkeys(("max", "min", "argmax", "argmin"), _extreme),
    **dict.fromkeys(("_softmax", "_log_softmax"), _softmax),
    **dict.fromkeys(("var_mean", "std_mean"), _variance_and_mean),
    **dict.fromkeys(
        ("zeros_like", "empty_like", "full_like", "fill", "zero", "copy"), partial(_filled, 0)
    ),
    "ones_like": partial(_filled, 1),
    "div": _divide,
    "pow": _power,
    "round": _round,
    "_to_copy": _convert,
    "gather": _gather,
    "matmul": _matmul,
    "cat": _cat,
}
_VIEWS: dict[str, Callable[..., Any]] = {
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
ROWS = {name: Row(lower) for name, lower in _COMPUTED.items()}
ROWS |= {name: Row(lower, is_view=True) for name, lower in _VIEWS.items()}
