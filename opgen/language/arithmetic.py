"""What a primitive means in a formula, where NumPy's types decide its value.

A *whole real* is a float that is known to be an int, such as `n ** 2`. It is stored as a float,
but arithmetic with ints carries on exactly.
"""

from __future__ import annotations

from collections.abc import Sequence

from opgen.ir import build, comparisons, integers, meta
from opgen.ir.node import WEAK, Kind, Node

_DIVISIONS = ("floor_divide", "remainder")
_ROUNDINGS = ("floor", "ceil", "trunc", "rint")
_KEEP_UINT64 = ("add", "multiply", "logical_and", "logical_or", "bitwise_xor", "where")
KEEP_WHOLE = (
    *("add", "subtract", "multiply", "negative", "abs", "sign", "minimum", "maximum", "clip"),
    *("where", *_DIVISIONS, *_ROUNDINGS, *integers.COMPARISONS),
)


def _whole_real(node: Node) -> Node:
    marked = meta.host("dtype_or", Kind.DTYPE, WEAK, node.dtype)
    return build.convert(build.typed(node, marked), Kind.REAL)


def as_int(node: Node) -> Node:
    """The int that a whole real stands for. Any other value stays as it is."""
    if node.op == "rearrange" and (source := as_int(node.args[0])) is not node.args[0]:
        return build.rearrange(source, node.args[1])
    real = node.args[2] if build.is_for_uint64(node) else node
    if real.op != "to_real" or (marked := real.args[0]).op != "typed":
        return node
    is_whole = marked.dtype.op == "dtype_or" and marked.dtype.args[0] is WEAK
    return marked.args[0] if is_whole else node


def apply(op: str, *args: Node) -> Node:
    """A primitive, on the operands that a formula gives it."""
    if all(arg.host for arg in args) or not all(arg.kind.numeric for arg in args):
        return build.apply(op, *args)
    skipped = op == "where"
    exact = [*args[:skipped], *map(as_int, args[skipped:])]
    if op in _DIVISIONS and exact[0].kind is Kind.INT and _is_whole_divisor(exact[1]):
        exact[1] = meta.const(int(exact[1].param))
    if all(arg.kind is not Kind.REAL for arg in exact[skipped:]):
        if (exponent := _exponent(op, exact)) is not None:
            raised = integers.power(exact[0], exponent)
            return _whole_real(integers.as_unsigned(raised, integers.all_unsigned(exact[0])))
        if op in KEEP_WHOLE and (exact != list(args) or op == "rint"):
            result = exact[0] if op in _ROUNDINGS else _on_ints(op, exact)
            return (
                result
                if op in integers.COMPARISONS
                else _whole_real(build.convert(result, Kind.INT))
            )
        if exact == list(args):
            return _on_ints(op, args)
    if op in integers.COMPARISONS:
        return _compare(op, *exact)
    if op in _DIVISIONS or op in _ROUNDINGS:
        reals = [build.convert(arg, Kind.REAL) for arg in args]
        operands = comparisons.beside_stored(*reals) if op in _DIVISIONS else reals
        return at_full_width(build.apply(op, *operands))
    return build.apply(op, *args)


def _is_whole_divisor(node: Node) -> bool:
    """Whether it is a real literal such as `2 ** 32`, by which an int can be divided exactly."""
    is_literal = node.op == "const" and node.kind is Kind.REAL
    return is_literal and 0 < abs(node.param) < 2**63 and node.param.is_integer()


def _exponent(op: str, args: Sequence[Node]) -> int | None:
    """That of an integer power, which must be a literal and not negative."""
    if op == "pow" and args[1].op == "const" and args[1].param >= 0:
        return int(args[1].param)
    return 2 if op == "square" else None


def _on_ints(op: str, args: Sequence[Node]) -> Node:
    if op in integers.COMPARISONS:
        return integers.compare(op, *args)
    if op in _DIVISIONS:
        return integers.divide(op, *args)
    if op in ("minimum", "maximum"):
        return integers.extreme(op, *args)
    if op in ("abs", "sign"):
        return integers.magnitude(op, *args)
    if op in ("left_shift", "right_shift"):
        return integers.shift(op, *args)
    if op == "clip":
        return integers.clip(*args)
    result = build.apply(op, *args)
    if op in _KEEP_UINT64 and result.kind is Kind.INT:
        return integers.as_unsigned(result, integers.all_unsigned(*args[op == "where" :]))
    return result


def _compare(op: str, left: Node, right: Node) -> Node:
    if build.is_draw(left) or build.is_draw(right):
        return build.apply(op, left, right)
    if left.kind is Kind.INT and not left.host:
        return comparisons.int_with_real(op, left, at_full_width(right))
    if right.kind is Kind.INT and not right.host:
        return comparisons.int_with_real(
            comparisons.MIRRORED.get(op, op), right, at_full_width(left)
        )
    reals = (at_full_width(build.convert(arg, Kind.REAL)) for arg in (left, right))
    return build.apply(op, *comparisons.beside_stored(*reals))


def at_full_width(node: Node) -> Node:
    """A value that is about to decide something. One made of ints alone is a float64 in NumPy."""
    return comparisons.widened(node) if comparisons.is_made_of_ints(node) else node


def total(how: str, node: Node, axes: Node) -> Node:
    """The `sum`, `max` or `min` along axes."""
    if (whole := as_int(node)) is not node and how == "sum":
        return _whole_real(integers.total(how, whole, axes))
    return integers.total(how, node, axes)


def store_as(node: Node, kind: Kind, dtype: Node) -> Node:
    """The value that storing `node` in `dtype`, a type of `kind`, would leave."""
    if kind is not Kind.INT or node.kind is not Kind.REAL:
        return build.store_as(node, kind, dtype)
    whole = as_int(node)
    if whole is not node and dtype in (meta.dtype("int64"), meta.dtype("uint64")):
        return build.cast(whole, dtype)
    return build.store_as(at_full_width(node), kind, dtype)
