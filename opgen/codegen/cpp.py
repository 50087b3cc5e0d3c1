"""A program as one C++ function, for CUDA (scalars) or for the CPU (SIMD vectors)."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from opgen.codegen.formula import AxisComments, host_comments
from opgen.codegen.precise import PrecisePrinter
from opgen.codegen.printer import Binding, Text, call, number, operate
from opgen.ir.node import Kind, Node
from opgen.ir.primitives import PRIMITIVES
from opgen.ir.signs import never_positive
from opgen.ir.structural import unwrap
from opgen.plan.invocations import TYPES, dtype_literal
from opgen.plan.naming import CPP_RESERVED, Namer, cpp_spelling, describe
from opgen.plan.program import CutPoint, Program, is_literal, is_pointwise, operands

_TABLE_WIDTH = 92
_CUDA_TYPES = TYPES | {Kind.BOOL: "bool"}
# The others have their op's name. CUDA has a `max` and a `min`, which a hook would hide.
_HOOKS = {"sum_to": "sum", "max": "amax", "min": "amin", "piece": "split"}
# A compiler may assume that signed arithmetic never overflows, but ints here wrap.
_WRAPPING = {
    "add": "0ull + {} + {}",
    "subtract": "0ull + {} - {}",
    "multiply": "1ull * {} * {}",
    "negative": "0ull - {}",
}


class Line(NamedTuple):
    code: str
    comment: str = ""


class CppFunction(NamedTuple):
    name: str
    has_cuts: bool
    comments: list[str]
    parameters: list[str]
    lines: list[Line]


def _int(value: float) -> str:
    return f"{value + 1} - 1" if value == -(2**63) else str(value)


def _real(value: float) -> str:
    if math.isfinite(value):
        return number(value).code
    return "NOT_A_NUMBER" if math.isnan(value) else "INF" if value > 0 else "-INF"


def _has_rest(value: float) -> bool:
    """Whether float32 rounds it, and has room for what that loses."""
    return 1e-30 < abs(value) < 1e38 and not (math.frexp(value)[0] * 2**24).is_integer()


def _literal(kind: Kind, value: Any, cuda: bool) -> Text:
    if kind is Kind.DTYPE:
        return Text(dtype_literal(value))
    if kind is Kind.BOOL:
        word = "true" if value else "false"
        return Text(word) if cuda else call("Bool", word)
    if kind is Kind.INT:
        return call("Int", _int(value))
    return call("Real", _real(value))


def _table(entries: Sequence[float]) -> str:
    """A function that gives the entries, so that they are constants of the code that reads them."""
    is_real = isinstance(entries[0], float)
    text = ", ".join(map(_real if is_real else _int, entries))
    if len(text) > _TABLE_WIDTH // 2:
        text = "\n" + textwrap.indent(
            textwrap.fill(text, _TABLE_WIDTH, break_on_hyphens=False), " " * 6
        )
    return (
        f"[] {{ return Table<{'double' if is_real else 'long long'}, {len(entries)}>{{{text}}}; }}"
    )


def _expression(op: str, kind: Kind, param: Any, operands: Sequence[Text], cuda: bool) -> Text:
    if not operands:
        return _literal(kind, param if op == "const" or kind is Kind.DTYPE else 0, cuda)
    if op == "select":
        flag, then, otherwise = operands
        parts = flag.within(Binding.LOGICAL), then.within(Binding.LOGICAL), otherwise.code
        return Text("{} ? {} : {}".format(*parts), Binding.CONDITIONAL)
    if cuda and op in ("to_real", "to_int", "to_bool"):
        return call(_CUDA_TYPES[kind], *operands)
    if cuda and kind is Kind.INT and op in _WRAPPING:
        return call("Int", _WRAPPING[op].format(*(o.within(Binding.POWER) for o in operands)))
    if op == "lookup":
        return call(f"lookup<{TYPES[kind]}>", *operands, _table(param))
    if op == "from_bits" and cuda:
        return call("from_bits<Real>", *operands)
    row = PRIMITIVES.get(op)
    symbol = row and ((cuda and row.cuda) or (row.operator if row.cpp is None else row.cpp))
    if symbol:
        return operate(symbol, operands)
    return call("to_int" if op == "saturate" else op, *operands)


def expression(op: str, kind: Kind, param: Any, operands: Sequence[str], target: str) -> str:
    """A pointwise node or a "const". `operands` spell all the node's arguments.

    A division is always `/`: which ones are calls depends on the program, see `cuda_divisions`.
    """
    texts = [
        Text(each, Binding.ATOM if _is_atom(each) else Binding.CONDITIONAL) for each in operands
    ]
    return _expression(op, kind, param, texts, target == "cuda").code


def _is_atom(code: str) -> bool:
    """Whether it has no operator outside its brackets."""
    depth = 0
    for char in code:
        depth += (char in "([") - (char in ")]")
        if not depth and not (char.isalnum() or char in "_.)]"):
            return False
    return True


@lru_cache(maxsize=2)  # Each excerpt of a large program asks.
def cuda_divisions(program: Program) -> dict[Node, str]:
    """The function for each division of elements whose divisor is the same for many of them."""
    summed: set[Node] = set()  # reals that depend on a sum, whichever branches are taken
    found = {}
    for node in program.nodes:
        args = operands(node)
        if node.op in ("select", "where", "concat"):
            inherits = summed.issuperset(args[node.op == "where" :])
        else:
            inherits = not summed.isdisjoint(args)
        if node.kind is Kind.REAL and (inherits or (node.op, node.param) == ("reduce", "sum")):
            summed.add(node)
        if node.op == "divide" and node not in program.row_level:
            numerator, divisor = args
            if divisor.host and not is_literal(divisor) and not numerator.host:
                found[node] = "divide"
            elif divisor in summed and divisor in program.row_level:
                found[node] = "divide_by_total"
    return found


def types_of(cuda: bool) -> dict[Kind, str]:
    return (_CUDA_TYPES if cuda else TYPES) | {Kind.DTYPE: "DType"}


class PointwisePrinter(PrecisePrinter):
    def __init__(
        self, program: Program, cuda: bool, names: Mapping[Node, str], namer: Namer
    ) -> None:
        super().__init__(names, namer, program.stage.precision)
        self.cuda, self.flags = cuda, dict[Node, str]()
        self._divisions = cuda_divisions(program) if cuda else {}
        self._marks = {} if cuda else dict.fromkeys(program.loose, "<LOOSE>")

    def plain_operands(self, node: Node) -> Sequence[Node]:
        return operands(node)

    def type_of(self, node: Node) -> str:
        if node in self.precision.twofold:
            return "Twofold<Real>"
        return "Scaled<Real>" if node in self.precision.held else types_of(self.cuda)[node.kind]

    def rounded(self, text: Text) -> Text:
        return call("Real", text)

    def scaled(self, text: Text) -> Text:
        return call("Scaled<Real>", text)

    def twofold(self, node: Node, text: Text, *rest: str) -> Text:
        if node.op == "const" and _has_rest(node.param):
            return call("literal<Real>", _real(node.param))
        return call("twofold", text, *rest)

    def tail(self, node: Node, function: str, argument: Text) -> Text:
        return call(f"scaled_{function}{self._marks.get(node, '')}", argument)

    def operation(self, node: Node, operands: Sequence[Text]) -> Text:
        if node in self._divisions:
            return call(self._divisions[node], *operands)
        if node in self.precision.twofold and node.op in ("maximum", "minimum"):
            return call(f"twofold_{node.op}", *operands)
        if not self.cuda and node.op == "exp" and never_positive(unwrap(node.args[0])):
            return call("exp_nonpositive" + self._marks.get(node, ""), *operands)
        if node in self._marks:
            return call(node.op + self._marks[node], *operands)
        flag = [Text(self.flags[node.args[0]])] if node.op == "select" else []
        return _expression(node.op, node.kind, node.param, [*flag, *operands], self.cuda)


class _CppPrinter(PointwisePrinter):
    def __init__(self, program: Program, cuda: bool) -> None:
        self._cuts, self._row_level = program.stage.cuts, program.row_level
        # Only the hooks in use are reserved, so that a dropout's `keep` keeps its name.
        hooks = {"Pass", "pass", "output", *map(self._hook, self._cuts.values())}
        reserved = CPP_RESERVED | {program.prefix} | (hooks if self._cuts else set())
        super().__init__(program, cuda, program.names, Namer(reserved, cpp_spelling))
        # What is only reduced or joined is written in its hook, unless the author has named it.
        authored = {*map(unwrap, program.graph.names), *program.stage.results}
        self._inlined = program.stage.exits.keys() - self._cuts.keys() - authored

    def operands(self, node: Node) -> Sequence[Node]:
        return super().operands(self._cuts[node].work if node in self._cuts else node)

    def is_named(self, node: Node) -> bool:
        return node in self.names and node not in self._inlined

    def spell(self, node: Node, operands: Sequence[Text]) -> Text:
        if node not in self._cuts:
            return super().spell(node, operands)
        cut = self._cuts[node]
        taken = [super().spell(node, operands)] if is_pointwise(node) else operands
        return call(f"{self._hook(cut)}<{cut.number}>", "pass", *taken)

    def _hook(self, cut: CutPoint) -> str:
        if is_pointwise(cut.work):
            return "per_row" if cut.work in self._row_level else "keep"
        name: str = cut.work.param if cut.work.op == "reduce" else cut.work.op
        return _HOOKS.get(name, name)


def _function(program: Program, cuda: bool) -> CppFunction:
    stage, printer = program.stage, _CppPrinter(program, cuda)
    types = types_of(cuda)
    parameters = ["Pass pass"] if stage.cuts else []
    parameters += [f"{types[node.kind]} {printer.bind(node)}" for node in stage.values]
    printer.flags = {node: printer.namer(describe(node, program.names)) for node in stage.flags}
    parameters += [f"bool {name}" for name in printer.flags.values()]
    comments = host_comments(printer.bound | printer.flags, program.names, program.examples)
    results = {
        node: printer.namer(describe(node, program.names))
        for node in stage.results
        if node not in printer.bound
    }
    if stage.cuts:
        shown = {*stage.cuts, *results}
        roots = [node for node in stage.body if node in shown or printer.is_named(node)]
    else:
        roots = stage.results
        parameters += [f"{types[node.kind]}& {name}" for node, name in results.items()]
    along = AxisComments(program.names, [*program.graph.inputs, *stage.values])
    lines = []
    for name, node, code in printer.statements(roots, results):
        declaration = f"const {printer.type_of(node)} " if stage.cuts or node not in results else ""
        comment = along(stage.cuts[node].work) if node in stage.cuts else ""
        lines.append(Line(f"{declaration}{name} = {code};", comment))
    if stage.cuts:
        for at, node in enumerate(stage.results, len(stage.cuts) + 1):
            lines.append(Line(f"output<{at}>(pass, {printer.bound[node]});"))
    return CppFunction(stage.name, bool(stage.cuts), comments, parameters, lines)


def functions(program: Program, target: str) -> list[CppFunction]:
    """The program's function, unless it only copies its inputs."""
    return [_function(program, target == "cuda")] if program.stage.body else []
