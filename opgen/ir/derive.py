"""Whole graphs made from others: gradients, tangents and batches."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from opgen.ir import build, capacity, meta
from opgen.ir.batch import Batcher, batch_shape, sample_shape
from opgen.ir.differentiate import gradients
from opgen.ir.graph import Check, Graph, Output, Pullback
from opgen.ir.node import Kind, Node, arrays
from opgen.ir.rewrite import Rewriter, Stripper, substitute
from opgen.ir.structural import structure


class NotLinear(TypeError):
    """A written backward is not linear in its cotangents, so it has no transpose."""


def is_linear(outputs: Sequence[Node], variables: Collection[Node]) -> bool:
    outputs = list(map(Stripper(), outputs))
    linear = set(variables)

    def linear_or_zero(node: Node) -> bool:
        while node.op in ("broadcast", "rearrange", "sum_to", "to_real", "cast"):
            node = node.args[0]
        return node in linear or meta.is_literal_zero(node)

    for node in arrays(outputs):
        varying = [arg in linear for arg in node.args]
        if not any(varying):
            continue
        if node.op in ("add", "subtract"):
            fine = all(map(linear_or_zero, node.args))
        elif node.op in ("where", "select"):
            fine = all(map(linear_or_zero, node.args[1:]))
        elif op := structure(node):
            terms = op.linear_values()
            fixed = sum(varying) == sum(term in linear for term in terms)
            fine = fixed and all(map(linear_or_zero, terms))
        elif node.op in ("multiply", "divide"):
            fine = not varying[1] or (node.op == "multiply" and not varying[0])
        else:
            fine = node.op in ("negative", "cast")
        if not fine:
            return False
        linear.add(node)
    return all(map(linear_or_zero, outputs))


def tangents(outputs: Sequence[Node], pairs: Sequence[tuple[Node, Node]]) -> list[Node]:
    """Forward mode, given (leaf, tangent) pairs: the transpose of the backward."""
    probes = [
        build.slot(
            f"cotangent {at} of {output.digest.hex()}", Kind.REAL, output.shape, output.dtype
        )
        for at, output in enumerate(outputs)
    ]
    pulled = gradients(zip(outputs, probes), [leaf for leaf, _ in pairs])
    if not is_linear(pulled, probes):
        raise NotLinear(
            "jvp transposes the backward, but a written backward here is not linear in its "
            "cotangents; use vjp or grad"
        )
    pushed = gradients(zip(pulled, (tangent for _, tangent in pairs)), probes)
    # The written backward of an op inside it may still name the probes, whose values don't matter.
    return substitute(pushed, {probe: build.broadcast(meta.ZERO, probe.shape) for probe in probes})


def fitted(op: str, name: str, given: Node, shape: Node, what: str) -> tuple[Node, Check]:
    """`given` broadcast to `shape`, and the check that it can be."""
    fits = meta.host("fits", Kind.BOOL, given.shape, shape)
    values = ((f"the shape of {name}", given.shape), (f"that of {what}", shape))
    return build.broadcast(given, shape), Check(fits, op, f"{name} fits {what}", values)


def gradient_output(name: str, gradient: Node, leaf: Node, fallback: Node) -> Output:
    """A gradient in its input's shape and dtype, or None where that is absent."""
    absent = meta.is_none(leaf)
    inner = gradient.args[0] if gradient.op == "broadcast" else gradient
    if inner.op == "select" and inner.args[0] is absent:
        gradient = inner.args[2]
    value = build.typed(build.broadcast(gradient, leaf.shape), meta.dtype_or(leaf.dtype, fallback))
    return Output(name, value, build.formula("~none", none=absent))


def float_dtype(nodes: Iterable[Node]) -> Node:
    return meta.promote(node.dtype for node in nodes if node.kind is Kind.REAL)


def unused_name(name: str, parameters: Iterable[Node]) -> str:
    taken = {node.param[0] for node in parameters}
    while name in taken:
        name += "_"
    return name


def _fresh_inputs(graph: Graph, prefix: str, names: Iterable[str]) -> list[Node]:
    found: list[Node] = []
    for name in names:
        name = unused_name(prefix + name, [*graph.parameters, *found])
        found.append(build.array_input(name, Kind.REAL))
    return found


def pullback(graph: Graph, wanted: Sequence[bool]) -> Pullback:
    """The gradient for the wanted parameters. It takes all the inputs."""
    order = capacity.next_order(graph.order)
    inputs = [at for at, node in enumerate(graph.parameters) if not node.host]
    floats = [at for at, output in enumerate(graph.outputs) if output.value.kind is Kind.REAL]
    targets = tuple(at for at in inputs if wanted[at] and graph.parameters[at].kind is Kind.REAL)
    given = _fresh_inputs(graph, "d", (graph.outputs[at].name for at in floats))
    name, seeds, checks = f"{graph.name}_grad", [], list(graph.checks)
    for at, cotangent in zip(floats, given):
        output = graph.outputs[at]
        value, check = fitted(name, cotangent.param[0], cotangent, output.value.shape, output.name)
        seeds.append((output.value, value))
        checks.append(check.under(output.present))
    leaves = [graph.parameters[at] for at in targets]
    fallback = float_dtype([*graph.inputs, *given])
    outputs = tuple(
        gradient_output(f"d{leaf.param[0]}", gradient, leaf, fallback)
        for leaf, gradient in zip(leaves, gradients(seeds, leaves))
    )
    attributes = [node for node in graph.parameters if node.host]
    parameters = (*graph.inputs, *given, *attributes)
    derived = Graph(
        name, parameters, graph.seeds, outputs, tuple(checks), graph.names, graph.built_in, order
    )
    cotangents = {len(inputs) + count: at for count, at in enumerate(floats)}
    return Pullback(derived, dict(enumerate(inputs)), {}, cotangents, targets)


def pushforward(graph: Graph, varying: Sequence[int]) -> Graph:
    """Takes the parameters, then a tangent for each in `varying`; gives the float outputs'."""
    graph = graph._replace(order=capacity.next_order(graph.order))
    leaves = [graph.parameters[at] for at in varying]
    given = _fresh_inputs(graph, "t", (leaf.param[0] for leaf in leaves))
    floats = [output for output in graph.outputs if output.value.kind is Kind.REAL]
    found = tangents([output.value for output in floats], list(zip(leaves, given)))
    outputs = tuple(
        Output(f"t{output.name}", build.typed(value, output.value.dtype), output.present)
        for output, value in zip(floats, found)
    )
    parameters = (*graph.parameters, *given)
    return graph._replace(name=f"{graph.name}_jvp", parameters=parameters, outputs=outputs)


def rewritten(graph: Graph, rewriter: Rewriter) -> Graph:
    outputs = tuple(Output(o.name, rewriter(o.value), rewriter(o.present)) for o in graph.outputs)
    checks = tuple(check.map(rewriter) for check in graph.checks)
    return graph._replace(outputs=outputs, checks=checks, names=rewriter.carry(graph.names))


def restricted(graph: Graph, zeros: Mapping[int, Node], wanted: Sequence[bool] | None) -> Graph:
    """The graph with the parameters at `zeros` known to be zero, and unwanted outputs None."""
    known = {graph.parameters[at]: zero for at, zero in zeros.items()}
    graph = rewritten(graph, Rewriter(known))._replace(built_in=(*graph.built_in, *known))
    if wanted is not None:
        outputs = (
            output if keep else Output(output.name, meta.const(0.0), meta.FALSE)
            for output, keep in zip(graph.outputs, wanted)
        )
        graph = graph._replace(outputs=tuple(outputs))
    return graph


def batched(graph: Graph, in_axes: Sequence[int | None], same_draws: bool) -> Graph:
    """The graph mapped over an axis of some parameters. Results have the batch axis first."""
    moved = {
        node: build.move_axis(node, axis, -1)
        for node, axis in zip(graph.parameters, in_axes)
        if axis is not None
    }
    samples = {
        node: build.slot(f"sample {batch.digest.hex()}", node.kind, sample_shape(batch), node.dtype)
        for node, batch in moved.items()
    }
    graph = rewritten(graph, Rewriter(samples))
    batcher = Batcher(
        {samples[node]: batch for node, batch in moved.items()},
        batch_shape(list(moved.values())),
        () if same_draws else graph.seeds,
    )
    outputs = tuple(
        output._replace(value=build.move_axis(batcher.full(output.value), -1, 0))
        for output in graph.outputs
    )
    return graph._replace(
        name=f"{graph.name}_vmap", outputs=outputs, names=batcher.carry(graph.names)
    )
