"""The types of a call's results, for tensors that have no data and may have symbolic sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opgen.bridges.pytorch.memory import dtype_name
from opgen.plan.call import Call
from opgen.plan.planner import Specialised
from opgen.runtime import binding
from opgen.runtime.function import Function

_UNKNOWN_SIZE = 5040  # stands in for one that depends on data; it splits into up to ten pieces


def example(value: Any) -> Any:
    """The number that a symbol has in the call being traced. Reading it adds no guard."""
    if not isinstance(value, torch.SymInt):
        return value
    return _UNKNOWN_SIZE if value.node.hint is None else int(value.node.hint)


def prepare(function: Function, arguments: Sequence[Any]) -> tuple[Call, Specialised]:
    """Checks the call with the example value of each symbol."""
    numbers = [0 if isinstance(value, Tensor) else example(value) for value in arguments]
    signatures = function.bind(numbers)[0]
    for at, value in enumerate(arguments):
        if isinstance(value, Tensor):
            parameter = function.parameters[at]
            dtype = binding.check_dtype(function.name, parameter, dtype_name(value), value.dtype)
            signatures[at] = tuple(map(example, value.shape)), dtype
    return function.prepare(signatures)


def result_types(
    function: Function, arguments: Sequence[Any]
) -> list[tuple[list[Any], torch.dtype] | None]:
    """Each result's shape, in the arguments' symbols, and its dtype.

    Shapes are evaluated on the examples, and each resulting axis is traced back to the axes that
    it was made from. torch.compile never makes a size of 1 symbolic, so broadcasting is decided.
    """
    call, specialised = prepare(function, arguments)
    evaluate, program = call.new_evaluator(), function.program
    given = dict(zip(function.graph.parameters, arguments))
    sizes = {
        id(axis): size
        for node, value in given.items()
        if isinstance(value, Tensor)
        for axis, size in zip(evaluate(node).shape, value.shape)
    }

    def symbolic(axis: int) -> Any:
        return sizes.get(id(axis), int(axis))

    shapes = [node.shape for node, found in zip(program.outputs, specialised.outputs) if found]
    presence = [output.present for output in program.graph.outputs]
    for node in evaluate.sources([*shapes, *program.dtypes, *presence]):
        if resized := evaluate.resized(node):
            at, sources, size = resized
            sizes[id(evaluate(node)[at])] = size([symbolic(source[at]) for source in sources])
        # What else is read here chooses between types. `int` ties the compiled code to its value.
        elif node.op == "size":
            source, along = map(evaluate, node.args)
            for at in along:
                int(symbolic(source[at]))
        elif isinstance(given.get(node), torch.SymInt):
            int(given[node])
    return [
        found and (list(map(symbolic, evaluate(node.shape))), getattr(torch, found[1]))
        for node, found in zip(program.outputs, specialised.outputs)
    ]


def axis_order(shape: Sequence[Any], tensors: Sequence[Tensor]) -> tuple[int, ...]:
    """A result's axes from slowest to fastest: as in the first full tensor of its shape."""
    sizes = list(map(example, shape))
    order = list(range(len(sizes)))
    moving = [axis for axis in order if sizes[axis] > 1]
    for tensor in tensors:
        strides = list(map(example, tensor.stride()))
        if list(map(example, tensor.shape)) == sizes and all(strides[axis] for axis in moving):
            for place, axis in zip(moving, sorted(moving, key=lambda axis: -strides[axis])):
                order[place] = axis
            break
    return tuple(order)
