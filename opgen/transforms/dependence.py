"""Which axes of the inputs, and which numbers, decide a host value in the traced call."""

from __future__ import annotations

from typing import NamedTuple

from opgen.ir.evaluate import Evaluator
from opgen.ir.node import Kind, Node, walk
from opgen.ir.resizing import RESIZED, resized
from opgen.ir.shapes import Dim

# They take each size that they do not compute from one operand, whatever that size is.
_PASSING = (*RESIZED, "reduced", "rearranged", "sample_shape", "join_shapes")


class Axis(NamedTuple):
    shape: Node
    at: int  # negative


Cause = Node | Axis | None  # None stands for every size


def causes(root: Node, evaluate: Evaluator) -> list[Cause]:
    """While these keep their values, so does `root`."""

    def direct(item: Cause) -> list[Cause]:
        if not isinstance(item, Node):
            return _of_axis(item, evaluate) if item else []
        if item.kind is Kind.SHAPE:
            return [Axis(item, at) for at in range(-len(evaluate(item)), 0)]
        if item.op == "size":
            return [item.args[1], *(Axis(item.args[0], at) for at in evaluate(item.args[1]))]
        ranks_only = item.op in ("axes", "axis", "ndim")
        return [a for a in item.args if a.host and not (ranks_only and a.kind is Kind.SHAPE)]

    return walk([root], direct)


def _of_axis(axis: Axis, evaluate: Evaluator) -> list[Cause]:
    shape, at = axis
    if shape.op == "shape_of":
        return []
    if shape.op == "select":
        return [shape.args[0], Axis(evaluate.taken(shape), at)]
    operands = [arg for arg in shape.args if arg.kind is Kind.SHAPE]

    def origin(size: Dim) -> Cause:
        places = (Axis(each, n) for each in operands for n in range(-len(evaluate(each)), 0))
        return next((place for place in places if evaluate(place.shape)[place.at] is size), None)

    size, change = evaluate(shape)[at], resized(shape, evaluate)
    if change and at in change.made:
        numbers = [arg for arg in shape.args if arg.kind is Kind.INT]
        if shape.op == "concat_shape":
            return [Axis(each, at) for each in operands]
        return [*numbers, *map(origin, change.read)]
    if size != 1 or shape.op in _PASSING:
        is_new = shape.op in ("reduced", "rearranged") and origin(size) is None
        return [] if is_new else [origin(size)]
    # In another call, any axis that was broadcast to a size of 1 may be longer.
    if shape.op == "gathered" and at in evaluate(shape.args[1]):
        operands = operands[1:]
    if shape.op in ("broadcast_shapes", "gathered"):
        return [Axis(each, at) for each in operands if -at <= len(evaluate(each))]
    return [None]
