"""Builds the nodes that a formula's expressions mean."""

from __future__ import annotations

import ast
import math
import sys

from opgen.ir import build, dtypes, meta
from opgen.ir.build import FormulaError
from opgen.ir.meta import ABSENT, FALSE, TRUE, const
from opgen.ir.node import Kind, Node
from opgen.ir.patterns import OPERATORS
from opgen.language import calls, functions, subscripts, tables
from opgen.language.arithmetic import apply
from opgen.language.scope import Scope
from opgen.language.source import error
from opgen.language.spelling import meant, suggest, suggest_function
from opgen.language.syntax import Formula
from opgen.language.values import Value, as_number, axes_value

USE_WHERE = "use where(condition, a, b) to choose by element"


def negated(condition: Node) -> Node:
    return build.apply("logical_not", condition)


def arithmetic(op: str, *args: Node) -> Node:
    return apply(op, *map(as_number, args))


def select_value(condition: Node, then: Value, otherwise: Value) -> Value:
    if isinstance(then, Node) and isinstance(otherwise, Node):
        return build.select(condition, then, otherwise)
    if isinstance(then, tuple) and isinstance(otherwise, tuple) and len(then) == len(otherwise):
        return tuple(build.select(condition, a, b) for a, b in zip(then, otherwise))
    return build.select(condition, axes_value(then), axes_value(otherwise))


class Expressions:
    """Visits operands from left to right and on every branch, which numbers the draws."""

    def __init__(self, formula: Formula, scope: Scope) -> None:
        self._formula, self._scope = formula, scope
        self._error = formula.error
        self.seen: dict[ast.expr, Value] = {}

    def condition(self, tree: ast.expr, what: str = "`if`", hint: str = USE_WHERE) -> Node:
        node = self.node(tree)
        if not node.host:
            raise self._error(tree, f"{what} cannot test an array", hint)
        return self._truth(node, tree)

    def _truth(self, node: Node, tree: ast.expr) -> Node:
        if not node.kind.numeric:
            raise self._error(tree, "this is not a condition", 'compare it, as in mode == "a"')
        if node.op == "attr" and node.param[1]:  # None is false, as in Python
            return build.select(meta.is_none(node), FALSE, build.convert(node, Kind.BOOL))
        return FALSE if node is ABSENT else build.convert(node, Kind.BOOL)

    def single(self, value: Value, tree: ast.expr) -> Node:
        if isinstance(value, tuple):
            raise self._error(
                tree, f"{len(value)} values where one is needed", "unpack: a, b = ..."
            )
        return value

    def node(self, tree: ast.expr) -> Node:
        return self.single(self.value(tree), tree)

    def value(self, tree: ast.expr) -> Value:
        try:
            value = self.seen[tree] = self._value(tree)
        except FormulaError as problem:
            raise self._error(tree, *problem.args) from None
        return value

    def _value(self, tree: ast.expr) -> Value:
        match tree:
            case ast.BinOp(left, op, right) if type(op) in OPERATORS:
                return self._binary(tree, self.node(left), self.node(right))
            case ast.BinOp(left, ast.BitXor()):
                raise error(self._formula.operator_place(left), "`^` is not a power", "write `**`")
            case ast.BinOp(left):
                cause = "this operator is not part of the language"
                raise error(
                    self._formula.operator_place(left), cause, "use + - * / // % ** & | << >>"
                )
            case ast.Call():
                return self._call(tree)
            case ast.Name(name):
                return self._lookup(tree, name)
            case ast.Constant(constant):
                return self._constant(tree, constant)
            case ast.UnaryOp(ast.Not(), operand):
                return negated(self.condition(operand, "`not`", "write `~` for arrays"))
            case ast.UnaryOp(op, operand):
                node = self.node(operand)
                return node if isinstance(op, ast.UAdd) else arithmetic(OPERATORS[type(op)], node)
            case ast.BoolOp():
                return self._short_circuit(tree)
            case ast.Compare():
                return self._comparison(tree)
            case ast.IfExp(test, body, orelse):
                condition = self.condition(test)
                with self._scope.under(condition):
                    then = self.value(body)
                with self._scope.under(negated(condition)):
                    return select_value(condition, then, self.value(orelse))
            case ast.Tuple(parts) | ast.List(parts):
                return tuple(self.node(part) for part in parts)
            case ast.Attribute():
                return self._attribute(tree)
            case ast.Subscript():
                return self._item(tree)
        raise self._error(tree, f"{type(tree).__name__} expressions are not part of the language")

    def _binary(self, tree: ast.BinOp, left: Node, right: Node) -> Node:
        if isinstance(tree.op, ast.BitAnd | ast.BitOr) and Kind.REAL in (left.kind, right.kind):
            cause = "`&` and `|` take bools or ints, not floats"
            hint = "they bind tighter than comparisons: write (a > 0) & (b > 0)"
            raise error(self._formula.operator_place(tree.left), cause, hint)
        return arithmetic(OPERATORS[type(tree.op)], left, right)

    def _call(self, tree: ast.Call) -> Value:
        function = calls.resolve(tree, self._scope)
        args = [self.value(arg) for arg in tree.args]
        keywords: dict[str, Value] = {}
        for each in tree.keywords:
            if each.arg is None or each.arg in keywords:
                raise self._error(each, "give each keyword argument once, as name=value")
            keywords[each.arg] = self.value(each.value)
        return function(args, keywords)

    def _attribute(self, tree: ast.Attribute) -> Node:
        match tree:
            case ast.Attribute(owner, "dtype") if (node := self.node(owner)).kind.numeric:
                return node.dtype
            case ast.Attribute(ast.Name(module), name) if module in calls.MODULES:
                if name not in functions.NUMPY_CONSTANTS:
                    hint = suggest_function(name, functions.NUMPY_CONSTANTS)
                    raise self._error(tree, f"unknown constant `{module}.{name}`", hint)
                return functions.NUMPY_CONSTANTS[name]
        hint = "an array has only `.dtype`; use ndim(v) and size(v, axis)"
        raise self._error(tree, f"`.{tree.attr}` is not part of the language", hint)

    def _item(self, tree: ast.Subscript) -> Node:
        """A part of an array, or one of several results, as in `dropout(x)[0]`."""
        values = self.value(tree.value)
        if not isinstance(values, tuple):
            parts = tree.slice.elts if isinstance(tree.slice, ast.Tuple) else [tree.slice]
            return subscripts.subscript(as_number(values), [*map(self._subscript_item, parts)])
        at = self.node(tree.slice)
        if at.op != "const":
            return tables.item(values, at)
        if at.kind is not Kind.INT or not -len(values) <= at.param < len(values):
            raise self._error(tree.slice, f"this is no position among {len(values)} values")
        position: int = at.param
        return values[position]

    def _subscript_item(self, tree: ast.expr) -> subscripts.Item:
        if isinstance(tree, ast.Slice):
            bounds = tree.lower, tree.upper, tree.step
            return subscripts.Span(*(self.node(each) if each else ABSENT for each in bounds))
        if isinstance(tree, ast.Constant) and tree.value is ...:
            return ...
        if isinstance(tree, ast.List | ast.Tuple):
            raise self._error(tree, "a list cannot be an index", "pass the positions as an input")
        return self.node(tree)

    def _constant(self, tree: ast.expr, value: object) -> Node:
        if value is None:
            return ABSENT
        if isinstance(value, str):
            return meta.literal(value, Kind.TEXT)
        if not isinstance(value, int | float):
            raise self._error(
                tree, f"{type(value).__name__} constants are not part of the language"
            )
        return const(value if value <= sys.float_info.max else math.inf)

    def _lookup(self, tree: ast.expr, name: str) -> Value:
        scope = self._scope
        if name in scope.values:
            return scope.values[name]
        if name in scope.partial:
            hint = "assign it before the `if`, or add an `else`"
            raise self._error(tree, f"`{name}` is not assigned on every branch", hint)
        if name in functions.CONSTANTS:
            return functions.CONSTANTS[name]
        known = [*filter(str.isidentifier, scope.values), *dtypes.NAMED, "True", "False", "None"]
        # Too many good names are one slip away from these: `phi`, `int`, `tan`.
        known += filter(None, [meant(name, ("pi", "inf", "nan"), slips=False)])
        hint = suggest(name, known, "declare it under `inputs` or `attrs`, or assign it first")
        if any(name in choices for choices in scope.choices.values()):
            hint = f'write a choice in quotes: "{name}"'
        raise self._error(tree, f"unknown name `{name}`", hint)

    def _short_circuit(self, tree: ast.BoolOp) -> Node:
        both = isinstance(tree.op, ast.And)
        word, symbol = ("and", "&") if both else ("or", "|")
        nodes, reached = [], TRUE
        for part in tree.values:
            with self._scope.under(reached):
                nodes.append(node := self.node(part))
            if not node.host:
                place = self._formula.operator_place(tree.values[0])
                hint = f"write `{symbol}`, with parentheses: (a > 0) {symbol} (b > 0)"
                raise error(place, f"`{word}` cannot test an array", hint)
            if part is not tree.values[-1]:
                truth = self._truth(node, part)
                reached = build.select(reached, truth if both else negated(truth), FALSE)
        result = nodes[-1]
        for part, node in zip(tree.values[-2::-1], nodes[-2::-1]):
            truth = self._truth(node, part)
            if node.kind is Kind.BOOL:
                node = FALSE if both else TRUE
            result = build.select(truth, *((result, node) if both else (node, result)))
        return result

    def _comparison(self, tree: ast.Compare) -> Node:
        self.value(tree.left)
        result = TRUE
        for op, before, after in zip(tree.ops, (tree.left, *tree.comparators), tree.comparators):
            test = self._compare(op, self.single(self.seen[before], before), after)
            result = build.apply("logical_and", result, test)
        return result

    def _compare(self, op: ast.cmpop, left: Node, tree: ast.expr) -> Node:
        if isinstance(op, ast.In | ast.NotIn):
            options, found = self.value(tree), FALSE
            if not isinstance(options, tuple):
                raise self._error(tree, "`in` takes a tuple", 'write mode in ("a", "b")')
            for option in options:
                found = build.apply("logical_or", found, self._equal(left, option, tree))
            return found if isinstance(op, ast.In) else negated(found)
        right = self.node(tree)
        if isinstance(op, ast.Is | ast.IsNot) and right is not ABSENT:
            raise self._error(tree, "`is` compares with None only", "write `==`")
        if isinstance(op, ast.Is | ast.Eq):
            return self._equal(left, right, tree)
        numbers = left.kind.numeric and right.kind.numeric and right is not ABSENT
        if isinstance(op, ast.IsNot | ast.NotEq) and not numbers:
            return negated(self._equal(left, right, tree))
        return arithmetic(OPERATORS[type(op)], left, right)

    def _equal(self, left: Node, right: Node, tree: ast.expr) -> Node:
        if right is ABSENT:
            return meta.is_none(left)
        if Kind.TEXT not in (left.kind, right.kind):
            return arithmetic("equal", left, right)
        attribute, choice = (right, left) if left.op == "const" else (left, right)
        if attribute.kind is not choice.kind or choice.op != "const":
            raise self._error(
                tree, "an enum is compared with a choice in quotes", 'write mode == "a"'
            )
        choices = self._scope.choices.get(attribute)
        if choices and choice.param not in choices:
            hint = suggest(choice.param, choices, f"the choices are {', '.join(choices)}")
            raise self._error(tree, f"{choice.param!r} is not one of the choices", hint)
        if attribute.op == "const":
            return const(attribute.param == choice.param)
        return meta.host("is_choice", Kind.BOOL, attribute, param=choice.param)
