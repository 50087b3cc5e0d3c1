"""Expands a call of one op in the formula of another."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping
from typing import NamedTuple

from opgen.ir import build, derive, meta
from opgen.ir.build import FormulaError
from opgen.ir.graph import Check, Graph
from opgen.ir.meta import ABSENT
from opgen.ir.node import Kind, Node
from opgen.ir.rewrite import Inliner
from opgen.language.definition import Attribute, Definition, Input
from opgen.language.parameters import constant
from opgen.language.scope import SEED, Scope
from opgen.language.values import Value, as_number, axes_value


class Called(NamedTuple):
    """The op that a formula calls."""

    definition: Definition
    signature: inspect.Signature
    respelt: Mapping[str, Collection[str]]
    placeholders: Mapping[str, Node]  # of its inputs and attributes
    forward: Graph
    draws: int


def inline(op: Called, arguments: Mapping[str, Value], scope: Scope) -> Value:
    """The op's outputs as nodes of the formula that calls it."""
    replacements = {SEED: scope.take_draws(op.draws)}
    for each in op.definition.inputs:
        replacements[op.placeholders[each.name]] = _argument(op, each, arguments)
    for attribute in op.definition.attrs:
        replacements[op.placeholders[attribute.name]] = _argument(op, attribute, arguments)
        if attribute.type == "enum":
            _check_choice(op, attribute, replacements[op.placeholders[attribute.name]], scope)
    graph = derive.rewritten(op.forward, Inliner(replacements, scope.calls))
    scope.checks += [check.under(scope.guard) for check in graph.checks]
    for node, name in graph.names.items():
        scope.names.setdefault(node, name)
    results = []
    for output, declared in zip(graph.outputs, op.definition.outputs):
        value = output.value
        if declared.dtype is not None:
            value = build.typed(build.store_as(value, value.kind, value.dtype), value.dtype)
            scope.declared.add(value)
        results.append(value)
    return results[0] if len(results) == 1 else tuple(results)


def _argument(op: Called, each: Input | Attribute, arguments: Mapping[str, Value]) -> Node:
    placeholder = op.placeholders[each.name]
    kind, what = placeholder.kind, f"`{each.name}` of `{op.definition.name}`"
    if each.name not in arguments:
        default = op.signature.parameters[each.name].default
        others = op.respelt.get(each.name, ())
        node = constant(default, kind)
        for other in others:
            given = arguments.get(other, ABSENT)
            absent = meta.is_none(given) if isinstance(given, Node) else meta.FALSE
            node = build.select(absent, node, ABSENT)
        return node
    value = arguments[each.name]
    if kind is Kind.AXES:
        return axes_value(value)
    if not isinstance(value, Node) or (value is ABSENT and not placeholder.param[1]):
        raise FormulaError(f"{what} takes one value")
    if isinstance(each, Attribute) and not value.host:
        raise FormulaError(f"{what} is an attribute, and cannot be an array")
    if kind is Kind.TEXT and value is not ABSENT:
        assert isinstance(each, Attribute)
        if value.kind is not kind or (value.op == "const" and value.param not in each.choices):
            raise FormulaError(f"{what} is one of {', '.join(map(repr, each.choices))}")
        return value
    value = value if value is ABSENT else as_number(value)
    if value.kind is Kind.REAL and kind is not Kind.REAL and value is not ABSENT:
        raise FormulaError(f"{what} takes {kind.name.lower()}s, not floats")
    return build.convert(value, kind)


def _check_choice(op: Called, attribute: Attribute, value: Node, scope: Scope) -> None:
    """The caller's enum may have choices that the op's lacks, which only a call can refuse."""
    possible = scope.choices.get(value)
    if value.op in ("const", "absent") or (possible and set(possible) <= set(attribute.choices)):
        return
    known = meta.is_none(value)
    for choice in attribute.choices:
        known = build.apply(
            "logical_or", known, meta.host("is_choice", Kind.BOOL, value, param=choice)
        )
    text = f"{attribute.name} in {attribute.choices}"
    scope.checks.append(
        Check(known, op.definition.name, text, ((attribute.name, value),)).under(scope.guard)
    )
