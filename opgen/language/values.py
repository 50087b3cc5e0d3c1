"""What an expression gives, and the checks that functions make of their arguments."""

from opgen.ir import build, meta
from opgen.ir.build import FormulaError
from opgen.ir.meta import ABSENT
from opgen.ir.node import Kind, Node

Value = Node | tuple[Node, ...]


def single(value: Value) -> Node:
    if isinstance(value, tuple):
        raise FormulaError(f"{len(value)} values where one is needed", "unpack: a, b = ...")
    return value


def as_number(node: Node) -> Node:
    """An operand of arithmetic. An `axis` attribute counts as the int that it was given as."""
    if node is ABSENT:
        raise FormulaError("None is not a number", "test for it with `is None`")
    if node.kind is Kind.AXES:
        return meta.host("axis_number", Kind.INT, node)
    if not node.kind.numeric:
        raise FormulaError("an enum choice or a dtype is not a number")
    return node


def axes_value(value: Value) -> Node:
    """An axis argument: an int, a sequence of ints, an axis attribute, or None."""
    parts = value if isinstance(value, tuple) else (value,)
    for part in parts:
        if not part.host or not (part.kind in (Kind.INT, Kind.AXES) or part is ABSENT):
            raise FormulaError("an axis must be an integer, a tuple of them or an axis attribute")
    return meta.host("axes_tuple", Kind.AXES, *parts) if isinstance(value, tuple) else value


def flag(value: Node, what: str) -> Node:
    if not value.host:
        raise FormulaError(f"{what} must not depend on an array")
    return build.convert(value, Kind.BOOL)
