"""Reads a formula's statements and builds the nodes that they mean."""

from __future__ import annotations

import ast
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from opgen.ir import build, meta
from opgen.ir.build import FormulaError
from opgen.ir.graph import Check
from opgen.ir.meta import ABSENT, FALSE, TRUE, const
from opgen.ir.node import Kind, Node
from opgen.ir.patterns import OPERATORS
from opgen.language import functions
from opgen.language.functions import Function, Value
from opgen.language.source import OpdefError, error, suggest
from opgen.language.syntax import Formula

DRAWS = {"uniform": 1, "normal": 2}
_MODULES = ("np", "numpy", "math")
_WHERE = "use where(condition, a, b) to choose by element"
_LOOKALIKES = {
    "ln": "log",
    "clamp": "clip",
    "round": "rint",
    "cat": "concat",
    "rand": "uniform",
    "random": "uniform",
    "randn": "normal",
    "detach": "stop_gradient",
}


class Callee(Protocol):
    """Another op, as a formula calls it."""

    @property
    def signature(self) -> inspect.Signature: ...

    def inline(self, arguments: Mapping[str, Value], scope: Scope) -> Value: ...


class Scope:
    """The names that a formula can read, and what it has required and drawn so far."""

    def __init__(
        self, values: Mapping[str, Node], callees: Mapping[str, Callee], seed: Node, shape: Node
    ) -> None:
        self.values: dict[str, Value] = dict(values)
        self.fixed = dict.fromkeys(values, "an input or attribute")
        self.partial: set[str] = set()  # assigned on some branches only
        self.when_assigned: dict[str, Value] = {}  # their values, or zero on the other branches
        self.declared: set[Node] = set()  # called ops' outputs whose dtype is declared
        self.callees = callees
        self.choices: dict[Node, tuple[str, ...]] = {}
        self.seed, self.draw_shape, self.draws = seed, shape, 0
        self.guard = TRUE
        self.checks: list[Check] = []
        self.names: dict[Node, str] = {}
        # Names whose top-level terms are each summed to a shape, as `d<input>` is.
        self.unbroadcast: dict[str, Callable[[Node], Node]] = {}

    def take_draws(self, count: int) -> Node:
        seed = build.skip_draws(self.seed, self.draws)
        self.draws += count
        return seed

    @contextmanager
    def under(self, condition: Node) -> Iterator[None]:
        outer = self.guard
        self.guard = build.select(outer, condition, FALSE)
        try:
            yield
        finally:
            self.guard = outer


def summed(name: str) -> str:
    """The key under which a scope keeps the unbroadcast form of a gradient."""
    return f"{name} summed"


def _negated(condition: Node) -> Node:
    return build.apply("logical_not", condition)


class Lowering:
    def __init__(self, formula: Formula, scope: Scope) -> None:
        self._formula, self._scope = formula, scope
        self._error = formula.error
        self._seen: dict[ast.expr, Value] = {}

    def run(self, statements: Sequence[ast.stmt] | None = None) -> None:
        for statement in self._formula.statements if statements is None else statements:
            try:
                self._statement(statement)
            except FormulaError as problem:
                raise self._error(statement, *problem.args) from None

    def _statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign(targets, value):
                result = self.value(value)
                for target in targets:
                    self._assign(target, result, value)
            case ast.AugAssign(ast.Name(name) as target, op, value):
                read = ast.copy_location(ast.Name(name, ast.Load()), target)
                tree = ast.copy_location(ast.BinOp(read, op, value), statement)
                self._assign(target, self.value(tree), tree)
            case ast.If():
                self._branch(statement)
            case ast.Pass():
                pass
            case ast.For() | ast.While():
                raise self._error(statement, "formulas have no loops", "sum(v, axis) reduces")
            case _:
                hint = "assign to an output, as in `y = ...`"
                raise self._error(statement, "a formula holds only assignments and `if`", hint)

    def _assign(self, target: ast.expr, value: Value, tree: ast.expr | None) -> None:
        scope = self._scope
        if isinstance(target, ast.Tuple | ast.List):
            count = len(value) if isinstance(value, tuple) else 1
            if not isinstance(value, tuple) or count != len(target.elts):
                raise self._error(target, f"{len(target.elts)} names for {count} value(s)")
            trees = tree.elts if isinstance(tree, ast.Tuple) else [None] * count
            for part, each, written in zip(target.elts, value, trees):
                self._assign(part, each, written)
            return
        if not isinstance(target, ast.Name):
            raise self._error(target, "only a name can be assigned", _WHERE)
        name = target.id
        if name in scope.fixed:
            cause = f"`{name}` is {scope.fixed[name]}, and cannot be assigned"
            raise self._error(target, cause, "give the new value a name of its own")
        if name in scope.unbroadcast:
            scope.values[summed(name)] = self._summed(name, self._single(value, target), tree)
        scope.values[name] = value
        scope.partial.discard(name)
        if isinstance(value, Node) and value.op not in ("const", "input", "attr"):
            scope.names.setdefault(value, name)

    def _summed(self, name: str, value: Node, tree: ast.expr | None) -> Node:
        """Undoes broadcasting for each top-level term of a gradient on its own."""
        scope = self._scope
        terms = list(_terms(tree, 1)) if tree else []
        values = [self._single(self._seen[term], term) for term, _ in terms]
        again = [isinstance(term, ast.Name) and term.id == name for term, _ in terms]
        if len({each.shape for each in values}) <= 1 and not any(again):
            return scope.unbroadcast[name](value)
        total = meta.ZERO
        for (term, sign), each, itself in zip(terms, values, again):
            earlier = scope.values.get(summed(name)) if itself else None
            part = self._single(earlier, term) if earlier else scope.unbroadcast[name](each)
            total = build.apply("add" if sign > 0 else "subtract", total, part)
        return total

    def _branch(self, statement: ast.If) -> None:
        scope = self._scope
        condition = self.condition(statement.test)
        touched = {
            key
            for tree in ast.walk(statement)
            if isinstance(tree, ast.Name) and isinstance(tree.ctx, ast.Store)
            for key in (tree.id, summed(tree.id))
        }
        before = {name: scope.values[name] for name in touched if name in scope.values}
        outcomes = []
        for when, body in ((condition, statement.body), (_negated(condition), statement.orelse)):
            scope.values.update(before)
            with scope.under(when):
                self.run(body)
            outcomes.append({n: scope.values.pop(n) for n in sorted(touched) if n in scope.values})
        then, otherwise = outcomes
        scope.partial |= then.keys() ^ otherwise.keys()
        for name in then.keys() ^ otherwise.keys():
            if not name.isidentifier():
                branches = (outcome.get(name, meta.ZERO) for outcome in outcomes)
                scope.when_assigned[name] = _select(condition, *branches)
        for name in then:
            if name in otherwise:
                merged = scope.values[name] = _select(condition, then[name], otherwise[name])
                if isinstance(merged, Node) and merged.op == "select" and name.isidentifier():
                    scope.names[merged] = name
                    for branch in merged.args[1:]:  # they are parts of the one value now
                        if scope.names.get(branch) == name and branch is not before.get(name):
                            del scope.names[branch]

    def condition(self, tree: ast.expr, what: str = "`if`", hint: str = _WHERE) -> Node:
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

    def _single(self, value: Value, tree: ast.expr) -> Node:
        if isinstance(value, tuple):
            raise self._error(
                tree, f"{len(value)} values where one is needed", "unpack: a, b = ..."
            )
        return value

    def node(self, tree: ast.expr) -> Node:
        return self._single(self.value(tree), tree)

    def value(self, tree: ast.expr) -> Value:
        value: Value
        try:
            match tree:
                case ast.BinOp(left, ast.BitXor()):
                    place = self._formula.operator_place(left)
                    raise error(place, "`^` is not a power", "write `**`")
                case ast.BinOp(left, op, right) if type(op) in OPERATORS:
                    operands = self.value(left), self.value(right)
                    value = _arithmetic(
                        OPERATORS[type(op)], *map(self._single, operands, (left, right))
                    )
                case ast.Call():
                    value = self._call(tree)
                case _:
                    value = self._other(tree)
        except FormulaError as problem:
            raise self._error(tree, *problem.args) from None
        self._seen[tree] = value
        return value

    def _other(self, tree: ast.expr) -> Value:
        match tree:
            case ast.Name(name):
                return self._lookup(tree, name)
            case ast.Constant(constant):
                return self._constant(tree, constant)
            case ast.UnaryOp(ast.Not(), operand):
                return _negated(self.condition(operand, "`not`", "write `~` for arrays"))
            case ast.UnaryOp(op, operand):
                node = self.node(operand)
                return node if isinstance(op, ast.UAdd) else _arithmetic(OPERATORS[type(op)], node)
            case ast.BoolOp():
                return self._short_circuit(tree)
            case ast.Compare():
                return self._comparison(tree)
            case ast.IfExp(test, body, orelse):
                condition = self.condition(test)
                with self._scope.under(condition):
                    then = self.value(body)
                with self._scope.under(_negated(condition)):
                    return _select(condition, then, self.value(orelse))
            case ast.Tuple(parts) | ast.List(parts):
                return tuple(self.node(part) for part in parts)
            case ast.Attribute(ast.Name(module), name) if module in _MODULES and name != "dtype":
                if name not in functions.NUMPY_CONSTANTS:
                    raise self._error(tree, f"unknown constant `{module}.{name}`")
                return functions.NUMPY_CONSTANTS[name]
            case ast.Attribute(owner, "dtype"):
                return self.node(owner).dtype
            case ast.Attribute(_, name):
                hint = "use ndim(v) and size(v, axis); `.dtype` is the only attribute"
                raise self._error(tree, f"`.{name}` is not part of the language", hint)
            case ast.Subscript(owner, ast.Constant(int(at))):
                values = self.value(owner)
                if isinstance(values, tuple) and 0 <= at < len(values):
                    return values[at]
        if isinstance(tree, ast.Subscript):
            raise self._error(tree, "arrays cannot be indexed", "use split, or index(v, axis)")
        if isinstance(tree, ast.BinOp):
            place = self._formula.operator_place(tree.left)
            raise error(
                place, "this operator is not part of the language", "use + - * / // % ** & |"
            )
        raise self._error(tree, f"{type(tree).__name__} expressions are not part of the language")

    def _constant(self, tree: ast.expr, value: object) -> Node:
        if value is None:
            return ABSENT
        if isinstance(value, str):
            return meta.literal(value, Kind.TEXT)
        if not isinstance(value, int | float):
            raise self._error(
                tree, f"{type(value).__name__} constants are not part of the language"
            )
        return const(value if value < 10**308 or isinstance(value, float) else math.inf)

    def _lookup(self, tree: ast.expr, name: str) -> Value:
        scope = self._scope
        if name in scope.values:
            return scope.values[name]
        if name in scope.partial:
            hint = "assign it before the `if`, or add an `else`"
            raise self._error(tree, f"`{name}` is not assigned on every branch", hint)
        if name in functions.CONSTANTS:
            return functions.CONSTANTS[name]
        known = [*filter(str.isidentifier, scope.values), "pi", "inf", "nan", "True", "False"]
        hint = suggest(name, known, "declare it under `inputs` or `attrs`, or assign it first")
        raise self._error(tree, f"unknown name `{name}`", hint)

    def _short_circuit(self, tree: ast.BoolOp) -> Node:
        both = isinstance(tree.op, ast.And)
        word, symbol = ("and", "&") if both else ("or", "|")
        nodes = [self.node(part) for part in tree.values]
        if not all(node.host for node in nodes):
            place = self._formula.operator_place(tree.values[0])
            hint = f"write `{symbol}`, with parentheses: (a > 0) {symbol} (b > 0)"
            raise error(place, f"`{word}` cannot test an array", hint)
        result = nodes[-1]
        for part, node in zip(tree.values[-2::-1], nodes[-2::-1]):
            truth = self._truth(node, part)
            if node.kind is Kind.BOOL:
                node = FALSE if both else TRUE
            result = build.select(truth, *((result, node) if both else (node, result)))
        return result

    def _comparison(self, tree: ast.Compare) -> Node:
        left = self.node(tree.left)
        tests = []
        for op, comparator in zip(tree.ops, tree.comparators):
            right = self.value(comparator)
            if isinstance(op, ast.In | ast.NotIn):
                options = right if isinstance(right, tuple) else (right,)
                test = FALSE
                for option in options:
                    test = build.apply("logical_or", test, self._equal(left, option, comparator))
            else:
                right = self._single(right, comparator)
                if isinstance(op, ast.Is | ast.IsNot) and right is not ABSENT:
                    raise self._error(comparator, "`is` compares with None only", "write `==`")
                if isinstance(op, ast.NotEq) and left.kind.numeric and right is not ABSENT:
                    tests.append(_arithmetic("not_equal", left, right))
                    left = right
                    continue
                if isinstance(op, ast.Is | ast.IsNot | ast.Eq | ast.NotEq):
                    test = self._equal(left, right, comparator)
                else:
                    test = _arithmetic(OPERATORS[type(op)], left, right)
                left = right
            tests.append(
                _negated(test) if isinstance(op, ast.IsNot | ast.NotEq | ast.NotIn) else test
            )
        result = TRUE
        for test in tests:
            result = build.apply("logical_and", result, test)
        return result

    def _equal(self, left: Node, right: Node, tree: ast.expr) -> Node:
        if right is ABSENT:
            return meta.is_none(left)
        if Kind.TEXT not in (left.kind, right.kind):
            return _arithmetic("equal", left, right)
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

    def _call(self, tree: ast.Call) -> Value:
        match tree.func:
            case ast.Name(name):
                table: Mapping[str, Function] = functions.FUNCTIONS
            case ast.Attribute(ast.Name(module), name) if module in _MODULES:
                table = functions.NUMPY_FUNCTIONS
            case _:
                hint = "call functions by name, as in exp(x) or sum(x, axis)"
                raise self._error(tree, "only a function or an op can be called", hint)
        plain = isinstance(tree.func, ast.Name)
        function = table.get(name)
        callee = (
            self._scope.callees.get(name) if plain and not function and name not in DRAWS else None
        )
        if plain and name in DRAWS:
            function = Function(lambda axes=None: self._draw(name, axes))
        function = function or (None if callee else functions.LATE_FUNCTIONS.get(name))
        if not function and not callee:
            raise self._unknown_function(tree, name)
        args = [self.value(arg) for arg in tree.args]
        keywords = {keyword.arg or "**": self.value(keyword.value) for keyword in tree.keywords}
        if callee:
            return callee.inline(
                self._bind(tree, name, callee.signature, args, keywords), self._scope
            )
        assert function is not None
        if function.arity is not None:
            if keywords or len(args) != function.arity:
                raise self._error(tree, f"`{name}` takes {function.arity} argument(s), by position")
            return _arithmetic(function.call, *map(self._single, args, tree.args))
        bound = self._bind(tree, name, inspect.signature(function.call), args, keywords)
        for key, value in bound.items():
            if key not in ("axis", "axes", "pieces"):
                self._single(value, tree)
            if key in ("v", "x", "value", "like"):
                _arithmetic(lambda node: node, self._single(value, tree))
        result: Value = function.call(**bound)
        return result

    def _bind(
        self,
        tree: ast.Call,
        name: str,
        signature: inspect.Signature,
        args: Sequence[Value],
        keywords: Mapping[str, Value],
    ) -> dict[str, Any]:
        try:
            return dict(signature.bind(*args, **keywords).arguments)
        except TypeError as problem:
            hint = f"it takes ({', '.join(signature.parameters)})"
            raise self._error(tree, f"`{name}`: {problem}", hint) from None

    def _unknown_function(self, tree: ast.Call, name: str) -> OpdefError:
        known = [*functions.FUNCTIONS, *DRAWS, *self._scope.callees]
        hint = suggest(_LOOKALIKES.get(name, name), known, "docs/language.md lists the functions")
        return self._error(tree, f"unknown function `{name}`", hint)

    def _draw(self, name: str, axes: Value | None) -> Node:
        scope = self._scope
        shape = scope.draw_shape
        if axes is not None:
            along = meta.axes(functions.axes_value(axes), shape)
            shape = meta.host("kept", Kind.SHAPE, shape, along)
        seed = scope.take_draws(DRAWS[name])
        first = build.uniform(seed, shape, 0)
        if name == "uniform":
            return first
        second = build.uniform(seed, shape, 1)
        return build.formula("sqrt(-2 * log(1 - u0)) * cos(2 * pi * u1)", u0=first, u1=second)


def _arithmetic(op: str | Callable[..., Node], *args: Node) -> Node:
    if ABSENT in args:
        raise FormulaError("None is not a number", "test for it with `is None`")
    args = tuple(
        meta.host("axis_number", Kind.INT, arg) if arg.kind is Kind.AXES else arg for arg in args
    )
    if not all(arg.kind.numeric for arg in args):
        raise FormulaError("an enum choice or a dtype is not a number")
    return build.apply(op, *args) if isinstance(op, str) else op(*args)


def _select(condition: Node, then: Value, otherwise: Value) -> Value:
    if isinstance(then, Node) and isinstance(otherwise, Node):
        return build.select(condition, then, otherwise)
    if isinstance(then, tuple) and isinstance(otherwise, tuple) and len(then) == len(otherwise):
        return tuple(build.select(condition, a, b) for a, b in zip(then, otherwise))
    return build.select(condition, functions.axes_value(then), functions.axes_value(otherwise))


def _terms(tree: ast.expr, sign: int) -> Iterator[tuple[ast.expr, int]]:
    match tree:
        case ast.BinOp(left, ast.Add() | ast.Sub() as op, right):
            yield from _terms(left, sign)
            yield from _terms(right, sign if isinstance(op, ast.Add) else -sign)
        case ast.UnaryOp(ast.USub(), operand):
            yield from _terms(operand, -sign)
        case _:
            yield tree, sign
