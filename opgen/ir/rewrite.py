"""Rebuilding a graph with some nodes replaced. Each node goes through its constructor again."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from opgen.ir import build, comparisons, meta
from opgen.ir.node import Kind, Node, intern, walk
from opgen.ir.primitives import PRIMITIVES
from opgen.ir.structural import STRUCTURAL

_BY_ARGS: dict[str, Callable[..., Node]] = {
    "select": build.select,
    "cast": build.cast,
    "saturate": build.saturate,
    "to_bits": build.to_bits,
    "from_bits": build.from_bits,
    "typed": build.typed,
    "stop_gradient": build.stop_gradient,
    "surrogate": build.surrogate,
    "to_real": lambda node: build.convert_signed(node, Kind.REAL),
    "to_int": lambda node: build.convert(node, Kind.INT),
    "to_bool": lambda node: build.convert(node, Kind.BOOL),
    "is_none": meta.is_none,
    "shape_of": lambda node: node.shape,
    "dtype_of": lambda node: node.dtype,
    "dtype_or": meta.dtype_or,
    "broadcast_shapes": lambda *shapes: meta.broadcast_shapes(shapes),
    "promote": lambda *dtypes: meta.promote(dtypes),
}


def rebuild(node: Node, args: Sequence[Node]) -> Node:
    """The same operation on other arguments."""
    if node.op in PRIMITIVES:
        if node.op in comparisons.ROUNDS_NUMBERS:
            args = comparisons.still_stored(node.args, args)
        return build.apply(node.op, *args)
    if node.op in STRUCTURAL:
        return build.make(STRUCTURAL[node.op].of(args, node.param))
    if node.op in _BY_ARGS:
        return _BY_ARGS[node.op](*args)
    match node.op:
        case "skip_draws":
            return build.skip_draws(args[0], node.param)
        case "lookup":
            return build.lookup(args[0], tuple(node.param))
        case "slot":
            return build.slot(node.param, node.kind, *args)
        case "result":
            return build.result(args[0], node.param)
        case "call":
            rule, count = node.param
            return build.call(rule, args[:count], args[count:])[0].args[0]
        case "is_choice" if args[0].op in ("const", "absent"):
            return meta.const(args[0].param == node.param)
    return intern(node.op, args, node.param, node.kind)


class Rewriter:
    """Maps nodes to their rebuilt forms, remembering what it has done."""

    def __init__(self, replacements: Mapping[Node, Node]) -> None:
        self.done = dict(replacements)

    def __call__(self, root: Node) -> Node:
        done = self.done
        for node in walk([root], lambda node: [a for a in self.needs(node) if a not in done]):
            if node not in done:
                done[node] = self.rewrite(node)
        return done[root]

    def needs(self, node: Node) -> Sequence[Node]:
        return () if node in self.done else node.args

    def rewrite(self, node: Node) -> Node:
        args = tuple(self.done[arg] for arg in node.args)
        return node if args == node.args else rebuild(node, args)

    def carry(self, names: Mapping[Node, str]) -> dict[Node, str]:
        """The names of the nodes rewritten so far, moved to their new forms."""
        return {self.done[node]: name for node, name in names.items() if node in self.done}


class Repeat(NamedTuple):
    """A written backward, for a further call of its op."""

    rule: build.Rule
    number: int

    def pullback(
        self,
        arguments: Sequence[Node],
        results: Sequence[Node],
        cotangents: Sequence[Node | None],
        live: Node,
    ) -> list[Node | None]:
        return self.rule.pullback(arguments, results, cotangents, live)


class Inliner(Rewriter):
    """Keeps equal calls apart: a written backward need not be linear in its cotangents.

    `calls` counts the caller's calls so far by their rule: arguments that differ now may turn out
    equal under a transform.
    """

    def __init__(self, replacements: Mapping[Node, Node], calls: Counter[str]) -> None:
        super().__init__(replacements)
        self._calls = calls

    def rewrite(self, node: Node) -> Node:
        node = super().rewrite(node)
        while node.op == "call":
            rule, count = node.param
            key = repr(rule)
            self._calls[key] += 1
            if self._calls[key] == 1:
                break
            rule = Repeat(rule, self._calls[key])
            node = build.call(rule, node.args[:count], node.args[count:])[0].args[0]
        return node


class Stripper(Rewriter):
    """Removes what only the differentiator and the choice of dtypes read."""

    def __init__(self) -> None:
        super().__init__({})

    def needs(self, node: Node) -> Sequence[Node]:
        if node.op == "result":
            return (node.args[0].args[node.param],)
        if node.op in ("typed", "stop_gradient", "surrogate"):
            return node.args[:1]
        return () if node.host else node.args

    def rewrite(self, node: Node) -> Node:
        if node.op in ("result", "typed", "stop_gradient", "surrogate"):
            value = self.done[self.needs(node)[0]]
            return build.broadcast(value, node.shape) if node.op == "surrogate" else value
        return node if node.host else super().rewrite(node)


def substitute(roots: Iterable[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    return list(map(Rewriter(replacements), roots))
