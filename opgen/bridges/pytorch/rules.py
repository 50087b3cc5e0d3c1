"""The derivatives and the batched form of a call, each as another function and its arguments."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opgen.bridges.pytorch import shapes
from opgen.errors import OverCapacity
from opgen.ir import derive
from opgen.ir.differentiate import NotDifferentiable
from opgen.ir.node import Kind, arrays
from opgen.runtime.function import Function, Gradient
from opgen.runtime.keeper import Keepers

_keepers = lru_cache(maxsize=1024)(Keepers)


class Outline(NamedTuple):
    """All that is kept of a tensor whose values the gradient does not read."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> Outline:
        return cls(tensor.shape, tensor.dtype, tensor.device)

    def zeros(self) -> Tensor:
        return torch.zeros((), dtype=self.dtype, device=self.device).expand(self.shape)


class Saving(NamedTuple):
    """The gradient for just the arguments that need one. Positions are the forward call's."""

    gradient: Gradient
    inputs: list[int]  # those whose values it reads
    outlined: list[int]  # inputs that give it only a shape and a dtype
    outputs: list[int]
    shaping: list[int]  # outputs whose cotangent cannot be None


def no_gradient(function: Function) -> NotDifferentiable:
    return NotDifferentiable(f"`{function.name}` has no gradient; detach its inputs")


def keeper(function: Function, arguments: Sequence[Any]) -> Function:
    """What to run, and to plan the backward of, in the place of a call that autograd records.

    Any results beyond those of `function` are statistics: they are saved, and never returned.
    """
    if torch.compiler.is_exporting():  # the program would compute them even for inference
        return function
    needed = tuple([isinstance(value, Tensor) and value.requires_grad for value in arguments])
    # Hashing a symbolic float would tie compiled code to its value.
    return _keepers(function, needed).choose(list(map(shapes.example, arguments)), shapes.prepare)


def plan_backward(function: Function, needed: Sequence[bool]) -> Saving | Exception:
    """An error is returned, to be raised only if a cotangent ever arrives."""
    try:
        gradient = function.gradient_for(needed)
    except (NotDifferentiable, OverCapacity) as problem:
        return problem
    if gradient is None:
        return no_gradient(function)
    restricted, wiring = gradient
    graph = restricted.graph
    read = set(arrays(output.value for output in graph.outputs))
    inputs = [source for at, source in wiring.saved_inputs.items() if graph.parameters[at] in read]
    return Saving(
        gradient,
        inputs,
        [source for source in wiring.saved_inputs.values() if source not in inputs],
        list(wiring.saved_outputs.values()),
        [wiring.cotangents[at] for at, zero in restricted.zeros.items() if zero is None],
    )


def pushforward(
    function: Function, arguments: Sequence[Any], tangents: Sequence[Tensor | None]
) -> tuple[Function, list[Any], list[int]]:
    """The function for the tangents, its arguments, and the outputs that its results belong to."""
    graph = function.graph
    varying = [
        at
        for at, node in enumerate(graph.parameters)
        if tangents[at] is not None and node.kind is Kind.REAL
    ]
    derived = function.derived(("jvp", *varying), lambda: derive.pushforward(graph, varying))
    floats = [at for at, output in enumerate(graph.outputs) if output.value.kind is Kind.REAL]
    return derived, [*arguments, *(tangents[at] for at in varying)], floats


def batched(
    function: Function,
    arguments: Sequence[Any],
    in_axes: Sequence[int | None],
    size: int,
    same_draws: bool,
) -> tuple[Function, list[Any]]:
    """The function for a whole batch, and its arguments. Its results have the batch axis first."""
    arguments, in_axes = list(arguments), list(in_axes)
    if all(axis is None for axis in in_axes):  # only the draws vary: a view gives the batch's size
        at = next(at for at, value in enumerate(arguments) if isinstance(value, Tensor))
        arguments[at], in_axes[at] = arguments[at].expand(size, *arguments[at].shape), 0
    key = "vmap", same_draws, *in_axes
    derived = function.derived(key, lambda: derive.batched(function.graph, in_axes, same_draws))
    return derived, arguments
