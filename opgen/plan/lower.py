"""From a node's element to terms, by pushing its index down to the inputs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from opgen.ir import integers, meta
from opgen.ir.evaluate import Evaluator
from opgen.ir.index_maps import (
    Counted,
    Embedded,
    Joined,
    Looked,
    Permuted,
    Ranked,
    Reduced,
    Regrouped,
    Scanned,
    Sent,
    Sliced,
)
from opgen.ir.node import SCALAR, Kind, Node, walk
from opgen.ir.shapes import Dim, Shape
from opgen.ir.sizes import is_one, plain
from opgen.ir.structural import Index as Counter
from opgen.ir.structural import Structural, structure, unwrap
from opgen.plan.expressions import ExpressionPool
from opgen.plan.naming import describe
from opgen.plan.positions import Affine, Index, Key, Loops, flat, loops_of, replaced
from opgen.plan.program import Program
from opgen.plan.survey import Region, Survey
from opgen.plan.terms import (
    Access,
    Address,
    Bound,
    Lookup,
    Position,
    Reduction,
    Scalar,
    Scan,
    StageResult,
    Term,
    Var,
    scans_in,
)

Recipe = tuple[list[Key], Callable[[list[Term]], Term]]

MOST_UNROLLED = 4  # positions that get a store each, where a loop would leave vectors empty
_MOST_NESTED = 32  # moves in an index, with those in theirs: each lookup may double them
_COUNTER = Counter(SCALAR, meta.literal((), Kind.AXES)).node()
_ZEROS = {Kind.REAL: meta.const(0.0), Kind.INT: meta.const(0), Kind.BOOL: meta.FALSE}
_COMBINATIONS = {"sum": "add", "max": "maximum", "min": "minimum"}


class Unfused(Exception):
    """The node must go through memory."""

    def __init__(self, node: Node) -> None:
        self.node = node


class Straddle(Unfused):
    """A position runs across several parts of an axis, each of which could be fused alone."""

    def __init__(self, node: Node, parts: Sequence[tuple[Dim, Sliced]], position: Affine) -> None:
        self.node, self.parts, self.position = node, parts, position


class _Limit(NamedTuple):
    position: Affine
    size: int


def _identity(how: str, kind: Kind) -> Node:
    if kind is Kind.REAL:
        return meta.const({"sum": 0.0, "max": -math.inf, "min": math.inf}[how])
    return meta.const({"sum": 0, "max": -(2**63), "min": 2**63 - 1}[how])


def zero(kind: Kind) -> Scalar:
    return Scalar(_ZEROS[kind], "zero")


def _moves(index: Iterable[Affine]) -> list[Key]:
    return [key for position in index for key, _ in position.moves]


def _nested(index: Index) -> int:
    return sum(1 + _nested(inner) for _, inner in _moves(index))


class Lowerer:
    """An input that the survey has no view of is passed by value.

    No load leaves its array, whatever the index: each checks its own position, where that is not
    sure to fit. An op that gives 0 outside its source checks again, unless it is such a load.
    """

    def __init__(self, program: Program, evaluate: Evaluator, survey: Survey) -> None:
        self._program, self._evaluate, self._survey = program, evaluate, survey
        self._shape, self._build = survey.shape, ExpressionPool(evaluate)
        self.loops = Loops(survey.merged)
        self.whole: set[Var] = set()  # the loops of reductions and scans
        self._terms: dict[Key, Term] = {}
        self._limits: dict[Term, list[_Limit]] = {}  # outside which a lookup gives 0
        self._scans: dict[Term, Node] = {}
        self._trying = False  # a lookup, within which no other is tried: calls would nest

    def name(self, node: Node) -> str:
        return describe(node, self._program.kernel_names)

    def key(self, node: Node, index: Index) -> Key:
        """`node` where something that it broadcasts to stands at `index`.

        What a scatter sends may have more axes than that, if they have size 1.
        """
        node = unwrap(node)
        shape = self._shape(node)
        own = (*[Affine()] * len(shape), *index)[len(index) :]
        return node, tuple(Affine() if is_one(size) else at for size, at in zip(shape, own))

    def lower(self, root: Key) -> Term:
        stack = [root]
        recipes: dict[Key, Recipe] = {}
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

    def follow(self, recipe: Recipe) -> Term:
        needed, finish = recipe
        return finish([*map(self.lower, needed)])

    def forget(self, node: Node) -> None:
        """Later terms read the node from its view, as does all that they compute from it."""
        stale = {term for (each, _), term in self._terms.items() if each is node}
        for term in walk(self._terms.values(), lambda term: term.args):
            if not stale.isdisjoint(term.args):
                stale.add(term)
        self._terms = {key: term for key, term in self._terms.items() if term not in stale}

    def admit_scans(self, value: Term, over: Sequence[Var] | None = None) -> Term:
        """A kernel scans along one loop in one direction, and then reduces `over` no other."""
        scans = scans_in(value) if self._scans else []
        for scan in scans:
            agrees = (scan.loop, scan.reverse) == (scans[-1].loop, scans[-1].reverse)
            if not agrees or over not in (None, [scan.loop]):
                raise Unfused(self._scans[scan])
        return value

    def _same(self, node: Node, index: Index) -> Recipe:
        return [self.key(node, index)], lambda terms: terms[0]

    def _recipe(self, node: Node, index: Index) -> Recipe:
        """What a node at an index is made of, and how."""
        name = self.name(node)
        if view := self._survey.view(node):
            return self.load(view, node.kind, name, index)
        if node.host or node.op == "input":
            return [], lambda _: Scalar(node, name)
        if self._survey.is_repeated_too_often(node, index):
            raise Unfused(node)
        op = structure(node)
        if op is None:
            return self._call(node, index)
        values = op.values()
        match op.index_map(self._evaluate):
            case Counted(strides):
                return self._count(node, strides, index)
            case Permuted(order):
                rank = len(self._shape(values[0]))
                moved = [index[order.index(at)] if at in order else Affine() for at in range(rank)]
                return self._same(values[0], tuple(moved))
            case Sliced(axis) as part:
                return self._same(values[0], replaced(index, axis, index[axis].within(part)))
            case Joined() as joined:
                return self._concat(node, values, joined, index)
            case Reduced() as reduced:
                return self._reduce(node, values[0], reduced, index)
            case Embedded(part):
                return self._embed(node, values[0], part, index)
            case Regrouped(axis, merges):
                return self._regroup(node, values[0], axis, merges, index)
            case Looked(axis, relative) if _nested(index) <= _MOST_NESTED:
                if not relative and self._is_better_searched(node, op, axis, index):
                    return self._search(node, op, axis, index)
                return self._look(op, axis, relative, index)
            case Scanned() as scanned:
                return self._scan(node, values, scanned, index)
            case Sent(axis) if self._survey.is_one_hot(node):
                away = index[axis].plus(self.moved_by(values[1], index).times(-1))
                return self._guarded(self.key(values[2], index), away, 1)
            case Ranked(axis) if is_one(self._shape(values[0])[axis]):
                return [], lambda _: zero(Kind.INT)
        raise Unfused(node)

    def moved_by(self, node: Node, index: Index) -> Affine:
        """An int node as a position."""
        key = self.key(node, index)
        return Affine(offset=key[0].param) if key[0].op == "const" else Affine(moves=((key, 1),))

    def _distance(self, position: Affine) -> Term | None:
        """The sum of a position's moves, which are lowered already."""
        total = None
        for key, scale in position.moves:
            term = self._terms[key]
            if scale == -1:
                term = self._build("negative", term, kind=Kind.INT)
            elif scale != 1:
                factor = Scalar(meta.const(integers.wrapped(int(scale))), "scale")
                term = self._build("multiply", term, factor, kind=Kind.INT)
            total = self._build("add", total, term, kind=Kind.INT) if total else term
        return total

    def _bound(self, limit: _Limit, stride: int = 0) -> Bound:
        position = Position(_COUNTER, Kind.INT, "position", *flat((limit.position,), (1,)))
        return Bound(position, self._distance(limit.position), plain(limit.size), stride)

    def load(self, view: Region, kind: Kind, name: str, index: Index) -> Recipe:
        limits = [*map(_Limit, index, view.shape)]
        unsure = [at for at, (position, size) in enumerate(limits) if not position.fits(size)]
        place = view.buffer, kind, name, *flat(index, view.strides, view.offset)
        if not unsure:
            return [], lambda _: Access(*place)

        def finish(_: list[Term]) -> Term:
            bounds = [self._bound(limits[at], view.strides[at]) for at in unsure]
            lookup = Lookup(Address(*place), bounds, name)
            self._limits[lookup] = [limits[at] for at in unsure]
            return lookup

        return _moves(index), finish

    def _guarded(self, key: Key, position: Affine, size: int) -> Recipe:
        """The element where the position lies on an axis of that size, and else 0."""
        kind, limit = key[0].kind, _Limit(position, size)
        if position.misses(size):
            return [], lambda _: zero(kind)

        def finish(terms: list[Term]) -> Term:
            value = terms[0]
            if position.fits(size) or limit in self._limits.get(value, ()):
                return value
            inside = Lookup(None, [self._bound(limit)], "inside")
            return self._build("where", inside, value, zero(kind), name=value.name, kind=kind)

        return [key, *_moves([position])], finish

    def _at(self, source: Node, axis: int, position: Affine, index: Index) -> Recipe:
        """`index` may lack the axis, or any before it, where the source has size 1."""
        key = self.key(source, replaced(index, axis, position))
        return self._guarded(key, position, self._shape(source)[axis])

    def _count(self, node: Node, strides: Sequence[int], index: Index) -> Recipe:
        shape = self._shape(node)
        if node.kind is Kind.REAL and not all(map(Affine.fits, index, shape)):
            raise Unfused(node)
        base = sum(size.start * stride for size, stride in zip(shape, strides))
        moved = functools.reduce(Affine.plus, map(Affine.times, index, strides), Affine())

        def finish(_: list[Term]) -> Term:
            own = Access(node, node.kind, self.name(node), *flat(index, strides, base))
            by = self._distance(moved)
            return self._build("add", own, by, kind=Kind.INT) if by else own

        return _moves([moved]), finish

    def _look(self, op: Structural, axis: int, relative: bool, index: Index) -> Recipe:
        source, where = op.values()
        if not relative:
            return self._at(source, axis, self.moved_by(where, index), index)
        by = Affine(offset=self._evaluate(where)) if op.switches() else self.moved_by(where, index)
        scan = self._survey.scan_of(source)
        one_step = scan and scan.axis == axis and by == Affine(offset=-1 if scan.reverse else 1)
        if one_step and (loop := self._scanned_loop(source, axis, index)):
            return [self.key(source, index)], lambda terms: self._previous(terms[0], loop)
        return self._at(source, axis, index[axis].plus(by.times(-1)), index)

    def _is_better_searched(self, node: Node, op: Structural, axis: int, index: Index) -> bool:
        """Whether all of a gather's source would be stored for the one element of each row."""
        source = op.values()[0]
        shape, picked = self._shape(source), self._shape(node)
        if self._trying or node.kind is not Kind.REAL or _moves(index) or self._survey.view(source):
            return False
        if len(shape) != len(picked) or not is_one(picked[axis]) or is_one(shape[axis]):
            return False
        if not shape[axis] or any(is_one(a) and not is_one(b) for a, b in zip(shape, picked)):
            return False
        self._trying = True
        try:
            self.follow(self._look(op, axis, False, index))
        except Unfused as unfused:
            return self._survey.same_shape(unfused.node, source)
        finally:
            self._trying = False
        return False

    def _search(self, node: Node, op: Structural, axis: int, index: Index) -> Recipe:
        """A gather as a maximum along the axis, which unlike a sum keeps the sign of a zero."""
        source, where = op.values()
        shape, name, kind = self._shape(source), self.name(node), node.kind
        given = [None if at == axis else index[at] for at in range(-len(shape), 0)]
        inner, wanted = self.loops.over(shape, given), self.key(where, index)
        limit = _Limit(self.moved_by(where, index), shape[axis])

        def finish(terms: list[Term]) -> Term:
            position = Access(_COUNTER, Kind.INT, "position", *flat((inner[axis],), (1,)))
            hit = self._build("equal", position, terms[1], kind=Kind.BOOL)
            lowest = Scalar(_identity("max", kind), "lowest")
            found = reduce([self._build("where", hit, terms[0], lowest, kind=kind)])
            inside = Lookup(None, [self._bound(limit)], "inside")
            return self._build("where", inside, found, zero(kind), name=name, kind=kind)

        reduce = self._reduction("max", name, shape, given, inner)
        return [self.key(source, inner), wanted], finish

    def _previous(self, scan: Term, loop: Var) -> Term:
        assert isinstance(scan, Scan)
        earlier = Scan("previous", [scan], loop, scan.reverse, f"previous_{scan.name}")
        self._scans[earlier] = self._scans[scan]
        return earlier

    def _scanned_loop(self, node: Node, axis: int, index: Index) -> Var | None:
        """The loop that runs over all of the node's axis, and over nothing else of it."""
        own = self.key(node, index)[1]
        loop, others = own[axis].loop, replaced(own, axis)
        whole = loop and loop.size == self._shape(node)[axis]
        return loop if whole and not _moves(others) and loop not in loops_of(others) else None

    def _scan(self, node: Node, values: Sequence[Node], scanned: Scanned, index: Index) -> Recipe:
        axis, how, reverse = scanned
        if is_one(self._shape(node)[axis]):
            return self._same(values[-1], index)
        if not (loop := self._scanned_loop(node, axis, index)):
            raise Unfused(node)
        self.whole.add(loop)

        def finish(terms: list[Term]) -> Term:
            scan = Scan(how, terms, loop, reverse, self.name(node))
            self._scans[scan] = node
            return scan

        used = values if how == "linear" else values[-1:]
        return [self.key(value, index) for value in used], finish

    def _embed(self, node: Node, source: Node, part: Sliced, index: Index) -> Recipe:
        position, rest = index[part.axis].plus(Affine(offset=-part.start)).divided(part.step)
        if rest.steps or rest.moves:
            own, step = self._shape(source)[part.axis], abs(part.step)
            if step > MOST_UNROLLED or self._shape(node)[part.axis] != step * own:
                raise Unfused(node)
            parts = [(own, Sliced(part.axis, step, start)) for start in range(step)]
            raise Straddle(node, parts, index[part.axis])
        if rest.offset:
            return [], lambda _: zero(node.kind)
        return self._at(source, part.axis, position, index)

    def _regroup(self, node: Node, source: Node, axis: int, merges: bool, index: Index) -> Recipe:
        if not merges:
            position = index[axis - 1].times(self._shape(node)[axis]).plus(index[axis])
            return self._same(source, replaced(replaced(index, axis - 1), axis, position))
        length = self._shape(source)[axis]
        if is_one(self._shape(source)[axis - 1]):
            return self._same(source, replaced(index, axis, Affine(), index[axis]))
        major, minor = index[axis].divided(length)
        if not minor.fits(length):
            raise Unfused(node)
        return self._same(source, replaced(index, axis, major, minor))

    def _concat(self, node: Node, pieces: Sequence[Node], joined: Joined, index: Index) -> Recipe:
        for piece, (axis, step, start) in zip(pieces, joined.slices):
            position, rest = index[axis].plus(Affine(offset=-start)).divided(step)
            if rest == Affine() and position.fits(self._shape(piece)[axis]):
                return self._same(piece, replaced(index, axis, position))
        sizes = [self._shape(piece)[joined.axis] for piece in pieces]
        raise Straddle(node, [*zip(sizes, joined.slices)], index[joined.axis])

    def _reduce(self, node: Node, source: Node, reduced: Reduced, index: Index) -> Recipe:
        how, shape, name = reduced.how, self._shape(source), self.name(node)
        given: list[Affine | None] = [
            None if axis in reduced.over or is_one(shape[axis].total) else index[axis]
            for axis in range(-len(shape), 0)
        ]
        if not math.prod(size for at, size in zip(given, shape) if at is None):
            return [], lambda _: Scalar(_identity(how, node.kind), how)
        axes = [axis for axis in reduced.over if not is_one(shape[axis])]
        if len(axes) == 1 and self._survey.is_unrolled(shape[axes[0]]):
            whole = tuple(at or Affine() for at in given)
            taps = [replaced(whole, axes[0], Affine(offset=at)) for at in range(shape[axes[0]])]
            combine = functools.partial(self._build, _COMBINATIONS[how], name=name, kind=node.kind)
            keys = [self.key(source, tap) for tap in taps]
            return keys, lambda terms: functools.reduce(combine, terms)
        inner = self.loops.over(shape, given)
        if not axes:
            return self._same(source, inner)
        if _moves(inner):
            raise Unfused(node)
        return [self.key(source, inner)], self._reduction(how, name, shape, given, inner)

    def _reduction(
        self, how: str, name: str, shape: Shape, given: Sequence[Affine | None], inner: Index
    ) -> Callable[[list[Term]], Term]:
        """What reduces a term at `inner` along the axes whose position is not given."""
        over = loops_of(at for at, kept in zip(inner, given) if kept is None)
        self.whole.update(over)
        kept = [
            loop
            for loop in loops_of(at for at, n in zip(inner, shape) if n and not is_one(n))
            if loop not in over
        ]

        def finish(terms: list[Term]) -> Term:
            return Reduction(how, self.admit_scans(terms[0], over), name, over, kept)

        return finish

    def _call(self, node: Node, index: Index) -> Recipe:
        needs, cost = self._survey.needs(node)
        if not cost:  # this call's selects pass a value straight through
            return self._same(needs[0], index)
        stage, name = self._program.stage, self.name(node)
        keys = [self.key(need, index) for need in needs]
        return keys, lambda terms: StageResult(stage, node, name, dict(zip(needs, terms)), cost)
