"""A forward that also gives some of its reductions, and a gradient that takes them.

Such a reduction, or a top-k, is a *statistic*. Equal expressions are one node, so those that a
gradient repeats are found by looking them up in the forward, whether it was derived or written.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from opgen.ir import build, derive, meta
from opgen.ir.graph import Graph, Output, Pullback
from opgen.ir.node import Kind, Node, arrays
from opgen.ir.primitives import PRIMITIVES, Typing
from opgen.ir.rewrite import Rewriter, Stripper
from opgen.ir.structural import structure, subtracted_maximum

KINDS = ("reduce", "argtopk")  # the ops whose results may be statistics


def reads_same_inputs(forward: Graph, gradient: Pullback) -> bool:
    """Inputs are known by name, so a cotangent could be mistaken for an input that is not saved."""
    parameters = gradient.graph.parameters
    others = [parameters[at] for at in (*gradient.cotangents, *gradient.saved_outputs)]
    return set(others).isdisjoint(forward.parameters)


def searched_for(nodes: Sequence[Node]) -> set[Node]:
    """The maxima and minima that elements are compared with, as in the gradient of `max`.

    A kept one might equal no element, if another kernel rounds them otherwise or a hook stores the
    inputs with fewer bits. The gradient would then go nowhere.
    """
    # For each value that is made of reductions alone, or moves some:
    extremes: dict[Node, set[Node]] = {}
    found: set[Node] = set()
    for node in nodes:
        args = [arg for arg in node.args if not arg.host]
        behind = set[Node]().union(*(extremes.get(arg, ()) for arg in args))
        moves = node.op == "where" or structure(node)
        if node.op == "reduce":
            extremes[node] = set() if node.param == "sum" else {node}
        elif (args and all(arg in extremes for arg in args)) or (behind and moves):
            extremes[node] = behind
        elif node.op in PRIMITIVES and PRIMITIVES[node.op].typing is Typing.COMPARISON:
            found |= behind
    return found


def giving(forward: Graph, statistics: Mapping[Node, str], real: str) -> Graph:
    """The forward, with the statistics as further outputs, in the type that it computes in."""
    outputs = [
        Output(name, build.typed(build.stop_gradient(node), _stored_as(node, real)))
        for node, name in statistics.items()
    ]
    return forward._replace(outputs=(*forward.outputs, *outputs))


def _stored_as(node: Node, real: str) -> Node:
    return meta.dtype(real if node.kind is Kind.REAL else "int64")


class _Taking(Rewriter):
    """Also keeps it evident that `exp(x - max(x))` cannot overflow, once the maximum is an input.

    A kernel then takes a cheaper exp, and stays finite if x was stored with fewer bits.
    """

    def __init__(self, replacements: Mapping[Node, Node], strip: Stripper) -> None:
        super().__init__(replacements)
        self._strip, self._kept = strip, set(map(strip, replacements))

    def rewrite(self, node: Node) -> Node:
        if node.op != "exp" or subtracted_maximum(self._strip(node.args[0])) not in self._kept:
            return super().rewrite(node)
        shifted = self.done[node.args[0]]
        bounded = build.apply("minimum", shifted, meta.const(0.0))
        return build.apply("exp", build.surrogate(bounded, shifted))


def taking(gradient: Pullback, statistics: Mapping[Node, str], first: int) -> Pullback:
    """The gradient that reads the statistics, which are the forward's outputs from `first` on."""
    graph, strip = gradient.graph, Stripper()
    given: dict[Node, Node] = {}
    for node, name in statistics.items():
        name = derive.unused_name(name, [*graph.parameters, *given.values()])
        given[node] = build.array_input(name, node.kind)
    replacements = {
        node: _in_place_of(node, given[strip(node)])
        for node in arrays(output.value for output in graph.outputs)
        if node.op in KINDS and strip(node) in given
    }
    count = len(graph.inputs)
    parameters = (*graph.parameters[:count], *given.values(), *graph.parameters[count:])
    rewritten = derive.rewritten(graph, _Taking(replacements, strip))
    return gradient._replace(
        graph=rewritten._replace(parameters=parameters),
        saved_outputs={
            **gradient.saved_outputs,
            **{count + at: first + at for at in range(len(given))},
        },
    )


def _in_place_of(reduction: Node, kept: Node) -> Node:
    """The kept value, with the reduction's derivatives: it is no constant to a second gradient."""
    shape, axes = reduction.shape, reduction.args[1]
    if reduction.op != "reduce":
        return build.broadcast(kept, shape)
    # Over axes of length 1 this computes nothing, but it tells kernels that the value is a row's.
    value = build.reduce(reduction.param, build.broadcast(kept, shape), axes)
    value = build.broadcast(value, shape)
    if reduction.kind is Kind.REAL:
        value = build.surrogate(value, reduction)
    return build.typed(value, reduction.dtype)
