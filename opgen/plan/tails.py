"""Recognises the functions whose tails fall exponentially, however a formula spells them."""

import math
from collections.abc import Callable, Iterator
from itertools import permutations, product
from typing import NamedTuple

from opgen.ir.node import Node
from opgen.ir.structural import unwrap

_ALONE = ("exp", "expm1", "erfc", "sigmoid", "sigmoid_slope")
# Spellings of one constant, such as sqrt(0.5) and 1 / sqrt(2), differ in their last bits.
_SAME_CONSTANT = 1e-15
# Above this, softplus(x) is x in float64.
_SOFTPLUS_IS_X = 37
# The tanh form of gelu is x times the sigmoid of this cubic, given as coefficients by power.
_GELU_CUBIC = {1: math.sqrt(8 / math.pi), 3: math.sqrt(8 / math.pi) * 0.044715}
_DEEPEST_CUBIC = 8
# These take in the calls of other tails. They are quicker, but neither scale nor take a low word.
WHOLE = ("gelu", "tanh_gelu", "gelu_slope")

# Whether a node may be looked into. A kernel may be given the value of any other.
IsOpen = Callable[[Node], bool]


class Tail(NamedTuple):
    """A node as `function` of `argument`, or of its negative."""

    function: str
    argument: Node
    negated: bool = False


def _args(node: Node) -> list[Node]:
    return [unwrap(arg) for arg in node.args]


def _multiples(node: Node, is_open: IsOpen) -> Iterator[tuple[float, Node]]:
    """Each way to see the node as a constant times another, from the outside in."""
    factor = 1.0
    while True:
        yield factor, node
        if not is_open(node):
            return
        match node.op, _args(node):
            case "negative", [inner]:
                factor = -factor
            case "multiply", [inner, by] if by.op == "const":
                factor *= by.param
            case "multiply", [by, inner] if by.op == "const":
                factor *= by.param
            case "divide", [inner, by] if by.op == "const" and by.param:
                factor /= by.param
            case _:
                return
        node = inner


def _is(value: float, constant: float) -> bool:
    return math.isclose(value, constant, rel_tol=_SAME_CONSTANT)


def _normal_cdfs(argument: Node, is_open: IsOpen) -> list[Tail]:
    return [
        Tail("twice_normal_cdf", x, factor > 0)
        for factor, x in _multiples(argument, is_open)
        if _is(abs(factor), math.sqrt(0.5))
    ]


def _gaussians(argument: Node, is_open: IsOpen) -> list[Tail]:
    *_, (factor, square) = _multiples(argument, is_open)
    if square.op not in ("square", "multiply") or not is_open(square):
        return []
    sides = _args(square)
    seconds = {x: second for second, x in _multiples(sides[-1], is_open)}
    return [
        Tail("gaussian", x)
        for first, x in _multiples(sides[0], is_open)
        if x in seconds and _is(factor * first * seconds[x], -0.5)
    ]


def _terms(node: Node, is_open: IsOpen, depth: int) -> list[tuple[float, list[Node]]]:
    """The node, multiplied out. A term is a constant and the other factors."""
    if node.op == "const":
        return [(node.param, [])]
    *_, (factor, node) = _multiples(node, is_open)
    parts = _args(node) * {"add": 1, "multiply": 1, "square": 2, "cube": 3}.get(node.op, 0)
    if parts and depth and is_open(node):
        sums = [_terms(part, is_open, depth - 1) for part in parts]
        picks = [[t] for each in sums for t in each] if node.op == "add" else [*product(*sums)]
        if len(picks) <= len(_GELU_CUBIC):
            return [
                (factor * math.prod(c for c, _ in pick), [x for _, xs in pick for x in xs])
                for pick in picks
            ]
    return [(factor, [node])]


def _gelu_gates(function: str, argument: Node, is_open: IsOpen) -> list[Tail]:
    terms = _terms(argument, is_open, _DEEPEST_CUBIC)
    found = {len(factors): constant for constant, factors in terms}
    variables = {x for _, factors in terms for x in factors}
    return [
        Tail(f"gelu_{function}", x, sign < 0 and function == "sigmoid")
        for x in variables
        for sign in (1, -1)
        if len(variables) == 1 and found.keys() == _GELU_CUBIC.keys()
        if all(_is(sign * found[power], each) for power, each in _GELU_CUBIC.items())
    ]


def _is_bounded_below(node: Node) -> bool:
    bounds = _args(node) if node.op == "maximum" else []
    return any(each.op == "const" and math.isfinite(each.param) for each in bounds)


def _is_call(node: Node, op: str, wanted: Tail, is_open: IsOpen) -> bool:
    return node.op == op and is_open(node) and tail(node, is_open) == wanted


def _is_normal_cdf(node: Node, x: Node, is_open: IsOpen) -> bool:
    *_, (factor, call) = _multiples(node, is_open)
    return factor == 0.5 and _is_call(call, "erfc", Tail("twice_normal_cdf", x), is_open)


def _gelu(node: Node, is_open: IsOpen) -> Tail | None:
    """`x` times either gate of gelu. At -inf that is NaN and the function is 0."""
    for x, gate in permutations(_args(node)):
        if _is_bounded_below(x) and _is_normal_cdf(gate, x, is_open):
            return Tail("gelu", x)
        if _is_bounded_below(x) and _is_call(gate, "sigmoid", Tail("gelu_sigmoid", x), is_open):
            return Tail("tanh_gelu", x)
    return None


def _gelu_slope(node: Node, is_open: IsOpen) -> Tail | None:
    """`cdf(x) + x * pdf(x)`, of the normal distribution."""
    for cdf, rest in permutations(_args(node)):
        match _terms(rest, is_open, 1) if rest.op in ("multiply", "divide") else []:
            case [(factor, [_, _] as factors)] if _is(factor, math.sqrt(0.5 / math.pi)):
                for x, bell in permutations(factors):
                    is_bell = _is_call(bell, "exp", Tail("gaussian", x), is_open)
                    if is_bell and _is_normal_cdf(cdf, x, is_open):
                        return Tail("gelu_slope", x)
    return None


def _softplus_argument(node: Node) -> Node | None:
    if node.op == "logaddexp":
        for x, zero in (_args(node), _args(node)[::-1]):
            if (zero.op, zero.param) == ("const", 0):
                return x
    return None


def _under_softplus(node: Node, is_open: IsOpen, least_bound: float) -> Node | None:
    """The `x` of a softplus, which may be replaced by `x` itself above a bound."""
    if not is_open(node):
        return None
    if node.op != "where":
        return _softplus_argument(node)
    test, x, below = _args(node)
    if test.op != "greater" or not is_open(below) or _softplus_argument(below) is not x:
        return None
    tested, bound = _args(test)
    return x if tested is x and bound.op == "const" and bound.param >= least_bound else None


def tail(node: Node, is_open: IsOpen) -> Tail | None:
    """The function that takes in the most of the work before the node."""
    if x := _softplus_argument(node):
        return Tail("softplus", x)
    if node.op == "tanh":  # which is 1 in float64 from half as far out
        x = _under_softplus(unwrap(node.args[0]), is_open, _SOFTPLUS_IS_X / 2 + 1)
        return Tail("tanh_softplus", x) if x else None
    if node.op == "multiply":
        return _gelu(node, is_open)
    if node.op == "add":
        return _gelu_slope(node, is_open)
    if node.op not in _ALONE:
        return None
    (argument,) = _args(node)
    found = [Tail(node.op, argument)]
    if node.op == "erfc":
        found += _normal_cdfs(argument, is_open)
    elif node.op == "exp":
        found += _gaussians(argument, is_open)
    elif node.op in ("sigmoid", "sigmoid_slope"):
        found += _gelu_gates(node.op, argument, is_open)
    if node.op == "sigmoid_slope":
        for factor, inner in _multiples(argument, is_open):
            if factor == 2 and (x := _under_softplus(inner, is_open, _SOFTPLUS_IS_X)):
                found.append(Tail("tanh_softplus_slope", x))
    return found[-1]
