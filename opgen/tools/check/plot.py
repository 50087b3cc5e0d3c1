"""Draws an op's value, gradient and error against the first element of its first input."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opgen.ir.node import Kind
from opgen.tools.check import cases, kernels, values
from opgen.tools.check.subject import Subject

_POINTS = 241
_SPAN = (-6.0, 6.0)

Curves = dict[tuple[str, str, str], list[float]]  # by panel, direction and source


@np.errstate(all="ignore")
def sweep(subject: Subject, backends: Sequence[str], dtype: str) -> tuple[str, Any, Curves]:
    """The input that is varied, its values, and the curves. The other elements stay fixed."""
    attrs, inputs = subject.sampler.defaults, subject.definition.inputs
    shapes = subject.sampler.shapes(attrs, 16) or cases.usual_shapes(subject, attrs)
    assert shapes is not None
    (sample,) = values.draw(subject, cases.Case(attrs, shapes, dtype), [values.Reach.ORDINARY])
    name = next((each for each in inputs if each.kind is Kind.REAL), inputs[0]).name
    low, high = subject.definition.samples.ranges.get(name, _SPAN)
    if not math.isfinite(high - low):
        low, high = (low, low + 12) if math.isfinite(low) else (min(high, 6) - 12, min(high, 6))
    for cotangent in sample.cotangents.values():
        cotangent[...] = 0
    for cotangent in list(sample.cotangents.values())[:1]:
        cotangent.flat[0] = 1
    x = sample.inputs[name]
    points = np.linspace(low, high, _POINTS).astype(x.dtype)
    shown = {"forward": subject.definition.outputs[0].name, "backward": f"d{name}"}
    curves: Curves = {}
    for at, point in enumerate(points):
        x.flat[0] = point
        for each in kernels.compare(subject, backends, sample):
            if each.output == shown[each.direction] and not each.problem:
                found = {("value", "exact"): each.expected.value, ("value", each.check): each.got}
                found |= {} if each.ulps is None else {("error", each.check): each.ulps}
                for (panel, source), numbers in found.items():
                    key = panel, each.direction, source
                    curves.setdefault(key, [math.nan] * _POINTS)[at] = float(np.ravel(numbers)[0])
    return name, points.astype(np.float64), curves


def draw(subjects: Sequence[Subject], backends: Sequence[str], dtype: str, path: Path) -> None:
    """A row of three panels for each op."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(14, 3.8 * len(subjects)), layout="constrained")
    for subject, row in zip(subjects, figure.subplots(len(subjects), 3, squeeze=False)):
        name, points, curves = sweep(subject, backends, dtype)
        for (panel, direction, source), curve in curves.items():
            gradient = direction == "backward"
            color = "black" if source == "exact" else f"C{backends.index(source)}"
            if panel == "error":
                label = f"{source}, {'gradient' if gradient else 'value'}"
                row[2].plot(points, curve, "x" if gradient else ".", ms=3, color=color, label=label)
            else:
                style = {"lw": 1, "zorder": 3} if source == "exact" else {"lw": 3, "alpha": 0.4}
                row[int(gradient)].plot(points, curve, color=color, label=source, **style)
        for axes, title in zip(row, ("value", "gradient", f"error in ULP of {dtype}")):
            axes.set(title=f"{subject.name}: {title}", xlabel=name)
            axes.grid(alpha=0.3)
            if axes.lines:
                axes.legend(fontsize="small")
        row[2].set_yscale("symlog", linthresh=4)
        row[2].set_ylim(bottom=0)
    figure.savefig(path, dpi=100)
