"""Axes and sizes of a traced array. Its rank is fixed in a trace, and its sizes are not."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from opgen.ir import build, derive, integers, meta
from opgen.ir.graph import Check
from opgen.ir.node import Kind, Node
from opgen.transforms.tracer import Recorder, Tracer


def rank(trace: Recorder, v: Node) -> int:
    return len(trace.example(v.shape))


def along(v: Node, axis: int) -> Node:
    return meta.axis(meta.const(axis), v.shape)


def length(v: Node, axis: int) -> Node:
    return meta.size(v.shape, along(v, axis))


def resized(v: Node, axis: int, size: Node) -> Node:
    """The shape of `v`, with another size for one axis."""
    return meta.host("sized", Kind.SHAPE, v.shape, along(v, axis), size)


def product(sizes: Sequence[Node]) -> Node:
    return reduce(lambda a, b: build.apply("multiply", a, b), sizes) if sizes else meta.const(1)


def rearranged(v: Node, order: Sequence[int | None]) -> Node:
    return build.rearrange(v, meta.literal(tuple(order), Kind.ORDER))


def laid(trace: Recorder, v: Node, later: int) -> Node:
    """`v`, followed by so many axes of size 1."""
    return rearranged(v, [*range(rank(trace, v)), *[None] * later]) if later else v


def whole_number(trace: Recorder, value: Any) -> Node:
    """An int that says how to move elements. A traced size stays one."""
    if isinstance(value, Tracer) and value.node.host and value.node.kind is Kind.INT:
        return value.read()
    number = operator.index(plain(trace, value))
    return trace.lift(min(max(number, integers.LOWEST), integers.HIGHEST))


def whole_numbers(trace: Recorder, value: Any) -> list[Node]:
    """Of one int, or of a sequence of them."""
    value = plain(trace, value)
    listed = value if isinstance(value, list | tuple | range) else [value]
    return [whole_number(trace, each) for each in listed]


def plain(trace: Recorder, value: Any) -> Any:
    """An array whose elements are needed while tracing, as Python's numbers and lists."""
    if isinstance(value, Tracer):
        return trace.concretise(value.node) if value.node in trace.known else value
    if isinstance(value, np.ndarray):  # The watch takes an operand of a traced call for unread.
        trace.unwatched = trace.unwatched or "it reads an array of sizes or positions"
        return value.tolist()
    return value


def require(trace: Recorder, error: type[Exception], what: str, test: str, **values: Node) -> None:
    """A test of host values, which is made now and in every later call."""
    condition = build.formula(test, **values)
    if not trace.example(condition):
        found = ", ".join(f"{name} = {trace.example(node)}" for name, node in values.items())
        raise error(f"{what} requires {test}, but got {found}")
    trace.require(Check(condition, what, test, tuple(values.items()), error=error))


def fitted(trace: Recorder, v: Node, shape: Node, what: str) -> Node:
    """`v` broadcast to exactly that shape."""
    result, check = derive.fitted(what, "the value", v, shape, "its place")
    if not trace.example(check.condition):
        raise ValueError(f"cannot broadcast {trace.example(v.shape)} to {trace.example(shape)}")
    trace.require(check)
    return result
