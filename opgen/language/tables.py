"""A list that is indexed by a computed int, such as `[0.1, -0.5][i]`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from opgen.ir import build, integers, meta
from opgen.ir.build import FormulaError
from opgen.ir.meta import const
from opgen.ir.node import Kind, Node
from opgen.language import arithmetic, limits
from opgen.language.values import as_number


def item(entries: Sequence[Node], at: Node) -> Node:
    """A negative position counts from the end. One beyond the list gives NaN, 0 or False."""
    at = arithmetic.as_int(as_number(at))
    if at.kind is not Kind.INT:
        hint = "write cast(i, int64)" if at.kind is Kind.REAL else "write where(condition, a, b)"
        raise FormulaError("a list is indexed by ints", hint)
    if not entries:
        raise FormulaError("an empty list cannot be indexed")
    entries, at = list(map(as_number, entries)), integers.capped(at)
    kind = max(each.kind for each in entries)
    if any(each.op != "const" for each in entries):
        return _chosen(entries, at, kind)
    if len(entries) > limits.TABLE:
        hint = "make it an input, and index that"
        raise FormulaError(f"a constant table has at most {limits.TABLE} entries", hint)
    number = float if kind is Kind.REAL else int
    return build.convert(build.lookup(at, tuple(number(each.param) for each in entries)), kind)


def _chosen(entries: Sequence[Node], at: Node, kind: Kind) -> Node:
    if len(entries) > limits.PIECES:
        cause = f"an indexed list of more than {limits.PIECES} entries must hold only constants"
        raise FormulaError(cause, "make it an input, and index that")
    at = build.formula("where(i < 0, i + n, i)", i=at, n=const(len(entries)))
    found = {Kind.REAL: const(math.nan), Kind.INT: const(0), Kind.BOOL: meta.FALSE}[kind]
    for position in reversed(range(len(entries))):
        is_here = build.apply("equal", at, const(position))
        found = arithmetic.apply("where", is_here, entries[position], found)
    return found
