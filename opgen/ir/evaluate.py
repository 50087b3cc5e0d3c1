"""Evaluates host nodes for one call: in float64, by IEEE rules, and only the branches taken."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opgen.ir import dtypes, formats, numpy_math, shapes
from opgen.ir.node import Kind, Node, walk
from opgen.ir.primitives import PRIMITIVES

_GRID = 2.0**24
_NUMPY_TYPES = {Kind.BOOL: np.bool_, Kind.INT: np.int64, Kind.REAL: np.float64}
_PYTHON_TYPES = {Kind.BOOL: bool, Kind.INT: int, Kind.REAL: float}


class AbsentError(TypeError):
    """The formula computes with a value that is None in this call."""


class ArrayType(NamedTuple):
    """What host nodes may know of an array argument."""

    shape: shapes.Shape
    dtype: str | None  # None for a Python scalar


def _threshold(value: float, rounding: str) -> float:
    """A value on the grid of the draws that compares with every draw as `value` does."""
    if math.isnan(value):
        return value
    scaled = min(max(value, -1.0), 2.0) * _GRID
    if rounding == "exact":
        return scaled / _GRID if scaled.is_integer() else -1.0
    return (math.ceil(scaled) if rounding == "up" else math.floor(scaled)) / _GRID


def _dtype_of(array: ArrayType | None, kind: Kind) -> str | None:
    if array is None or array.dtype is None:
        return {Kind.REAL: None, Kind.INT: "int64", Kind.BOOL: "bool"}[kind]
    if kind is Kind.REAL and array.dtype not in dtypes.ALL_FLOATS:
        return "float64"
    return array.dtype


_NUMERIC: dict[str, Callable[..., Any]] = {
    **{name: row.evaluate for name, row in PRIMITIVES.items()},
    "to_real": np.float64,
    "to_int": np.int64,
    "to_bool": np.bool_,
    "cast": numpy_math.cast,
    "saturate": numpy_math.saturate,
    "to_bits": formats.to_bits,
    "from_bits": formats.from_bits,
    "lookup": numpy_math.lookup,
    "threshold": _threshold,
}

_OTHER: dict[str, Callable[..., Any]] = {
    **shapes.FUNCTIONS,
    "const": lambda value: value,
    "zero": lambda: 0.0,
    "absent": lambda: None,
    "is_none": lambda value: value is None,
    "is_choice": lambda value, choice: value == choice,
    "shape_of": lambda array: () if array is None else array.shape,
    "dtype_of": _dtype_of,
    "promote": dtypes.promote,
    "dtype_or": lambda first, second: first or second,
}


def is_arithmetic(node: Node) -> bool:
    """Whether a host node computes with numbers, and not with shapes, axes or dtypes."""
    return node.op in _NUMERIC


def require_present(node: Node, values: Sequence[Any]) -> None:
    for arg, value in zip(node.args, values):
        if value is None and arg.kind.numeric:
            name = f"`{arg.param[0]}`" if arg.op in ("attr", "input") else "a value"
            raise AbsentError(f"{name} is None, but the formula computes with it")


def compute(node: Node, values: Sequence[Any]) -> Any:
    """The value of a host node, from those of its arguments. A parameter goes last."""
    extra = () if node.param is None else (node.param,)
    if node.op not in _NUMERIC:
        return _OTHER[node.op](*values, *extra)
    require_present(node, values)
    operands = [
        _NUMPY_TYPES[arg.kind](value) if arg.kind.numeric else value
        for arg, value in zip(node.args, values)
    ]
    with np.errstate(all="ignore"):
        return _PYTHON_TYPES[node.kind](_NUMERIC[node.op](*operands, *extra))


class Evaluator:
    """Called with a host node, gives its value. `bound` holds the placeholders' values."""

    def __init__(self, bound: Mapping[Node, Any]) -> None:
        self._values = dict(bound)

    def bind(self, node: Node, value: object) -> None:
        self._values[node] = value

    def __call__(self, root: Node) -> Any:
        values = self._values
        stack = [root]
        while stack:
            node = stack[-1]
            if node in values:
                stack.pop()
                continue
            needed = node.args
            if node.op == "select":
                condition = needed[0]
                needed = (self.taken(node),) if condition in values else (condition,)
            missing = [arg for arg in needed if arg not in values]
            if missing:
                stack += missing
            elif node.op == "select":
                values[node] = values[needed[0]]
            else:
                values[node] = self._compute(node, [values[arg] for arg in needed])
        return values[root]

    def _compute(self, node: Node, values: Sequence[Any]) -> Any:
        return compute(node, values)

    def or_none(self, node: Node) -> Any:
        """None where it has no value: on a branch not taken, axes need not fit."""
        try:
            return self(node)
        except (AbsentError, shapes.ShapeError):
            return None

    def taken(self, select: Node) -> Node:
        """The branch of a `select` that this call takes."""
        condition, then, otherwise = select.args
        return then if self(condition) else otherwise

    def sources(self, roots: Iterable[Node]) -> list[Node]:
        """The host nodes and the inputs that the values of `roots` come from, arguments first."""

        def needs(node: Node) -> Sequence[Node]:
            return (node.args[0], self.taken(node)) if node.op == "select" else node.args

        return walk((root for root in roots if self.or_none(root) is not None), needs)

    def live_args(self, node: Node) -> Sequence[Node]:
        """The arguments whose values an array node needs in this call."""
        if node.host:
            return ()
        return (self.taken(node),) if node.op == "select" else node.args
