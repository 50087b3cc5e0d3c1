"""What an op's graph does with arguments of some shapes, found without running it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from opgen.caching import cached_property
from opgen.ir.evaluate import AbsentError, ArrayType, Evaluator
from opgen.ir.graph import Graph, Output
from opgen.ir.indexing import Gather, Scatter, Shift
from opgen.ir.node import Kind, Node, walk
from opgen.ir.shapes import Dim, ShapeError
from opgen.ir.structural import structure
from opgen.runtime.function import Function

Shape = tuple[int, ...]
Shapes = dict[str, Shape]
Lookup = Gather | Scatter | Shift  # Its second value says where on an axis of its first.
Operands = Callable[[Node], Sequence[Node]]

TYPES = {Kind.REAL: "float32", Kind.INT: "int64", Kind.BOOL: "bool"}


def nearest_first(options: Sequence[Sequence[Any]]) -> Iterator[tuple[Any, ...]]:
    """The product of the options, those that differ least from all the first ones first."""
    places = [at for at, values in enumerate(options) if len(values) > 1]
    for count in range(len(places) + 1):
        for changed in itertools.combinations(places, count):
            yield from itertools.product(
                *(values[1:] if at in changed else values[:1] for at, values in enumerate(options))
            )


def any_branch(node: Node) -> Sequence[Node]:
    """The arrays that a node may be computed from."""
    args = (node.args[0].args[node.param],) if node.op == "result" else node.args
    return [arg for arg in args if not arg.host]


def lookups(nodes: Iterable[Node]) -> list[Lookup]:
    return [op for op in map(structure, nodes) if isinstance(op, Gather | Scatter | Shift)]


def origins(root: Node, operands: Operands = any_branch) -> list[str]:
    """The inputs whose numbers flow into a value, and do not only choose or place its elements."""

    def flowing(node: Node) -> Sequence[Node]:
        args = operands(node) if not node.host else ()
        if node.op == "argtopk":
            return ()
        for op in lookups([node]):
            args = op.linear_values()
        return [arg for arg in args if arg.kind is root.kind]

    return [node.param[0] for node in walk([root], flowing) if node.op == "input"]


class Probe:
    """One call. An input without a shape is absent."""

    def __init__(
        self, function: Function, attrs: Mapping[str, Any], shapes: Mapping[str, Shape]
    ) -> None:
        self.function, self.attrs, self.given = function, attrs, shapes
        self.graph = function.graph
        bound: dict[Node, Any] = {}
        for node in self.graph.parameters:
            name = node.param[0]
            if not node.host and name in shapes:
                bound[node] = ArrayType(tuple(map(Dim, shapes[name])), TYPES[node.kind])
            else:
                bound[node] = attrs.get(name)
        self.evaluate = Evaluator(bound)

    def operands(self, node: Node) -> Sequence[Node]:
        args = (self.evaluate.taken(node),) if node.op == "select" else any_branch(node)
        return [arg for arg in args if not arg.host]

    @cached_property
    def nodes(self) -> list[Node]:
        """The arrays that this call computes."""
        outputs = (out.value for out in self.graph.outputs if self.evaluate(out.present))
        return walk((node for node in outputs if not node.host), self.operands)

    def shape(self, node: Node) -> Shape:
        return tuple(map(int, self.evaluate(node.shape)))

    @cached_property
    def shapes(self) -> list[Shape] | None:
        """Of those arrays and of all inputs. None where they do not fit; `require` has no say."""
        try:
            for node in self.nodes:  # The axis of a scan has no part in its shape.
                for arg in (arg for arg in node.args if arg.kind is Kind.AXES):
                    self.evaluate(arg)
            return [*self.given.values(), *map(self.shape, self.nodes)]
        except (AbsentError, ShapeError):
            return None

    def values(self, nodes: Sequence[Node], arrays: Mapping[str, Any]) -> list[Any]:
        """Of some of the nodes. An input that `arrays` lacks is all zeros."""

        def graph() -> Graph:
            outputs = tuple(Output(f"value{at}", node) for at, node in enumerate(nodes))
            return self.graph._replace(outputs=outputs, checks=(), names={})

        def argument(node: Node) -> Any:
            name = node.param[0]
            if node.host or name not in self.given:
                return self.attrs.get(name)
            value = arrays.get(name, np.zeros((), TYPES[node.kind]))
            return np.broadcast_to(value, self.given[name])

        function = self.function.derived(("values", *nodes), graph)
        arguments = [argument(node) for node in self.graph.parameters]
        return function.run(arguments, backend="numpy", seed=0)
