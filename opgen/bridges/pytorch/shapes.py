"""The types of a call's results, for tensors that have no data and may have symbolic sizes."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opgen.bridges.pytorch.memory import dtype_name
from opgen.bridges.pytorch.symbols import Symbols
from opgen.ir.evaluate import Evaluator
from opgen.ir.node import Kind, Node, ancestors
from opgen.plan.call import Call
from opgen.plan.planner import Specialised
from opgen.plan.terms import Buffer
from opgen.runtime import binding
from opgen.runtime.function import Function

_UNKNOWN_SIZE = 5040  # stands in for one that depends on data; it splits into up to ten pieces
_MOST_TESTS = 6

Order = tuple[int, ...]
Types = list[tuple[list[Any], torch.dtype] | None]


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


def result_types(function: Function, arguments: list[Any]) -> Types:
    """Each result's shape, in the arguments' symbols, and its dtype.

    A symbolic float that has a say in those is replaced, in `arguments`, by its value.
    """
    call, _ = prepare(function, arguments)
    graph, given = function.graph, dict(zip(function.graph.parameters, arguments))
    unknown = {node for node, value in given.items() if node.host and _is_unknown(value)}
    if not unknown:
        return _types(call, given, {})
    # The types are settled if they are the same however the tests of such numbers turn out.
    following, tests, roots = set(unknown), [], _roots(call)
    for node in ancestors(roots):
        if node.op != "is_none" and not following.isdisjoint(node.args):
            if node.kind is Kind.BOOL:
                tests.append(node)
            else:
                following.add(node)
    if len(tests) <= _MOST_TESTS and following.isdisjoint(roots):
        with contextlib.suppress(TypeError, ValueError):
            outcomes = itertools.product((False, True), repeat=len(tests))
            found = [_types(call, given, dict(zip(tests, each))) for each in outcomes]
            if len(set(map(str, found))) == 1:
                return found[0]
    for node in unknown.intersection(ancestors([*tests, *following.intersection(roots)])):
        if type(given[node]) is Deferred:
            raise TypeError(
                f"{function.name}: `{node.param[0]}` decides the type of a result, so compiled "
                "code needs a number for it, not a tensor"
            )
        arguments[graph.parameters.index(node)] = float(given[node])
    return _types(call, given, {})


def _roots(call: Call) -> list[Node]:
    program = call.program
    presence = [output.present for output in program.graph.outputs]
    return [*(node.shape for node in program.outputs), *program.dtypes, *presence]


def _types(call: Call, given: dict[Node, Any], assumed: dict[Node, bool]) -> Types:
    def evaluator() -> Evaluator:
        evaluate = call.new_evaluator()
        for node, outcome in assumed.items():
            evaluate.bind(node, outcome)
        return evaluate

    outputs = call.specialise(evaluate := evaluator()).outputs
    roots = _roots(call)
    symbols = Symbols(evaluator(), given, evaluate.sources(roots))
    symbols.settle(roots)
    return [
        found and (symbols.shape(node), getattr(torch, found[1]))
        for node, found in zip(call.program.outputs, outputs)
    ]


def axis_orders(function: Function, arguments: Sequence[Any]) -> dict[int, Order]:
    """For each result that is present, its axes from slowest to fastest, as kernels lay it out."""
    call, _ = prepare(function, arguments)
    strides = {
        node: tuple(example(step) * value.itemsize for step in value.stride())
        for node, value in zip(function.graph.parameters, arguments)
        if isinstance(value, Tensor)
    }

    def plan() -> dict[int, Order]:
        buffers = call.plan("cpu", strides, [None] * len(function.graph.outputs)).outputs
        return {at: _axis_order(buffer) for at, buffer in enumerate(buffers) if buffer}

    orders: dict[int, Order] = call.memo.get(("orders", *strides.items()), plan)
    return orders


def _axis_order(buffer: Buffer) -> Order:
    """Axes of length 1 stay in their places."""
    strides, order = buffer.strides or (), list(range(len(buffer.shape)))
    moving = [axis for axis in order if buffer.shape[axis] > 1]
    for place, axis in zip(moving, sorted(moving, key=lambda axis: -strides[axis])):
        order[place] = axis
    return tuple(order)
