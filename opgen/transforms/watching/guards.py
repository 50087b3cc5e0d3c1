"""Quick tests that a value is as it was. None of them runs any of the user's code."""

from __future__ import annotations

import contextlib
import operator
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np

from opgen.bridges.pytorch import private
from opgen.transforms.watching import purity

Guard = tuple[Callable[[], Any], Any]  # it holds while the function returns that very object

MISSING = object()

_array_type = operator.attrgetter("shape", "dtype")
_tensor_type = operator.attrgetter("shape", "dtype", "device", "layout", "requires_grad")


def hold(guards: Iterable[Guard]) -> bool:
    for read, expected in guards:  # noqa: SIM110 (a generator would double the cost)
        if read() is not expected:
            return False
    return True


def contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def current(variable: Any) -> Any:
    try:
        return variable.get()
    except LookupError:
        return MISSING


def slot_value(slot: Any, owner: object) -> Any:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return MISSING


def _base(container: object) -> Any:
    """The built-in class of a container, whose methods a subclass may have overridden."""
    return next((b for b in purity.CONTAINERS if issubclass(type(container), b)), MappingProxyType)


def items_of(container: Any) -> list[tuple[Any, Any]]:
    """Keys and values. The key is None in a sequence or a set."""
    base = _base(container)
    if hasattr(base, "items"):
        return list(base.items(container))
    return [(None, each) for each in base.__iter__(container)]


def same_items(container: Any) -> Guard:
    base = _base(container)
    if not base.__len__(container):
        return partial(base.__len__, container), 0
    walks = [base.__iter__, base.values] if hasattr(base, "values") else [base.__iter__]
    before = [each for walk in walks for each in walk(container)]

    def unchanged() -> bool:
        now = [*walks[0](container), *(walks[1](container) if len(walks) > 1 else ())]
        return len(now) == len(before) and all(map(operator.is_, now, before))

    return unchanged, True


def same_type(array: Any) -> tuple[Any, Guard]:
    """An array's shape and dtype, which both NumPy and PyTorch can change in place."""
    tensor = purity.is_tensor(array)
    if not tensor and type(array) is not np.ndarray:
        return (getattr(array, "shape", None), getattr(array, "dtype", None)), (bool, False)
    read = _tensor_type if tensor else _array_type
    unseen = private.no_torch_function if tensor else contextlib.nullcontext
    with unseen():
        before = read(array)
    return before, (lambda: read(array) == before, True)


def same_bytes(array: Any, before: bytes) -> Guard:
    return lambda: np.ndarray.tobytes(array) == before, True


def weakened(guard: Guard, target: weakref.ref[Any]) -> Guard:
    """The same guard, but if it looks into `target`, it does not keep that alive."""
    read, expected = guard
    if type(read) is not partial or not read.args or read.args[0] is not target():
        return guard
    function, others = read.func, read.args[1:]
    return lambda: function(target(), *others), expected
