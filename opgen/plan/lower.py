"""From a program and one call's shapes to terms, by pushing indices down from the outputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from opgen.ir import meta
from opgen.ir.evaluate import Evaluator
from opgen.ir.index_maps import Counted, Joined, Permuted, Reduced, Sliced
from opgen.ir.node import Kind, Node, walk
from opgen.ir.primitives import PRIMITIVES
from opgen.ir.shapes import Dim, Shape
from opgen.ir.structural import structure, unwrap
from opgen.plan.naming import describe
from opgen.plan.program import Program, is_literal, is_pointwise
from opgen.plan.terms import Access, Buffer, Reduction, Scalar, StageResult, Term, Var


class Affine(NamedTuple):
    """A position along one axis: `scale * var + offset`."""

    var: Var | None = None
    scale: int = 1
    offset: int = 0

    def within(self, part: Sliced) -> Affine:
        """This position in a part, as a position in the whole."""
        return Affine(self.var, self.scale * part.step, self.offset * part.step + part.start)


Index = tuple[Affine, ...]
_Key = tuple[Node, Index]
_Recipe = tuple[list[_Key], Callable[[list[Term]], Term]]


class Root(NamedTuple):
    """A value to be written to part of a buffer."""

    buffer: Buffer
    positions: Index
    value: Term


class _Straddle(Exception):
    """A loop runs across several pieces of a concat."""

    def __init__(self, concat: Node, pieces: Sequence[Node], joined: Joined, at: Affine) -> None:
        self.concat, self.pieces, self.joined, self.position = concat, pieces, joined, at


def loops_of(index: Index) -> list[Var]:
    return list(dict.fromkeys(position.var for position in index if position.var))


def access(
    source: Buffer | Node,
    kind: Kind,
    name: str,
    index: Index,
    strides: Sequence[int],
    base: int = 0,
) -> Access:
    steps: dict[Var, int] = {}
    for position, stride in zip(index, strides):
        base += position.offset * stride
        if position.var:
            steps[position.var] = steps.get(position.var, 0) + position.scale * stride
    return Access(source, kind, name, base, steps)


def _identity(how: str, kind: Kind) -> Node:
    if kind is Kind.REAL:
        return meta.const({"sum": 0.0, "max": -math.inf, "min": math.inf}[how])
    return meta.const({"sum": 0, "max": -(2**63), "min": 2**63 - 1}[how])


class Lowerer:
    """An input that `buffers` lacks is passed by value. Every live shape is evaluated already."""

    def __init__(
        self, program: Program, evaluate: Evaluator, buffers: Mapping[Node, Buffer], real: str
    ) -> None:
        self._program, self._evaluate, self._real = program, evaluate, real
        self._buffers = dict(buffers)
        self._vars: dict[tuple[int, int], Var] = {}
        self._reduced: set[Var] = set()
        self._terms: dict[_Key, Term] = {}
        self._needs: dict[Node, tuple[list[Node], int]] = {}
        self.roots: list[Root] = []

    def write(self, buffer: Buffer, node: Node) -> None:
        """Adds the roots that fill `buffer` with `node`: one for each piece of a concat."""
        shape = self._shape(node)
        pending = [self._fresh(shape, [None] * len(shape))]
        while pending and 0 not in shape:
            index = pending.pop(0)
            try:
                self.roots.append(Root(buffer, index, self._lower(self._key(node, index))))
            except _Straddle as straddle:
                concat, position = straddle.concat, straddle.position
                if position in index and self._spans(straddle, concat is node):
                    parts = self._parts(straddle, index)
                    pending[:0] = [
                        tuple(part if at == position else at for at in index) for part in parts
                    ]
                else:
                    self._materialise(concat)
                    pending.insert(0, index)

    def _spans(self, straddle: _Straddle, is_root: bool) -> bool:
        """Whether a loop runs over just the concat's axis, and no reduction needs it whole."""
        position, loop = straddle.position, straddle.position.var
        if loop is None or position != Affine(loop) or (loop in self._reduced and not is_root):
            return False
        return loop.size == self._shape(straddle.concat)[straddle.joined.axis]

    def _materialise(self, concat: Node) -> None:
        dtype = {Kind.REAL: self._real, Kind.INT: "int64", Kind.BOOL: "bool"}[concat.kind]
        buffer = Buffer(self._name(concat), self._shape(concat), dtype)
        buffer.lay_out(range(len(buffer.shape)))
        self.write(buffer, concat)
        self._buffers[concat] = buffer

    def _parts(self, straddle: _Straddle, index: Index) -> list[Affine]:
        """For each piece, a loop over its share of the concat's axis."""
        return [
            self._loop(size, loops_of(index)).within(part)
            for piece, part in zip(straddle.pieces, straddle.joined.slices)
            if (size := self._shape(piece)[part.axis])
        ]

    def _shape(self, node: Node) -> Shape:
        shape: Shape = self._evaluate(node.shape)
        return shape

    def _name(self, node: Node) -> str:
        return describe(node, self._program.names)

    def _loop(self, size: Dim, taken: Sequence[Var]) -> Affine:
        if size == 1:
            return Affine()
        copy = 0  # an outer product meets one family of axes twice
        while (var := self._vars.setdefault((size.family, copy), Var(int(size)))) in taken:
            copy += 1
        return Affine(var)

    def _fresh(self, shape: Shape, given: Sequence[Affine | None]) -> Index:
        """`given`, with a loop of its own wherever it has None."""
        index = list(given)
        for axis, size in enumerate(shape):
            if index[axis] is None:
                index[axis] = self._loop(size, [at.var for at in index if at and at.var])
        return tuple(at or Affine() for at in index)

    def _key(self, node: Node, index: Index) -> _Key:
        """`node` where something that it broadcasts to stands at `index`."""
        node = unwrap(node)
        shape = self._shape(node)
        own = index[len(index) - len(shape) :]
        return node, tuple(Affine() if size == 1 else at for size, at in zip(shape, own))

    def _lower(self, root: _Key) -> Term:
        stack = [root]
        recipes: dict[_Key, _Recipe] = {}
        while stack:
            key = stack[-1]
            if key not in self._terms:
                if key not in recipes:
                    recipes[key] = self._recipe(*key)
                needed, finish = recipes[key]
                if missing := [each for each in needed if each not in self._terms]:
                    stack += reversed(missing)
                    continue
                self._terms[key] = finish([self._terms[each] for each in needed])
            stack.pop()
        return self._terms[root]

    def _same(self, node: Node, index: Index) -> _Recipe:
        return [self._key(node, index)], lambda terms: terms[0]

    def _recipe(self, node: Node, index: Index) -> _Recipe:
        """What a node at an index is made of, and how."""
        name = self._name(node)
        if node in self._buffers:
            buffer = self._buffers[node]
            return [], lambda _: access(buffer, node.kind, name, index, buffer.strides or ())
        if node.host or node.op == "input":
            return [], lambda _: Scalar(node, name)
        op = structure(node)
        if op is None:
            return self._call(node, index)
        values = op.values()
        match op.index_map(self._evaluate):
            case Counted(strides):
                base = sum(size.start * stride for size, stride in zip(self._shape(node), strides))
                return [], lambda _: access(node, node.kind, name, index, strides, base)
            case Permuted(order):
                rank = len(self._shape(values[0]))
                moved = [index[order.index(at)] if at in order else Affine() for at in range(rank)]
                return self._same(values[0], tuple(moved))
            case Sliced(axis) as part:
                moved = list(index)
                moved[axis] = index[axis].within(part)
                return self._same(values[0], tuple(moved))
            case Joined() as joined:
                return self._concat(node, values, joined, index)
            case Reduced() as reduced:
                return self._reduce(node, values[0], reduced, index)
        raise NotImplementedError(f"kernels cannot follow the index map of `{node.op}`")

    def _concat(self, node: Node, pieces: Sequence[Node], joined: Joined, index: Index) -> _Recipe:
        var, scale, offset = index[joined.axis]
        last = offset + (scale * (var.size - 1) if var else 0)
        for piece, (axis, step, start) in zip(pieces, joined.slices):
            aligned = (offset - start) % step == 0 and (not var or scale % step == 0)
            if aligned and start <= offset and (last - start) // step < self._shape(piece)[axis]:
                moved = list(index)
                moved[axis] = Affine(var, scale // step if var else 1, (offset - start) // step)
                return self._same(piece, tuple(moved))
        raise _Straddle(node, pieces, joined, index[joined.axis])

    def _reduce(self, node: Node, source: Node, reduced: Reduced, index: Index) -> _Recipe:
        how, shape = reduced.how, self._shape(source)
        given: list[Affine | None] = [
            None if axis in reduced.over or shape[axis].total == 1 else index[axis]
            for axis in range(-len(shape), 0)
        ]
        if any(at is None and size == 0 for at, size in zip(given, shape)):
            return [], lambda _: Scalar(_identity(how, node.kind), how)
        inner = self._fresh(shape, given)
        over = [at.var for at, kept in zip(inner, given) if kept is None and at.var]
        if not over:
            return self._same(source, inner)
        self._reduced.update(over)
        kept = [
            at.var for at, size in zip(inner, shape) if at.var and at.var not in over and size > 1
        ]
        name = self._name(node)
        return [self._key(source, inner)], lambda terms: Reduction(how, terms[0], name, over, kept)

    def _call(self, node: Node, index: Index) -> _Recipe:
        stage = self._program.stage
        if node not in self._needs:

            def is_taken(n: Node) -> bool:
                return n is not node and (n in stage.cuts or not is_pointwise(n))

            live = walk(
                [node], lambda n: () if is_taken(n) else map(unwrap, self._evaluate.live_args(n))
            )
            inside = [n for n in live if not is_taken(n) and n.op != "select"]
            cost = sum(PRIMITIVES[n.op].cost if n.op in PRIMITIVES else 1 for n in inside)
            needs = [
                n for n in live if is_taken(n) and n.kind.numeric and not (cost and is_literal(n))
            ]
            self._needs[node] = needs, cost
        needs, cost = self._needs[node]
        if not cost:  # this call's selects pass a value straight through
            return self._same(needs[0], index)
        name = self._name(node)
        keys = [self._key(need, index) for need in needs]
        return keys, lambda terms: StageResult(stage, node, name, dict(zip(needs, terms)), cost)
