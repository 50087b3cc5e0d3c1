"""A definition turned into graphs: its forward, its gradient, and itself inlined in a caller."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence

from opgen.caching import cached_property
from opgen.hashing import blake2b
from opgen.ir import build
from opgen.ir.differentiate import NotDifferentiable
from opgen.ir.graph import Check, Graph, Output, Pullback
from opgen.ir.node import Kind, Node
from opgen.language import conditions, inlining, syntax
from opgen.language.backward import Backward
from opgen.language.calls import DRAWS
from opgen.language.definition import REQUIRED, Attribute, Definition, Input
from opgen.language.forward import Forward
from opgen.language.parameters import signature
from opgen.language.scope import SEED, Scope
from opgen.language.source import error
from opgen.language.values import Value

__all__ = ["SEED", "Operation", "signature"]


class Operation:
    """`callees` holds at least the ops that the definition's formulas call."""

    def __init__(self, definition: Definition, callees: Mapping[str, Operation]) -> None:
        self.definition, self.callees, self.name = definition, callees, definition.name
        self.respelt = conditions.respelt(definition)
        self._lowered = lowered = Forward(definition, callees, self.respelt)
        self.inputs, self.attrs, self.draws = lowered.inputs, lowered.attrs, lowered.scope.draws
        self.draw_shape = lowered.scope.draw_shape
        self.differentiable = (
            definition.has_gradient
            and any(each.differentiable for each in definition.inputs)
            and any(value.kind is Kind.REAL for value in lowered.stored)
        )
        if definition.backward and not self.differentiable:
            cause = "a `backward` needs a differentiable input and a float output"
            raise error(definition.backward.key, cause, "remove it")
        self.forward = self._forward_graph()

    @cached_property
    def _digest(self) -> str:
        called = [self.callees[name] for name in sorted(self.called)]
        return blake2b(
            ascii((self.definition.plain(), called)).encode(), digest_size=16
        ).hexdigest()

    def __repr__(self) -> str:
        return f"<op {self.name} {self._digest}>"

    @cached_property
    def called(self) -> list[str]:
        """The ops that it calls directly."""
        return [name for name in conditions.calls(self.definition) if name in self.callees]

    @cached_property
    def signature(self) -> inspect.Signature:
        declared: list[Input | Attribute] = [*self.definition.inputs, *self.definition.attrs]
        optional = [
            each._replace(default=None)
            if each.default is REQUIRED and each.name in self.respelt
            else each
            for each in declared
        ]
        return signature(optional)

    def _forward_graph(self) -> Graph:
        definition, values = self.definition, self._lowered.stored
        arguments = (*self.inputs.values(), *self.attrs.values())
        if definition.backward or not definition.has_gradient:
            values = build.call(self, values, [*arguments, *self._seeds])
        outputs = tuple(Output(each.name, value) for each, value in zip(definition.outputs, values))
        checks = tuple(self._lowered.scope.checks)
        return Graph(self.name, arguments, self._seeds, outputs, checks, self._lowered.scope.names)

    @cached_property
    def _seeds(self) -> tuple[Node, ...]:
        written = self.definition.backward
        calls = syntax.parse(written).calls if written else ()
        in_backward = any(
            name in DRAWS or (name in self.called and self.callees[name]._seeds) for name in calls
        )
        return (SEED,) if self.draws or in_backward else ()

    def inline(self, arguments: Mapping[str, Value], scope: Scope) -> Value:
        """Its outputs as nodes of the formula that calls it."""
        placeholders = self.inputs | self.attrs
        called = inlining.Called(
            self.definition, self.signature, self.respelt, placeholders, self.forward, self.draws
        )
        return inlining.inline(called, arguments, scope)

    @cached_property
    def _gradients(self) -> Backward:
        if not self.differentiable:
            raise NotDifferentiable(f"`{self.name}` has no gradient (`backward: none`)")
        return Backward(self._lowered, self._seeds)

    @property
    def derived_gradients(self) -> dict[str, Node]:
        """The forward's own gradient, whatever `backward` says, from inputs and cotangent slots."""
        return self._gradients.derived

    def open_gradients(self) -> tuple[dict[str, Node], dict[str, Node]]:
        """Each input's gradient, and the value of each name that a `backward` can read."""
        values = self._gradients.scope().values
        readable = {name: value for name, value in values.items() if isinstance(value, Node)}
        return self._gradients.open.by_input, readable

    def pullback(
        self,
        arguments: Sequence[Node],
        results: Sequence[Node],
        cotangents: Sequence[Node | None],
        live: Node,
    ) -> list[Node | None]:
        """The written backward, for the differentiator."""
        given = dict(zip((*self.forward.parameters, SEED), arguments))
        found = self._gradients.pullback(given, results, cotangents, live)
        by_input = [found.get(name) for name in self.inputs]
        return by_input + [None] * (len(arguments) - len(by_input))

    @cached_property
    def backward(self) -> Pullback:
        """`<op>_grad`."""
        return self.close(*self._gradients.open, self.definition.saves)

    def close(
        self,
        found: Mapping[str, Node],
        names: Mapping[Node, str],
        checks: Sequence[Check],
        saves: Sequence[str],
    ) -> Pullback:
        """Makes a graph of gradients, with inputs in the place of the slots."""
        return self._gradients.close(found, names, checks, saves)
