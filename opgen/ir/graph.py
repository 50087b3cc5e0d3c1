"""A function as a graph. An op, a gradient, a fused and a batched function are all one of these."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from opgen.ir import build, meta
from opgen.ir.node import Node


class Check(NamedTuple):
    """A condition on a call's attributes and shapes."""

    condition: Node
    op: str
    text: str
    values: tuple[tuple[str, Node], ...] = ()  # quoted in the error
    hint: str = ""
    error: type[Exception] = ValueError

    def map(self, function: Callable[[Node], Node]) -> Check:
        values = tuple((label, function(node)) for label, node in self.values)
        return self._replace(condition=function(self.condition), values=values)

    def under(self, guard: Node) -> Check:
        return self._replace(condition=build.select(guard, self.condition, meta.TRUE))


class Output(NamedTuple):
    name: str
    value: Node  # its `dtype` is the storage type
    present: Node = meta.TRUE  # otherwise the result is None


class Graph(NamedTuple):
    name: str
    parameters: tuple[Node, ...]  # array inputs and attributes, in call order
    seeds: tuple[Node, ...]
    outputs: tuple[Output, ...]
    checks: tuple[Check, ...]
    names: Mapping[Node, str]  # what the author called intermediate values
    built_in: tuple[Node, ...] = ()  # parameters that are no longer read, and may be None
    order: int = 0  # how many times a graph was differentiated to give this one

    @property
    def inputs(self) -> list[Node]:
        return [node for node in self.parameters if not node.host]


class Pullback(NamedTuple):
    """A graph's gradient, and how to call it.

    It takes the saved values, a cotangent for each float output, and then the attributes.
    """

    graph: Graph
    saved_inputs: Mapping[int, int]  # its parameter's position -> the forward parameter's
    saved_outputs: Mapping[int, int]  # its parameter's position -> the forward output's
    cotangents: Mapping[int, int]  # likewise
    targets: tuple[int, ...]  # for each of its outputs, the forward parameter's position
