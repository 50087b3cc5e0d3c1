"""The outcome of comparing one output of one call with what it should be."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from opgen.ir.dtypes import FLOAT8
from opgen.tools.check.bounds import Bounds
from opgen.tools.check.precise import Array, limits
from opgen.tools.check.subject import Subject
from opgen.tools.check.values import Sample

DECISIVE = 2.0**-8  # bounds this close show an error of 1%


class Comparison(NamedTuple):
    """The arrays all have one shape."""

    check: str  # a back end, or a row of the table such as "derived gradient"
    direction: str
    output: str
    got: Array
    expected: Bounds
    wrong: Array
    decisive: Array  # where a wrong value would have been noticed
    labels: tuple[str, str]  # of `got` and `expected`
    dtype: str = "float64"
    ulps: Array | None = None
    conditioned: Array | None = None  # where the formula itself loses few digits
    problem: str = ""  # set where there are no values to compare
    advisory: bool = False  # what is wrong gets a note, and the op still passes

    @property
    def key(self) -> tuple[str, str, str]:
        return self.check, self.direction, self.output

    @property
    def failed(self) -> bool:
        return bool(np.any(self.wrong))


Judge = Callable[[Sample], list[Comparison]]


def broken(check: str, direction: str, output: str, problem: str) -> Comparison:
    nothing = np.asarray(np.nan)
    expected = Bounds.exactly(nothing)
    return Comparison(
        check, direction, output, nothing, expected, np.True_, np.False_, ("", ""), problem=problem
    )


def refused(subject: Subject, arguments: Mapping[str, Any]) -> list[Comparison]:
    """A failure, if the backward raises on the arguments of a call that the forward accepts."""
    if (found := subject.refusal(arguments)) is None:
        return []
    output, problem = found
    return [broken("backward", "backward", output, f"cannot compute `{output}`: {problem}")]


def ulp_errors(got: Array, exact: Array, stored: Array, dtype: str) -> Array:
    """In units of the last place of `dtype`. `stored` is `exact`, rounded to it."""
    info = limits(dtype)
    if dtype in FLOAT8:  # they saturate
        exact = np.clip(exact, -float(info.max), float(info.max))
    _, exponent = np.frexp(np.clip(np.abs(exact), float(info.tiny), float(info.max)))
    errors = np.abs(got - exact) / np.ldexp(exact.dtype.type(float(info.eps)), exponent - 1)
    same = ~np.isfinite(got) & ((got == stored) | (np.isnan(got) & np.isnan(stored)))
    return np.where(same, 0, np.where(np.isnan(errors), np.inf, errors)).astype(np.float64)
