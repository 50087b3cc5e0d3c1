"""The executor's steps for an exported plan: its guards, its cost, and all that its words hold."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from opgen.ir.evaluate import Evaluator, is_arithmetic
from opgen.ir.integers import HIGHEST, LOWEST
from opgen.ir.node import Kind, Node, walk
from opgen.plan.call import Call
from opgen.plan.host import StepList
from opgen.tools.export import sums
from opgen.tools.export.evaluation import is_unknown, variable_of
from opgen.tools.export.flags import ExportError
from opgen.tools.export.sums import Atom, Product, Sum
from opgen.tools.export.wording import narrowing_flags

_INSTRUCTIONS = {
    "floor_divide": "int_floor_divide",
    "least": "int_minimum",
    "most": "int_maximum",
    "bitwise_and": "int_bitwise_and",
    "bitwise_or": "int_bitwise_or",
    "choose": "where",
    "bit_length": "bit_length",
    "positive": "int_greater",
    "zero": "int_equal",
    "fits": "int_equal",
    "power_of_two": "int_left_shift",
}


class ExportedSteps(StepList):
    """An argument is a seed's or an attribute's node, or the name of a variable."""

    def __init__(self, first: int, arguments: Sequence[Node | str], evaluate: Evaluator) -> None:
        super().__init__(first, arguments)
        self._evaluate, self.values = evaluate, {}
        self._of_atoms: dict[Atom, int] = {}

    def guard(self, condition: Sum) -> None:
        opposite = sums.subtracted(sums.constant(1), condition)
        holds = not sums.lone_atom(opposite)
        self._step("guard", self.of_sum(condition if holds else opposite), int(holds))

    def add_kernel_argument(self, node: Node, call: Call, real: str) -> None:
        if node.kind is Kind.SEED and node in self._slots:
            self.values[node] = self._slots[node]
        elif not is_unknown(call.value(node)):
            self.values[node] = self._step("constant", call.word(node, real))
        elif node.kind is Kind.REAL and real == "float32":
            self.values[node] = self._step("narrow", self.of_node(node))
        else:
            self.values[node] = self.of_node(node)

    def of_sum(self, value: Sum) -> int:
        def size(term: tuple[Product, int]) -> int:
            return -term[1] if term[0] else 0

        number, rest = sums.split(value)
        total = None
        for factor, terms in groupby(sorted(rest, key=size), key=lambda term: term[1]):
            part = self._folded("size_add", [self._product(product) for product, _ in terms])
            name = "size_subtract" if factor < 0 and total is not None else "size_add"
            scale = factor if name == "size_add" else -factor
            part = part if scale == 1 else self._step("size_multiply", part, self._number(scale))
            total = part if total is None else self._step(name, total, part)
        if total is None:
            return self._number(number)
        return self._step("size_add", total, self._number(number)) if number else total

    def _number(self, value: int) -> int:
        if LOWEST <= value <= HIGHEST:
            return self._constant(value)
        return self._step("size_add", *[self._constant(HIGHEST)] * 2)  # which refuses the call

    def _folded(self, name: str, slots: Sequence[int]) -> int:
        return functools.reduce(functools.partial(self._step, name), slots)

    def _product(self, product: Product) -> int:
        return self._folded("size_multiply", [*map(self._atom, product)])

    def _atom(self, atom: Atom) -> int:
        if atom not in self._of_atoms:
            if isinstance(atom.source, Node):
                slot = self.of_node(atom.source)
            elif not atom.args:
                slot = self._slots[atom.source]
            else:
                slot = self._step(_INSTRUCTIONS[atom.op], *map(self.of_sum, atom.operands))
            self._of_atoms[atom] = slot
        return self._of_atoms[atom]

    def _value(self, node: Node) -> Any:
        return self._evaluate(node)

    def _operands(self, node: Node) -> Sequence[Node]:
        if node in self._slots or not is_unknown(self._value(node)):
            return ()
        if node.op == "select":
            return (self._evaluate.taken(node),)
        return node.args if is_arithmetic(node) else ()

    def of_node(self, root: Node) -> int:
        for node in walk([root], self._operands):
            if node in self._slots or not is_unknown(value := self._value(node)):
                continue
            if node.op == "select":
                slot: int | None = self._slot(*self._operands(node))
            else:
                slot = (
                    self._compute(node, node.args)
                    if is_arithmetic(node)
                    else self.of_sum(value.value)
                )
            if slot is None:
                advice = " and ".join(narrowing_flags(sums.of(variable_of(node))))
                raise ExportError(
                    f"a library cannot do the `{node.op}` of a number. Give {advice}."
                )
            self._slots[node] = slot
        return self._slot(root)
