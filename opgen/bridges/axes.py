"""Which shapes and numbers a call works out on the host. The bridges follow axes through them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from opgen.ir.evaluate import Evaluator
from opgen.ir.node import Node, walk


def evaluated(roots: Iterable[Node], evaluate: Evaluator) -> list[Node]:
    """The host nodes, and the inputs, that the values of `roots` come from; arguments first."""

    def needs(node: Node) -> Sequence[Node]:
        return (node.args[0], evaluate.taken(node)) if node.op == "select" else node.args

    return walk((root for root in roots if evaluate.or_none(root) is not None), needs)
