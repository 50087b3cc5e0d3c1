"""Integer arithmetic that one int64 primitive does not give: powers, and all of uint64.

A uint64 is held as the int64 with the same bits, and only its `dtype` tells. Each function here is
the plain primitive in a call where no operand has that type.
"""

from __future__ import annotations

from functools import reduce

from opgen.ir import build, meta
from opgen.ir.build import formula, select
from opgen.ir.meta import FALSE, TRUE, const
from opgen.ir.node import Kind, Node

LOWEST, HIGHEST = -(2**63), 2**63 - 1
COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
_UINT64, _INT64 = meta.dtype("uint64"), meta.dtype("int64")


def wrapped(value: int) -> int:
    """The int64 with the same low 64 bits."""
    return (value - LOWEST) % 2**64 + LOWEST


def power(base: Node, exponent: Node | int, bits: int = 63) -> Node:
    """`base ** exponent` by squaring, which wraps. The exponent is in [0, 2 ** bits)."""
    base = build.convert(base, Kind.INT)
    if isinstance(exponent, int):
        factors = []
        for bit in range(exponent.bit_length()):
            factors += [base] * (exponent >> bit & 1)
            base = formula("b * b", b=base)
        one = const(1) if base.host else build.broadcast(const(1), base.shape)
        return reduce(lambda a, b: formula("a * b", a=a, b=b), factors) if factors else one
    result, exponent = const(1), build.convert(exponent, Kind.INT)
    for bit in range(max(bits, 1)):
        last = base is const(0)  # an even number's squares end there
        mask = const(wrapped(-(2**bit) if last else 2**bit))
        result = formula("where(e & m != 0, r * b, r)", e=exponent, m=mask, r=result, b=base)
        if last:
            break
        base = formula("b * b", b=base)
    return result


def _unsigned(node: Node) -> Node:
    return meta.is_uint64(node.dtype) if node.kind is Kind.INT else FALSE


def _any_unsigned(*nodes: Node) -> Node:
    return reduce(lambda a, b: formula("a | b", a=a, b=b), map(_unsigned, nodes))


def _both(first: Node, second: Node) -> Node:
    return FALSE if FALSE in (first, second) else formula("a & b", a=first, b=second)


def _large(node: Node) -> Node:
    """Whether it stands for 2 ** 63 or more."""
    return select(_unsigned(node), formula("n < 0", n=node), FALSE)


def as_unsigned(node: Node, condition: Node = TRUE) -> Node:
    """The same bits, as a uint64 in the calls where `condition` holds."""
    if condition is FALSE:
        return node
    return build.typed(node, meta.host_select(condition, _UINT64, _INT64))


def _is_below_the_top(node: Node) -> bool:
    literal = node.op == "const" and node.param < HIGHEST
    return literal or node.kind is Kind.BOOL or node.op in ("size", "ndim", "index")


def capped(node: Node) -> Node:
    """With the highest int64 in the place of any larger value."""
    return select(
        _unsigned(node), formula("where(n < 0, top, n)", n=node, top=const(HIGHEST)), node
    )


def _unless_large(plain: Node, node: Node, outcome: bool) -> Node:
    """`plain`, but `outcome` where the uint64 `node` is 2 ** 63 or more."""
    return formula("(n < 0) | plain" if outcome else "(n >= 0) & plain", n=node, plain=plain)


def compare(op: str, left: Node, right: Node) -> Node:
    """Compares the values of two ints, whatever their signedness."""
    plain, unsigned = build.apply(op, left, right), _any_unsigned(left, right)
    if unsigned is FALSE:
        return plain
    if FALSE not in (_unsigned(left), _unsigned(right)):
        sides = {"a": _large(left), "b": _large(right)}
        verdict = build.apply(op, *sides.values())
        exact = formula("where(a == b, plain, verdict)", plain=plain, verdict=verdict, **sides)
    elif _unsigned(left) is FALSE:
        if _is_below_the_top(left):
            return build.apply(op, left, capped(right))
        exact = _unless_large(plain, right, op == "not_equal" or op.startswith("less"))
    elif _is_below_the_top(right):
        return build.apply(op, capped(left), right)
    else:
        exact = _unless_large(plain, left, op == "not_equal" or op.startswith("greater"))
    return select(unsigned, exact, plain)


def extreme(op: str, left: Node, right: Node) -> Node:
    """`minimum` or `maximum`."""
    plain, unsigned = build.apply(op, left, right), _any_unsigned(left, right)
    if unsigned is FALSE:
        return plain
    wins = compare("less" if op == "minimum" else "greater", left, right)
    chosen = select(unsigned, build.apply("where", wins, left, right), plain)
    return as_unsigned(chosen, unsigned if op == "maximum" else all_unsigned(left, right))


def clip(node: Node, low: Node, high: Node) -> Node:
    unsigned = _any_unsigned(node, low, high)
    if unsigned is FALSE:
        return build.apply("clip", node, low, high)
    exact = extreme("minimum", extreme("maximum", node, low), high)
    chosen = select(unsigned, exact, build.apply("clip", node, low, high))
    return as_unsigned(chosen, _unsigned(exact))


def all_unsigned(*nodes: Node) -> Node:
    """Whether one is a uint64, and the others are too, or are bools or numbers of at least 0."""
    found = _any_unsigned(*nodes)
    for node in nodes:
        if found is not FALSE and node.kind is Kind.INT:
            fits = formula("n >= 0", n=node) if node.host else _unsigned(node)
            found = _both(found, fits)
    return found


def divide(op: str, left: Node, right: Node) -> Node:
    """`floor_divide` or `remainder`. Both give 0 for a divisor of 0."""
    plain, unsigned = build.apply(op, left, right), _any_unsigned(left, right)
    if unsigned is FALSE:
        return plain
    a, b = build.convert(left, Kind.INT), build.convert(right, Kind.INT)
    # Half of the dividend fits an int64, and twice its quotient is at most 1 too small.
    half = formula("(a // 2) & top", a=a, top=const(HIGHEST))
    rough = formula("where(b < 0, 0, half // b * 2)", b=b, half=half)
    rest = formula("a - rough * b", a=a, rough=rough, b=b)
    short = compare("greater_equal", as_unsigned(rest), as_unsigned(b))
    text = "rough + short" if op == "floor_divide" else "where(short, rest - b, rest)"
    exact = formula(f"where(b == 0, 0, {text})", b=b, rough=rough, rest=rest, short=short)
    signed = [formula("(n < 0) & ~large", n=n, large=_large(n)) for n in (a, b)]
    chosen = formula(
        "where(a | b, plain, exact)", a=signed[0], b=signed[1], plain=plain, exact=exact
    )
    kept = _unsigned(left) if op == "floor_divide" else _unsigned(right)
    holds = _both(kept, all_unsigned(left, right))
    return as_unsigned(select(unsigned, chosen, plain), holds)


def shift(op: str, node: Node, count: Node) -> Node:
    """`left_shift` or `right_shift`. A count outside [0, 64) shifts every bit out."""
    result, unsigned = build.apply(op, node, count), _unsigned(node)
    if op == "right_shift" and unsigned is not FALSE:
        exact = formula("(a & top) >> n | (a < 0) << 63 - n", a=node, n=count, top=const(HIGHEST))
        result = select(unsigned, exact, result)
    return as_unsigned(result, unsigned)


def magnitude(op: str, node: Node) -> Node:
    """`abs` or `sign`."""
    plain, unsigned = build.apply(op, node), _unsigned(node)
    exact = node if op == "abs" else formula("n != 0", n=node)
    return as_unsigned(select(unsigned, exact, plain), unsigned)


def total(how: str, node: Node, axes: Node) -> Node:
    """The `sum`, `max` or `min` along axes."""
    unsigned = _unsigned(node)
    if unsigned is FALSE or how == "sum":
        return as_unsigned(build.reduce(how, node, axes), unsigned)

    def reordered(value: Node) -> Node:
        """With the top bit flipped, uint64s are in the order of int64s."""
        ends = {"top": const(HIGHEST), "bit": const(LOWEST)}
        return select(unsigned, formula("where(n < 0, n & top, n | bit)", n=value, **ends), value)

    return as_unsigned(reordered(build.reduce(how, reordered(node), axes)), unsigned)


def truncate_to_uint64(node: Node) -> Node:
    """A real as a uint64, the upper half of its range included."""
    lower = build.saturate(node, _UINT64)
    upper = build.saturate(formula("x - half", x=node, half=const(2.0**63)), _UINT64)
    large = formula("x >= half", x=node, half=const(2.0**63))
    bits = formula(
        "where(large, upper | bit, lower)", large=large, upper=upper, lower=lower, bit=const(LOWEST)
    )
    return as_unsigned(bits)
