"""Sums as text, for messages and for the comments of an export."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opgen.ir.node import Node, ancestors
from opgen.tools.export import sums
from opgen.tools.export.sums import Atom, Product, Sum

_RELATIONS = {"positive": (">", "<="), "zero": ("==", "!=")}
_CALLS = {"least": "min", "most": "max"}


def _computed(node: Node) -> str:
    if node.op == "attr":
        return str(node.param[0])
    names = [each.param[0] for each in ancestors([node]) if each.op in ("attr", "input")]
    return f"{node.op}({', '.join(names)}, ...)"


def _grouped(value: Sum) -> str:
    return (
        describe(value)
        if sums.lone_atom(value) or not sums.split(value)[1]
        else f"({describe(value)})"
    )


def _relation(atom: Atom, holds: bool) -> str:
    left, right = map(describe, atom.operands)
    return f"{left} {_RELATIONS[atom.op][not holds]} {right}"


def _atom(atom: Atom) -> str:
    if not atom.args:
        return atom.source if isinstance(atom.source, str) else _computed(atom.source)
    if atom.op in _RELATIONS:
        return f"({_relation(atom, True)})"
    if atom.op == "floor_divide":
        return "({} / {})".format(*map(_grouped, atom.args))
    return f"{_CALLS.get(atom.op, atom.op)}({', '.join(map(describe, atom.args))})"


def _term(product: Product, factor: int) -> str:
    numbers = [str(abs(factor))] * (abs(factor) != 1 or not product)
    return f"{'-' if factor < 0 else '+'} {' * '.join([*numbers, *sorted(map(_atom, product))])}"


def describe(value: Sum) -> str:
    """A quotient is rounded down."""
    for holds, each in (True, value), (False, sums.subtracted(sums.constant(1), value)):
        if (atom := sums.lone_atom(each)) and atom.op in _RELATIONS:
            return _relation(atom, holds)
    if (atom := sums.lone_atom(value)) and atom.op == "floor_divide":
        return _atom(atom)[1:-1]
    terms = sorted(value, key=lambda term: (term[1] < 0, not term[0]))
    text = " ".join(_term(*term) for term in terms) or "0"
    return "-" + text[2:] if text[0] == "-" else text.removeprefix("+ ")


def narrowing_flags(value: Sum) -> list[str]:
    """What on the command line would take its variables out."""
    found = []
    for source in (atom.source for atom in sums.atoms_in([value]) if not atom.args):
        if isinstance(source, Node):
            names = [each.param[0] for each in ancestors([source]) if each.op == "attr"]
            found += [f"--attr {name}=VALUE" for name in names] or ["numbers in --shape"]
        elif source.isidentifier():
            found.append(f"a number for {source} in --shape")
    return [*dict.fromkeys(found)]


def refusal_text(parts: Sequence[Any]) -> str:
    """With names in place of a call's numbers."""
    values = ["..." if value is None else describe(value) for value, _ in parts[1::2]]
    return "".join(text + value for text, value in zip(parts[::2], [*values, ""]))
