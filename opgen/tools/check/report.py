"""What a check has found, as data and as text."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opgen.tools.check.comparison import Comparison
from opgen.tools.check.precise import Array, limits
from opgen.tools.check.shrink import smallest_wrong
from opgen.tools.check.subject import Subject
from opgen.tools.check.values import Reach, Sample

_SHOWN = 12  # elements of an array
_SURROGATE = "if the backward differs on purpose, say so in `forward` with surrogate(value, like)"
_REQUIRE = "the forward accepts this call; if it should not, say so in `require`"


def _number(value: Any) -> Any:
    """A Python number, with the fewest digits that identify it in its own type."""
    if isinstance(value, np.floating) and value.dtype.itemsize <= 4:
        return float(str(value))
    if isinstance(value, np.generic):
        return value.item() if value.dtype.kind in "iub" else float(value)
    return value


def _plain(value: Any) -> Any:
    """Nested lists, or a number for a single element."""
    return _nested(
        np.ravel(value)[0] if isinstance(value, np.ndarray) and value.size == 1 else value
    )


def _nested(value: Array) -> Any:
    return [_nested(part) for part in value] if np.ndim(value) else _number(value)


def _arguments(sample: Sample, direction: str) -> dict[str, Any]:
    return sample.inputs | (sample.cotangents if direction == "backward" else {})


def _pairs(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} = {value!r}" for name, value in values.items())


@dataclass(frozen=True)
class Worst:
    """`inputs` has the inputs that line up with the output, at the element in question."""

    ulps: float
    output: str
    dtype: str
    inputs: dict[str, Any]
    attrs: dict[str, Any]
    got: float
    exact: float

    @property
    def where(self) -> str:
        return f"{self.dtype} {self.output} at {_pairs(self.inputs | self.attrs)}"


def _worst(sample: Sample, comparison: Comparison, among: Array) -> Worst | None:
    if comparison.ulps is None or not np.any(among):
        return None
    shape = np.shape(comparison.ulps)
    index = np.unravel_index(np.argmax(np.where(among, comparison.ulps, -1)), shape)
    inputs = {}
    for name, value in _arguments(sample, comparison.direction).items():
        tail = zip(np.shape(value)[::-1], shape[::-1])
        if value is not None and np.ndim(value) <= len(shape) and all(a in (1, b) for a, b in tail):
            inputs[name] = _number(np.broadcast_to(value, shape)[index])
    got, exact = comparison.got[index], np.broadcast_to(comparison.expected.value, shape)[index]
    ulps = float(comparison.ulps[index])
    return Worst(
        ulps, comparison.output, comparison.dtype, inputs, sample.attrs, float(got), float(exact)
    )


def worse(first: Worst | None, second: Worst | None) -> Worst | None:
    return first if second is None or (first and first.ulps >= second.ulps) else second


@dataclass
class Tally:
    """The comparisons of one kind."""

    compared: int = 0
    decisive: int = 0
    wrong: int = 0
    noted: int = 0
    worst: Worst | None = None  # where the formula is well-conditioned
    worst_ill_conditioned: Worst | None = None  # of inputs of moderate size

    @staticmethod
    def of(sample: Sample, comparison: Comparison) -> Tally:
        wrong, decisive = int(np.sum(comparison.wrong)), int(np.sum(comparison.decisive))
        found = Tally(np.size(comparison.wrong), decisive)
        found.wrong, found.noted = (0, wrong) if comparison.advisory else (wrong, 0)
        if comparison.conditioned is not None:
            found.worst = _worst(sample, comparison, comparison.conditioned)
        if comparison.conditioned is not None and sample.reach is not Reach.EXTREME:
            size, info = np.abs(comparison.expected.value), limits(comparison.dtype)
            ill = ~comparison.conditioned & (size > float(info.tiny)) & (size < float(info.max))
            found.worst_ill_conditioned = _worst(sample, comparison, ill)
        return found

    def add(self, other: Tally) -> None:
        self.compared += other.compared
        self.decisive += other.decisive
        self.wrong += other.wrong
        self.noted += other.noted
        self.worst = worse(self.worst, other.worst)
        self.worst_ill_conditioned = worse(self.worst_ill_conditioned, other.worst_ill_conditioned)

    @property
    def verdict(self) -> str:
        if self.wrong or self.noted:
            return "FAILED" if self.wrong else "note"
        return "ok" if self.decisive else "undecided"


@dataclass(frozen=True)
class Failure:
    check: str
    message: str
    direction: str | None = None
    output: str | None = None
    dtype: str | None = None
    inputs: dict[str, Any] = field(default_factory=dict)
    attrs: dict[str, Any] = field(default_factory=dict)
    got: Any = None
    expected: Any = None
    lines: list[str] = field(default_factory=list)


def failure(subject: Subject, sample: Sample, comparison: Comparison) -> Failure:
    check, direction, output = comparison.key
    arguments = _arguments(sample, direction)
    name = subject.name + "_grad" * (direction == "backward")
    rows, got, expected = [], None, None
    for each, value in arguments.items():
        long = np.size(value) > _SHOWN
        shown = f"{_plain(value.ravel()[:_SHOWN])}"[:-1] + ", ...]" if long else str(_plain(value))
        if isinstance(value, np.ndarray):
            shown += f"  ({value.dtype.name}, shape {value.shape})"
        rows.append(f"{each} = {shown}")
    seed = {"seed": sample.seed} if subject.graph(direction).seeds else {}
    rows += [_pairs(sample.attrs | seed)] if sample.attrs or seed else []
    rows += [f"layout: {sample.layout}"] if sample.layout != "contiguous" else []
    if comparison.problem:
        title = f"{name}: {check} {comparison.problem}"
    else:
        shape, index = np.shape(comparison.wrong), smallest_wrong(sample, comparison)
        got = _number(np.asarray(comparison.got)[index])
        expected, low, high, _ = (_number(f[index]) for f in comparison.expected.broadcast(shape))
        ours, theirs = comparison.labels
        title = f"{name}: `{output}` differs between {ours} and {theirs}"
        if comparison.advisory:
            title = f"note: {name}: `{output}` is {got} in {comparison.dtype}, but should be finite"
        place = f"{output}{list(index)}" if math.prod(shape) > 1 else output
        rows += [f"{ours}: {place} = {got!r}", f"{theirs}: {place} = {expected!r}"]
        if comparison.ulps is not None:
            rows[-2] += f"  ({comparison.ulps[index]:.3g} ULP off)"
            rows[-1] += f"  (rounding allows {low!r} to {high!r})" if low < high else ""
    lines = subject.lines(direction, output)
    formulas_differ = check in ("derived gradient", "finite differences")
    hints = [f"hint: {_SURROGATE}"] if formulas_differ and subject.definition.backward else []
    hints += [f"hint: {_REQUIRE}"] if check == "backward" else []
    message = "\n".join([title, *(f"    {row}" for row in rows), *lines, *hints])
    inputs = {each: _plain(value) for each, value in arguments.items()}
    attrs = sample.attrs | seed
    return Failure(
        check, message, direction, output, comparison.dtype, inputs, attrs, got, expected, lines
    )


@dataclass
class Report:
    op: str
    # By check, direction and dtype.
    tallies: dict[tuple[str, str, str], Tally] = field(default_factory=dict)
    failures: list[Failure] = field(default_factory=list)
    notes: list[Failure] = field(default_factory=list)  # findings that do not fail the op

    def summary(self) -> dict[str, Tally]:
        """One tally for each check."""
        found: dict[str, Tally] = {}
        for (check, _, _), tally in self.tallies.items():
            found.setdefault(check, Tally()).add(tally)
        return found

    @property
    def message(self) -> str:
        return "\n\n".join(each.message for each in self.failures)
