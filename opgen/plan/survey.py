"""What lowering needs to know of one call's nodes: where they lie, and what they cost."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from opgen.ir import meta
from opgen.ir.evaluate import Evaluator
from opgen.ir.index_maps import (
    Embedded,
    IndexMap,
    Joined,
    Looked,
    Ranked,
    Reduced,
    Regrouped,
    Scanned,
    Sent,
    Sliced,
)
from opgen.ir.node import Kind, Node, walk
from opgen.ir.primitives import PRIMITIVES, Typing
from opgen.ir.shapes import Dim, Shape
from opgen.ir.sizes import bets, example, happens, is_one, plain
from opgen.ir.structural import Role, role, structure, unwrap
from opgen.plan.positions import Index, loops_of
from opgen.plan.program import Program, is_literal, is_pointwise
from opgen.plan.terms import Buffer, volume

_MOST_TAPS = 8  # of a window that is summed term by term, with no loop
_WORTH_STORING = 48  # in `Primitive.cost`: of an element's repeats, above which it is stored
_DISPLACING = ("gather", "shift", "slice", "embed")


def _are_long(*sizes: int) -> bool:
    return all(size and not is_one(size) for size in sizes)


class Region(NamedTuple):
    """Where the elements of a node lie in a buffer."""

    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def of(buffer: Buffer) -> Region:
        return Region(buffer, buffer.shape, buffer.strides or ())

    def regrouped(self, axis: int, shape: Shape) -> Region | None:
        """With an axis as two, or two as one if they step through memory as one."""
        strides, sizes = list(self.strides), tuple(map(plain, shape))
        if len(shape) > len(self.shape):
            strides.insert(axis, strides[axis] * sizes[axis])
            return self._replace(shape=sizes, strides=tuple(strides))
        major, minor = self.shape[axis - 1], self.shape[axis]
        if _are_long(major, minor) and strides[axis - 1] != strides[axis] * minor:
            return None
        del strides[axis if is_one(minor) else axis - 1]
        return self._replace(shape=sizes, strides=tuple(strides))


class Survey:
    """Every live shape is evaluated already. `merged` is for `Loops`."""

    def __init__(
        self,
        program: Program,
        evaluate: Evaluator,
        live: Iterable[Node],
        inputs: Mapping[Node, Buffer],
    ) -> None:
        self._stage, self._evaluate = program.stage, evaluate
        self._views = {node: Region.of(buffer) for node, buffer in inputs.items()}
        self._needs: dict[Node, tuple[list[Node], int]] = {}
        self._costs: dict[Node, int] = {}
        self._visits: dict[Node, dict[Index, int]] = {}
        self.being_written: set[Node] = set()
        self.merged: dict[int, tuple[Dim, Dim]] = {}
        self._taps: set[int] = set()
        wanted = set(live)
        nodes = self.nodes = [node for node in program.nodes if node in wanted]
        self._displaces = any(node.op in _DISPLACING for node in nodes)
        for node in nodes:  # before any family is read
            self._join_alike(node)
        whole = {size.family for node in nodes for size in self._note(node)}
        self.merged = {key: parts for key, parts in self.merged.items() if key not in whole}
        self.searched = self._searched(nodes)
        self.combining = {  # a large program's reductions and scans that have work to do
            node
            for node in (nodes if self._stage.is_large else ())
            if role(node) in (Role.REDUCTION, Role.SWEEP) and self.passed(node) is node
        }

    def _searched(self, nodes: Sequence[Node]) -> list[Node]:
        """The scans whose elements are compared with each other, as in `h == max(h)`.

        Two kernels may round one scan differently, so these must be computed only once.
        """
        behind: dict[Node, set[Node]] = {}
        found: set[Node] = set()
        for node in nodes:
            sides = [behind[arg] for arg in node.args if arg in behind]
            if node.op == "recur" and node.kind is Kind.REAL:
                behind[node] = {node}
            elif node.op in PRIMITIVES and PRIMITIVES[node.op].typing is Typing.COMPARISON:
                found |= set.intersection(*sides) if sides[1:] else set()
            elif (
                sides
                and node.kind is Kind.REAL
                and not (node.op == "reduce" and node.param == "sum")
            ):
                behind[node] = set.union(*sides)
        return [node for node in nodes if node in found]

    def _join_alike(self, node: Node) -> None:
        """Gives one loop to slices of one length in a concat, and to an axis that is regrouped
        with one of size 1.
        """
        found = self.index_map(node)
        if isinstance(found, Joined) and self._displaces:
            sizes: dict[int, Dim] = {}
            for size in (self.shape(piece)[found.axis] for piece in node.args if not piece.host):
                sizes.setdefault(size, size).join(size)
        elif isinstance(found, Regrouped):
            one, two = sorted((self.shape(node), self.shape(node.args[0])), key=len)
            for part in two[found.axis - 1], two[found.axis]:
                if happens(part == one[found.axis]) and _are_long(part):
                    part.join(one[found.axis])

    def _note(self, node: Node) -> list[Dim]:
        """Returns the axes that it needs a single loop for."""
        match self.index_map(node):
            case Regrouped(axis, merges):
                view = self.view(self.passed(node.args[0]))
                if view := view and view.regrouped(axis, self.shape(node)):
                    self._views[node] = view
                elif merges:
                    major, minor = (self.shape(node.args[0])[at] for at in (axis - 1, axis))
                    if _are_long(major, minor):
                        self.merged.setdefault(self.shape(node)[axis].family, (major, minor))
                else:
                    self._thin(self.shape(node.args[0])[axis], self.shape(node)[axis - 1])
            case Sliced(axis, step) if step > 1:
                self._thin(self.shape(node.args[0])[axis], self.shape(node)[axis])
            case Looked(relative=True):
                self._taps |= {size.family for size in self.shape(node.args[1])}
            case Joined() | Scanned() | Embedded() as found:
                return [self.shape(node)[found.axis]]
            case Ranked(axis):
                return [self.shape(node.args[0])[axis]]
        return []

    def _thin(self, whole: Dim, part: Dim) -> None:
        """Every n-th position of a merged axis is merged too, if n divides the faster half."""
        if whole.family in self.merged:
            major, minor = self.merged[whole.family]
            if major < part < whole and part % major == 0 and minor % (part // major) == 0:
                self.merged.setdefault(part.family, (major, Dim(part // major)))

    def shape(self, node: Node) -> Shape:
        shape: Shape = self._evaluate(node.shape)
        return shape

    def same_shape(self, first: Node, second: Node) -> bool:
        ours, theirs = self.shape(first), self.shape(second)
        return len(ours) == len(theirs) and all(happens(a == b) for a, b in zip(ours, theirs))

    def index_map(self, node: Node) -> IndexMap | None:
        op = structure(node)
        return op.index_map(self._evaluate) if op else None

    def view(self, node: Node) -> Region | None:
        return self._views.get(self.passed(node) if self._displaces else node)

    def strides_like(self, node: Node) -> tuple[int, ...]:
        """Those of the first array in memory that has its shape and is not broadcast, if any."""
        alike = (view for each, view in self._views.items() if self.same_shape(each, node))
        return next((view.strides for view in alike if all(map(example, view.strides))), ())

    def store(self, node: Node, buffer: Buffer) -> None:
        self._views |= dict.fromkeys((node, self.passed(node)), Region.of(buffer))
        self._costs.clear()

    def passed(self, node: Node) -> Node:
        """The node that this call passes through it unchanged."""
        while not node.host and node not in self._views:
            if node.op == "select":
                source = self._evaluate.taken(node)
            elif node.op in ("broadcast", "sum_to", "reduce"):
                source = node.args[0]
            else:
                break
            if not self.same_shape(source, node):
                break
            node = source
        return node

    def scan_of(self, node: Node) -> Scanned | None:
        """Unless it is stored."""
        node = self.passed(node)
        found = self.index_map(node)
        return found if isinstance(found, Scanned) and node not in self._views else None

    def is_unrolled(self, size: Dim) -> bool:
        """Whether a reduction along it is over a few shifts, as in a short convolution."""
        return size.family in self._taps and bets(size <= _MOST_TAPS)

    def is_zero(self, node: Node) -> bool:
        while (node := unwrap(node)).op == "select" and not node.host:
            node = self._evaluate.taken(node)
        return meta.is_literal_zero(node)

    def is_one_hot(self, node: Node) -> bool:
        """Whether it is a scatter that only adds one element to each row of zeros."""
        sent = self.index_map(node)
        if not isinstance(sent, Sent) or sent.how != "add":
            return False
        shape = self.shape(node)
        return self.is_zero(node.args[0]) and all(
            is_one(size) or (at != sent.axis and -at <= len(shape) and size == shape[at])
            for each in map(self.shape, node.args[1:3])
            for at, size in zip(range(-len(each), 0), each)
        )

    def needs(self, node: Node) -> tuple[list[Node], int]:
        """What the op's function computes a pointwise node from, and at what cost."""
        if node not in self._needs:

            def is_taken(n: Node) -> bool:
                return n is not node and (n in self._stage.cuts or not is_pointwise(n))

            live = walk(
                [node], lambda n: () if is_taken(n) else map(unwrap, self._evaluate.live_args(n))
            )
            inside = [n for n in live if not is_taken(n) and n.op != "select"]
            cost = sum(PRIMITIVES[n.op].cost if n.op in PRIMITIVES else 1 for n in inside)
            needs = [
                n for n in live if is_taken(n) and n.kind.numeric and not (cost and is_literal(n))
            ]
            rests = self._stage.precision.rests
            needs += [rests[n] for n in needs if cost and n in rests and rests[n] not in needs]
            self._needs[node] = needs, cost
        return self._needs[node]

    def is_repeated_too_often(self, node: Node, index: Index) -> bool:
        """Whether computing it anew wherever it is looked up costs more than storing it."""
        if not self._displaces or not is_pointwise(node) or node in self.being_written:
            return False
        if all(at.loop or (not at.steps and not at.moves) for at in index):
            return False
        visits = self._visits.setdefault(node, {})
        visits[index] = volume(loops_of(index))
        elements = example(math.prod(self.shape(node)))
        repeats = example(sum(visits.values())) / max(elements, 1) - 1
        return repeats > 0 and repeats * self._cost(node) > _WORTH_STORING

    def _parts(self, node: Node) -> tuple[list[Node], int, int]:
        """What an element is made of, how many times over, and its own cost."""
        if node.host or node.op == "input" or node in self._views:
            return [], 0, int(not node.host)
        op = structure(node)
        if op is None:
            needs, cost = self.needs(node)
            return needs, 1, cost
        values, times = [*map(unwrap, op.values())], 1
        if isinstance(found := op.index_map(self._evaluate), Reduced):
            sizes = [self.shape(node.args[0])[axis] for axis in found.over]
            times = example(math.prod(sizes)) if all(map(self.is_unrolled, sizes)) else 0
        return values, times, 0

    def _cost(self, root: Node) -> int:
        """Of one element, were nothing shared."""
        costs = self._costs
        for node in walk([root], lambda node: () if node in costs else self._parts(node)[0]):
            if node not in costs:
                values, times, own = self._parts(node)
                costs[node] = min(own + times * sum(costs[value] for value in values), 2**30)
        return costs[root]
