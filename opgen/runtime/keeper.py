"""Chooses which reductions a call keeps, so that its gradient need not compute them again."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from opgen.caching import Memo, cached_property
from opgen.ir import statistics
from opgen.ir.node import Node, walk
from opgen.plan.call import Call
from opgen.plan.naming import describe
from opgen.plan.planner import Specialised
from opgen.runtime.function import Function, Gradient

Prepare = Callable[[Function, Sequence[Any]], tuple[Call, Specialised]]

FEWEST_ELEMENTS = 1024  # in an input, below which one more array costs more than any reduction
SHARE = 8  # all statistics together have at most this many times fewer elements than that input


class Keeper(Function):
    """`plain`, with statistics after its outputs. Its gradient reads them as saved outputs."""

    def __init__(self, plain: Function, kept: Sequence[Node], real: str) -> None:
        self.plain = plain
        self._names = {node: describe(node, plain.program.names) for node in kept}
        super().__init__(
            statistics.giving(plain.graph, self._names, real),
            plain.parameters,
            prefix=plain.prefix,
            redraws=plain.redraws,
        )
        self.reduces = False  # it has kept them already

    def gradient_for(self, wanted: Sequence[bool]) -> Gradient:
        def make() -> Gradient:
            gradient = self.plain.gradient_for(wanted)
            assert gradient
            usual, first = gradient.function, len(self.plain.graph.outputs)
            wiring = gradient.wiring._replace(graph=usual.graph)
            wiring = statistics.taking(wiring, self._names, first)
            return Gradient(usual.derived(("taking", self), lambda: wiring.graph), wiring)

        return self._gradients.get(tuple(wanted), make)


class Keepers:
    """For the calls of a function whose `wanted` parameters will get gradients."""

    def __init__(self, function: Function, wanted: Sequence[bool]) -> None:
        self._function, self._wanted = function, wanted
        parameters = function.graph.parameters
        self._arrays = [at for at, node in enumerate(parameters) if not node.host]
        self._switches = [at for at, n in enumerate(parameters) if n in function.program.switching]
        self._chosen, self._keepers = Memo[Function](), Memo[Keeper]()

    def choose(self, arguments: Sequence[Any], prepare: Prepare) -> Function:
        """What to call in the function's place: a `Keeper`, or itself."""
        key = [arguments[at] for at in self._switches]
        for at in self._arrays:
            value = arguments[at]
            if hasattr(value, "dtype"):
                key += value.shape, value.dtype
            elif value is None or isinstance(value, int | float):
                key += None, type(value)
            else:
                return self._function
        try:
            return self._chosen.get(tuple(key), lambda: self._choose(arguments, prepare))
        except TypeError:  # a symbolic size has no hash
            return self._choose(arguments, prepare)

    def _choose(self, arguments: Sequence[Any], prepare: Prepare) -> Function:
        function = self._function
        try:
            call, specialised = prepare(function, arguments)
            kept = self._worth_keeping(call, specialised)
        except (TypeError, ValueError):  # the call or its gradient will say so, in its own time
            return function
        if not kept:
            return function
        real = specialised.real
        return self._keepers.get((real, *kept), lambda: Keeper(function, kept, real))

    @cached_property
    def _gradient(self) -> Gradient | None:
        gradient = self._function.gradient_for(self._wanted)
        fits = gradient and statistics.reads_same_inputs(self._function.graph, gradient.wiring)
        return gradient if fits else None

    def _worth_keeping(self, call: Call, forward: Specialised) -> list[Node]:
        function = self._function

        def size(node: Node) -> int:
            return math.prod(call.evaluate(node.shape))

        largest = max(map(size, function.graph.inputs))
        if largest < FEWEST_ELEMENTS or not (gradient := self._gradient):
            return []
        types = forward.outputs
        later, backward = gradient.function.prepare(
            gradient.arguments(function, call.signatures, types, types)
        )
        if (forward.real, backward.real) == ("float32", "float64"):
            return []
        program = gradient.function.program
        # What follows from a reduction that is computed again may differ in its last bits from the
        # forward's, and so is computed again too.
        again = statistics.searched_for(program.nodes) | program.fragile_extremes
        kept, room = [], largest // SHARE
        for node in filter(forward.live.__contains__, function.program.nodes):
            if not again.isdisjoint(call.evaluate.live_args(node)):
                again.add(node)
            elif node.op in statistics.KINDS and node in backward.live and node not in again:
                if size(node) <= room and size(node) < size(node.args[0]):
                    kept.append(node)
                    room -= size(node)
                elif size(node) != size(node.args[0]):
                    again.add(node)
        wanted = [node for node, found in zip(program.outputs, backward.outputs) if found]
        read = set(walk(wanted, lambda n: () if n in kept else later.evaluate.live_args(n)))
        return [node for node in kept if node in read]
