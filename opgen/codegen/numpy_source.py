"""A program as one NumPy function, which takes the program's leaves and the compute type."""

from __future__ import annotations

import keyword
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opgen.codegen.formula import host_comments
from opgen.codegen.precise import PrecisePrinter
from opgen.codegen.printer import Binding, Text, call, conditional, number, operate
from opgen.ir import numpy_math
from opgen.ir.node import Kind, Node, walk
from opgen.ir.primitives import PRIMITIVES
from opgen.ir.structural import Role, structure, unwrap
from opgen.plan.naming import Namer
from opgen.plan.program import Program, is_literal

_Guard = frozenset[tuple[Node, bool]]
_CONVERSIONS = {"to_real": "real", "to_int": "np.int64", "to_bool": "np.bool_"}
_TAILS = {"exp": "np.exp", "expm1": "np.expm1", "erfc": "nm.precise_erfc"}
_RESERVED = (*keyword.kwlist, "__debug__", "np", "nm", "real")


class NumpyFunction(NamedTuple):
    name: str
    comments: list[str]
    parameters: list[str]
    lines: list[str]


def _literal(node: Node) -> Text:
    if node.op != "const":
        return Text("0")
    if node.kind is Kind.BOOL:
        return Text(f"np.{node.param}_")
    if node.kind is not Kind.REAL:
        return Text(ascii(node.param), Binding.PREFIX)
    return number(node.param) if math.isfinite(node.param) else _number(node.param)


def _number(value: float) -> Text:
    """With the point that tells a float from an int."""
    return Text(repr(value).replace("inf", "np.inf").replace("nan", "np.nan"), Binding.PREFIX)


def _qualified(function: Callable[..., Any]) -> str:
    own = getattr(function, "__module__", None) == numpy_math.__name__
    return f"{'nm' if own else 'np'}.{function.__name__}"


class _NumpyPrinter(PrecisePrinter):
    """A value that is twofold or scaled has the next wider float type."""

    def operands(self, node: Node) -> Sequence[Node]:
        """A tail's argument is followed by the shapes of the broadcasts that the call takes in."""
        if node not in self.precision.tails:
            return node.args
        argument = self.precision.tails[node].argument
        inside = walk([node], lambda each: () if each is argument or each.host else each.args)
        return [argument, *dict.fromkeys(n.args[1] for n in inside if unwrap(n) is not n)]

    def spell(self, node: Node, operands: Sequence[Text]) -> Text:
        if node in self.precision.tails and len(operands) > 1:
            return call("nm.spread", super().spell(node, operands[:1]), *operands[1:])
        return super().spell(node, operands)

    def tail(self, node: Node, function: str, argument: Text) -> Text:
        if self.precision.tails[node].argument not in self.precision.twofold:
            argument = call("nm.wide", argument)
        return call(_TAILS.get(function, f"nm.{function}"), argument)

    def rounded(self, text: Text) -> Text:
        return call("real", text)

    def twofold(self, node: Node, text: Text, *rest: str) -> Text:
        return text if is_literal(node) else call("nm.wide", text, *rest)

    def operation(self, node: Node, operands: Sequence[Text]) -> Text:
        if not operands:
            return _literal(node)
        # A Python number takes the type of an array beside it. With none there, it needs `real`.
        reals = [arg for arg in node.args if arg.kind is Kind.REAL]
        if node.op not in PRIMITIVES or all(map(is_literal, reals)):
            operands = [
                call("real", text) if arg.kind is Kind.REAL and is_literal(arg) else text
                for arg, text in zip(node.args, operands)
            ]
        if row := PRIMITIVES.get(node.op):
            name = _qualified(row.evaluate)
            if row.operator and name.startswith("np."):
                return operate(row.operator, operands)
            return call(name, *operands)
        if op := structure(node):
            spelling = op.numpy()
            keywords = [f"{key}={value!r}" for key, value in spelling.keywords.items()]
            if op.role is Role.SOURCE and node.kind is Kind.REAL:
                keywords.append("real=real")
            return call(_qualified(spelling.func), *operands, *keywords)
        if node.op == "select":
            return conditional(*operands)
        if node.op == "lookup":
            entries = ", ".join(_number(each).code for each in node.param)
            return call("nm.lookup", *operands, f"[{entries}]", "real")
        if node.op == "from_bits":
            return call("nm.from_bits", *operands, "real")
        return call(_CONVERSIONS.get(node.op, f"nm.{node.op}"), *operands)


def _guards(program: Program) -> dict[Node, _Guard]:
    """For each node, the outcomes of selects that all its uses lie behind."""
    guards: dict[Node, _Guard] = {}

    def need(node: Node, guard: _Guard) -> None:
        guards[node] = guards.get(node, guard) & guard

    for node in program.outputs:
        need(node, frozenset())
    for node in reversed(program.nodes):
        guard = guards[node]
        if node.op == "select" and len(guard) < 8:
            need(node.args[1], guard | {(node.args[0], True)})
            need(node.args[2], guard | {(node.args[0], False)})
        else:
            for arg in node.args:
                need(arg, guard)
    return guards


def function(program: Program, name: str) -> NumpyFunction:
    printer = _NumpyPrinter(program.names, Namer(_RESERVED), program.stage.precision)
    parameters = [*map(printer.bind, program.leaves), "real"]
    comments = host_comments(printer.bound, program.names, program.examples)
    roots = [node for node in program.outputs if not is_literal(node)]
    named = {
        node: printer.namer(output.name)
        for output, node in zip(program.graph.outputs, program.outputs)
        if not node.host and node.op != "input"
    }
    users = Counter(arg for node in program.nodes for arg in node.args)
    for node in program.nodes:  # an argument that is only read in one form keeps its name
        source = node.args[0] if node.op in ("broadcast", "rearrange") else node
        if (
            source is not node
            and source.op == "input"
            and users[source] == 1
            and source not in roots
        ):
            named.setdefault(node, printer.bound[source])
    statements = printer.statements(roots, named)
    guards, lines, heading = _guards(program), [], ""
    for each in statements:
        tests = sorted(
            ("" if holds else "not ") + printer.bound[flag] for flag, holds in guards[each.node]
        )
        if tests and heading != (test := " and ".join(tests)):
            lines.append(f"if {test}:")
        heading = " and ".join(tests)
        lines.append(f"{'    ' if tests else ''}{each.name} = {each.code}")
    results = [printer.bound.get(node) or _literal(node).code for node in program.outputs]
    lines.append(f"return [{', '.join(results)}]")
    return NumpyFunction(name, comments, parameters, lines)
