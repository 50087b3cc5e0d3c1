"""Warns of an argument that is valid here, but means something else in `torch.nn.functional`.

There the normalisations take a shape before their weight, and the losses take flags among theirs.
"""

from __future__ import annotations

import operator
import warnings
from typing import Any

import numpy as np

from opgen.callers import users_frame
from opgen.ir.node import Kind, Node
from opgen.language.definition import Definition
from opgen.runtime import device_arrays
from opgen.runtime.binding import Habit, Parameter

_SUSPECT = (int, np.integer, tuple, list)


def parameters_at_risk(definition: Definition, nodes: dict[str, Node]) -> list[Parameter]:
    """The op's optional float inputs. The first learnt one with `along` may be given a shape."""
    optional = [e for e in definition.inputs if e.default is None and e.kind is Kind.REAL]
    weight = next((e for e in optional if e.along is not None and e.differentiable), None)
    return [
        Parameter(nodes[each.name], "array", habit=Habit.SHAPE if each is weight else Habit.FLAG)
        for each in optional
    ]


def warn_if_misread(op: str, parameter: Parameter, value: Any, first: Any) -> Any:
    """`value`, or after a warning an equal one that gives no second warning.

    `first` is the op's first input. Its shape is read only if `value` consists of ints.
    """
    if parameter.habit is None or not isinstance(value, _SUSPECT):
        return value
    name = parameter.name
    if isinstance(value, bool):
        _warn(f"{op}: {value} is taken as `{name}`, the number {value:d}, and not as a flag")
        return float(value)
    sizes = _as_sizes(value) if parameter.habit is Habit.SHAPE else None
    if not sizes or sizes != tuple(map(int, _shape(first)[-len(sizes) :])):
        return value
    single = not isinstance(value, tuple | list)
    _warn(
        f"{op}: {sizes[0] if single else sizes} is taken as `{name}`, and not as a shape. Unlike "
        "PyTorch's, this op takes no shape: leave it out, and name any other axes than the "
        "default by keyword. If these are the values that you mean, write them as floats"
    )
    return float(value) if isinstance(value, int) else np.asarray(sizes[0] if single else sizes)


def _shape(array: Any) -> tuple[Any, ...]:
    """A size that Dask does not know, which is NaN, counts as -1."""
    known = array if hasattr(array, "shape") else device_arrays.read(array) or np.asarray(array)
    return tuple(-1 if isinstance(size, float) else size for size in known.shape)


def _as_sizes(value: Any) -> tuple[int, ...] | None:
    if not isinstance(value, tuple | list):
        return None if value == 1 else (int(value),)  # a weight of 1 is the same as none
    try:
        return tuple(map(operator.index, value))
    except TypeError:
        return None


def _warn(message: str) -> None:
    warnings.warn(message, UserWarning, users_frame()[1])
