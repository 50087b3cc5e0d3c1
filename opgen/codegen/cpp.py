"""A program's stages as C++ functions, for CUDA (scalars) or for the CPU (SIMD vectors)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from opgen.codegen.formula import host_comments
from opgen.codegen.printer import Binding, Printer, Text, call, number, operate
from opgen.codegen.signs import never_positive
from opgen.ir.node import Kind, Node
from opgen.ir.primitives import PRIMITIVES
from opgen.ir.structural import Role, role
from opgen.plan.invocations import TYPES, dtype_literal
from opgen.plan.naming import CPP_RESERVED, Namer, cpp_spelling, describe
from opgen.plan.program import Program, Stage, operands, unwrap

_CUDA_TYPES = TYPES | {Kind.BOOL: "bool"}


class CppFunction(NamedTuple):
    name: str
    comments: list[str]
    parameters: list[str]
    lines: list[str]


def _ternary(condition: Text, then: Text, otherwise: Text) -> Text:
    parts = condition.within(Binding.LOGICAL), then.within(Binding.LOGICAL), otherwise.code
    return Text("{} ? {} : {}".format(*parts), Binding.CONDITIONAL)


class _CppPrinter(Printer):
    def __init__(self, program: Program, cuda: bool) -> None:
        reserved = CPP_RESERVED | {stage.name for stage in program.stages}
        super().__init__(program.names, Namer(reserved, cpp_spelling))
        self.cuda, self.flags = cuda, dict[Node, str]()

    def operands(self, node: Node) -> Sequence[Node]:
        return operands(node)

    def _literal(self, node: Node) -> Text:
        value = node.param if node.op == "const" else 0
        if node.kind is Kind.DTYPE:
            return Text(dtype_literal(node.param))
        if node.kind is Kind.BOOL:
            return Text(str(value).lower()) if self.cuda else call("Bool", str(value).lower())
        if node.kind is Kind.INT:
            return call("Int", f"{value + 1} - 1" if value == -(2**63) else str(value))
        if math.isfinite(value):
            return call("Real", number(value))
        return call("Real", "NOT_A_NUMBER" if math.isnan(value) else "INF" if value > 0 else "-INF")

    def spell(self, node: Node, operands: Sequence[Text]) -> Text:
        if not operands:
            return self._literal(node)
        if node.op == "select":
            return _ternary(Text(self.flags[node.args[0]]), *operands)
        if self.cuda and node.op == "where":
            return _ternary(*operands)
        if self.cuda and node.op in ("to_real", "to_int", "to_bool"):
            return call(_CUDA_TYPES[node.kind], *operands)
        if not self.cuda and node.op == "exp" and never_positive(unwrap(node.args[0])):
            return call("exp_nonpositive", *operands)
        row = PRIMITIVES.get(node.op)
        symbol = row and (
            (self.cuda and row.cuda) or (row.operator if row.cpp is None else row.cpp)
        )
        if symbol:
            return operate(symbol, operands)
        return call("to_int" if node.op == "saturate" else node.op, *operands)


def _function(program: Program, stage: Stage, cuda: bool) -> CppFunction:
    printer = _CppPrinter(program, cuda)
    types = (_CUDA_TYPES if cuda else TYPES) | {Kind.DTYPE: "DType"}
    parameters = [f"{types[node.kind]} {printer.bind(node)}" for node in stage.values]
    printer.flags = {node: printer.namer(describe(node, program.names)) for node in stage.flags}
    parameters += [f"bool {name}" for name in printer.flags.values()]
    comments = _reductions(program, stage, printer.bound)
    comments += host_comments(printer.bound | printer.flags, program.names, program.examples)
    results = {node: printer.namer(describe(node, program.names)) for node in stage.results}
    parameters += [f"{types[node.kind]}& {name}" for node, name in results.items()]
    lines = []
    for each in printer.statements(stage.results, results):
        declaration = "" if each.node in results else f"const {types[each.node.kind]} "
        lines.append(f"{declaration}{each.name} = {each.code};")
    return CppFunction(stage.name, comments, parameters, lines)


def _reductions(program: Program, stage: Stage, bound: dict[Node, str]) -> list[str]:
    """Says what each reduction among its arguments reduces, where the name does not."""
    lines = []
    for node in stage.values:
        source = node
        while source.op == "rearrange":
            source = unwrap(source.args[0])
        if role(source) is Role.REDUCTION:
            how, name = source.param or "sum", describe(source.args[0], program.names)
            if bound[node] != f"{how}_{name}":
                lines.append(f"{bound[node]} = the {how} of {name}")
    return lines


def functions(program: Program, target: str) -> list[CppFunction]:
    found, said = [], set[str]()
    for stage in program.stages:
        function = _function(program, stage, target == "cuda")
        found.append(function._replace(comments=[c for c in function.comments if c not in said]))
        said.update(function.comments)
    return found
