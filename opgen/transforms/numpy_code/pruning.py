"""Takes out of a traced graph the branches and roundings that its inputs' dtypes make needless."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from opgen.ir import build, comparisons, dtypes, meta
from opgen.ir.node import Kind, Node, ancestors, arrays
from opgen.ir.rewrite import Rewriter
from opgen.plan.program import names_a_float


class Pruner(Rewriter):
    """For the graph of `results`. `example` gives a dtype node's value, the same in every call."""

    def __init__(self, results: Sequence[Node], example: Callable[[Node], Any]) -> None:
        super().__init__({})
        self._example = example
        reals = [node for node in ancestors(results) if node.kind is Kind.REAL]
        read = {example(node.dtype) for node in reals if node.op == "input"}
        named = [node.args[1] for node in arrays(results) if names_a_float(node)]
        widens = any(dtype.op == "select" or example(dtype) == "float64" for dtype in named)
        # The type that the kernel is sure to compute in, whatever casts are taken out.
        self._real = "float64" if "float64" in read else "float32" if read and not widens else ""

    def rewrite(self, node: Node) -> Node:
        if node.op == "is_choice" and node.args[0].kind is Kind.DTYPE:
            return meta.const(self._example(node))
        if node.op in comparisons.ROUNDS_NUMBERS:  # `rebuild` would put an idle cast back
            return build.apply(node.op, *(self.done[arg] for arg in node.args))
        node = super().rewrite(node)
        is_cast = node.op == "cast" and node.kind is Kind.REAL and not node.host
        return node.args[0] if is_cast and self._is_idle(*node.args) else node

    def _is_idle(self, value: Node, dtype: Node) -> bool:
        if dtype.op == "select":
            return False
        name: str | None = self._example(dtype)
        if name in (self._real, "float64"):
            return name == self._real
        stored = comparisons.stored_dtype(value)
        return stored is not None and dtypes.promote(self._example(stored), name) == name
