"""An op at run time: its operation, compiled when first needed, and its two functions."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

from opgen.caching import cached_property
from opgen.codegen.code import Generated
from opgen.ir import autocast, build, meta
from opgen.ir.graph import Graph
from opgen.ir.node import Kind, Node
from opgen.runtime import habits
from opgen.runtime.binding import Parameter
from opgen.runtime.function import Function, Gradient

if TYPE_CHECKING:
    from opgen.language.operation import Operation


class Op:
    def __init__(self, load: Callable[[], Operation], generated: Generated | None = None) -> None:
        self._load, self._generated = load, generated
        self.published: tuple[Any, ...] = ()

    @cached_property
    def operation(self) -> Operation:
        return self._load()

    @property
    def _attributes(self) -> list[Parameter]:
        operation = self.operation
        return [
            Parameter(operation.attrs[attr.name], attr.type, attr.choices)
            for attr in operation.definition.attrs
        ]

    @cached_property
    def forward(self) -> Function:
        widens = self.operation.definition.autocast
        return self._forward(
            self.operation.forward, lambda: self.backward, self._under_autocast if widens else None
        )

    @cached_property
    def backward(self) -> Function:
        return self._backward(self.operation.backward.graph)

    def _under_autocast(self) -> Function:
        operation = self.operation
        backward = cache(lambda: self._backward(autocast.backward(operation.backward.graph)))
        return self._forward(autocast.forward(operation.forward), backward, None)

    def _forward(
        self,
        graph: Graph,
        backward: Callable[[], Function],
        under_autocast: Callable[[], Function] | None,
    ) -> Function:
        operation = self.operation

        def gradient() -> Gradient | None:
            return Gradient(backward(), operation.backward) if operation.differentiable else None

        return Function(
            graph,
            [*habits.parameters_at_risk(operation.definition, operation.inputs), *self._attributes],
            prefix=f"{operation.name}_forward",
            generated=self._generated,
            gradient=gradient,
            autocast=under_autocast,
        )

    def _backward(self, graph: Graph) -> Function:
        wiring = self.operation.backward
        zeros: dict[int, Node | None] = dict.fromkeys(wiring.cotangents, meta.ZERO)
        if not wiring.saved_inputs:  # the first cotangent has to give the input's shape and dtype
            saved = [graph.parameters[at] for at in wiring.saved_outputs]
            like = next((node for node in saved if node.kind is Kind.REAL), None)
            zeros[min(zeros)] = like and build.typed(
                build.broadcast(meta.ZERO, like.shape), like.dtype
            )
        return Function(
            graph,
            self._attributes,
            prefix=f"{self.operation.name}_backward",
            generated=self._generated,
            zeros=zeros,
            redraws=True,
        )


def op_of(value: object) -> tuple[Op, str] | None:
    """The op behind a public function, and "forward" or "backward"."""
    found: tuple[Op, str] | None = getattr(value, "_opgen", None)
    # functools.wraps copies the attribute onto wrappers, which may do anything.
    return found if found and any(value is own for own in found[0].published) else None
