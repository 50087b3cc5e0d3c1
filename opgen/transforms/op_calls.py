"""A call of an op inside a traced function: its graph joins the trace's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opgen import bridges
from opgen.caching import Memo
from opgen.ir import build, derive, dtypes, meta
from opgen.ir.graph import Graph
from opgen.ir.node import Kind, Node, ancestors
from opgen.ir.rewrite import Inliner, Rewriter
from opgen.runtime import binding, habits
from opgen.runtime.binding import Parameter
from opgen.runtime.function import Function
from opgen.runtime.seeds import Seeds
from opgen.transforms.diagnostics import refuse
from opgen.transforms.tracer import Recorder, Tracer

# Tracing a function again repeats its calls, node for node.
_inlined = Memo[tuple[Graph, Counter[str]]]()


class OpCalls:
    def __init__(self, trace: Recorder) -> None:
        self._trace, self._calls = trace, Counter[str]()

    def results(self, function: Function, arguments: Sequence[Any], seed: Any) -> list[Node | None]:
        """None for an output that is absent."""
        trace, replacements = self._trace, {}
        for parameter, value in zip(function.parameters, arguments):
            if parameter.habit:
                value = self._unless_misread(function, parameter, value, arguments[0])
            given = self._attribute if parameter.node.host else self._input
            replacements[parameter.node] = given(function, parameter, value)
        replacements |= dict(zip(function.graph.seeds, self._seeds(function, seed, replacements)))

        def inline() -> tuple[Graph, Counter[str]]:
            calls = self._calls.copy()
            return derive.rewritten(function.graph, Inliner(replacements, calls)), calls

        key = function.graph.outputs, function.graph.checks, *replacements.items()
        graph, self._calls = _inlined.get((*key, *self._calls.items()), inline)
        for check in graph.checks:
            trace.require(check)
        trace.names = dict(graph.names) | trace.names
        return [self._result(o.value) if trace.example(o.present) else None for o in graph.outputs]

    def _unless_misread(self, function: Function, parameter: Parameter, value: Any, x: Any) -> Any:
        trace = self._trace

        def known(each: Any) -> Any:
            is_list = isinstance(each, Tracer) and each.node in trace.known and each.home is list
            return trace.concretise(each.node) if is_list else each

        value = known(value)
        if isinstance(value, Tracer) or not isinstance(value, int | np.integer | tuple | list):
            return value
        example = np.broadcast_to(0, trace.example(trace.lift(x).shape))
        return habits.warn_if_misread(function.name, parameter, value, example)

    def _result(self, node: Node) -> Node:
        """An op returns arrays, so a call on Python numbers alone gives float64."""
        example, dtype = self._trace.example, node.dtype
        if dtype.op == "promote" and any(example(each) in dtypes.FLOAT8 for each in dtype.args):
            return build.typed(node, meta.dtype(example(dtype)))  # it no longer yields to a half
        if example(dtype) in dtypes.FLOAT8:  # So coarse a rounding is part of the result's meaning.
            return build.typed(build.store_as(node, Kind.REAL, dtype), dtype)
        is_weak = node.kind is Kind.REAL and example(dtype) is None
        return build.typed(node, meta.dtype("float64")) if is_weak else node

    def _seeds(self, function: Function, seed: Any, arguments: Mapping[Node, Node]) -> list[Node]:
        trace = self._trace
        if seed is None and not function.redraws:
            return [trace.fresh_seed() for _ in function.graph.seeds]
        if isinstance(seed, Tracer) or bridges.is_jax_array(seed):
            node = trace.lift(seed)
            if key := trace.jax_number(node, Kind.SEED):
                trace.streams.append(key)
                return [key] * len(function.graph.seeds)
            if (seed := trace.concretise(node)) is None:
                advice = "pass it as a Python int or a JAX key; to map over keys, use jax.vmap"
                refuse("a seed cannot be traced", advice)
        values = function.seeds(seed, seed is None and _draws(function, arguments))
        nodes = [trace.constant("seed", value, Kind.SEED) for value in values]
        if not isinstance(seed, Seeds):  # a pullback's draws were made before any `vmap` here
            trace.streams += nodes
        return nodes

    def _input(self, function: Function, parameter: Parameter, value: Any) -> Node:
        trace, kind = self._trace, parameter.node.kind
        if value is None and not (parameter.optional or parameter.node in function.graph.built_in):
            raise TypeError(f"{function.name}: `{parameter.name}` must be an array, not None")
        node = trace.lift(value)
        if node.kind is Kind.REAL and node is not meta.ABSENT:
            binding.check_dtype(function.name, parameter, "float64", "floats")
        if kind is Kind.REAL and trace.types.is_stored_as_real(node):
            return trace.types.as_real(node)
        if kind is Kind.REAL and node.kind is not kind and not node.host:
            return build.typed(build.convert(node, kind), meta.dtype("float64"))
        return build.convert(node, kind)

    def _attribute(self, function: Function, parameter: Parameter, value: Any) -> Node:
        trace, kind = self._trace, parameter.node.kind
        if bridges.is_jax_array(value) and parameter.type in ("float", "int"):
            value = trace.wrap(trace.lift(value), type(value))
        if isinstance(value, Tracer) and kind is not Kind.REAL and value.node in trace.known:
            value = trace.concretise(trace.lift(value))
        if isinstance(value, Tracer):
            node = trace.as_number(trace.lift(value))
            if not node.host:
                refuse(
                    f"`{parameter.name}` of {function.name} is an attribute, which cannot be an "
                    "array, differentiated or mapped",
                    "make it an input of the op",
                )
            if kind is Kind.REAL or (kind is node.kind and kind.numeric):
                return trace.types.as_real(node) if kind is Kind.REAL else node
            value = trace.pin(node)
        elif hasattr(value, "is_cpu") and value.is_cpu and not (value.ndim or value.requires_grad):
            value = value.item()  # a real tensor
        value = binding.given_attribute(function.name, parameter, value)
        if kind is Kind.SEED or (kind is Kind.INT and value is not None):
            return trace.constant(parameter.name, value, kind)  # such as an optimiser's step
        return meta.literal(value, kind) if isinstance(value, str | tuple) else trace.lift(value)


def _draws(function: Function, arguments: Mapping[Node, Node]) -> bool:
    """Whether the call itself draws. Its arguments may come from draws of their own."""
    probe = meta.attribute("the seed of this call", Kind.SEED)
    replacements = {**arguments, **dict.fromkeys(function.graph.seeds, probe)}
    outputs = derive.rewritten(function.graph, Rewriter(replacements)).outputs
    return probe in ancestors(output.value for output in outputs)
