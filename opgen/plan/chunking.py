"""Decides how a call on chunked arrays is cut into chunks.

It serves Dask's arrays and PyTorch's DTensors, and knows nothing of either. Axes that broadcasting
lines up are one family, and share their chunks.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise

from opgen.ir import resizing, shapes
from opgen.ir.index_maps import Along, IndexMap, Looked, Reduced, Regrouped, Sent, Sliced
from opgen.ir.indexing import Embed, Scatter, Slice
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
        ops = {node: structure(node) for node in self.live}
        self._sends = {n: [self._sent(op)] for n, op in ops.items() if isinstance(op, Scatter)}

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

    def _sent(self, op: Scatter) -> Shape:
        base, *others = map(self.shape, op.values())
        return shapes.gathered(base, self.evaluate(op.axis), *others)

    def spaces(self, node: Node) -> list[Shape]:
        """Its shape, and for a scatter also that of all that it sends."""
        return [self.shape(node), *self._sends.get(node, ())]

    def addressed(self, node: Node) -> int | None:
        """The family in which a gather or a scatter has positions. Each chunk serves its own."""
        match self._index_map(node):
            case Looked(axis, relative=False) | Sent(axis):
                return self.shape(node.args[0])[axis].family
        return None

    def reduced(self, node: Node) -> set[int]:
        """The families over whose chunks the value of `node` has to be combined.

        A gather is a sum over the chunks of its source, of which all but one give 0.
        """
        match self._index_map(node):
            case Reduced(_, over):
                found = [self.shape(node.args[0])[at] for at in over]
            case Looked(axis, relative=False):
                found = [self.shape(node.args[0])[axis]]
            case Sent(axis):
                base, sent = self.spaces(node)
                found = [
                    sent[at]
                    for at in range(-len(sent), 0)
                    if at == axis or -at > len(base) or base[at] == 1
                ]
            case _:
                found = []
        return {axis.family for axis in found if axis != 1}

    def numbered(self) -> set[int]:
        """Families along which a value, such as a draw, depends on its position."""
        found = {f for node in self.live if role(node) is Role.SOURCE for f in self.families(node)}
        return found | {f for node in self.live if (f := self.addressed(node)) is not None}

    def measured(self) -> set[int]:
        """Families whose length the call reads."""
        sizes = [map(self.evaluate, node.args) for node in self._hosts if node.op == "size"]
        return {shape[at].family for shape, along in sizes for at in along}

    def ranges(self) -> dict[Node, tuple[Node, int]]:
        """For the shape of each `arange` that lines up with an input, that input and its axis."""
        inputs = self.program.graph.inputs
        places = {axis.family: (n, at) for n in inputs for at, axis in enumerate(self.shape(n))}
        lines = {node: self.evaluate(node)[0].family for node in self._hosts if node.op == "line"}
        return {node: places[family] for node, family in lines.items() if family in places}

    def indivisible(self) -> set[int]:
        """Families whose elements meet those at other positions, in a way that has no parts."""
        found: list[Dim] = []
        for node in set(self._hosts) - self.ranges().keys():
            if resized := resizing.resized(node, self.evaluate):
                found += [*resized.read, *(self.evaluate(node)[at] for at in resized.made)]
        whole = set[int]()
        for node in self.live:
            found += self._moved_along(node)
            for shape in self.spaces(node):
                families = [axis.family for axis in shape]  # twice in an outer product
                found += [axis for axis in shape if families.count(axis.family) > 1]
            op = structure(node)
            # Of the chunks that put different values in one place, none would know if it has won.
            races = isinstance(op, Scatter) and op.how == "put" and not op.updates.host
            whole |= self.reduced(node) if races else self.reduced(node) & self.families(node)
        return whole | {axis.family for axis in found}

    def _moved_along(self, node: Node) -> list[Dim]:
        """The axes along which it slices, regroups, shifts, ranks or scans, before and after."""
        op, moved = structure(node), self._index_map(node)
        if not isinstance(moved, Sliced | Along) or self.addressed(node) is not None:
            return []
        if isinstance(op, Slice | Embed) and resizing.takes_all(op.switches()):
            return []
        given = [self.evaluate(arg) for arg in node.args if arg.kind is Kind.SHAPE]
        given += map(self.shape, (node, *self.operands(node)))
        found = [shape[moved.axis] for shape in given if -moved.axis <= len(shape)]
        if isinstance(moved, Regrouped):
            found.append(max(given, key=len)[moved.axis - 1])
        return found

    def rows(self) -> list[set[int]]:
        """The families that are best whole: those that are looked up in, and those of each
        reduction that is spread over them again, as in softmax.
        """
        later: dict[Node, set[int]] = {node: set() for node in self.live}
        for node in reversed(self.live):
            for arg in self.operands(node):
                later[arg] |= later[node] | self.families(node)
            if isinstance(self._index_map(node), Looked):
                later[node] |= self.reduced(node)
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
    totals = {axis.family: int(axis) for n in nodes for s in axes.spaces(n) for axis in s}
    wishes: dict[int, list[Chunks]] = {family: [] for family in totals}
    for node, chunks in given.items():
        for axis, along in zip(axes.shape(node), chunks):
            wishes[axis.family].append(along)
    chosen = {family: _common(wishes[family], total) for family, total in totals.items()}
    found = (tuple(axis.family for axis in shape) for n in axes.live for shape in axes.spaces(n))
    spaces = list(dict.fromkeys(found))

    def block(shape: Iterable[int]) -> int:
        return math.prod(max(chosen[family]) for family in shape)

    def row(families: set[int]) -> int:
        return max(math.prod(totals[f] for f in shape if f in families) for shape in spaces)

    limit = max([SMALL_BLOCK, *map(block, spaces)])
    whole = axes.indivisible()
    for families in sorted(axes.rows(), key=row):
        if row(whole | families) <= limit:
            whole |= families
    chosen |= {family: (totals[family],) for family in whole}
    for shape in spaces:
        for family in shape:  # from the outermost, which keeps blocks' rows long
            if family not in whole and block(shape) > limit:
                longest = max(chosen[family]) * limit // block(shape)
                chosen[family] = _subdivided(chosen[family], max(longest, 1))
    return chosen
