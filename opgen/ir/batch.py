"""Batching: rewrites a graph of one sample into a graph of many.

Inside, the batch axis is last. Broadcasting lines axes up from the right, so that needs no
knowledge of ranks, and it costs nothing, since the planner orders loops by stride. Host nodes are
left alone, so `ndim`, `size` and `require` keep their meaning per sample.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from opgen.ir import build, meta
from opgen.ir.node import SCALAR, Kind, Node
from opgen.ir.rewrite import Rewriter, rebuild
from opgen.ir.structural import structure


def sample_shape(batched: Node) -> Node:
    return meta.host("sample_shape", Kind.SHAPE, batched.shape)


def batch_shape(batched: Sequence[Node]) -> Node:
    return meta.host("batch_shape", Kind.SHAPE, *(node.shape for node in batched))


def _root_seed(seed: Node) -> Node:
    return seed.args[0] if seed.op == "skip_draws" else seed


class Batcher(Rewriter):
    """`mapped` gives each per-sample slot its batch. Draws of `seeds` differ between samples."""

    def __init__(self, mapped: Mapping[Node, Node], size: Node, seeds: Collection[Node]) -> None:
        super().__init__(mapped)
        self.batched = set(mapped)
        self.size, self._seeds = size, seeds

    def needs(self, node: Node) -> Sequence[Node]:
        return () if node.host else super().needs(node)

    def full(self, node: Node) -> Node:
        """The batched form of `node`, with the batch axis even where it does not vary."""
        self(node)
        return build.broadcast(self.lifted(node), self.shape(node.shape))

    def shape(self, shape: Node) -> Node:
        return meta.host("join_shapes", Kind.SHAPE, shape, self.size)

    def axes(self, axes: Node) -> Node:
        return meta.host("batch_axes", Kind.AXES, axes)

    def varying(self, node: Node) -> Node:
        """The batched form of an array that differs between samples."""
        return self.done[node]

    def lifted(self, node: Node) -> Node:
        if node.host:
            return node
        if node in self.batched or node.shape is SCALAR:
            return self.done[node]
        last = meta.host("expand_order", Kind.ORDER, meta.const(-1), node.shape)
        return build.rearrange(node, last)

    def _varies(self, node: Node) -> bool:
        return node in self.batched or (node.kind is Kind.SEED and _root_seed(node) in self._seeds)

    def rewrite(self, node: Node) -> Node:
        if node.host or not any(map(self._varies, node.args)):
            return node
        self.batched.add(node)
        if op := structure(node):
            return build.make(op.batched(self))
        args = node.args
        match node.op:
            case "select":
                return rebuild(node, [args[0], *map(self.full, args[1:])])
            case "result":
                return rebuild(node, [self.done[args[0]]])
            case "call":
                rule, count = node.param
                varying = tuple(map(self._varies, args[count:]))
                values = [self.full(value) for value in args[:count]]
                arguments = [self.done[argument] for argument in args[count:]]
                return build.call(BatchedRule(rule, varying), values, arguments)[0].args[0]
        return rebuild(node, [*map(self.lifted, args)])


class BatchedRule(NamedTuple):
    """A written backward of one sample, applied to each."""

    rule: build.Rule
    varying: tuple[bool, ...]  # per argument

    def pullback(
        self,
        arguments: Sequence[Node],
        results: Sequence[Node],
        cotangents: Sequence[Node | None],
        live: Node,
    ) -> list[Node | None]:
        mapped: dict[Node, Node] = {}

        def sample(node: Node) -> Node:
            one = build.slot(
                f"sample {node.digest.hex()}", node.kind, sample_shape(node), node.dtype
            )
            mapped[one] = node
            return one

        pairs = list(zip(arguments, self.varying))
        inner = [sample(arg) if varies and not arg.host else arg for arg, varies in pairs]
        given = next(cotangent for cotangent in cotangents if cotangent is not None)
        found = self.rule.pullback(
            inner,
            [sample(result) for result in results],
            [cotangent and sample(cotangent) for cotangent in cotangents],
            live if live is meta.TRUE else sample(build.broadcast(live, given.shape)),
        )
        seeds = [_root_seed(arg) for arg, varies in pairs if varies and arg.host]
        batcher = Batcher(mapped, batch_shape(results), seeds)
        gradients: list[Node | None] = []
        for gradient, (_, varies) in zip(found, pairs):
            if gradient is not None:
                gradient = batcher.full(gradient)
                if not varies:
                    last = meta.axes(meta.const(-1), gradient.shape)
                    gradient = build.squeeze(build.reduce("sum", gradient, last), last)
            gradients.append(gradient)
        return gradients
