"""Operands made ready for a comparison, or another step at which a last bit changes the result.

A kernel computes in one float type. NumPy rounds a number to the type of the array beside it, and
takes ints to float64. `cast` does both: a cast to float64 widens the whole kernel.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from opgen.ir import build, integers, meta
from opgen.ir.build import formula
from opgen.ir.meta import FALSE, TRUE, const
from opgen.ir.node import WEAK, Kind, Node, walk

FLOAT32_INTEGERS = 2**24  # float32 holds every int up to here
MIRRORED = {"less": "greater", "less_equal": "greater_equal"}
MIRRORED |= {second: first for first, second in MIRRORED.items()}
ROUNDS_NUMBERS = (*integers.COMPARISONS, "floor_divide", "remainder")
_FLOAT64 = meta.dtype("float64")
_VIEWS = (
    *("rearrange", "broadcast", "piece", "typed", "stop_gradient"),
    *("slice", "embed", "regroup", "gather", "shift", "cummax"),
)
# Each element of their results is an element of an operand, up to its sign.
_PICKS = (*_VIEWS, "concat", "select", "where", "minimum", "maximum", "clip", "abs", "negative")


def in_dtype(node: Node, dtype: str) -> Node:
    """Any number or array, as a real that is rounded to a float type."""
    real = build.convert(node, Kind.REAL)
    return real if real.host and dtype == "float64" else _rounded(real, meta.dtype(dtype))


def _origins(node: Node) -> list[Node]:
    """The values that the elements of a real are picked from."""

    def picked(each: Node) -> Sequence[Node]:
        if each.op == "result":
            return [each.args[0].args[each.param]]
        if each.op in _PICKS or (each.op == "reduce" and each.param != "sum"):
            return [] if each.host else [arg for arg in each.args if arg.kind is Kind.REAL]
        return []

    return [
        each
        for each in walk([node], picked)
        if not picked(each) and not build.needs_no_rounding(each)
    ]


def stored_dtype(node: Node) -> Node | None:
    """A type that holds a real array exactly, if it is read or cast, and not computed."""
    origins = _origins(node)
    if not origins or any(n.host or n.op not in ("input", "slot", "cast") for n in origins):
        return None
    return meta.promote(n.args[1] if n.op == "cast" else n.dtype for n in origins)


def _rounded(node: Node, dtype: Node) -> Node:
    done = node.op == "cast" and node.args[1] is dtype
    return node if done else build.cast(node, dtype)


def beside_stored(left: Node, right: Node) -> tuple[Node, Node]:
    """Two reals, of which a number is rounded to the type of a stored array beside it."""
    first, second = stored_dtype(left), stored_dtype(right)
    if first and right.host:
        return left, _rounded(right, first)
    if second and left.host:
        return _rounded(left, second), right
    if first and second and first is not second:  # a call may give a number for either
        common = meta.promote([first, second])
        return _rounded(left, common), _rounded(right, common)
    return left, right


def still_stored(before: Sequence[Node], after: Sequence[Node]) -> list[Node]:
    """The operands of a rebuilt step. Beside a rounded number, a computed array is rounded too.

    When an op is inlined, its input becomes a value that a plain call would have stored first.
    """
    found = list(after)
    for at in (0, 1):
        number, array = before[1 - at], after[at]
        rounded = number.host and number.op == "cast" and number.kind is Kind.REAL
        if not rounded or array.host or stored_dtype(before[at]) is not number.args[1]:
            continue
        if build.is_draw(array):
            found[1 - at] = after[1 - at].args[0] if after[1 - at].op == "cast" else after[1 - at]
        elif not stored_dtype(array) and not build.needs_no_rounding(after[1 - at]):
            found[at] = build.cast(array, meta.promote([array.dtype]))
    return found


def _small(node: Node) -> Node:
    """Whether float32 holds every value that an int array can have."""
    while node.op in _VIEWS:
        node = node.args[0]
    if node.op == "to_int" or node.kind is Kind.BOOL:
        return TRUE
    counted = node.args[0] if node.op == "reduce" and node.args[0].op == "to_int" else None
    if node.op == "index" or counted:
        count = meta.size((counted or node).shape, node.args[1])
        return formula("n <= most", n=count, most=const(FLOAT32_INTEGERS))
    dtype, found = node.args[1] if node.op in ("cast", "saturate") else node.dtype, FALSE
    for name in ("int8", "uint8", "int16", "uint16"):
        found = formula("a | b", a=found, b=meta.is_dtype(dtype, name))
    return found


def is_made_of_ints(node: Node) -> bool:
    """Whether a real is computed from int arrays, with no float array and no draw."""
    if node.host or node.dtype is not WEAK:
        return False
    parts = walk([node], lambda n: [a for a in n.args if n.kind is Kind.REAL and not a.host])
    read = [n.args[0] for n in parts if n.op == "to_real" and n.args[0].kind is Kind.INT]
    return bool(read) and not any(n.op == "uniform" for n in parts)


def widened(node: Node, unless: Node = FALSE) -> Node:
    """The same real, in a kernel that computes in float64 unless a host condition holds."""
    return node if node.host else build.cast(node, meta.host_select(unless, WEAK, _FLOAT64))


def is_widened(node: Node) -> bool:
    """Whether it is the conditional form of `widened`, which no formula can spell."""
    dtype = node.args[1] if node.op == "cast" else node
    return node.op == "cast" and dtype.op == "select" and dtype.args[1:] == (WEAK, _FLOAT64)


def int_with_real(op: str, whole: Node, real: Node) -> Node:
    """Compares an int array, on the left, with a real, as float64 would."""
    if not real.host:
        return build.apply(op, widened(build.convert(whole, Kind.REAL), _small(whole)), real)
    if real.op != "const" or float(np.float32(min(abs(real.param), 1e38))) != abs(real.param):
        # The nearest whole number on the right side of it decides the same.
        snap = {"less": "ceil(t)", "greater_equal": "ceil(t)"}.get(op, "floor(t)")
        real = formula(
            "where(t == floor(t), t, u)" if op in ("equal", "not_equal") else snap,
            t=real,
            u=const(0.5),
        )
    fits = formula("~(abs(t) >= most) | isinf(t)", t=real, most=const(FLOAT32_INTEGERS))
    return build.apply(op, widened(build.convert(whole, Kind.REAL), fits), real)
