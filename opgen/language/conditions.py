"""The one-line formulas of an opdef: `sets` and `require`."""

from __future__ import annotations

import ast

from opgen.ir import build, meta
from opgen.ir.build import FormulaError
from opgen.ir.graph import Check
from opgen.ir.node import Node
from opgen.language import syntax
from opgen.language.definition import Attribute, Definition
from opgen.language.functions import FUNCTIONS
from opgen.language.lowering import DRAWS, Lowering, Scope
from opgen.language.source import Item, error, suggest


def formulas(definition: Definition) -> list[syntax.Formula]:
    items = [definition.forward, definition.backward, *definition.require]
    items += [attribute.sets for attribute in definition.attrs]
    return [syntax.parse(item) for item in items if item is not None]


def calls(definition: Definition) -> list[str]:
    """The names that its formulas call and that may be ops."""
    names = dict.fromkeys(name for formula in formulas(definition) for name in formula.calls)
    return [name for name in names if not is_function(name)]


def is_function(name: str) -> bool:
    return name in FUNCTIONS or name in DRAWS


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


def _node(scope: Scope, name: str) -> Node:
    value = scope.values[name]
    assert isinstance(value, Node)
    return value


def apply_sets(definition: Definition, scope: Scope) -> None:
    """Gives each attribute its value under whichever spelling the call uses."""
    targets: dict[str, Attribute] = {}
    for attribute in definition.attrs:
        if not attribute.sets:
            continue
        formula, name, tree = _assignment(definition, attribute.sets)
        target = targets[name] = next(each for each in definition.attrs if each.name == name)
        value, before = Lowering(formula, scope).node(tree), _node(scope, name)
        if not value.host:
            raise formula.error(tree, "`sets` cannot read an array")
        unused = meta.is_none(_node(scope, attribute.name))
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
            given = build.apply("logical_not", meta.is_none(_node(scope, name)))
            scope.checks.append(
                Check(given, definition.name, f"a value for `{name}`", error=TypeError)
            )


def apply_require(definition: Definition, scope: Scope) -> None:
    spellings = respelt(definition)
    for item in definition.require:
        formula = syntax.parse(item)
        match formula.statements:
            case [ast.Expr(ast.Tuple([tree, ast.Constant(str(hint))]))]:
                pass
            case [ast.Expr(tree)]:
                hint = ""
            case _:
                raise error(item.place, "a requirement is one condition", "write `0 <= p <= 1`")
        lowering = Lowering(formula, scope)
        advice = "it may read attributes, ndim(v) and size(v, axis)"
        condition = lowering.condition(tree, "`require`", advice)
        values: dict[str, Node] = {}
        for part in ast.walk(tree):
            if isinstance(part, ast.Name) and isinstance(scope.values.get(part.id), Node):
                for name in (part.id, *spellings.get(part.id, ())):
                    node = _node(scope, name)
                    values[name if node.host else f"{name}.shape"] = (
                        node if node.host else node.shape
                    )
            elif isinstance(part, ast.Call):
                values[ast.unparse(part)] = lowering.node(part)
        shown = tuple((label, node) for label, node in values.items() if node.host)
        text = ast.get_source_segment(str(item.value), tree) or ast.unparse(tree)
        scope.checks.append(Check(condition, definition.name, text, shown, hint))
