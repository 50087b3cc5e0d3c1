"""Prints the twofold and scaled values of `plan/precision.py`, and converts to and from them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from opgen.codegen.printer import Printer, Text, operate
from opgen.ir.node import Kind, Node
from opgen.ir.structural import unwrap
from opgen.plan.naming import Namer
from opgen.plan.precision import Precision


class PrecisePrinter(Printer):
    """A subclass spells the operations, the calls and the conversions."""

    def __init__(self, names: Mapping[Node, str], namer: Namer, precision: Precision) -> None:
        super().__init__(names, namer)
        self.precision = precision

    def operation(self, node: Node, operands: Sequence[Text]) -> Text:
        """The node, of operands that have the forms that it takes."""
        raise NotImplementedError

    def tail(self, node: Node, function: str, argument: Text) -> Text:
        raise NotImplementedError

    def rounded(self, text: Text) -> Text:
        raise NotImplementedError

    def twofold(self, node: Node, text: Text, *rest: str) -> Text:
        """A float as a twofold value. A host value has its rest as a second word."""
        raise NotImplementedError

    def scaled(self, text: Text) -> Text:
        """A float as a scaled value, for a choice between it and one."""
        return text

    def plain_operands(self, node: Node) -> Sequence[Node]:
        return node.args

    def operands(self, node: Node) -> Sequence[Node]:
        call = self.precision.tails.get(node)
        return [call.argument] if call else self.plain_operands(node)

    def spell(self, node: Node, operands: Sequence[Text]) -> Text:
        precision = self.precision
        if unwrap(node) is not node:  # a broadcast leaves its value in the form that it has
            return self.operation(node, operands)
        texts = [self._converted(node, *each) for each in zip(self.operands(node), operands)]
        if call := precision.tails.get(node):
            text = self.tail(node, call.function, operate("-", texts) if call.negated else texts[0])
        else:
            text = self.operation(node, texts)
        is_last = node in precision.scaled and node not in precision.held
        return self.rounded(text) if is_last else text

    def _converted(self, user: Node, operand: Node, text: Text) -> Text:
        precision, operand = self.precision, unwrap(operand)
        if not precision.accepts(user, operand):
            text = self.rounded(text)
        elif user in precision.twofold and operand not in precision.twofold:
            rest = precision.rests.get(operand)
            return self.twofold(operand, text, *([self.bound[rest]] if rest else []))
        is_branch = user.op == "select" and operand.kind is Kind.REAL
        if is_branch and operand not in precision.passed.get(user, [operand]):
            return self.scaled(text)
        return text
