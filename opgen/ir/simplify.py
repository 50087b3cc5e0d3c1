"""The rewrites that every pointwise node goes through as it is built.

Each keeps every variable, so the result keeps its broadcast shape. Nothing is reassociated, and
nothing assumes finite values: `x * 0` stays.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from opgen.ir import patterns
from opgen.ir.node import Kind, Node

# These give the same value for every input, up to the sign of a zero in the two `where` rules.
_EXACT = [
    ("x * 1", "x"),
    ("x * -1", "-x"),
    ("x / 1", "x"),
    ("x - 0", "x"),
    ("-(-x)", "x"),
    ("x + -y", "x - y"),
    ("x - -y", "x + y"),
    ("x + x", "2 * x"),
    ("x * x", "square(x)"),
    ("square(x) * x", "cube(x)"),
    ("square(-x)", "square(x)"),
    ("~(~x)", "x"),
    ("x & x", "x"),
    ("x | x", "x"),
    ("where(~c, x, y)", "where(c, y, x)"),
    ("where(c, where(c, x, 0), y)", "where(c, x, y)"),
    ("where(c, x, where(c, 0, y))", "where(c, x, y)"),
    ("where(c, x, 0) + where(c, 0, y)", "where(c, x, y)"),
    ("sigmoid(0 - x)", "sigmoid(-x)"),
    ("sigmoid_slope(-x)", "sigmoid_slope(x)"),
]

# Powers with these exponents need no logarithm.
_POWERS = [
    ("x ** 1", "x"),
    ("x ** 2", "square(x)"),
    ("x ** 3", "cube(x)"),
    ("x ** 4", "square(square(x))"),
    ("x ** 0.5", "sqrt(x)"),
    ("x ** -0.5", "rsqrt(x)"),
    ("x ** -1", "1 / x"),
    ("x ** -2", "square(1 / x)"),
    ("2 ** x", "exp2(x)"),
]

# Textbook forms that overflow or cancel, and the same function without that fault. The first
# match wins, and sees arguments that are already rewritten.
_STABLE = [
    ("exp(x) - 1", "expm1(x)"),
    ("exp(x) + -1", "expm1(x)"),
    ("1 - exp(x)", "-expm1(x)"),
    ("a * exp(x) - a", "a * expm1(x)"),
    ("log(1 + x)", "log1p(x)"),
    ("log(1 - x)", "log1p(-x)"),
    ("log1p(exp(x))", "logaddexp(x, 0)"),
    ("log(exp(x) + exp(y))", "logaddexp(x, y)"),
    ("log(sigmoid(x))", "-logaddexp(-x, 0)"),
    ("log1p(-sigmoid(x))", "-logaddexp(x, 0)"),
    ("(exp(x) - exp(-x)) / (exp(x) + exp(-x))", "tanh(x)"),
    ("expm1(x) / (1 + exp(x))", "tanh(0.5 * x)"),
    ("-expm1(x) / (1 + exp(x))", "-tanh(0.5 * x)"),
    ("sinh(x) / cosh(x)", "tanh(x)"),
    ("exp(x) / square(1 + exp(x))", "sigmoid_slope(x)"),
    ("exp(x) / (1 + exp(x))", "sigmoid(x)"),
    ("a * exp(x) / (1 + exp(x))", "a * sigmoid(x)"),
    ("a / (1 + exp(x))", "a * sigmoid(-x)"),
    ("(1 + exp(x)) ** -1", "sigmoid(-x)"),
    ("1 - sigmoid(x)", "sigmoid(-x)"),
    ("sigmoid(x) * sigmoid(-x)", "sigmoid_slope(x)"),
    ("1 + erf(x)", "erfc(-x)"),
    ("a + a * erf(x)", "a * erfc(-x)"),
    ("1 - erf(x)", "erfc(x)"),
    ("1 + tanh(x)", "2 * sigmoid(2 * x)"),
    ("a + a * tanh(x)", "a * (2 * sigmoid(2 * x))"),
    ("1 - tanh(x)", "2 * sigmoid(-2 * x)"),
    ("1 - square(tanh(x))", "4 * sigmoid_slope(2 * x)"),
]

_Rule = tuple[tuple[patterns.Pattern, ...], str]


@cache
def _rules() -> dict[str, list[_Rule]]:
    by_op: dict[str, list[_Rule]] = {}
    for before, after in (*_STABLE, *_POWERS, *_EXACT):
        pattern = patterns.parse(before)
        assert isinstance(pattern, tuple)
        by_op.setdefault(pattern[0], []).append((pattern[1], after))
    return by_op


def rewrite(op: str, args: tuple[Node, ...], apply: Callable[..., Node]) -> Node | None:
    """What `op(*args)` becomes, if a rule fits."""
    if args[-1].kind is Kind.INT:  # the rules' functions and numbers are real
        return None
    for parts, after in _rules().get(op, ()):
        for bindings in patterns.match_args(op, parts, args, {}):
            return patterns.fill(patterns.parse(after), bindings, apply)
    return None
