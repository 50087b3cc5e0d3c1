"""A graph as one call runs it: with its branches taken, and without the steps that do nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opgen.caching import cached_property
from opgen.ir import build, meta
from opgen.ir.graph import Graph, Output
from opgen.ir.indexing import Gather, Scatter, Slice, TopK
from opgen.ir.node import Node, arrays, walk
from opgen.ir.structural import Rearrange, Role, role, structure
from opgen.runtime.function import Function
from opgen.tools.samples.indices import count_hits


class Resolved:
    """`arguments` are those of a call on host arrays. `real` is the type that it computes in."""

    def __init__(self, function: Function, arguments: Sequence[Any], real: str) -> None:
        self._function, self._arguments, self.real = function, arguments, real
        self.call, _ = function.prepare(function.bind(arguments)[0])
        self.evaluate = self.call.evaluate
        self.given = dict(zip(function.graph.parameters, arguments))
        self._values: dict[Node, Any] = {}
        program = function.program
        pairs = zip(program.outputs, program.graph.outputs)
        self._outputs = [value for value, output in pairs if self.evaluate(output.present)]

    @cached_property
    def outputs(self) -> list[Node]:
        return [self.resolve(node) for node in self._outputs]

    def is_constant(self, node: Node) -> bool:
        return node.host or node in self.call.scalars

    def shape(self, node: Node) -> tuple[int, ...]:
        return tuple(map(int, self.evaluate(node.shape)))

    def value(self, node: Node) -> Any:
        """By the `numpy` back end."""

        def graph() -> Graph:
            outputs = (Output("value", node),)
            return self._function.graph._replace(outputs=outputs, checks=(), names={})

        if self.is_constant(node):
            return np.asarray(self.call.value(node))
        if node not in self._values:
            function = self._function.derived(("value", node), graph)
            (self._values[node],) = function.run(self._arguments, backend="numpy", seed=0)
        return self._values[node]

    def is_inside(self, op: Gather | Scatter) -> bool:
        """Whether every index of this call is valid, so that a peer need not test any."""
        size = self.shape(op.values()[0])[self.evaluate(op.axis)[0]]
        ranks = structure(op.indices)
        if isinstance(ranks, TopK):
            return bool(self.shape(ranks.source)[self.evaluate(ranks.axis)[0]] <= size)
        found = self.value(op.indices)
        return bool(np.all((found >= 0) & (found < size)))

    @cached_property
    def _guards(self) -> dict[Node, Node]:
        """What is left of a `where` that only fills, or wraps, indices which this call lacks."""
        nodes = walk(self._outputs, self.evaluate.live_args)
        ops = [op for op in map(structure, nodes) if isinstance(op, Gather | Scatter)]
        valid = (Gather(op.values()[0], op.indices, op.axis) for op in ops if self.is_inside(op))
        fills = {op.inside(build) for op in valid}
        indexing = set(arrays(op.indices for op in ops))
        found = {}
        for node in (node for node in nodes if node.op == "where" and not node.host):
            condition, then, otherwise = node.args
            while condition.op == "select":
                condition = self.evaluate.taken(condition)
            wraps = condition.op == "less" and condition.args == (otherwise, meta.const(0))
            if condition in fills:
                found[node] = then
            elif wraps and node in indexing and not np.any(self.value(condition)):
                found[node] = otherwise
        return {old: new for old, new in found.items() if self.shape(old) == self.shape(new)}

    def resolve(self, node: Node) -> Node:
        while not node.host:
            if node.op == "select":
                node = self.evaluate.taken(node)
            elif node in self._guards:
                node = self._guards[node]
            elif self._is_identity(node):
                node = node.args[0]
            elif self.reshapes(node) and self.shape(node) == self.shape(self.flat(node)):
                node = self.flat(node)
            else:
                break
        return node

    def _is_identity(self, node: Node) -> bool:
        if node.op == "cast":
            return self.evaluate(node.args[1]) in (None, self.real, "int64")
        if isinstance(op := structure(node), Slice):
            return self.shape(node) == self.shape(op.source) and self.evaluate(op.step) > 0
        reshapes = role(node) in (Role.BROADCAST, Role.REDUCTION)
        return reshapes and self.shape(node) == self.shape(node.args[0])

    def reshapes(self, node: Node) -> bool:
        """Whether it has its operand's elements, in the same order."""
        if isinstance(op := structure(node), Rearrange):
            taken = [axis for axis in self.evaluate(op.order) if axis is not None]
            return taken == sorted(taken)
        return node.op == "regroup"

    def flat(self, node: Node) -> Node:
        """The value before any reshaping."""
        while self.reshapes(node):
            node = self.resolve(node.args[0])
        return node

    def operands(self, node: Node) -> Sequence[Node]:
        if self.is_constant(node):
            return ()
        args = op.values() if (op := structure(node)) else node.args
        return [self.resolve(arg) for arg in args if arg.kind.numeric]

    def _share_read(self, source: Node, reader: Node) -> float:
        op, shape = structure(reader), self.shape(source)
        if isinstance(op, Slice):
            return math.prod(self.shape(reader)) / max(math.prod(shape), 1)
        if not isinstance(op, Gather) or self.resolve(op.indices) is source or 0 in shape:
            return 1
        return float(np.mean(count_hits(shape, self.value(op.indices), self.evaluate(op.axis)) > 0))

    def unread_bytes(self) -> int:
        """Of the arguments: the parts that no lookup or slice touches, and nothing else reads."""
        shares = dict.fromkeys(self.outputs, 1.0)
        for node in reversed(walk(self.outputs, self.operands)):
            for arg in self.operands(node):
                alike = not structure(node) and self.shape(node) == self.shape(arg)
                passes = alike or node.op in ("rearrange", "regroup")
                share = min(shares[node], 1) if passes else self._share_read(arg, node)
                shares[arg] = shares.get(arg, 0) + share
        return sum(
            round(value.nbytes * max(1 - shares.get(node, 0), 0))
            for node, value in self.given.items()
            if isinstance(value, np.ndarray)
        )
