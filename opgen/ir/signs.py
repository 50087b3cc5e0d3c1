"""What the form of an expression tells of its sign. NaN counts as having either."""

from __future__ import annotations

from opgen.ir.node import Node
from opgen.ir.structural import subtracted_maximum, unwrap

_NEVER_NEGATIVE = ("abs", "square", "exp", "sigmoid")
_DEPTH = 4


def _has_sign(node: Node, sign: int, depth: int) -> bool:
    if node.op == "const":
        return bool(sign * node.param >= 0)
    if node.op in _NEVER_NEGATIVE:
        return sign > 0
    if not depth:
        return False

    def has(at: int, wanted: int) -> bool:
        return _has_sign(unwrap(node.args[at]), wanted, depth - 1)

    match node.op:
        case "negative":
            return has(0, -sign)
        case "add":
            return has(0, sign) and has(1, sign)
        case "multiply":
            return (has(0, 1) and has(1, sign)) or (has(0, -1) and has(1, -sign))
        case "divide":  # only a constant is sure not to be a zero of the other sign
            divisor = node.args[1]
            return divisor.op == "const" and divisor.param > 0 and has(0, sign)
        case "minimum":
            return sign < 0 and (has(0, -1) or has(1, -1))
        case "subtract":
            return sign < 0 and subtracted_maximum(node) is not None
    return False


def never_positive(node: Node) -> bool:
    return _has_sign(node, -1, _DEPTH)


def same_sign(a: Node, b: Node) -> bool:
    return any(_has_sign(a, sign, _DEPTH) and _has_sign(b, sign, _DEPTH) for sign in (1, -1))
