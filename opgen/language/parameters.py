"""An op's parameters: their Python signature, and the nodes for their values."""

from __future__ import annotations

import inspect
from collections.abc import Sequence

from opgen.ir import build, meta
from opgen.ir.meta import ABSENT, const
from opgen.ir.node import Kind, Node
from opgen.language.definition import REQUIRED, Attribute, Input


def constant(value: object, kind: Kind) -> Node:
    """The node for an attribute's or a scalar input's value."""
    if value is None:
        return ABSENT
    if isinstance(value, int | float):
        return const(value) if kind is Kind.AXES else build.convert(const(value), kind)
    return meta.literal(value, kind)


def signature(declared: Sequence[Input | Attribute]) -> inspect.Signature:
    """In declared order. A required parameter after a defaulted one is keyword-only."""
    parameters, defaulted = [], False
    for each in declared:
        required = each.default is REQUIRED
        keyword_only = bool(getattr(each, "sets", None)) or (required and defaulted)
        defaulted |= not required and not keyword_only
        parameters.append(
            inspect.Parameter(
                each.name,
                inspect.Parameter.KEYWORD_ONLY
                if keyword_only
                else inspect.Parameter.POSITIONAL_OR_KEYWORD,
                default=inspect.Parameter.empty if required else each.default,
            )
        )
    return inspect.Signature(sorted(parameters, key=lambda parameter: parameter.kind))
