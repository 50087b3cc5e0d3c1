"""Cuts a graph at each reduction that crosses chunks, into rounds that need one chunk at a time.

A round gives each such reduction's value over one chunk, in the compute type. Combined over the
chunks, that total is an input of later rounds. A scatter counts as a reduction over what it sends,
and a gather as one over the axis that it looks up in.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace
from typing import NamedTuple

from opgen.ir import build, derive, meta
from opgen.ir.graph import Graph, Output
from opgen.ir.indexing import Gather, Scatter
from opgen.ir.node import Kind, Node, ancestors, walk
from opgen.ir.rewrite import Rewriter
from opgen.ir.structural import structure, unwrap
from opgen.plan.chunking import Axes

# For chunks that need not know where they lie. It still keeps one of length 1 from broadcasting.
_ANYWHERE = meta.literal((0, 0), Kind.AXES)


class RoundResult(NamedTuple):
    node: Node
    dtype: str
    output: int | None  # its place among the function's outputs; None for part of a total
    over: set[int]  # the families over whose chunks it has yet to be combined

    @property
    def how(self) -> str:
        """What combines the parts of a total: sum, max or min."""
        return str(self.node.param) if self.node.op == "reduce" else "sum"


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
        while node.kind is Kind.REAL:
            op = structure(node)
            if node in crossing:
                is_sum = op and op.linear_values() and not _beside_total(node)
                whole = not is_sum or crossing[node] & axes.families(output)
                return set() if whole else crossing[node]
            linear = op.linear_values() == op.values() if op else node.op == "select"
            if not linear or len(operands := axes.operands(node)) != 1:
                break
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
        made[:0] = [_round(axes, chunked, crossing, complete, *each) for each in groups.items()]
        read = {node for each in made for node in each.totals}
        results += [
            RoundResult(n, axes.specialised.real if n.kind is Kind.REAL else "int64", None, over)
            for n, over in crossing.items()
            if n in read and level[n] == when
        ]
    return made


def _beside_total(node: Node) -> list[Node]:
    """The base of a scatter, which is no part of any chunk's sum, unless that is only zeros."""
    if not isinstance(op := structure(node), Scatter):
        return []
    return [] if meta.is_literal_zero(unwrap(op.base)) and op.how == "add" else [op.base]


class _OnChunks(Rewriter):
    """Gives a node's value on one chunk. For one of the `parts`, that is its share of a total."""

    def __init__(
        self, axes: Axes, chunked: Sequence[int], totals: dict[Node, Node], parts: Container[Node]
    ) -> None:
        super().__init__({})
        self._totals, self._parts = totals, parts
        self._shifted = {node for node in axes.live if axes.addressed(node) in chunked}
        self._ranges = {
            n: at for n, at in axes.ranges().items() if axes.evaluate(n)[0].family in chunked
        }

    def needs(self, node: Node) -> Sequence[Node]:
        if node in self._ranges:
            return [self._ranges[node][0].shape]
        return super().needs(node)

    def rewrite(self, node: Node) -> Node:
        if node in self._ranges:
            like, at = self._ranges[node]
            order = meta.literal((at,), Kind.ORDER)
            return meta.host("rearranged", Kind.SHAPE, self.done[like.shape], order)
        if node in self._totals:
            return self._from_total(node, build.broadcast(self._totals[node], self(node.shape)))
        row = structure(node)
        if not isinstance(row, Gather | Scatter):
            return super().rewrite(node)
        op = row.of([self.done[arg] for arg in node.args], node.param)
        assert isinstance(op, Gather | Scatter)
        if node in self._shifted:  # A position in another chunk is then outside this one.
            start = meta.host("window_start", Kind.INT, op.values()[0].shape, op.axis)
            op = replace(op, indices=build.apply("subtract", op.indices, start))
        if node not in self._parts:
            return build.make(op)
        if isinstance(op, Scatter) and _beside_total(node):
            # What is put is one number, so only its hits are counted.
            updates = op.updates if op.how == "add" else meta.const(1)
            zeros = build.broadcast(meta.const(-0.0 if node.kind is Kind.REAL else 0), op.shape())
            op = replace(op, base=zeros, updates=updates, how="add")
        return build.convert(build.make(op), max(node.kind, Kind.INT))

    def _from_total(self, node: Node, total: Node) -> Node:
        op = structure(node)
        if not isinstance(op, Scatter) or not _beside_total(node):
            return build.convert(total, node.kind)
        text = "base + total" if op.how == "add" else "where(total > 0, put, base)"
        return build.formula(text, base=self(op.base), put=self(op.updates), total=total)


def _round(
    axes: Axes,
    chunked: Sequence[int],
    crossing: Container[Node],
    complete: set[Node],
    families: Sequence[int],
    results: list[RoundResult],
) -> Round:
    graph = axes.program.graph

    def reads_of(node: Node) -> list[Node]:
        beside = _beside_total(node) if node in crossing else []
        return beside if node in complete else axes.operands(node)[len(beside) :]

    needed = walk((result.node for result in results), reads_of)
    totals = [node for node in needed if node in complete]

    def name(stem: str, at: int) -> str:
        return derive.unused_name(f"{stem}{at}", graph.parameters)

    placed = axes.numbered() | axes.measured()
    windows = {
        family: meta.attribute(name("window", at), Kind.AXES)
        for at, family in enumerate(chunked)
        if family in placed
    }
    inputs = {
        node: build.array_input(name("total", at), max(node.kind, Kind.INT))
        for at, node in enumerate(totals)
    }
    parts = {node for node in needed if node in crossing and node not in complete}
    rewriter = _OnChunks(axes, chunked, inputs, parts)
    for node in graph.inputs:
        shape = node.shape
        for at, axis in enumerate(axes.shape(node)):
            if axis.family in chunked:
                place = windows.get(axis.family, _ANYWHERE)
                shape = meta.host("window", Kind.SHAPE, shape, place, param=at)
        rewriter.done[node] = build.broadcast(node, shape)
    outputs = tuple(
        Output(
            f"partial{at}" if output is None else graph.outputs[output].name,
            build.typed(rewriter(node), meta.dtype(dtype)),
        )
        for at, (node, dtype, output, _) in enumerate(results)
    )
    parameters = (*graph.parameters, *inputs.values(), *windows.values())
    # The checks of the whole arrays have passed, but compiled code may get other numbers later.
    checks = tuple(c for c in graph.checks if all(n.host for n in ancestors([c.condition])))
    made = graph._replace(parameters=parameters, outputs=outputs, checks=checks, names={})
    reads = {*totals, *(node for node in needed if node.op == "input")}
    return Round(made, list(families), totals, list(windows), reads, results)
