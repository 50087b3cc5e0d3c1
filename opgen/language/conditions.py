"""The one-line formulas of an opdef: `sets` and `require`."""

from __future__ import annotations

import ast
from collections.abc import Mapping

from opgen.ir import build, meta
from opgen.ir.build import FormulaError
from opgen.ir.graph import Check
from opgen.ir.node import Node
from opgen.language import syntax
from opgen.language.calls import is_function
from opgen.language.definition import Attribute, Definition
from opgen.language.expressions import Expressions
from opgen.language.scope import Scope
from opgen.language.source import Item, error
from opgen.language.spelling import suggest
from opgen.language.values import Value


def formulas(definition: Definition) -> list[syntax.Formula]:
    items = [definition.forward, definition.backward, *definition.require]
    items += [attribute.sets for attribute in definition.attrs]
    return [syntax.parse(item) for item in items if item is not None]


def calls(definition: Definition) -> list[str]:
    """The names that its formulas call and that may be ops."""
    names = dict.fromkeys(name for formula in formulas(definition) for name in formula.calls)
    return [name for name in names if not is_function(name)]


def _assignment(definition: Definition, sets: Item) -> tuple[syntax.Formula, str, ast.expr]:
    formula = syntax.parse(sets)
    match formula.statements:
        case [ast.Assign([ast.Name(name) as target], value)]:
            known = [attribute.name for attribute in definition.attrs if not attribute.sets]
            if name not in known:
                raise formula.error(
                    target, f"`{name}` is no attribute to set", suggest(name, known)
                )
            return formula, name, value
    raise error(sets.place, "`sets` takes one assignment", "write `sets: p = 1 - keep_prob`")


def respelt(definition: Definition) -> dict[str, list[str]]:
    """For each attribute that has other spellings, their names."""
    found: dict[str, list[str]] = {}
    for attribute in definition.attrs:
        if attribute.sets:
            found.setdefault(_assignment(definition, attribute.sets)[1], []).append(attribute.name)
    return found


def apply_sets(definition: Definition, scope: Scope) -> None:
    """Gives each attribute its value under whichever spelling the call uses."""
    targets: dict[str, Attribute] = {}
    for attribute in definition.attrs:
        if not attribute.sets:
            continue
        formula, name, tree = _assignment(definition, attribute.sets)
        target = targets[name] = next(each for each in definition.attrs if each.name == name)
        value, before = Expressions(formula, scope).node(tree), scope.node(name)
        if not value.host:
            raise formula.error(tree, "`sets` cannot read an array")
        unused = meta.is_none(scope.node(attribute.name))
        try:
            if before.kind.numeric and value.kind.numeric:
                value = build.convert(value, before.kind)
            chosen = scope.values[name] = build.select(unused, before, value)
        except FormulaError as problem:
            raise formula.error(tree, *problem.args) from None
        scope.names[chosen], scope.choices[chosen] = name, target.choices
        only_one = build.select(unused, meta.TRUE, meta.is_none(before))
        text = f"`{name}` or `{attribute.name}`, not both"
        scope.checks.append(Check(only_one, definition.name, text, error=TypeError))
    for name, target in targets.items():
        if target.default is not None and target.type != "axes":
            given = build.apply("logical_not", meta.is_none(scope.node(name)))
            scope.checks.append(
                Check(given, definition.name, f"a value for `{name}`", error=TypeError)
            )


def apply_require(definition: Definition, scope: Scope) -> None:
    spellings = respelt(definition)
    for item in definition.require:
        formula = syntax.parse(item)
        for statement in formula.statements:
            match statement:
                case ast.Expr(ast.Tuple([tree, ast.Constant(str(hint))])):
                    pass
                case ast.Expr(tree):
                    hint = ""
                case _:
                    cause = "a requirement is a condition"
                    raise formula.error(statement, cause, "write `0 <= p <= 1`, or `n == 2`")
            expressions = Expressions(formula, scope)
            advice = "it may read attributes, ndim(v) and size(v, axis)"
            condition = expressions.condition(tree, "`require`", advice)
            shown = _quoted_values(tree, expressions.seen, scope, spellings)
            text = ast.get_source_segment(str(item.value), tree) or ast.unparse(tree)
            scope.checks.append(Check(condition, definition.name, text, shown, hint))


def _quoted_values(
    tree: ast.expr, seen: Mapping[ast.expr, Value], scope: Scope, spellings: Mapping[str, list[str]]
) -> tuple[tuple[str, Node], ...]:
    """What the error of a failed requirement shows: its attributes, shapes and calls."""
    values: dict[str, Node] = {}
    for part in ast.walk(tree):
        if isinstance(part, ast.Name) and part in seen and part.id in scope.values:
            for name in (part.id, *spellings.get(part.id, ())):
                node = scope.node(name)
                values |= {name: node} if node.host else {f"{name}.shape": node.shape}
        elif isinstance(part, ast.Call) and isinstance(value := seen[part], Node) and value.host:
            values[ast.unparse(part)] = value
    return tuple(values.items())
