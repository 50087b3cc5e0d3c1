"""Cuts a graph at each reduction that crosses chunks, into rounds that need one chunk at a time.

A round gives each such reduction's value over one chunk, in the compute type. Combined over the
chunks, that total is an input of later rounds.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opgen.ir import build, meta
from opgen.ir.graph import Graph, Output
from opgen.ir.node import Kind, Node, walk
from opgen.ir.rewrite import Rewriter
from opgen.ir.structural import Role, role
from opgen.plan.chunking import Axes, Chunks


class RoundResult(NamedTuple):
    node: Node
    dtype: str
    output: int | None  # its place among the function's outputs; None for part of a total


class Round(NamedTuple):
    graph: Graph  # takes the function's parameters, then `totals`
    families: list[int]  # it runs once for each combination of their chunks
    totals: list[Node]
    reads: set[Node]  # the inputs and totals whose values it needs
    positional: bool  # whether a chunk's values depend on where it lies
    results: list[RoundResult]


def rounds(axes: Axes, chunks: Mapping[int, Chunks]) -> list[Round]:
    """In an order in which each total is complete before it is read."""
    chunked = [family for family, sizes in chunks.items() if len(sizes) > 1]
    crossing = {node for node in axes.live if axes.reduced(node).intersection(chunked)}
    level: dict[Node, int] = {}  # how many totals, one after another, a value waits for
    for node in axes.live:
        waits = [level[arg] for arg in axes.operands(node)]
        level[node] = max(waits, default=0) + (node in crossing)

    groups: dict[tuple[int, tuple[int, ...]], list[RoundResult]] = {}

    def add(result: RoundResult, when: int, families: set[int]) -> None:
        key = when, tuple(family for family in chunked if family in families)
        groups.setdefault(key, []).append(result)

    for node in axes.live:
        if node in crossing:
            dtype = axes.specialised.real if node.kind is Kind.REAL else "int64"
            families = axes.families(node) | axes.reduced(node)
            add(RoundResult(node, dtype, None), level[node] - 1, families)
    for at, (node, found) in enumerate(zip(axes.program.outputs, axes.specialised.outputs)):
        if found:
            add(RoundResult(node, found[1], at), level[node], axes.families(node))
    return [
        _round(axes, crossing, list(key[1]), groups[key])
        for key in sorted(groups, key=lambda key: key[0])
    ]


def _round(
    axes: Axes, crossing: set[Node], families: list[int], results: Sequence[RoundResult]
) -> Round:
    graph = axes.program.graph
    roots = [each.node.args[0] if each.output is None else each.node for each in results]
    needed = walk(roots, lambda node: () if node in crossing else axes.operands(node))
    totals = [node for node in needed if node in crossing]
    taken = {node.param[0] for node in graph.parameters}
    names = (name for at in range(len(taken) + len(totals)) if (name := f"total{at}") not in taken)
    inputs = [build.array_input(name, node.kind) for node, name in zip(totals, names)]
    rewriter = Rewriter({n: build.broadcast(given, n.shape) for n, given in zip(totals, inputs)})
    outputs = []
    for at, (node, dtype, output) in enumerate(results):
        name = f"partial{at}" if output is None else graph.outputs[output].name
        outputs.append(Output(name, build.typed(rewriter(node), meta.dtype(dtype))))
    # The checks are of the whole arrays, and have passed.
    made = Graph(
        graph.name,
        (*graph.parameters, *inputs),
        graph.seeds,
        tuple(outputs),
        (),
        {},
        graph.built_in,
    )
    reads = {*totals, *(node for node in needed if node.op == "input")}
    positional = any(role(node) is Role.SOURCE for node in needed)
    return Round(made, families, totals, reads, positional, list(results))
