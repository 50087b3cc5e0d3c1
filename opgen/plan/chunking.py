"""Decides how a call on chunked arrays is cut into chunks.

It serves Dask's arrays and PyTorch's DTensors, and knows nothing of either. Axes that broadcasting
lines up are one family, and share their chunks.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise

from opgen.ir.index_maps import IndexMap, Reduced, Sliced
from opgen.ir.node import Kind, Node, walk
from opgen.ir.shapes import Dim, Shape
from opgen.ir.structural import Role, role, structure
from opgen.plan.call import Call

Chunks = tuple[int, ...]

# Rechunking may make blocks of this many elements, even where the caller's were smaller.
SMALL_BLOCK = 1 << 20


class Axes:
    """The axes of every value that one call computes."""

    def __init__(self, call: Call) -> None:
        self.program, self.evaluate = call.program, call.new_evaluator()
        self.specialised = call.specialise(self.evaluate)
        outputs = [n for n, found in zip(self.program.outputs, self.specialised.outputs) if found]
        self.live = walk(outputs, self.operands)
        hosts = [node.shape for node in self.live]
        hosts += [a for n in self.live for a in n.args if a.host and a.kind is not Kind.SEED]
        # Evaluating joins axes, so no family may be read before this.
        self._hosts = self.evaluate.sources(hosts)

    def operands(self, node: Node) -> list[Node]:
        """The arrays that `node` is computed from in this call."""
        return [arg for arg in self.evaluate.live_args(node) if not arg.host]

    def shape(self, node: Node) -> Shape:
        shape: Shape = self.evaluate(node.shape)
        return shape

    def families(self, node: Node) -> set[int]:
        return {axis.family for axis in self.shape(node) if axis != 1}

    def _index_map(self, node: Node) -> IndexMap | None:
        op = structure(node)
        return op.index_map(self.evaluate) if op else None

    def reduced(self, node: Node) -> set[int]:
        """The families that `node` sums, or takes an extreme, over."""
        reduced = self._index_map(node)
        if not isinstance(reduced, Reduced):
            return set()
        source = self.shape(node.args[0])
        return {source[at].family for at in reduced.over if source[at] != 1}

    def numbered(self) -> set[int]:
        """Families along which a value, such as a draw, depends on its position."""
        return {f for node in self.live if role(node) is Role.SOURCE for f in self.families(node)}

    def measured(self) -> set[int]:
        """Families whose length the call reads."""
        sizes = [map(self.evaluate, node.args) for node in self._hosts if node.op == "size"]
        return {shape[at].family for shape, along in sizes for at in along}

    def indivisible(self) -> set[int]:
        """Families whose elements meet those at other positions, other than in a reduction."""
        found: list[Dim] = []
        for node in self._hosts:
            if resized := self.evaluate.resized(node):
                found += [shape[resized.axis] for shape in (self.evaluate(node), *resized.sources)]
        for node in self.live:
            if isinstance(part := self._index_map(node), Sliced):
                shapes = [arg for arg in node.args if arg.kind is Kind.SHAPE]
                shapes += [arg.shape for arg in self.operands(node)]
                found += [self.evaluate(shape)[part.axis] for shape in shapes]
            families = [axis.family for axis in self.shape(node)]  # twice in an outer product
            found += [axis for axis in self.shape(node) if families.count(axis.family) > 1]
        return {axis.family for axis in found}

    def rows(self) -> list[set[int]]:
        """The families of each reduction that is spread over them again, as in softmax."""
        later: dict[Node, set[int]] = {node: set() for node in self.live}
        for node in reversed(self.live):
            for arg in self.operands(node):
                later[arg] |= later[node] | self.families(node)
        return [found for node in self.live if (found := self.reduced(node) & later[node])]


def _common(chunkings: Iterable[Chunks], total: int) -> Chunks:
    """Cut wherever any of them is, with no empty chunk."""
    edges = sorted({0, total, *(edge for chunks in chunkings for edge in accumulate(chunks))})
    return tuple(stop - start for start, stop in pairwise(edges)) or (0,)


def _subdivided(chunks: Chunks, longest: int) -> Chunks:
    counts = [-(-size // longest) for size in chunks]
    return tuple(
        (size + part) // count for size, count in zip(chunks, counts) for part in range(count)
    )


def choose_chunks(axes: Axes, given: Mapping[Node, Sequence[Chunks]]) -> dict[int, Chunks]:
    """Each family's chunks, from those of the chunked inputs.

    A row that fits in a block is made whole, so that one kernel takes it in one pass, and the
    other axes are cut finer to make room. Any other reduction is left to be combined.
    """
    nodes = [*axes.live, *(n for n in axes.program.graph.inputs if axes.evaluate(n) is not None)]
    totals = {axis.family: int(axis) for node in nodes for axis in axes.shape(node)}
    wishes: dict[int, list[Chunks]] = {family: [] for family in totals}
    for node, chunks in given.items():
        for axis, along in zip(axes.shape(node), chunks):
            wishes[axis.family].append(along)
    chosen = {family: _common(wishes[family], total) for family, total in totals.items()}
    shapes = list(dict.fromkeys(tuple(axis.family for axis in axes.shape(n)) for n in axes.live))

    def block(shape: Iterable[int]) -> int:
        return math.prod(max(chosen[family]) for family in shape)

    def row(families: set[int]) -> int:
        return max(math.prod(totals[f] for f in shape if f in families) for shape in shapes)

    limit = max([SMALL_BLOCK, *map(block, shapes)])
    whole = axes.indivisible()
    for families in sorted(axes.rows(), key=row):
        if row(whole | families) <= limit:
            whole |= families
    chosen |= {family: (totals[family],) for family in whole}
    for shape in shapes:
        for family in shape:  # from the outermost, which keeps blocks' rows long
            if family not in whole and block(shape) > limit:
                longest = max(chosen[family]) * limit // block(shape)
                chosen[family] = _subdivided(chosen[family], max(longest, 1))
    return chosen
