"""Compares an op's formula with a function of the user's."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from opgen.tools.check.bounds import FORMULAS, Bounds
from opgen.tools.check.comparison import DECISIVE, Comparison, broken
from opgen.tools.check.interpret import Interpreter
from opgen.tools.check.precise import limits
from opgen.tools.check.subject import Subject
from opgen.tools.check.values import Sample

Reference = Callable[..., Any]

# A textbook formula is accurate next to its terms, not its result: log(1 + exp(-30)) has three
# digits. This many of its roundings, on terms the size of 1 or of the inputs, are let through.
_ROUNDINGS = 64


def _call(subject: Subject, reference: Reference, sample: Sample) -> Any:
    """Inputs by position. Attributes by name, or by position where it names them otherwise."""
    inputs = [np.copy(x) if isinstance(x, np.ndarray) else x for x in sample.inputs.values()]
    try:
        signature = inspect.signature(reference)
    except (TypeError, ValueError):
        return reference(*inputs, **sample.attrs)
    draws = subject.operation.forward.seeds and "seed" in signature.parameters
    seed = {"seed": sample.seed} if draws else {}
    try:
        signature.bind(*inputs, **sample.attrs, **seed)
    except TypeError:
        return reference(*inputs, *sample.attrs.values(), **seed)
    return reference(*inputs, **sample.attrs, **seed)


def compare(subject: Subject, reference: Reference, sample: Sample) -> list[Comparison]:
    call = Interpreter(subject.operation.forward, sample.arguments, sample.seed)
    outputs = call.results(call.run(FORMULAS, open_poles=True))
    first = next(iter(outputs))
    try:
        returned = _call(subject, reference, sample)
        several = isinstance(returned, tuple) or (isinstance(returned, list) and len(outputs) > 1)
        results = [np.asarray(each) for each in (returned if several else [returned])]
    except Exception as problem:  # the user's code may raise anything
        undefined = any(np.all(each.nan) for each in outputs.values())
        if undefined and isinstance(problem, ZeroDivisionError):
            return []  # Python's floats raise where the op has no value either
        return [
            broken("reference", "forward", first, f"raised {type(problem).__name__}: {problem}")
        ]
    if len(results) != len(outputs):
        text = f"gave {len(results)} results, but the op has {len(outputs)}: {', '.join(outputs)}"
        return [broken("reference", "forward", first, text)]
    return [_compare(name, outputs[name], result, sample) for name, result in zip(outputs, results)]


def _compare(name: str, own: Bounds, result: Any, sample: Sample) -> Comparison:
    shape = own.value.shape
    if result.shape != shape or result.dtype.kind in "OSUc":
        text = f"gave `{name}` as {result.dtype} of shape {result.shape}, but the op's is {shape}"
        return broken("reference", "forward", name, text)
    expected = Bounds.exactly(result.astype(np.float64))
    decisive = own.within(DECISIVE)
    if own.is_real:
        inputs = [np.abs(np.float64(x)) for x in sample.inputs.values() if x is not None]
        sizes = [x if np.shape(x) == shape else np.max(x, initial=0) for x in inputs]
        scale = reduce(np.maximum, sizes, np.float64(1))
        epsilon = limits(result.dtype.name if result.dtype.kind == "f" else "float64").eps
        expected = expected.widened(min(_ROUNDINGS * float(epsilon), 2.0**-20) * scale)
    wrong = ~own.admits(expected)
    labels = "op", "reference"
    return Comparison("reference", "forward", name, own.value, expected, wrong, decisive, labels)
