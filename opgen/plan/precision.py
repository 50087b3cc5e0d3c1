"""Finds the values of a program that need more than a float, around the functions of `tails.py`.

Such a function magnifies the rounding of its argument: exp(-80) has 80 times the relative error of
-80. So an argument that is a short formula of the inputs is computed *twofold*, as a float and
what that float has lost. And the function's result may be subnormal where a product with it is
not, so it stays *scaled*, as a float and a factor, until it has been multiplied.

The graph does not change. The printers spell these values in types of their own.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from opgen.ir import build, meta
from opgen.ir.node import Kind, Node, walk
from opgen.ir.structural import unwrap
from opgen.plan.tails import WHOLE, Tail, tail

_ROUNDING = ("add", "subtract", "multiply", "divide", "square", "cube")
_TWOFOLD = (*_ROUNDING, "negative", "maximum", "minimum")
_EXACT = ("abs", "clip", "where", "select", "cast")
_MOST_ROUNDINGS = 16
# A softmax that is given its maximum must repeat the exp that was summed, and be as fast.
_OF_ONE_ARRAY = ("exp", "expm1")
_ONLY_SCALED = (
    *("twice_normal_cdf", "gaussian", "gelu_sigmoid", "gelu_sigmoid_slope"),
    *("tanh_softplus", "tanh_softplus_slope", *WHOLE),
)
_GATES = ("sigmoid", "sigmoid_slope", "softplus")


class Precision(NamedTuple):
    tails: dict[Node, Tail]  # the calls that give a scaled value
    twofold: set[Node]
    scaled: set[Node]  # computed so: the calls, and products of them
    passed: dict[Node, list[Node]]  # for each of those products, the operands that it takes scaled
    held: set[Node]  # all those operands. Any other scaled value is rounded at once.
    rests: dict[Node, Node]  # for each host value in a twofold one, what float32 loses of it
    unbroken: set[Node]  # those that would cost accuracy if a kernel kept them as floats

    def accepts(self, user: Node, operand: Node) -> bool:
        """Whether `user` takes the operand in the form that it has, and not as a float."""
        if operand in self.twofold:
            return user in self.twofold or user in self.tails
        return operand not in self.held or operand in self.passed.get(user, ())


class _Origin(NamedTuple):
    """Of a value that is a short formula of the inputs."""

    arrays: frozenset[Node]
    roundings: int


def _values(node: Node) -> list[Node]:
    """The reals that a pointwise node computes with."""
    return [unwrap(arg) for arg in node.args if arg.kind is Kind.REAL]


def _is_power_of_two(node: Node) -> bool:
    return node.op == "const" and abs(math.frexp(node.param)[0]) == 0.5


def _rounds(node: Node) -> bool:
    factors = {"multiply": node.args, "divide": node.args[1:]}.get(node.op, ())
    return node.op in _ROUNDING and not any(map(_is_power_of_two, factors))


def _origins(
    work: Sequence[Node], computed: Collection[Node], ends: set[Node]
) -> dict[Node, _Origin]:
    found: dict[Node, _Origin] = {}
    for node in work:
        values = _values(node)
        for read in (each for each in values if each not in computed):
            found[read] = _Origin(frozenset(() if read.host else [read]), 0)
        if node.op not in (*_TWOFOLD, *_EXACT) or not values or not found.keys() >= set(values):
            continue
        roundings = sum(found[each].roundings for each in values) + _rounds(node)
        arrays = frozenset[Node]().union(*(found[each].arrays for each in values))
        carries = node.op in _TWOFOLD and node not in ends and roundings <= _MOST_ROUNDINGS
        if len(arrays) <= 2 and (carries or not roundings):
            found[node] = _Origin(arrays, roundings)
    return found


def _factors(node: Node) -> list[Node]:
    """The operands to which the node is proportional."""
    values = _values(node)
    if node.op == "divide":
        return [each for each in values if each is not values[1]]
    return values if node.op in ("multiply", "select", "negative") else []


def _magnified(work: Sequence[Node], ends: set[Node]) -> set[Node]:
    """The values that go on to be multiplied by what may be large."""
    found: set[Node] = set()
    for node in reversed(work):
        is_slight = any(
            each.op == "const" and 0.25 <= abs(each.param) <= 2 for each in _values(node)
        )
        if node in found or (node.op in ("multiply", "divide") and not is_slight):
            found.update(each for each in _factors(node) if each not in ends)
    return found


def _rest(host: Node) -> Node:
    return build.apply("subtract", host, build.cast(host, meta.dtype("float32")))


def precision(work: Sequence[Node], computed: Collection[Node], ends: Iterable[Node]) -> Precision:
    """`work` is the pointwise part of what a function has `computed`, in order.

    Kernels put in or take out the `ends`, so those are floats, and nothing looks into them.
    """
    closed = set(ends)
    inside = set(work) - closed
    calls = {node: found for node in work if (found := tail(node, inside.__contains__))}
    if not calls:
        return Precision({}, set(), set(), {}, set(), {}, set())
    origins, magnified = _origins(work, computed, closed), _magnified(work, closed)

    def roundings(node: Node) -> int:
        return origins[node].roundings if node in origins else 0

    users = Counter(value for node in work for value in _values(node))

    def is_better_apart(node: Node, call: Tail) -> bool:
        if call.function not in WHOLE:
            return False
        if call.function == "gelu_slope":  # A sum is never scaled, but its terms may be needed.
            return roundings(call.argument) > 0 or any(users[each] > 1 for each in _values(node))
        return roundings(call.argument) > 0 or node in magnified

    calls = {node: call for node, call in calls.items() if not is_better_apart(node, call)}

    def is_carried(call: Tail) -> bool:
        if not roundings(call.argument):
            return False
        return call.function not in _OF_ONE_ARRAY or len(origins[call.argument].arrays) == 1

    # The gates of one argument share an exp, so all are scaled if one is.
    gated = {call.argument for node, call in calls.items() if node in magnified} & origins.keys()
    tails = {
        node: call
        for node, call in calls.items()
        if call.function in _ONLY_SCALED
        or is_carried(call)
        or (call.function in _GATES and call.argument in gated)
    }
    arguments = [call.argument for call in tails.values() if roundings(call.argument)]
    twofold = set(walk(arguments, lambda node: filter(roundings, _values(node))))
    hosts = (each for node in work if node in twofold for each in _values(node) if each.host)
    rests = {host: _rest(host) for host in hosts if host.args or host.op == "attr"}

    scaled, passed = set(tails), {}
    for node in work:
        if taken := [each for each in _factors(node) if each in scaled and each in magnified]:
            scaled.add(node)
            passed[node] = taken
    held = {each for taken in passed.values() for each in taken}

    # A computed argument brings an error of its own, beside which keeping costs nothing.
    accurate = {node for node, call in tails.items() if call.argument in origins}
    before = walk(accurate, lambda node: filter(inside.__contains__, _values(node)))
    unbroken = set(before) - accurate
    for node, taken in passed.items():
        if not accurate.isdisjoint(taken):
            accurate.add(node)
    return Precision(tails, twofold, scaled, passed, held, rests, unbroken | (accurate & held))
