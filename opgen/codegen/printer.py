"""Prints nodes as statements, with a temporary only where a value is named or shared.

A subclass spells literals and operations for one language.
"""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from opgen.ir.node import Node, walk
from opgen.plan.naming import Namer, describe

_WIDTH = 76  # of an expression, before its longest part gets a statement of its own


class Binding(enum.IntEnum):
    """How tightly an expression holds together."""

    CONDITIONAL = 0
    LOGICAL = 1  # Python and C disagree on `&` against `<`, so neither goes bare in the other
    SUM = 2
    PRODUCT = 3
    PREFIX = 4
    POWER = 5
    ATOM = 6


class Text(NamedTuple):
    code: str
    binding: Binding = Binding.ATOM

    def within(self, binding: int) -> str:
        return self.code if self.binding >= binding else f"({self.code})"


_BINDINGS = dict.fromkeys("+-", Binding.SUM) | dict.fromkeys(("*", "/", "//", "%"), Binding.PRODUCT)


def operate(symbol: str, operands: Sequence[Text]) -> Text:
    if len(operands) == 1:
        return Text(symbol + operands[0].within(Binding.POWER), Binding.PREFIX)
    left, right = operands
    if symbol == "**":
        return Text(f"{left.within(Binding.ATOM)} ** {right.within(Binding.PREFIX)}", Binding.POWER)
    binding = _BINDINGS.get(symbol, Binding.LOGICAL)
    floor = Binding.PREFIX if symbol[0] in "&|" else max(binding, Binding.SUM)
    return Text(f"{left.within(floor)} {symbol} {right.within(max(floor, binding + 1))}", binding)


def call(function: str, *operands: Text | str) -> Text:
    return Text(f"{function}({', '.join(o if isinstance(o, str) else o.code for o in operands)})")


def number(value: float) -> Text:
    code = (
        repr(value).removesuffix(".0")
        if 0 < abs(value) < 1e6 or repr(value) == "0.0"
        else repr(value)
    )
    return Text(code, Binding.PREFIX if code[0] == "-" else Binding.ATOM)


def conditional(condition: Text, then: Text, otherwise: Text) -> Text:
    """Python's."""
    parts = then.within(Binding.LOGICAL), condition.within(Binding.LOGICAL), otherwise.code
    return Text("{} if {} else {}".format(*parts), Binding.CONDITIONAL)


class Statement(NamedTuple):
    name: str
    node: Node
    code: str


class Printer:
    def __init__(self, names: Mapping[Node, str], namer: Namer) -> None:
        self.names, self.namer = names, namer
        self.bound: dict[Node, str] = {}  # values that already have a variable

    def spell(self, node: Node, operands: Sequence[Text]) -> Text:
        raise NotImplementedError

    def operands(self, node: Node) -> Sequence[Node]:
        return node.args

    def is_named(self, node: Node) -> bool:
        return node in self.names

    def bind(self, node: Node) -> str:
        if node not in self.bound:
            self.bound[node] = self.namer(describe(node, self.names))
        return self.bound[node]

    def statements(self, roots: Iterable[Node], targets: Mapping[Node, str]) -> list[Statement]:
        """Statements that leave each root in a variable: that of `targets`, where it names one."""
        roots = dict.fromkeys(roots)
        order = walk(roots, lambda node: () if node in self.bound else self.operands(node))
        order = [node for node in order if node not in self.bound]
        uses = Counter(operand for node in order for operand in self.operands(node))
        texts = {node: Text(name) for node, name in self.bound.items()}
        found: list[Statement] = []

        def assign(node: Node) -> None:
            self.bound[node] = targets[node] if node in targets else self.bind(node)
            found.append(Statement(self.bound[node], node, texts[node].code))
            texts[node] = Text(self.bound[node])

        for node in order:
            operands = self.operands(node)
            inline = [each for each in operands if each not in self.bound and self.operands(each)]
            while True:
                texts[node] = self.spell(node, [texts[each] for each in operands])
                if len(texts[node].code) <= _WIDTH or not inline:
                    break
                longest = max(inline, key=lambda each: len(texts[each].code))
                inline = [each for each in inline if each is not longest]
                assign(longest)
            if node in roots or (operands and (uses[node] > 1 or self.is_named(node))):
                assign(node)
        return found
