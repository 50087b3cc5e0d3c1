"""Reverse-mode differentiation. The result is a graph like any other, so it nests.

A cotangent travels as terms. A term keeps the shape that it came with until a reduction or an
input forces the sum, so that a broadcast input's gradient is one sum of one pointwise expression.
It also keeps the conditions under which it counts apart from its value: the value may turn into
inf or NaN where they fail, and the term is still exactly 0 there.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from opgen.ir import build, meta
from opgen.ir.build import formula, select
from opgen.ir.meta import FALSE, TRUE, ZERO, const
from opgen.ir.node import Kind, Node, walk
from opgen.ir.primitives import PRIMITIVES
from opgen.ir.scans import Sequential
from opgen.ir.structural import Broadcast, Structural, mixes, structure, unwrap

_NOTHING = const(0.0)


class NotDifferentiable(TypeError):
    """A cotangent reached an op that has no gradient."""


class _Conditions:
    """A conjunction, as a chain from the outermost condition, so that terms can share a prefix."""

    def __init__(self, parent: _Conditions | None = None, last: Node = TRUE) -> None:
        self.parent, self.last = parent or self, last
        self.root: _Conditions = parent.root if parent else self
        self.depth: int = parent.depth + 1 if parent else 0
        self.node: Node = _both(parent.node, last) if parent else TRUE
        self._children: dict[Node, _Conditions] = {}

    def also(self, condition: Node) -> _Conditions:
        if condition is TRUE or condition is self.last:
            return self
        if condition not in self._children:
            self._children[condition] = _Conditions(self, condition)
        return self._children[condition]

    def common(self, other: _Conditions) -> _Conditions:
        while self is not other:
            self, other = (self.parent, other) if self.depth > other.depth else (self, other.parent)
        return self

    def beyond(self, prefix: _Conditions) -> Node:
        """A condition that equals this one wherever `prefix` holds."""
        if self is prefix:
            return TRUE
        return self.last if self.parent is prefix else self.node


def _both(first: Node, second: Node) -> Node:
    if first.host:
        return select(first, second, FALSE)
    return select(second, first, FALSE) if second.host else formula("a & b", a=first, b=second)


def _either(first: Node, second: Node) -> Node:
    if TRUE in (first, second) or first is formula("~c", c=second):
        return TRUE
    return select(first, TRUE, second) if first.host else formula("a | b", a=first, b=second)


def _masked(mask: Node, value: Node) -> Node:
    return value if mask is TRUE else formula("where(mask, value, 0)", mask=mask, value=value)


def _is_nothing(node: Node) -> bool:
    return meta.is_literal_zero(unwrap(node))


class _Term(NamedTuple):
    value: Node
    shape: Node  # `value` stands for its broadcast to this
    guard: _Conditions  # on attributes: where it fails, the rest may not even be evaluated
    mask: _Conditions  # on elements
    clean: bool = False  # `value` is already 0 where `mask` fails

    def masked(self, outside: _Conditions | None = None) -> Node:
        if self.clean:
            return self.value
        return _masked(self.mask.beyond(outside) if outside else self.mask.node, self.value)

    def total(self) -> Node:
        return build.broadcast(select(self.guard.node, self.masked(), _NOTHING), self.shape)


def _add(first: _Term, second: _Term) -> _Term:
    """The sum of two terms of one shape."""
    guard, mask = first.guard.common(second.guard), first.mask.common(second.mask)
    guards = [term.guard.beyond(guard) for term in (first, second)]
    masks = [term.mask.beyond(mask) for term in (first, second)]
    values = [term.masked(mask) for term in (first, second)]
    if guards[0] is formula("~c", c=guards[1]):
        value = select(guards[0], *values)
    else:
        a, b = (select(when, value, _NOTHING) for when, value in zip(guards, values))
        value = formula("a + b", a=a, b=b)
    clean = mask.depth == 0 or (first.clean and second.clean)
    if masks != [TRUE, TRUE]:
        mask = mask.also(_either(*map(_both, guards, masks)))
    return _Term(value, first.shape, guard.also(_either(*guards)), mask, clean)


def _settle(term: _Term, shape: Node) -> _Term:
    """The term summed to `shape`. An element counts if any that it gathers does."""
    if term.shape is shape:
        return term
    mask, root = term.mask.node, term.mask.root
    if meta.within(mask.shape, shape):
        value = build.sum_to(build.broadcast(term.value, term.shape), shape)
        return term._replace(value=value, shape=shape)
    value = build.sum_to(build.broadcast(term.masked(), term.shape), shape)
    count = build.sum_to(build.convert(mask, Kind.REAL), shape)
    return _Term(value, shape, term.guard, root.also(formula("n > 0", n=count)), clean=True)


def _is_reduced(shape: Node) -> bool:
    """Work on a reduction's result is cheaper after the sum that has to come anyway."""
    return all(
        atom.op == "reduced" for atom in (shape.args if shape.op == "broadcast_shapes" else [shape])
    )


class _Sweep:
    def __init__(self, active: set[Node], names: dict[Node, str]) -> None:
        self.active, self.names = active, names
        self.always = _Conditions()
        self.terms: dict[Node, dict[Node, _Term]] = {}
        # Cotangents of the results of a call, and of the pieces of a split, wait for each other.
        self.results: dict[Node, dict[int, _Term]] = {}
        self.siblings: dict[Node, dict[Node, dict[Node, _Term]]] = {}  # by source, then by first

    def send(self, node: Node, term: _Term) -> None:
        if node not in self.active or _is_nothing(term.value):
            return
        while term.value.op == "where" and any(map(_is_nothing, term.value.args[1:])):
            mask, value, otherwise = term.value.args
            if _is_nothing(value):
                mask, value = formula("~c", c=mask), otherwise
            term = term._replace(value=value, mask=term.mask.also(mask), clean=False)
        held = self.terms.setdefault(node, {})
        held[term.shape] = _add(held[term.shape], term) if term.shape in held else term

    def gather(self, node: Node) -> _Term | None:
        """All of a node's cotangent, in the node's own shape."""
        total = None
        for term in self.terms.pop(node, {}).values():
            term = _settle(term, node.shape)
            total = _add(total, term) if total else term
        return total

    def step(self, node: Node) -> None:
        if node.op == "call":
            self.through_call(node)
        elif node.op == "result":
            if term := self.gather(node):
                self.results.setdefault(node.args[0], {})[node.param] = term
        elif mixes(node):
            if term := self.gather(node):
                self.through_structure(node, term)
        elif _is_reduced(node.shape):
            if term := self.gather(node):
                self.through_pointwise(node, term)
        else:
            for term in self.terms.pop(node, {}).values():
                self.through_pointwise(node, term)

    def through_pointwise(self, node: Node, term: _Term) -> None:
        if node in self.names and term.value.op in (*PRIMITIVES, "select") and not term.value.host:
            self.names.setdefault(term.value, f"d{self.names[node]}")
        if node.op in PRIMITIVES:
            bindings = dict(zip("xyz", node.args), g=term.value, out=node)
            for arg, derivative in zip(node.args, PRIMITIVES[node.op].derivatives):
                if derivative and arg in self.active:
                    value = formula(derivative, **bindings)
                    clean = term.clean and derivative in ("g", "-g")
                    self.send(arg, term._replace(value=value, clean=clean))
        elif node.op == "select":
            condition = node.args[0]
            for branch, when in zip(node.args[1:], (condition, formula("~c", c=condition))):
                shape = branch.shape if term.shape is node.shape else term.shape
                self.send(branch, term._replace(shape=shape, guard=term.guard.also(when)))
        else:  # cast, typed, surrogate; and broadcast, whose sum is put off
            self.send(node.args[1 if node.op == "surrogate" else 0], term)

    def through_structure(self, node: Node, term: _Term) -> None:
        op = structure(node)
        assert op
        if isinstance(op, Sequential):
            return self.through_scan(op, term)
        if not op.linear_values():
            term = term._replace(value=op.weighted(term.value, build), clean=False)
        if term.mask.last is op.inside(build):  # The transpose drops the rest anyway.
            term = term._replace(mask=term.mask.parent)
        for at, source in enumerate(op.values()):
            if source not in self.active:
                continue
            if siblings := op.siblings():
                self.siblings.setdefault(source, {}).setdefault(siblings[0], {})[node] = term
            elif isinstance(spread := op.transpose([term.value], at), Broadcast):
                self.send(source, term._replace(shape=spread.target))
            else:
                self.move([term], op, at)

    def through_scan(self, op: Sequential, term: _Term) -> None:
        """An element counts if any of the results that follow from it does."""
        mask = self.always
        if term.mask.depth:
            counted = build.broadcast(build.convert(term.mask.node, Kind.REAL), term.shape)
            mask = mask.also(formula("n > 0", n=build.make(op.transpose([counted], 0))))
        cotangent = build.broadcast(term.masked(), term.shape)
        for source, value in zip(op.values(), op.cotangents(cotangent, mask.node, build)):
            self.send(source, _Term(value, term.shape, term.guard, mask))

    def move(self, terms: Sequence[_Term], op: Structural, at: int) -> None:
        """Sends terms, and their masks with them, through the transpose of a change of shape."""
        guard, parts = self.share_guard(terms)
        value = build.make(op.transpose([part.total() for part in parts], at))
        mask, target = self.always, op.values()[at]
        if any(term.mask.depth for term in terms):
            masks = [build.broadcast(_both(t.guard.node, t.mask.node), t.shape) for t in parts]
            mask = mask.also(build.make(op.transpose(masks, at)))
        shape = meta.broadcast_shapes([value.shape, target.shape]) if op.widens else target.shape
        self.send(target, _Term(value, shape, guard, mask, clean=True))

    def share_guard(self, terms: Sequence[_Term]) -> tuple[_Conditions, list[_Term]]:
        """The guard that the terms have in common, and the terms with what remains of theirs."""
        guard = terms[0].guard
        for term in terms:
            guard = guard.common(term.guard)
        rest = [self.always.also(term.guard.beyond(guard)) for term in terms]
        return guard, [term._replace(guard=own) for term, own in zip(terms, rest)]

    def join_siblings(self, node: Node) -> None:
        for first, found in self.siblings.pop(node, {}).items():
            op, some = structure(first), next(iter(found.values()))
            assert op
            unused = some.mask.also(FALSE) if some.mask.depth else self.always
            terms = [
                found.get(each) or _Term(_NOTHING, each.shape, some.guard, unused, clean=True)
                for each in op.siblings()
            ]
            self.move(terms, op, op.values().index(node))

    def through_call(self, node: Node) -> None:
        found = self.results.pop(node, {})
        if not found:
            return
        rule, count = node.param
        guard, terms = self.share_guard(list(found.values()))
        totals = {at: term.total() for at, term in zip(found, terms)}
        results = [build.result(node, at) for at in range(count)]
        live = terms[0].mask.node if len(terms) == 1 else TRUE
        arguments = node.args[count:]
        cotangents = [totals.get(at) for at in range(count)]
        for argument, gradient in zip(
            arguments, rule.pullback(arguments, results, cotangents, live)
        ):
            if gradient is not None:
                # Postponing the rule's own sum keeps the masks inside it in sight.
                value = gradient.args[0] if gradient.op == "sum_to" else gradient
                shape = meta.broadcast_shapes([value.shape, argument.shape])
                self.send(argument, _Term(value, shape, guard, self.always))


def _carriers(node: Node) -> Sequence[Node]:
    """The arguments that a cotangent of `node` can flow to."""
    if node.op == "call":
        args = node.args[node.param[1] :]
    elif node.op in PRIMITIVES:
        derivatives = PRIMITIVES[node.op].derivatives
        args = tuple(arg for arg, derivative in zip(node.args, derivatives) if derivative)
    else:
        args = {"stop_gradient": (), "surrogate": node.args[1:]}.get(node.op, node.args)
    return [arg for arg in args if not arg.host and arg.kind in (Kind.REAL, Kind.CALL)]


def gradients(
    seeds: Iterable[tuple[Node, Node]], leaves: Sequence[Node], names: dict[Node, str] | None = None
) -> list[Node]:
    """The gradient for each leaf, given (output, cotangent) pairs. A cotangent may broadcast.

    `names` gains `d<name>` for the cotangent of each value that it names.
    """
    pairs = [(output, cotangent) for output, cotangent in seeds if output.kind is Kind.REAL]
    order = walk((output for output, _ in pairs if not output.host), _carriers)
    active = set(leaves)
    for node in order:
        if any(arg in active for arg in _carriers(node)):
            active.add(node)

    sweep = _Sweep(active, {} if names is None else names)
    for output, cotangent in pairs:
        sweep.send(output, _Term(cotangent, output.shape, sweep.always, sweep.always))
    for node in reversed(order):
        sweep.join_siblings(node)
        if node.op not in ("input", "slot"):
            sweep.step(node)
    found = {leaf: sweep.gather(leaf) for leaf in dict.fromkeys(leaves)}
    return [
        term.total() if (term := found[leaf]) else build.broadcast(ZERO, leaf.shape)
        for leaf in leaves
    ]
