"""Cuts a graph at each reduction that crosses chunks, into rounds that need one chunk at a time.

A round gives each such reduction's value over one chunk, in the compute type. Combined over the
chunks, that total is an input of later rounds.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from opgen.ir import build, derive, meta
from opgen.ir.graph import Graph, Output
from opgen.ir.node import Kind, Node, ancestors, walk
from opgen.ir.rewrite import Rewriter
from opgen.ir.structural import structure
from opgen.plan.chunking import Axes

# For chunks that need not know where they lie. It still keeps one of length 1 from broadcasting.
_ANYWHERE = meta.literal((0, 0), Kind.AXES)


class RoundResult(NamedTuple):
    node: Node
    dtype: str
    output: int | None  # its place among the function's outputs; None for part of a total
    over: set[int]  # the families over whose chunks it has yet to be combined


class Round(NamedTuple):
    graph: Graph  # takes the function's parameters, then `totals`, then `windows`
    families: list[int]  # it runs once for each combination of their chunks
    totals: list[Node]
    windows: list[int]  # for each of these families, the chunk's start and the whole length
    reads: set[Node]  # the inputs and totals whose values it needs
    results: list[RoundResult]


def rounds(axes: Axes, chunked: Sequence[int], partial_sums: bool = False) -> list[Round]:
    """In an order in which each total is complete before it is read.

    With `partial_sums`, an output that is only a sum across chunks is given in parts too.
    """
    crossing = {node: over for node in axes.live if (over := axes.reduced(node) & {*chunked})}
    level: dict[Node, int] = {}  # how many totals, one after another, a value waits for
    for node in axes.live:
        waits = [level[arg] for arg in axes.operands(node)]
        level[node] = max(waits, default=0) + (node in crossing)

    def left_to_sum(output: Node) -> set[int]:
        node = output
        while node.kind is Kind.REAL and len(operands := axes.operands(node)) == 1:
            if not (
                op.linear_values() == op.values()
                if (op := structure(node))
                else node.op == "select"
            ):
                break
            if node in crossing:
                return set() if crossing[node] & axes.families(output) else crossing[node]
            (node,) = operands
        return set()

    results = [
        RoundResult(node, found[1], at, left_to_sum(node) if partial_sums else set())
        for at, (node, found) in enumerate(zip(axes.program.outputs, axes.specialised.outputs))
        if found
    ]
    made: list[Round] = []
    for when in reversed(range(max(level.values(), default=0) + 1)):
        groups: dict[tuple[int, ...], list[RoundResult]] = {}
        for each in results:
            if level[each.node] - bool(each.over) == when:
                families = axes.families(each.node) | each.over
                groups.setdefault(tuple(f for f in chunked if f in families), []).append(each)
        complete = {node for node in crossing if level[node] <= when}
        made[:0] = [_round(axes, chunked, complete, *group) for group in groups.items()]
        read = {node for each in made for node in each.totals}
        results += [
            RoundResult(n, axes.specialised.real if n.kind is Kind.REAL else "int64", None, over)
            for n, over in crossing.items()
            if n in read and level[n] == when
        ]
    return made


def _round(
    axes: Axes,
    chunked: Sequence[int],
    complete: set[Node],
    families: Sequence[int],
    results: list[RoundResult],
) -> Round:
    graph = axes.program.graph
    needed = walk((r.node for r in results), lambda n: () if n in complete else axes.operands(n))
    totals = [node for node in needed if node in complete]

    def name(stem: str, at: int) -> str:
        return derive.unused_name(f"{stem}{at}", graph.parameters)

    placed = axes.numbered() | axes.measured()
    windows = {
        family: meta.attribute(name("window", at), Kind.AXES)
        for at, family in enumerate(chunked)
        if family in placed
    }
    rewriter = Rewriter({})
    for node in graph.inputs:
        shape = node.shape
        for at, axis in enumerate(axes.shape(node)):
            if axis.family in chunked:
                place = windows.get(axis.family, _ANYWHERE)
                shape = meta.host("window", Kind.SHAPE, shape, place, param=at)
        rewriter.done[node] = build.broadcast(node, shape)
    inputs = [build.array_input(name("total", at), node.kind) for at, node in enumerate(totals)]
    for node, given in zip(totals, inputs):
        rewriter.done[node] = build.broadcast(given, rewriter(node.shape))
    outputs = tuple(
        Output(
            f"partial{at}" if output is None else graph.outputs[output].name,
            build.typed(rewriter(node), meta.dtype(dtype)),
        )
        for at, (node, dtype, output, _) in enumerate(results)
    )
    parameters = (*graph.parameters, *inputs, *windows.values())
    # The checks of the whole arrays have passed, but compiled code may get other numbers later.
    checks = tuple(c for c in graph.checks if all(n.host for n in ancestors([c.condition])))
    made = graph._replace(parameters=parameters, outputs=outputs, checks=checks, names={})
    reads = {*totals, *(node for node in needed if node.op == "input")}
    return Round(made, list(families), totals, list(windows), reads, results)
