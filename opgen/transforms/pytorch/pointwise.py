"""The rows for operators that work element by element."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tag

from opgen.ir import build, dtypes, integers, meta
from opgen.ir.node import Kind, Node
from opgen.ir.primitives import PRIMITIVES
from opgen.language.functions import NUMPY_FUNCTIONS
from opgen.transforms.pytorch.operators import Operator, Rows, axes_of, dtype_name, saturates
from opgen.transforms.pytorch.tensors import Unsupported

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
    "bitwise_xor": "bitwise_xor(x, y)",
    "bitwise_not": "~x",
    "logical_not": "x == 0",
    "logical_and": "(x != 0) & (y != 0)",
    "logical_or": "(x != 0) | (y != 0)",
    "fmax": "where((x >= y) | (y != y), x, y)",
    "fmin": "where((x <= y) | (y != y), x, y)",
    "clone": "x",
    "square": "x * x",
    "relu": "where(x <= 0, 0, x)",
    "silu": "x * sigmoid(x)",
    "lerp": "where(abs(z) < 0.5, x + z * (y - x), y - (y - x) * (1 - z))",
    "hardtanh": "where(x <= y, y, where(x >= z, z, x))",
    "hardsigmoid": "where(x <= -3, 0, where(x >= 3, 1, (x + 3) / 6))",
    "hardswish": "where(x <= -3, 0, where(x >= 3, x, x * (x + 3) / 6))",
    "log_sigmoid": "log(sigmoid(x))",
}
_STEPS = ("floor", "ceil", "trunc", "floor_divide", "remainder", "fmod", "sign")
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OTHER_ARITHMETIC = (
    "div",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "rsub",
    "clamp",
    "clip",
    "lshift",
    "rshift",
)


def is_pointwise(op: Any) -> bool:
    return Tag.pointwise in op.tags or op.overloadpacket.__name__ in _FORMULAS


def is_arithmetic(function: str) -> bool:
    """Whether a function takes its numbers as operands, so that a size may stay a traced one."""
    name = function.strip("_")
    names = (name, name[1:]) if function.startswith(("__r", "__i")) else (name,)
    return any(each in (*_FORMULAS, *_COMPARISONS, *_OTHER_ARITHMETIC) for each in names)


def _pointwise(op: Operator, /, **given: Any) -> Node:
    alpha, _ = given.pop("alpha", 1), given.pop("memory_format", None)
    operand = op.decisive if op.name in _STEPS or op.dtype == "bool" else op.operand
    operands = dict(zip("xyz", (operand(v) for v in given.values() if v is not None)))
    if alpha != 1:
        operands["y"] = build.apply("multiply", op.operand(alpha), operands["y"])
    return build.formula(_FORMULAS[op.name], **operands)


def _compare(op: Operator, /, self: Any, other: Any) -> Node:
    """Both sides are first rounded to their common type."""
    sides = self, other
    x, y = nodes = [op.trace.lift(each) for each in sides]
    if not (x.host and y.host):
        small = (
            op.trace.example(node) if node.host else torch.empty((1,) * each.ndim, dtype=each.dtype)
            for each, node in zip(sides, nodes)
        )
        common = torch.result_type(*small)
        x, y = (op.exact(each, common) for each in sides)
    return build.formula(f"x {_COMPARISONS[op.name]} y", x=x, y=y)


def _divide(op: Operator, /, self: Any, other: Any, rounding_mode: str | None = None) -> Node:
    x, y = map(op.decisive if rounding_mode else op.operand, (self, other))
    towards_zero = (
        "trunc(x / y)" if x.kind is Kind.REAL else "sign(x) * sign(y) * (abs(x) // abs(y))"
    )
    text = {None: "x / y", "floor": "x // y", "trunc": towards_zero}[rounding_mode]
    return build.formula(text, x=x, y=y)


def _power(op: Operator, /, self: Any, exponent: Any) -> Node:
    x, y = op.operand(self), op.operand(exponent)
    if x.kind is Kind.REAL:
        return build.apply("pow", x, y)
    if not y.host:  # PyTorch gives 0 for a negative exponent, unless the base is 1 or -1
        whole = integers.power(x, build.apply("abs", y))
        return build.formula("where((y < 0) & (abs(x) != 1), 0, whole)", x=x, y=y, whole=whole)
    return integers.power(x, op.trace.pin(y))


def _shift(how: str, op: Operator, /, self: Any, other: Any) -> Node:
    """Both sides first wrap to the result's type."""
    return integers.shift(
        how, *(op.exact(each, getattr(torch, op.dtype)) for each in (self, other))
    )


def _clamp(op: Operator, /, self: Any, min: Any = None, max: Any = None) -> Node:
    bounds = (meta.ABSENT if each is None else op.operand(each) for each in (min, max))
    clipped: Node = NUMPY_FUNCTIONS["clip"].call(op.operand(self), *bounds)
    return clipped


def _round(op: Operator, /, self: Any, decimals: int = 0) -> Node:
    x, scale = op.decisive(self), op.trace.lift(10.0 ** abs(decimals))
    text = "rint(x * s) / s" if decimals >= 0 else "rint(x / s) * s"
    return build.formula(text, x=x, s=scale) if x.kind is Kind.REAL else x


def _convert(op: Operator, /, self: Any, device: Any = None, **_: Any) -> Node:
    if device is not None and (device.type, device.index) not in (
        (self.device.type, self.device.index),
        (self.device.type, None),
    ):
        raise Unsupported("a traced function runs on one device")
    node, kind = op.trace.lift(self), dtypes.KINDS[op.dtype]
    if kind is not Kind.REAL:  # a narrow type wraps, and does not saturate
        return op.decisive(self)
    if op.rounds and op.dtype in dtypes.FLOAT8 and op.dtype != dtype_name(self.dtype):
        return op.trace.types.to_float8(node, op.dtype, saturates(op.dtype))
    if op.rounds and not _holds(op.dtype, dtype_name(self.dtype)):
        return build.store_as(node, kind, meta.dtype(op.dtype))
    return node


def _holds(wide: str, narrow: str) -> bool:
    return narrow == "bool" or (
        narrow in dtypes.ALL_FLOATS and dtypes.promote(wide, narrow) == wide
    )


def _filled(value: Any, op: Operator, /, self: Any, **given: Any) -> Node:
    value = given.get("fill_value", given.get("value", given.get("src", value)))
    node = build.convert(op.trace.lift(value), dtypes.KINDS[op.dtype])
    return build.broadcast(node, meta.broadcast_shapes([self.node.shape, node.shape]))


def _matmul(op: Operator, /, self: Any, other: Any) -> Node:
    if min(self.ndim, other.ndim) < 2 or (self.shape[-1], other.shape[-2]) != (1, 1):
        raise Unsupported("a matrix product is not pointwise, unless its inner size is 1")
    op.trace.pin(meta.size(self.node.shape, axes_of(self, -1)))
    op.trace.pin(meta.size(other.node.shape, axes_of(other, -2)))
    return build.apply("multiply", op.operand(self), op.operand(other))


ROWS: Rows = {
    **dict.fromkeys(_FORMULAS, _pointwise),
    **dict.fromkeys(_COMPARISONS, _compare),
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max"), _clamp),
    **dict.fromkeys(("zeros_like", "empty_like", "zero"), partial(_filled, 0)),
    **dict.fromkeys(("ones_like", "full_like", "fill", "copy"), partial(_filled, 1)),
    **dict.fromkeys(("__lshift__", "bitwise_left_shift"), partial(_shift, "left_shift")),
    **dict.fromkeys(("__rshift__", "bitwise_right_shift"), partial(_shift, "right_shift")),
    "div": _divide,
    "pow": _power,
    "round": _round,
    "_to_copy": _convert,
    "matmul": _matmul,
}
