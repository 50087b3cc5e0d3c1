"""The floats that a traced function decides by, rounded at each step as NumPy rounds them.

Fused code keeps more digits than its arrays' types have. That is harmless until a comparison or a
`floor` turns a last digit into a different answer. So each step is remembered, and the ones that
lead to such a decision are built again with their roundings.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from opgen.ir import build, comparisons, dtypes
from opgen.ir.node import Kind, Node, walk
from opgen.ir.rewrite import Rewriter, rebuild
from opgen.transforms.numpy_code import float8

VIEWS = ("rearrange", "broadcast", "piece", "slice", "regroup")


def _in_dtype(node: Node, dtype: str) -> Node:
    return (float8.overflowing if dtype in dtypes.FLOAT8 else comparisons.in_dtype)(node, dtype)


class FloatStep(NamedTuple):
    """An operation that IEEE 754 rounds correctly, so that it can be repeated bit for bit."""

    make: Callable[[Sequence[Node]], Node]
    operands: Sequence[Node]


class Roundings:
    """`example` gives a host node's value in the traced call."""

    def __init__(self, example: Callable[[Node], str | None]) -> None:
        self._example = example
        self._dtypes: dict[Node, str] = {}
        self._steps: dict[Node, FloatStep] = {}
        self._exact: dict[Node, Node] = {}
        self._rough: set[Node] = set()
        self._numbers: set[tuple[Node, str]] = set()  # those that a decision has rounded

    def dtype(self, node: Node) -> str:
        """The type that NumPy gives a real array."""
        while node not in self._dtypes and node.op in VIEWS:
            node = node.args[0]
        return self._dtypes.get(node) or self._example(node.dtype) or "float64"

    def is_rough(self, node: Node) -> bool:
        """Whether its last bits differ from NumPy's anyway, so that float64 would gain nothing."""
        while node not in self._rough and node.op in VIEWS:
            node = node.args[0]
        return node in self._rough

    def record(self, node: Node, dtype: str, step: FloatStep | None, rough: bool = False) -> None:
        if rough:
            self._rough.add(node)
            dtype = (
                "float32" if dtype == "float64" and self._example(node.dtype) != dtype else dtype
            )
        if node.op not in ("input", "slot") and not (step and node in step.operands):
            self._dtypes.setdefault(node, dtype)
            if step:
                self._steps.setdefault(node, step)

    def remember(self, node: Node, dtype: str, operands: Sequence[Node]) -> None:
        """As `record`, for a value that can be made again by replacing its operands."""
        reals = [each for each in operands if each.kind is Kind.REAL and not each.host]
        step = FloatStep(lambda exact: Rewriter(dict(zip(reals, exact)))(node), reals)
        self.record(node, dtype, step)

    def settled(self, node: Node, dtype: str) -> Node:
        """An operand as earlier decisions saw it, for `where(x >= 0.1, sqrt(x - 0.1), 0)`."""
        if (node, dtype) in self._numbers:
            return _in_dtype(node, dtype)
        repeated = node in self._steps and self.dtype(node) in dtypes.HALVES
        return self._exact.get(node, node) if repeated else node

    def operand(self, node: Node, dtype: str) -> Node:
        """NumPy's value of an operand, in a step that computes in `dtype`."""
        if node.kind is not Kind.REAL and not node.host:
            return node
        if not node.host:
            return self.exact(node)
        if dtype in dtypes.HALVES:
            self._numbers.add((node, dtype))
        return _in_dtype(node, dtype)

    def exact(self, root: Node) -> Node:
        """NumPy's value of a real array."""

        def pending(node: Node) -> list[Node]:
            step = None if node in self._exact else self._step(node)
            return [n for n in step.operands if n.kind is Kind.REAL and not n.host] if step else []

        for node in walk([root], pending):
            if node not in self._exact:
                self._exact[node] = node  # a rewrite can lead from a value back to itself
                dtype, value = self.dtype(node), node
                if step := self._step(node):
                    value = step.make([self._input(node, each) for each in step.operands])
                is_exact = value.op == "input" or node.op in VIEWS or build.is_draw(value)
                value = self._exact[node] = value if is_exact else _in_dtype(value, dtype)
                self._exact.setdefault(value, value)
                self._dtypes.setdefault(value, dtype)
        return self._exact[root]

    def _input(self, node: Node, operand: Node) -> Node:
        needless = node in self._rough and not operand.host and self.dtype(operand) == "float64"
        return operand if needless else self.operand(operand, self.dtype(node))

    def _step(self, node: Node) -> FloatStep | None:
        if node in self._steps or node.op not in VIEWS:
            return self._steps.get(node)
        return FloatStep(lambda source: rebuild(node, [*source, *node.args[1:]]), node.args[:1])
