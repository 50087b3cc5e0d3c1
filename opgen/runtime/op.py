"""An op at run time: its operation, compiled when first needed, and its two functions."""

from __future__ import annotations

import gc
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from types import MethodType
from typing import TYPE_CHECKING, Any

from opgen.caching import cached_property
from opgen.codegen.code import Generated
from opgen.ir import autocast, build, meta
from opgen.ir.graph import Graph
from opgen.ir.node import Kind, Node
from opgen.language import library
from opgen.plan.program import FORMAT
from opgen.runtime import habits
from opgen.runtime.binding import Default, Parameter
from opgen.runtime.each import each
from opgen.runtime.function import Function, Gradient

if TYPE_CHECKING:
    from opgen.language.operation import Operation

_DIRECTIONS = "forward", "backward"


class Op:
    def __init__(self, load: Callable[[], Operation], generated: Generated | None = None) -> None:
        self._load, self._generated = load, generated
        self.published: tuple[Any, ...] = ()
        self._forward_stand_in, self._backward_stand_in = (_StandIn(self, d) for d in _DIRECTIONS)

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

    # Generated modules of every format use `forward.entry.call`, `backward.entry.call` and these.

    def default(self, value: object) -> Any:
        return Default(value)

    def publish(self, forward: Any, backward: Any = None) -> None:
        """Ties the op's public functions to it and to each other."""
        self.published = forward, backward
        forward._opgen, forward.each = (self, "forward"), MethodType(each, forward)
        if backward is not None:
            backward._opgen, backward.each = (self, "backward"), MethodType(each, backward)
            forward.grad = backward


def show_dynamo(kind: type, name: str, method: Callable[..., Any]) -> None:
    """Gives a class a special method that only Dynamo, the tracer of torch.compile, runs.

    Dynamo looks in the class's dict, while Python takes notice only of an assignment. So eager
    calls cost no more, and nothing of PyTorch has to be imported first.
    """
    gc.get_referents(vars(kind))[0][name] = method


class _StandIn:
    """What Dynamo finds in the place of an op's function."""

    def __init__(self, op: Op, direction: str) -> None:
        self.op, self.direction, self.entry = op, direction, self

    def call(self, *args: Any) -> Any:
        from opgen.bridges.pytorch.dynamo import call_op

        return call_op(self.op, self.direction, False, args, {})


def _attribute(op: Op, name: str) -> Any:
    return super(Op, op).__getattribute__(f"_{name}_stand_in" if name in _DIRECTIONS else name)


show_dynamo(Op, "__getattribute__", _attribute)


def op_of(value: object) -> tuple[Op, str] | None:
    """The op behind a public function, and "forward" or "backward"."""
    found: tuple[Op, str] | None = getattr(value, "_opgen", None)
    # functools.wraps copies the attribute onto wrappers, which may do anything.
    return found if found and any(value is own for own in found[0].published) else None


def link(
    file: str,
    *,
    format: int,
    opdefs: Mapping[str, Mapping[str, Any]],
    numpy: Mapping[str, Callable[..., Any]],
) -> Op:
    """The op of a generated module. The first of `opdefs` is its own; it calls the others.

    Where this opgen would not generate the same code from them, it generates its own in memory.
    """
    if format > FORMAT:
        raise ImportError(f"{file} was generated by a newer opgen: upgrade, or run `opgen build`")
    name = next(iter(opdefs))
    return Op(lambda: library.from_carried(opdefs)[name], Generated(Path(file), numpy))
