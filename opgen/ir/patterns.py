"""Rule tables are written as formulas. This module matches them against nodes and fills them in."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Iterator, Mapping
from functools import cache

from opgen.ir.meta import const
from opgen.ir.node import Node

OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder",
    ast.Pow: "pow",
    ast.BitAnd: "logical_and",
    ast.BitOr: "logical_or",
    ast.LShift: "left_shift",
    ast.RShift: "right_shift",
    ast.USub: "negative",
    ast.Invert: "logical_not",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
}
_COMMUTATIVE = {"add", "multiply", "logical_and", "logical_or"}

# A variable's name, a number, or a primitive's name with the patterns of its arguments.
Pattern = str | float | tuple[str, tuple["Pattern", ...]]
Bindings = Mapping[str, Node]


@cache
def parse(text: str) -> Pattern:
    return _convert(ast.parse(text, mode="eval").body)


def _convert(tree: ast.expr) -> Pattern:
    match tree:
        case ast.Name("pi"):
            return math.pi
        case ast.Name(name):
            return name
        case ast.Constant(int(value) | float(value)):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int(value) | float(value))):
            return -value
        case ast.UnaryOp(op, operand):
            return OPERATORS[type(op)], (_convert(operand),)
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return OPERATORS[type(op)], (_convert(left), _convert(right))
        case ast.Call(ast.Name(name), args):
            return name, tuple(map(_convert, args))
    raise ValueError(f"not a pattern: {ast.unparse(tree)}")


def fill(pattern: Pattern, bindings: Bindings, apply: Callable[..., Node]) -> Node:
    if isinstance(pattern, str):
        return bindings[pattern]
    if isinstance(pattern, tuple):
        return apply(pattern[0], *[fill(part, bindings, apply) for part in pattern[1]])
    return const(pattern)


def match(text: str, node: Node) -> Bindings:
    """The first way in which the node fits a formula, or nothing."""
    return next(_match_each((parse(text),), (node,), {}), {})


def match_args(
    op: str, parts: tuple[Pattern, ...], args: tuple[Node, ...], bindings: Bindings
) -> Iterator[Bindings]:
    """Each way in which the arguments of an `op` fit `parts`."""
    yield from _match_each(parts, args, bindings)
    if op in _COMMUTATIVE:
        yield from _match_each(parts, args[::-1], bindings)


def _match_each(
    parts: tuple[Pattern, ...], args: tuple[Node, ...], bindings: Bindings
) -> Iterator[Bindings]:
    if not parts:
        yield bindings
        return
    part, node = parts[0], args[0]
    if isinstance(part, str):
        if bindings.get(part, node) is node:
            yield from _match_each(parts[1:], args[1:], {**bindings, part: node})
    elif isinstance(part, tuple):
        if node.op == part[0]:
            for found in match_args(node.op, part[1], node.args, bindings):
                yield from _match_each(parts[1:], args[1:], found)
    elif node.op == "const" and node.param == part:
        yield from _match_each(parts[1:], args[1:], bindings)
