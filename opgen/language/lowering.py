"""Runs through a formula's statements, leaving in a scope the nodes that its names mean."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence

from opgen.ir import build, meta
from opgen.ir.build import FormulaError
from opgen.ir.meta import ABSENT, FALSE, TRUE
from opgen.ir.node import Node
from opgen.language.expressions import USE_WHERE, Expressions, negated, select_value
from opgen.language.scope import Scope
from opgen.language.syntax import Formula
from opgen.language.values import Value, as_number


def _summed_key(name: str) -> str:
    """Where a scope keeps a gradient's sum, so that `if` merges it like any other value."""
    return f"{name} summed"


class Lowering:
    """`gradients` has, for each `d<input>`, how to sum a term to that input's shape."""

    def __init__(
        self,
        formula: Formula,
        scope: Scope,
        gradients: Mapping[str, Callable[[Node], Node]] | None = None,
    ) -> None:
        self._formula, self._scope, self._gradients = formula, scope, gradients or {}
        self._expressions, self._error = Expressions(formula, scope), formula.error
        scope.values |= {_summed_key(name): (meta.ZERO, FALSE) for name in self._gradients}

    def gradient(self, name: str) -> tuple[Node, Node]:
        """Its sum so far, and the condition on attributes under which it has been assigned."""
        pair = self._scope.values[_summed_key(name)]
        assert isinstance(pair, tuple)
        return pair[0], pair[1]

    def run(self, statements: Sequence[ast.stmt] | None = None) -> None:
        for statement in self._formula.statements if statements is None else statements:
            try:
                self._statement(statement)
            except FormulaError as problem:
                raise self._error(statement, *problem.args) from None

    def _statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign(targets, value):
                result = self._expressions.value(value)
                for target in targets:
                    self._assign(target, result, value)
            case ast.AugAssign(ast.Name(name) as target, op, value):
                read = ast.copy_location(ast.Name(name, ast.Load()), target)
                tree = ast.copy_location(ast.BinOp(read, op, value), statement)
                self._assign(target, self._expressions.value(tree), tree)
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
            raise self._error(target, "only a name can be assigned", USE_WHERE)
        name = target.id
        if name in scope.fixed:
            cause = f"`{name}` is {scope.fixed[name]}, and cannot be assigned"
            raise self._error(target, cause, "give the new value a name of its own")
        if name in self._gradients:
            total = self._summed(name, self._expressions.single(value, target), tree)
            scope.values[_summed_key(name)] = total, TRUE
        scope.values[name] = value
        scope.partial.discard(name)
        if isinstance(value, Node) and value.op not in ("const", "input", "attr"):
            scope.names.setdefault(value, name)

    def _summed(self, name: str, value: Node, tree: ast.expr | None) -> Node:
        """Undoes broadcasting for each top-level term of a gradient on its own."""
        unbroadcast, expressions = self._gradients[name], self._expressions
        if value is ABSENT:
            return unbroadcast(meta.ZERO)
        terms = list(_terms(tree, 1)) if tree else []
        values = [as_number(expressions.single(expressions.seen[term], term)) for term, _ in terms]
        again = [isinstance(term, ast.Name) and term.id == name for term, _ in terms]
        if len({each.shape for each in values}) <= 1 and not any(again):
            return unbroadcast(as_number(value))
        total = meta.ZERO
        for (_, sign), each, itself in zip(terms, values, again):
            part = self.gradient(name)[0] if itself else unbroadcast(each)
            total = build.apply("add" if sign > 0 else "subtract", total, part)
        return total

    def _branch(self, statement: ast.If) -> None:
        scope = self._scope
        condition = self._expressions.condition(statement.test)
        touched = {
            key
            for tree in ast.walk(statement)
            if isinstance(tree, ast.Name) and isinstance(tree.ctx, ast.Store)
            for key in (tree.id, _summed_key(tree.id))
        }
        before = {name: scope.values[name] for name in touched if name in scope.values}
        outcomes = []
        for when, body in ((condition, statement.body), (negated(condition), statement.orelse)):
            scope.values.update(before)
            with scope.under(when):
                self.run(body)
            outcomes.append({n: scope.values.pop(n) for n in sorted(touched) if n in scope.values})
        then, otherwise = outcomes
        scope.partial |= then.keys() ^ otherwise.keys()
        for name in filter(otherwise.__contains__, then):
            merged = scope.values[name] = select_value(condition, then[name], otherwise[name])
            if isinstance(merged, Node) and merged.op == "select":
                scope.names[merged] = name
                for branch in merged.args[1:]:  # they are parts of the one value now
                    if scope.names.get(branch) == name and branch is not before.get(name):
                        del scope.names[branch]


def _terms(tree: ast.expr, sign: int) -> Iterator[tuple[ast.expr, int]]:
    match tree:
        case ast.BinOp(left, ast.Add() | ast.Sub() as op, right):
            yield from _terms(left, sign)
            yield from _terms(right, sign if isinstance(op, ast.Add) else -sign)
        case ast.UnaryOp(ast.USub(), operand):
            yield from _terms(operand, -sign)
        case _:
            yield tree, sign
