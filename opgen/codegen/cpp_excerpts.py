"""The excerpts of a large program as C++, which a compiler gets through in linear time.

A short excerpt is an inline function. A long one runs as a series of steps of bounded length, each
compiled once and alone. On the CPU these also share one copy of each heavy function.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from opgen.codegen.cpp import PointwisePrinter
from opgen.codegen.printer import Statement, Text
from opgen.ir.node import Kind, Node, walk
from opgen.plan.excerpts import Excerpt, is_heavy, is_long
from opgen.plan.invocations import Invocation
from opgen.plan.launch import Variant
from opgen.plan.naming import CPP_RESERVED, Namer, cpp_spelling
from opgen.plan.program import Program, is_literal

_STEP_LENGTH = 4000  # in characters of code
_IDENTIFIER = re.compile(r"\b[A-Za-z_]\w*")


class CppExcerpt(NamedTuple):
    name: str
    parameters: list[str]
    steps: dict[str, list[str]]  # the lines of each. A short excerpt has one, with no name.
    outlined: list[str]  # the heavy functions that its steps call
    fields: dict[str, list[str]]  # by type: the values that pass into a step or out of one
    inputs: list[str]
    results: list[str]


class _ExcerptPrinter(PointwisePrinter):
    def __init__(self, program: Program, cuda: bool, name: str, excerpt: Excerpt) -> None:
        namer = Namer(CPP_RESERVED | {name, f"{name}_steps", "steps"}, cpp_spelling)
        super().__init__(program, cuda, program.kernel_names, namer)
        self._same = dict(excerpt.same)
        self.bound = {node: namer(wanted) for node, wanted in excerpt.inputs} | dict(excerpt.dtypes)
        self.results = {node: namer(wanted) for node, wanted in excerpt.results}
        self.outlined: set[str] = set()
        nodes = walk(self.results, lambda node: () if node in self.bound else self.operands(node))
        self.is_long = is_long([n for n in nodes if n not in self.bound and not is_literal(n)])

    def operands(self, node: Node) -> Sequence[Node]:
        return [self._same[node]] if node in self._same else super().operands(node)

    def tail(self, node: Node, function: str, argument: Text) -> Text:
        return self._outline(super().tail(node, function, argument))

    def operation(self, node: Node, operands: Sequence[Text]) -> Text:
        if node in self._same:
            return operands[0]
        text = super().operation(node, operands)
        return self._outline(text) if is_heavy(node) else text

    def _outline(self, call: Text) -> Text:
        if self.is_long and not self.cuda:
            self.outlined.add(call.code.partition("(")[0])
        return call


def _divided(statements: Sequence[Statement]) -> list[list[Statement]]:
    steps, room = list[list[Statement]](), 0
    for statement in statements:
        if room <= 0:
            steps.append([])
            room = _STEP_LENGTH
        steps[-1].append(statement)
        room -= len(statement.code)
    return steps


def _printed(name: str, printer: _ExcerptPrinter) -> CppExcerpt:
    type_of = printer.type_of
    inputs = {name: n for n, name in printer.bound.items() if n.kind is not Kind.DTYPE}
    results = {name: node for node, name in printer.results.items()}
    parameters = [f"{type_of(node)} {name}" for name, node in inputs.items()]
    parameters += [f"{type_of(node)}& {name}" for name, node in results.items()]
    statements = printer.statements(printer.results, printer.results)
    steps = _divided(statements) if printer.is_long else [statements]
    passing, earlier = inputs | results, dict[str, Node]()
    for step in steps:
        words = _IDENTIFIER.findall(" ".join(each.code for each in step))
        passing |= {word: earlier[word] for word in words if word in earlier}
        earlier |= {each.name: each.node for each in step}

    def line(each: Statement) -> str:
        declaration = "" if each.name in passing else f"const {type_of(each.node)} "
        return f"{declaration}{each.name} = {each.code};"

    fields: dict[str, list[str]] = {}
    for field, node in passing.items():
        fields.setdefault(type_of(node), []).append(field)
    lines = {printer.namer("step") if printer.is_long else "": [*map(line, each)] for each in steps}
    return CppExcerpt(
        name, parameters, lines, sorted(printer.outlined), fields, list(inputs), list(results)
    )


def excerpts_of(variant: Variant, program: Program, target: str) -> list[CppExcerpt]:
    """All the mathematics that a kernel of a large program calls."""
    passes = [*variant.body.passes, variant.body.per_row]
    passes += [each.prelude for each in variant.body.passes]
    calls = [call for each in filter(None, passes) for call in (*each.shared_calls, *each.calls)]
    wanted = {c.function: c.excerpt for c in calls if isinstance(c, Invocation) and c.excerpt}
    return [
        _printed(name, _ExcerptPrinter(program, target == "cuda", name, excerpt))
        for name, excerpt in wanted.items()
    ]
