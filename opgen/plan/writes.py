"""The stores that fill a call's outputs, and those of the values that must go through memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Generator, Sequence
from itertools import permutations
from typing import Any, NamedTuple, TypeVar

from opgen.ir import shapes
from opgen.ir.index_maps import Embedded, Joined, Permuted, Ranked, Regrouped, Sent, Sliced
from opgen.ir.node import Kind, Node
from opgen.ir.sizes import bets, example, is_one
from opgen.plan.lower import MOST_UNROLLED, Lowerer, Straddle, Unfused, zero
from opgen.plan.positions import Affine, Index, flat, loops_of, replaced
from opgen.plan.survey import Region, Survey
from opgen.plan.terms import (
    Access,
    Buffer,
    Lookup,
    Ranking,
    Store,
    Term,
    Update,
    dtype_for,
    own_terms,
)

T = TypeVar("T")
# Work that yields what must be done before it goes on. Calls would nest as deep as the formula.
Steps = Generator[Generator[Any, None, None], None, T]


class Root(NamedTuple):
    """A value to be written to part of a buffer that has yet to be laid out."""

    buffer: Buffer
    positions: Index
    value: Term


def store_at(view: Region, index: Index, value: Term) -> Store:
    place = flat(index, view.strides, view.offset)
    return Store(Access(view.buffer, value.kind, view.buffer.name, *place), value, loops_of(index))


def _unrolled(index: Index) -> list[Index]:
    """One index for each of the few steps that a flattened last axis takes fastest."""
    if len(steps := index[-1].steps if index else ()) < 2:
        return [index]
    if not bets(steps[-1][0].size <= MOST_UNROLLED):
        return [index]
    return [replaced(index, -1, Affine(steps[:-1], at)) for at in range(steps[-1][0].size)]


def _run(steps: Steps[None]) -> None:
    stack = [steps]
    while stack:
        if first := next(stack[-1], None):
            stack.append(first)
        else:
            stack.pop()


class Writer:
    """`aliases` are the pairs of an input and an output that are the very same memory."""

    def __init__(
        self,
        lowerer: Lowerer,
        survey: Survey,
        real: str,
        aliases: Collection[tuple[Buffer, Buffer]],
    ) -> None:
        self._lowerer, self._survey, self._shape = lowerer, survey, survey.shape
        self._real, self._aliases = real, aliases
        self._stores: dict[object, list[Store]] = {}
        self.roots: list[Root | Store] = []
        for node in survey.searched:
            _run(self._materialise(Unfused(node)))

    def write(self, buffer: Buffer, node: Node) -> None:
        _run(self._write(buffer, node))

    def store(self, node: Node) -> Buffer:
        """Puts it in a temporary, which lies in the order of an input of its shape."""
        buffer = self._temporary(node)
        if strides := self._survey.strides_like(node):
            buffer.lay_out(sorted(range(len(strides)), key=lambda at: -abs(example(strides[at]))))
        _run(self._materialise(Unfused(node), buffer))
        return buffer

    def _write(self, buffer: Buffer, node: Node) -> Steps[None]:
        if not math.prod(buffer.shape):
            return
        self._survey.being_written.add(node)
        if buffer.strides is None and self._is_written_inside(self._innermost(node)):
            buffer.lay_out(range(len(buffer.shape)))
        if buffer.strides is None:
            elements = yield from self._elements(node)
            self.roots += [Root(buffer, *each) for each in elements]
        else:
            yield self._fill(Region.of(buffer), node)

    def _innermost(self, node: Node) -> list[Node]:
        """The node, and those that it only has the axes of in another arrangement."""
        chain = [self._without_zero(node)]
        while not self._survey.view(chain[-1]) and isinstance(
            self._survey.index_map(chain[-1]), Permuted | Regrouped
        ):
            chain.append(self._without_zero(chain[-1].args[0]))
        return chain

    def _without_zero(self, node: Node) -> Node:
        """A gradient has a term of 0 for each branch that is not taken. A scatter can lose it."""
        node = self._survey.passed(node)
        if node.op == "add" and not self._survey.view(node):
            for term, other in permutations(map(self._survey.passed, node.args)):
                whole = self._takes_steps(term) and self._survey.same_shape(term, node)
                if whole and self._survey.is_zero(other):
                    return term
        return node

    def _is_written_inside(self, chain: Sequence[Node]) -> bool:
        """Whether the last of `_innermost` is written where the others put it."""
        *outer, inner = chain
        if any(isinstance(self._survey.index_map(node), Regrouped) for node in outer):
            return isinstance(self._survey.index_map(inner), Joined) or self._takes_steps(inner)
        return self._takes_steps(inner)

    def _takes_steps(self, node: Node) -> bool:
        match None if self._survey.view(node) else self._survey.index_map(node):
            case Sent():
                return not self._survey.is_one_hot(node)
            case Ranked(axis):
                return not is_one(self._shape(node.args[0])[axis])
            case Embedded(part):
                return abs(part.step) > 1
        return False

    def _seen_from(self, view: Region, node: Node) -> Region | None:
        """Where the operand of a node of `_innermost` lies."""
        shape, found = self._shape(node.args[0]), self._survey.index_map(node)
        if isinstance(found, Regrouped):
            return view.regrouped(found.axis, shape)
        assert isinstance(found, Permuted)
        strides = dict(zip(found.order, view.strides))
        return view._replace(
            shape=shape, strides=tuple(strides.get(n, 0) for n in range(len(shape)))
        )

    def _fill(self, view: Region, node: Node, after: Sequence[Store] = ()) -> Steps[None]:
        *outer, inner = chain = self._innermost(node)
        place = view if self._is_written_inside(chain) else None
        for each in outer:
            place = place and self._seen_from(place, each)
        if place:
            view, node = place, inner
        match self._survey.index_map(node) if self._takes_steps(node) else None:
            case Sent(axis, how):
                yield self._scatter(view, node, axis, how, after)
            case Ranked(axis):
                yield self._rank(view, node, axis, after)
            case Embedded(part):
                yield self._embed(view, node, part, after)
            case _:
                for index, value in (yield from self._elements(node)):
                    store = store_at(view, index, value)
                    if after or not self._copies_onto_itself(store):
                        self._add(store, after)

    def _copies_onto_itself(self, store: Store) -> bool:
        source, target = store.value, store.target
        return (
            type(source) is Access
            and (source.source, target.source) in self._aliases
            and (source.offset, source.strides) == (target.offset, target.strides)
        )

    def _reads_alias(self, value: Term, target: Buffer) -> bool:
        reads = (access for term in own_terms([value]) for access in term.accesses)
        return any((access.source, target) in self._aliases for access in reads)

    def _add(self, store: Store, after: Sequence[Store]) -> None:
        store.after = list(after)
        for earlier in after:
            earlier.revisited = True
        self._stores.setdefault(store.target.source, []).append(store)
        self.roots.append(store)

    def _written(self, view: Region) -> list[Store]:
        return list(self._stores.get(view.buffer, ()))

    def _retrying(self, attempt: Callable[[], T]) -> Steps[T]:
        while True:
            try:
                return attempt()
            except Unfused as unfused:
                yield self._materialise(unfused)

    def _materialise(self, unfused: Unfused, buffer: Buffer | None = None) -> Steps[None]:
        node = unfused.node
        buffer = buffer or self._temporary(node)
        yield self._write(buffer, node)
        self._survey.store(node, buffer)
        if not isinstance(unfused, Straddle):
            self._lowerer.forget(node)

    def _temporary(self, node: Node) -> Buffer:
        name, shape = self._lowerer.name(node), self._shape(node)
        buffer = Buffer(name, shape, dtype_for(node.kind, self._real))
        buffer.lay_out(range(len(shape)))
        return buffer

    def _loops_over(self, node: Node) -> Index:
        """A merged axis has the loops of the two that it is made of."""
        loops, shape = self._lowerer.loops, self._shape(node)
        given: list[Affine | None] = [None] * len(shape)
        found = None if self._survey.view(node) else self._survey.index_map(node)
        if isinstance(found, Regrouped) and found.merges:
            major, minor = (self._shape(node.args[0])[at] for at in (found.axis - 1, found.axis))
            given[found.axis] = loops.along_both(major, minor, ())
        return loops.over(shape, given)

    def _elements(self, node: Node) -> Steps[list[tuple[Index, Term]]]:
        """The node's value at all its positions: in one part for each piece of a concat."""
        lowerer, found = self._lowerer, []
        pending = _unrolled(self._loops_over(node)) if math.prod(self._shape(node)) else []
        while pending:
            index = pending.pop(0)
            try:
                found.append((index, lowerer.admit_scans(lowerer.lower(lowerer.key(node, index)))))
            except Unfused as cause:
                if isinstance(cause, Straddle) and self._spans(cause, index, cause.node is node):
                    pending[:0] = [
                        tuple(part if at == cause.position else at for at in index)
                        for part in self._parts(cause, index)
                    ]
                else:
                    yield self._materialise(cause)
                    pending.insert(0, index)
        return found

    def _spans(self, straddle: Straddle, index: Index, is_root: bool) -> bool:
        """Whether a loop runs over just that axis, and nothing needs it whole."""
        loop = straddle.position.loop
        if loop is None or straddle.position not in index:
            return False
        if loop in self._lowerer.whole and not is_root:
            return False
        return loop.size == sum(size for size, _ in straddle.parts)

    def _parts(self, straddle: Straddle, index: Index) -> list[Affine]:
        """For each part, a loop over its share of the axis."""
        return [
            self._lowerer.loops.along(size, loops_of(index)).within(part)
            for size, part in straddle.parts
            if size
        ]

    def _embed(self, view: Region, node: Node, part: Sliced, after: Sequence[Store]) -> Steps[None]:
        index = self._lowerer.loops.over(self._shape(node))
        self._add(store_at(view, index, zero(node.kind)), after)
        strides, stride = list(view.strides), view.strides[part.axis]
        strides[part.axis] *= part.step
        inner = Region(
            view.buffer,
            self._shape(node.args[0]),
            tuple(strides),
            view.offset + part.start * stride,
        )
        yield self._fill(inner, node.args[0], self._written(view))

    def _ordered_value(self, node: Node, index: Index) -> Term:
        return self._lowerer.admit_scans(self._lowerer.lower(self._lowerer.key(node, index)), ())

    def _rank(self, view: Region, node: Node, axis: int, after: Sequence[Store]) -> Steps[None]:
        source = node.args[0]
        index = self._lowerer.loops.over(self._shape(source))
        value = yield from self._retrying(lambda: self._ordered_value(source, index))
        loop = index[axis].loop
        assert loop
        ranking = Ranking(value, loop, view.shape[axis], view.strides[axis], view.buffer.name)
        store = store_at(view, replaced(index, axis, Affine()), ranking)
        store.space = loops_of(index)
        self._add(store, after)

    def _scatter(
        self, view: Region, node: Node, axis: int, how: str, after: Sequence[Store]
    ) -> Steps[None]:
        lowerer, (base, indices, updates) = self._lowerer, node.args[:3]
        shape = shapes.gathered(self._shape(base), (axis,), *map(self._shape, (indices, updates)))
        if not math.prod(shape):
            yield self._fill(view, base, after)
            return
        index = lowerer.loops.over(shape)
        slot = replaced(index, axis, Affine(moves=((lowerer.key(indices, index), 1),)))
        own = [
            Affine() if is_one(size) else at
            for at, size in zip(slot[-len(view.shape) :], view.shape)
        ]
        own[axis] = slot[axis]

        def element(target: Region) -> Lookup:
            found = lowerer.follow(lowerer.load(target, node.kind, target.buffer.name, tuple(own)))
            assert isinstance(found, Lookup)
            return found

        def update(target: Region, how: str, value: Callable[[], Term]) -> Update:
            place = element(target)
            assert place.address
            over = [loop for loop in loops_of(index) if loop not in place.address.strides]
            found = Update(how, place, value(), over)
            lowerer.admit_scans(found, ())
            return found

        def send(target: Region, how: str, value: Callable[[], Term]) -> Steps[None]:
            found = yield from self._retrying(lambda: update(target, how, value))
            assert found.slot.address
            earlier = [*after, *self._written(target)]
            self._add(Store(found.slot.address, found, loops_of(index)), earlier)

        def sent() -> Term:
            key = lowerer.key(updates, index)
            value = lowerer.lower(key)
            # Read first, the updates spare the caller a copy of all that is written in place.
            if not self._survey.view(key[0]) and self._reads_alias(value, view.buffer):
                raise Unfused(key[0])
            return value

        if how == "put" or node.kind is not Kind.REAL or view.buffer.dtype == self._real:
            yield self._fill(view, base, after)
            yield send(view, how, sent)
            return
        # A narrow type would round after each addition, so the slots that are hit add up elsewhere.
        totals, start = Region.of(self._temporary(node)), lowerer.key(base, slot)
        cleared = self._survey.passed(base)
        is_put = self._survey.index_map(cleared) == Sent(axis, "put")
        if is_put and cleared.args[1] is indices and cleared.args[2].host:
            base, start = cleared.args[0], (cleared.args[2], ())
        yield send(totals, "put", lambda: lowerer.lower(start))
        yield send(totals, "add", sent)
        yield self._fill(view, base, after)
        yield send(view, "put", lambda: element(totals))
