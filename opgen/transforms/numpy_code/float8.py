"""Traced conversions to a float8. In ml_dtypes and PyTorch they overflow; opgen's saturate."""

from __future__ import annotations

import math
from collections.abc import Callable

from opgen.ir import build, formats, meta
from opgen.ir.node import Kind, Node

RETURNS_NO_INFINITY = (
    "a float8_e5m2 result saturates at 57344, where the plain function could give an infinity; "
    "clip the value to [-57344, 57344] before converting it"
)
_OVERFLOWS = {  # a tie goes to the even code
    "float8_e4m3fn": "where(abs(x) > 464, copysign(nan, x), rounded)",
    "float8_e5m2": "where(abs(x) >= 61440, copysign(inf, x), rounded)",
}


def overflowing(node: Node, dtype: str) -> Node:
    """Rounded to a float8. Beyond its range that gives an infinity, or NaN if it has none."""
    x = build.convert(node, Kind.REAL)
    ends = {"nan": meta.const(math.nan), "inf": meta.const(math.inf)}
    rounded = build.cast(x, meta.dtype(dtype))
    return build.surrogate(build.formula(_OVERFLOWS[dtype], x=x, rounded=rounded, **ends), x)


def to_bits(node: Node, dtype: str) -> Node:
    """The bits of a value of any float type, an infinite float8 included."""
    bits = build.to_bits(node, meta.dtype(dtype))
    # The code of an infinity follows that of the largest number.
    return build.formula("bits + isinf(x)", bits=bits, x=node) if dtype == "float8_e5m2" else bits


def is_clipped(node: Node, dtype: str, fixed: Callable[[Node], float | None]) -> bool:
    """Whether it is sure to be in the type's range. `fixed` gives a number that no call changes."""
    while node.op in ("typed", "cast", "rearrange", "broadcast", "regroup", "stop_gradient"):
        node = node.args[0]
    bounds = [fixed(each) if each.host else None for each in node.args[1:]]
    top = formats.largest(dtype)
    return node.op == "clip" and all(each is not None and abs(each) <= top for each in bounds)
