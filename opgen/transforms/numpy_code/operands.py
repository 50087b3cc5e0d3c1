"""The operands of a traced NumPy call: the type that NumPy gives its result, and its ints' bits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from opgen.ir import build, dtypes, integers, meta
from opgen.ir.meta import ABSENT, const
from opgen.ir.node import Kind, Node
from opgen.ir.primitives import ALIASES, PRIMITIVES
from opgen.transforms.numpy_code import intervals
from opgen.transforms.numpy_code.intervals import Interval

_NUMPY_NAME = {name: alias for alias, name in ALIASES.items() if alias.startswith("arc")}
ROUNDINGS = ("floor", "ceil", "trunc", "rint")
INT64 = intervals.of_dtype("int64")


class Typed(NamedTuple):
    """An operand, with what NumPy sees of it."""

    node: Node
    dtype: str | None  # NumPy's; None for a Python number
    range: Interval | None  # of an int or a bool


def is_huge(value: object) -> bool:
    """Whether it is a Python int that no node holds. `NumpyTypes.call` takes those as they are."""
    return type(value) is int and not INT64.low <= value <= INT64.high


def result_type(name: str, operands: Sequence[Typed]) -> str | None:
    """As NumPy finds it. None where NumPy raises."""

    def sample(operand: Typed) -> Any:
        node, dtype, found = operand
        if dtype:
            return dtype
        if found and node.kind is not Kind.BOOL:
            return found.low if found.low == found.high else 1
        return None if node is ABSENT else True if found else 1.0

    return _type_of_call(name, *map(sample, operands))


@lru_cache(1024, typed=True)
def _type_of_call(name: str, *arguments: str | float | None) -> str | None:
    """An array among the arguments is given by its dtype."""
    samples: list[Any] = [
        np.ones(1, dtypes.to_numpy(a)) if isinstance(a, str) else a for a in arguments
    ]
    function: Any = getattr(np, _NUMPY_NAME.get(name, name), np.exp)  # SciPy's are typed like exp
    if name == "clip":  # NumPy takes bfloat16 to float32 here, though no value needs it
        samples = [0 if type(each) is int else each for each in samples if each is not None]
    try:
        with np.errstate(all="ignore"):
            if name == "clip":
                return dtypes.name_of(np.result_type(*samples))
            if function is np.exp:
                return dtypes.name_of(np.exp(sum(samples)).dtype)
            result = function(samples) if name.startswith("concat") else function(*samples)
    except (TypeError, ValueError, OverflowError):
        return None
    return dtypes.name_of(result.dtype)


def as_bits(operand: Typed) -> Node:
    """An operand of a step on ints. One that never reaches 2 ** 63 needs no unsigned arithmetic."""
    node, _, found = operand
    if found is None or node.kind is Kind.BOOL:
        return node
    if node.kind is Kind.REAL:  # a Python int, beyond int64
        value = min(max(found.low, INT64.low), 2**64 - 1)
        return const(value) if value < 0 else integers.as_unsigned(const(integers.wrapped(value)))
    if operand.dtype == "uint64" and found.within(INT64):
        return build.typed(node, meta.dtype("int64"))
    return node


def int_power(base: Node, exponent: Typed) -> Node:
    assert exponent.range
    low, high = exponent.range
    is_number = low == high and exponent.node.host
    return integers.power(base, low if is_number else exponent.node, high.bit_length())


def compare_ints(op: str, left: Typed, right: Typed) -> Node:
    assert left.range and right.range
    every = Interval(INT64.low, 2**64 - 1)
    if not (left.range.within(every) and right.range.within(every)):  # a huge number decides alone
        outcome = const(bool(PRIMITIVES[op].evaluate(left.range.low > right.range.low, 0.5)))
        return build.broadcast(outcome, meta.broadcast_shapes([left.node.shape, right.node.shape]))
    return integers.compare(op, as_bits(left), as_bits(right))


def on_ints(
    op: str,
    make: Callable[[Sequence[Node]], Node],
    nodes: list[Node],
    operands: Sequence[Typed],
) -> Node:
    """The result, before it wraps to its type."""
    if op == "pow":
        return int_power(nodes[0], operands[1])
    if op in ROUNDINGS:
        return nodes[0]
    if op == "reciprocal":  # the truncated quotient; NumPy leaves that of 0 undefined
        unit = integers.compare("equal", integers.magnitude("abs", nodes[0]), const(1))
        return build.formula("where(unit, n, 0)", unit=unit, n=nodes[0])
    if op == "multiply":
        return build.apply(op, *nodes)
    if op == "clip":
        result = nodes[0]
        for how, bound in zip(("maximum", "minimum"), nodes[1:]):
            result = result if bound is ABSENT else integers.extreme(how, result, bound)
        return result
    return make(nodes)
