"""Evaluates host nodes on recorded ints, and on attributes that are known only at run time."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opgen.ir import evaluate, meta, sizes
from opgen.ir.integers import HIGHEST, LOWEST
from opgen.ir.node import Kind, Node
from opgen.tools.export import sums
from opgen.tools.export.recorded import Recorded, Recording, quotient

# The host functions whose results stay tied to their operands, where those are ints or bools.
_FOLLOWED: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "minimum": sizes.least,
    "maximum": sizes.most,
    "where": sizes.choose,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_not": lambda value: value == 0,
    "to_int": operator.pos,
    "to_bool": lambda value: value != 0,
}


class RunTimeReal:
    """A float that only the executor's steps compute. The planner can do nothing but quote it."""

    def __init__(self, recording: Recording, node: Node) -> None:
        self.recording, self.node = recording, node

    def __repr__(self) -> str:
        return self.recording.quote(self)

    def __bool__(self) -> bool:
        raise TypeError("a run-time float has no truth value")


def is_unknown(value: object) -> bool:
    return isinstance(value, Recorded | RunTimeReal)


def variable_of(node: Node) -> sums.Atom:
    return sums.variable(node, *((0, 1) if node.kind is Kind.BOOL else (LOWEST, HIGHEST)))


def unknown(recording: Recording, node: Node) -> Recorded | RunTimeReal:
    """An int or a bool becomes a variable of its own, which the search may give any value.

    So both ways of a test such as `p > 0` are planned, and no float has to be found for either.
    """
    if node.kind is Kind.REAL:
        return RunTimeReal(recording, node)
    return recording.variable(variable_of(node))


class RecordingEvaluator(evaluate.Evaluator):
    def __init__(self, recording: Recording, bound: Mapping[Node, Any]) -> None:
        super().__init__(bound)
        self._recording = recording

    def taken(self, select: Node) -> Node:
        """A choice between two numbers is left to a step, and so needs no guard."""
        condition, *branches = select.args
        if select.host and select.kind.numeric and is_unknown(self(condition)):
            alike = (
                each.kind is select.kind and self.or_none(each) is not None for each in branches
            )
            if all(alike):
                return meta.host("where", select.kind, *select.args)
        return super().taken(select)

    def _compute(self, node: Node, values: Sequence[Any]) -> Any:
        if not evaluate.is_arithmetic(node) or not any(map(is_unknown, values)):
            return super()._compute(node, values)
        evaluate.require_present(node, values)
        found = self._followed(node, values)
        if found is None or not self._stays_exact(node, found):
            return unknown(self._recording, node)
        return found if isinstance(found, Recorded) or node.kind is Kind.INT else bool(found)

    def _stays_exact(self, node: Node, value: Any) -> bool:
        """A formula's ints wrap around, and recorded ones do not.

        Where the plan depends on one, a call in which it would wrap is refused.
        """
        recording = self._recording
        if node in recording.shaping and LOWEST <= sizes.example(value) <= HIGHEST:
            recording.forbid_overflow(value)
        return recording.is_in_range(value)

    def _followed(self, node: Node, values: Sequence[Any]) -> Any:
        if any(each.kind is Kind.REAL for each in (node, *node.args)):
            return None
        if node.op == "floor_divide":
            return quotient(self._recording, *values)
        if node.op == "remainder" and not is_unknown(values[1]):
            return values[0] % values[1] if values[1] else 0
        return _FOLLOWED[node.op](*values) if node.op in _FOLLOWED else None
