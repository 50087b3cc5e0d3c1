"""Graphs as they are under autocast, where half inputs count as float32 without being copied."""

from __future__ import annotations

from collections.abc import Callable

from opgen.ir import build, derive, meta
from opgen.ir.graph import Graph
from opgen.ir.node import Kind, Node
from opgen.ir.rewrite import Rewriter


def _wide_dtype(node: Node) -> Node:
    floats = node.kind is Kind.REAL
    return meta.promote([node.dtype, meta.dtype("float32")]) if floats else node.dtype


def _on_wide_inputs(graph: Graph, stored: Callable[[Node], Node]) -> Graph:
    """Nothing in it, such as a called op's result, is rounded to the type of a half input.

    `stored` gives the dtype for each of the original's outputs.
    """
    inputs = {node: build.typed(node, _wide_dtype(node)) for node in graph.inputs}
    wide = derive.rewritten(graph, Rewriter(inputs))
    outputs = (
        output._replace(value=build.typed(output.value, stored(usual.value)))
        for output, usual in zip(wide.outputs, graph.outputs)
    )
    return wide._replace(outputs=tuple(outputs))


def forward(graph: Graph) -> Graph:
    """Its float outputs are at least float32."""
    return _on_wide_inputs(graph, _wide_dtype)


def backward(graph: Graph) -> Graph:
    """The gradient of that, from the usual gradient's graph. Its outputs keep their types."""
    return _on_wide_inputs(graph, lambda value: value.dtype)
