"""The types of a call's results, for tensors that have no data and may have symbolic sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opgen.bridges.pytorch.memory import dtype_name
from opgen.ir.node import Kind, Node, ancestors, walk
from opgen.plan.call import Call
from opgen.plan.planner import Specialised
from opgen.runtime import binding
from opgen.runtime.function import Function

_UNKNOWN_SIZE = 5040  # stands in for one that depends on data; it splits into up to ten pieces


class Deferred:
    """A number that compiled code reads from a 0-d CPU tensor when it runs."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def example(value: Any) -> Any:
    """The number that a symbol has in the call being traced. Reading it adds no guard."""
    if isinstance(value, torch.SymInt):
        return _UNKNOWN_SIZE if value.node.hint is None else int(value.node.hint)
    if isinstance(value, torch.SymFloat):
        return 1.0 if value.node.hint is None else float(value.node.hint)
    return 1 if type(value) is Deferred else value


def _is_unknown(value: Any) -> bool:
    return isinstance(value, Deferred | torch.SymFloat)


def prepare(function: Function, arguments: Sequence[Any]) -> tuple[Call, Specialised]:
    """Checks the call with the example value of each symbol."""
    numbers = [0 if isinstance(value, Tensor) else example(value) for value in arguments]
    graph, signatures = function.graph, function.bind(numbers)[0]
    for at, value in enumerate(arguments):
        if isinstance(value, Tensor):
            parameter = function.parameters[at]
            dtype = binding.check_dtype(function.name, parameter, dtype_name(value), value.dtype)
            signatures[at] = tuple(map(example, value.shape)), dtype
    if any(map(_is_unknown, arguments)):  # the call itself will check its numbers
        function = function.derived("unchecked", lambda: graph._replace(checks=()))
    return function.prepare(signatures)


def _identity(value: Any) -> Any:
    """Equal for two dtypes, or for two shapes that stay equal whatever the symbols are."""
    return [size == 1 or size.family for size in value] if type(value) is tuple else value


def result_types(
    function: Function, arguments: list[Any]
) -> list[tuple[list[Any], torch.dtype] | None]:
    """Each result's shape, in the arguments' symbols, and its dtype.

    Shapes are evaluated on the examples, and each resulting axis is traced back to the axes that
    it was made from. torch.compile never makes a size of 1 symbolic, so broadcasting is decided.
    A symbolic float that has a say in the types is replaced, in `arguments`, by its value.
    """
    call, specialised = prepare(function, arguments)
    evaluate, program = call.new_evaluator(), function.program
    given = dict(zip(function.graph.parameters, arguments))
    unknown = {node for node, value in given.items() if _is_unknown(value)}
    sizes = {
        id(axis): size
        for node, value in given.items()
        if isinstance(value, Tensor)
        for axis, size in zip(evaluate(node).shape, value.shape)
    }

    def symbolic(axis: int) -> Any:
        return sizes.get(id(axis), int(axis))

    def needs(node: Node) -> Sequence[Node]:
        if node.op != "select":
            return () if node.op == "is_none" else node.args
        if node.kind in (Kind.SHAPE, Kind.DTYPE) and not unknown.isdisjoint(
            ancestors(node.args[:1])
        ):
            then, otherwise = (_identity(evaluate.or_none(branch)) for branch in node.args[1:])
            if then is not None and then == otherwise:
                return node.args[1:]
        return node.args[0], evaluate.taken(node)

    shapes = [node.shape for node, found in zip(program.outputs, specialised.outputs) if found]
    roots = [*shapes, *program.dtypes, *(output.present for output in program.graph.outputs)]
    for node in walk((root for root in roots if evaluate.or_none(root) is not None), needs):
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
        elif node in unknown and node.host:
            if type(given[node]) is Deferred:
                raise TypeError(
                    f"{function.name}: `{node.param[0]}` decides the type of a result, so compiled "
                    "code needs a number for it, not a tensor"
                )
            arguments[function.graph.parameters.index(node)] = float(given[node])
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
