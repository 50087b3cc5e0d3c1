"""Finds what a call in a formula refers to, and binds its arguments."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from opgen.ir import build, meta
from opgen.ir.build import FormulaError
from opgen.ir.node import Kind, Node
from opgen.language import functions
from opgen.language.functions import Builtin
from opgen.language.scope import Callee, Scope
from opgen.language.spelling import suggest_function
from opgen.language.values import Value, as_number, axes_value, single

DRAWS = {"uniform": 1, "normal": 2}  # how many draws of the stream each takes
MODULES = ("np", "numpy", "math")
# Parameters of the language's functions, by what they take. Any other takes one value.
_ARRAYS = ("v", "w", "x", "value", "like", "base", "a", "b")
_SEQUENCES = ("axis", "axes", "pieces", "n", "sizes")

Application = Callable[[Sequence[Value], Mapping[str, Value]], Value]


def is_function(name: str) -> bool:
    """Whether a call of this name is never that of an op."""
    return name in functions.FUNCTIONS or name in DRAWS


def resolve(tree: ast.Call, scope: Scope) -> Application:
    """The language's functions come first, then ops, then functions added in later releases."""
    match tree.func:
        case ast.Name(name) if name in DRAWS:
            function: Builtin | None = Builtin(partial(_draw, scope, name))
        case ast.Name(name) if name not in functions.FUNCTIONS and name in scope.callees:
            return partial(_call_op, name, scope.callees[name], scope)
        case ast.Name(name):
            function = functions.FUNCTIONS.get(name) or functions.LATE_FUNCTIONS.get(name)
            known = (
                []
                if function
                else [*functions.FUNCTIONS, *functions.LATE_FUNCTIONS, *DRAWS, *scope.callees]
            )
        case ast.Attribute(ast.Name(module), name) if module in MODULES:
            function, known = functions.NUMPY_FUNCTIONS.get(name), [*functions.NUMPY_FUNCTIONS]
        case _:
            hint = "call functions by name, as in exp(x) or sum(x, axis)"
            raise FormulaError("only a function or an op can be called", hint)
    if function is None:
        hint = suggest_function(name, known, "docs/language.md lists the functions")
        raise FormulaError(f"unknown function `{name}`", hint)
    return partial(_call_function, name, function)


def _bind(
    name: str, signature: inspect.Signature, args: Sequence[Value], keywords: Mapping[str, Value]
) -> dict[str, Any]:
    try:
        return dict(signature.bind(*args, **keywords).arguments)
    except TypeError as problem:
        hint = f"it takes ({', '.join(signature.parameters)})"
        raise FormulaError(f"`{name}`: {problem}", hint) from None


def _call_op(
    name: str, op: Callee, scope: Scope, args: Sequence[Value], keywords: Mapping[str, Value]
) -> Value:
    return op.inline(_bind(name, op.signature, args, keywords), scope)


def _call_function(
    name: str, function: Builtin, args: Sequence[Value], keywords: Mapping[str, Value]
) -> Value:
    call: Callable[..., Value] = function.call
    if function.arity is not None:
        if keywords or len(args) != function.arity:
            raise FormulaError(f"`{name}` takes {function.arity} argument(s), by position")
        return call(*(as_number(single(arg)) for arg in args))
    bound = _bind(name, inspect.signature(call), args, keywords)
    for key, value in bound.items():
        if key in _ARRAYS:
            bound[key] = as_number(single(value))
        elif key not in _SEQUENCES:
            single(value)
    return call(**bound)


def _draw(scope: Scope, name: str, axes: Value | None = None, like: Node | None = None) -> Node:
    shape = scope.draw_shape if like is None else like.shape
    if axes is not None:
        along = meta.axes(axes_value(axes), shape)
        shape = meta.host("kept", Kind.SHAPE, shape, along)
    seed = scope.take_draws(DRAWS[name])
    first = build.uniform(seed, shape, 0)
    if name == "uniform":
        return first
    second = build.uniform(seed, shape, 1)
    return build.formula("sqrt(-2 * log(1 - u0)) * cos(2 * pi * u1)", u0=first, u1=second)
