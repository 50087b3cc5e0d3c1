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
    if at.kind is Kind.REAL or (at.kind is Kind.BOOL and not at.host):
        hint = "write cast(i, int64)" if at.kind is Kind.REAL else "write where(condition, a, b)"
        raise FormulaError("a list is indexed by ints", hint)
    if not entries:
        raise FormulaError("an empty list cannot be indexed")
    at = at if _is_masked(at) else integers.capped(build.convert(at, Kind.INT))
    entries = list(map(as_number, entries))
    return _item(entries, at, max(each.kind for each in entries))


def _item(entries: Sequence[Node], at: Node, kind: Kind) -> Node:
    if branches := _branches(entries):
        return build.select(branches[0], *(_item(each, at, kind) for each in branches[1:]))
    if any(each.op != "const" for each in entries):
        return _chosen(entries, at, kind)
    if len(entries) > limits.TABLE:
        hint = "make it an input, and index that"
        raise FormulaError(f"a constant table has at most {limits.TABLE} entries", hint)
    number = float if kind is Kind.REAL else int
    return build.convert(build.lookup(at, tuple(number(each.param) for each in entries)), kind)


def _branches(entries: Sequence[Node]) -> tuple[Node, list[Node], list[Node]] | None:
    """An `if` between two lists has become an `if` for each entry. This gives the lists back."""
    computed = [each for each in entries if each.op != "const"]
    if not computed or any(each.op != "select" or not each.host for each in computed):
        return None
    condition = computed[0].args[0]
    then, otherwise = ([n if n.op == "const" else n.args[at] for n in entries] for at in (1, 2))
    is_one_choice = all(each.args[0] is condition for each in computed)
    is_whole = meta.ABSENT not in (*then, *otherwise)
    return (condition, then, otherwise) if is_one_choice and is_whole else None


def _is_masked(at: Node) -> bool:
    """Whether it is too small for a uint64 to be taken for a negative position."""
    at = at.args[0] if at.op == "typed" else at
    return at.op == "bitwise_and" and any(n.op == "const" and n.param >= 0 for n in at.args)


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
