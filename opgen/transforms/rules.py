"""What each transform does inside a trace. It runs its function on stand-ins for the arguments,
transforms the nodes that come back, and puts the arguments in the stand-ins' place.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opgen.ir import build, derive, meta
from opgen.ir.batch import Batcher, batch_shape, sample_shape
from opgen.ir.differentiate import gradients
from opgen.ir.node import Kind, Node
from opgen.ir.rewrite import Rewriter
from opgen.runtime.binding import is_python_number
from opgen.transforms import trees
from opgen.transforms.recording import stand_in
from opgen.transforms.trace import Trace, is_array
from opgen.transforms.tracer import Home, Tracer, home_of

Arguments = tuple[Any, ...]


def is_traced_array(value: object) -> bool:
    return (
        not value.node.host if isinstance(value, Tracer) else is_array(value) or type(value) is list
    )


def _is_value(value: object) -> bool:
    return isinstance(value, Tracer) or is_python_number(value) or is_traced_array(value)


def _results(
    trace: Trace, f: Callable[..., Any], given: Callable[[], tuple[Arguments, dict[str, Any]]]
) -> tuple[list[Any], trees.Structure, Home]:
    """The leaves of `f`'s result, as nodes where they are values, and the kind of its arrays."""
    with trace.nested():
        args, kwargs = given()
        leaves, structure = trees.flatten(trace.call(f, args, kwargs))
        home = home_of([*trees.flatten((args, kwargs))[0], *leaves])
        return [trace.lift(leaf) if _is_value(leaf) else leaf for leaf in leaves], structure, home


def _is_float(leaf: object) -> bool:
    return isinstance(leaf, Node) and leaf.kind is Kind.REAL


class Linearisation:
    """`f` traced once, ready to be differentiated by the chosen leaves of its arguments."""

    def __init__(
        self,
        trace: Trace,
        f: Callable[..., Any],
        args: Arguments,
        kwargs: dict[str, Any],
        chosen: Sequence[bool],
    ) -> None:
        self._trace = trace
        leaves, self.arguments = trees.flatten(args)
        self.slots: dict[int, Node] = {}
        self._actual: dict[Node, Node] = {}
        for at, leaf in enumerate(leaves):
            if chosen[at] and _is_value(leaf):
                node = trace.lift(float(leaf) if is_python_number(leaf) else leaf)
                if node.kind is Kind.REAL:
                    self.slots[at] = trace.slot(Kind.REAL, node.shape, node.dtype)
                    self._actual[self.slots[at]] = node

        def stand_ins() -> Any:
            replaced = (
                stand_in(trace, self.slots[at], leaf) if at in self.slots else leaf
                for at, leaf in enumerate(leaves)
            )
            return self.arguments.build(replaced), kwargs

        with trace.differentiating():
            self._outputs, self.results, self._home = _results(trace, f, stand_ins)
        trace.require_differentiable([*filter(_is_float, self._outputs)])
        self._count = len(leaves)

    def _close(self, leaves: Sequence[Any]) -> list[Any]:
        nodes = iter(
            self._trace.rewrite([x for x in leaves if isinstance(x, Node)], Rewriter(self._actual))
        )
        return [
            self._trace.wrap(next(nodes), self._home) if isinstance(x, Node) else x for x in leaves
        ]

    def outputs(self) -> Any:
        return self.results.build(self._close(self._outputs))

    def _fitted(self, value: Any, like: Node, name: str, what: str) -> Node:
        node = build.convert(self._trace.lift(value), Kind.REAL)
        node, check = derive.fitted(
            name, "the cotangent" if name == "vjp" else "the tangent", node, like.shape, what
        )
        self._trace.require(check)
        return node

    def pull(self, cotangents: Sequence[Any] | None) -> Arguments:
        """Gradients in the arguments' structure. With no cotangents, of the sum of the outputs."""
        floats = [(at, node) for at, node in enumerate(self._outputs) if _is_float(node)]
        if not floats:
            raise TypeError("the function has no float output to differentiate")
        if cotangents is None:
            seeds = [(node, meta.const(1.0)) for _, node in floats]
        else:
            given = [(node, cotangents[at]) for at, node in floats if cotangents[at] is not None]
            seeds = [
                (node, self._fitted(value, node, "vjp", "its output")) for node, value in given
            ]
        found = dict(zip(self.slots, gradients(seeds, list(self.slots.values()))))
        fallback = derive.float_dtype(node for _, node in floats)
        leaves = [
            derive.gradient_output("", found[at], self.slots[at], fallback).value
            if at in found
            else None
            for at in range(self._count)
        ]
        result: Arguments = self.arguments.build(self._close(leaves))
        return result

    def push(self, tangents: Sequence[Any]) -> Any:
        """Tangents in the results' structure; None for one that is no float."""
        pairs = [
            (slot, self._fitted(tangents[at], slot, "jvp", "its primal"))
            for at, slot in self.slots.items()
        ]
        floats = [node for node in self._outputs if _is_float(node)]
        found = iter(derive.tangents(floats, pairs))
        leaves = [
            build.typed(next(found), node.dtype) if _is_float(node) else None
            for node in self._outputs
        ]
        return self.results.build(self._close(leaves))


def fuse(f: Callable[..., Any], trace: Trace, args: Arguments, kwargs: dict[str, Any]) -> Any:
    return f(*args, **kwargs)


def grad(
    f: Callable[..., Any],
    argnums: int | tuple[int, ...],
    trace: Trace,
    args: Arguments,
    kwargs: dict[str, Any],
) -> Any:
    wanted = (argnums,) if isinstance(argnums, int) else argnums
    for at in wanted:
        if not -len(args) <= at < len(args):
            raise ValueError(
                f"grad: argnums has {at}, but the call has {len(args)} positional argument(s)"
            )
    positions = [at % len(args) for at in wanted]
    chosen = trees.flatten(args)[1].spread([at in positions for at in range(len(args))], "")
    found = Linearisation(trace, f, args, kwargs, chosen).pull(None)
    for at in positions:
        if all(leaf is None for leaf in trees.flatten(found[at])[0]):
            raise TypeError(f"grad: argument {at} holds no float, so it has no gradient")
    return found[positions[0]] if isinstance(argnums, int) else tuple(found[at] for at in positions)


def jvp(f: Callable[..., Any], trace: Trace, args: Arguments, kwargs: dict[str, Any]) -> Any:
    primals, tangents = args
    given = trees.flatten(primals)[1].spread(tangents, "jvp: tangents")
    linearised = Linearisation(trace, f, primals, kwargs, [each is not None for each in given])
    return linearised.outputs(), linearised.push(given)


class Mapping(NamedTuple):
    in_axes: Any
    out_axes: Any
    same_draws: bool


def _has_axes(leaf: Any, trace: Trace) -> bool:
    """Whether a keyword argument is mapped. A list of ints is taken for an attribute."""
    if isinstance(leaf, Tracer):
        return bool(trace.example(leaf.node.shape)) and leaf.node not in trace.known
    if type(leaf) is list:
        return np.asarray(leaf).dtype.kind == "f"
    return is_array(leaf) and len(leaf.shape) > 0


def vmap(
    f: Callable[..., Any], mapping: Mapping, trace: Trace, args: Arguments, kwargs: dict[str, Any]
) -> Any:
    leaves, structure = trees.flatten((args, kwargs))
    axes = structure.parts[0].spread(mapping.in_axes, "vmap: in_axes")
    axes += [0 if _has_axes(leaf, trace) else None for leaf in leaves[len(axes) :]]
    batches: dict[int, Node] = {}
    for at, (leaf, axis) in enumerate(zip(leaves, axes)):
        if axis is None or leaf is None:
            continue
        if not is_traced_array(leaf):
            raise TypeError(
                "vmap: only an array can be mapped; give other arguments None in in_axes, and to "
                "map over an attribute, make it an input of the op"
            )
        batches[at] = build.move_axis(trace.lift(leaf), axis, -1)
    if not batches:
        raise ValueError("vmap: in_axes maps no argument")
    size = batch_shape(list(batches.values()))
    trace.example(size, "vmap")
    slots = {
        at: trace.slot(node.kind, sample_shape(node), node.dtype) for at, node in batches.items()
    }

    def samples() -> Any:
        return structure.build(
            stand_in(trace, slots[at], leaf) if at in slots else leaf
            for at, leaf in enumerate(leaves)
        )

    first_stream = len(trace.streams)
    trace.mapping += 1
    results, shape, home = _results(trace, f, samples)
    trace.mapping -= 1
    streams = () if mapping.same_draws else trace.streams[first_stream:]
    batcher = Batcher({slots[at]: node for at, node in batches.items()}, size, streams)
    trace.rewrite([leaf for leaf in results if isinstance(leaf, Node)], batcher)

    def placed(leaf: Any, axis: int | None) -> Any:
        if not isinstance(leaf, Node):
            return leaf
        if axis is not None:
            full = batcher.full(leaf)
            rank = len(trace.example(full.shape))
            if not -rank <= axis < rank:
                raise ValueError(f"vmap: out_axes has {axis}, for a result of {rank} axes")
            return trace.wrap(build.move_axis(full, -1, axis), home)
        if leaf in batcher.batched:
            raise ValueError("vmap: out_axes is None for a result that differs between samples")
        return trace.wrap(leaf, home)

    return shape.build(map(placed, results, shape.spread(mapping.out_axes, "vmap: out_axes")))
