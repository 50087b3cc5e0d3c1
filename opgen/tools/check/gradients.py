"""Compares an op's backward with the derived one, and with finite differences of its forward.

The backward is bounded over a small box around each input. A kink inside the box widens the bounds
to the slopes on both sides, and by the mean value theorem a difference across the box lies in them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

import numpy as np

from opgen.caching import cached_property
from opgen.ir import dtypes
from opgen.ir.graph import Graph
from opgen.ir.node import Node
from opgen.tools.check.bounds import DIFFERENCES, FORMULAS, Bounds
from opgen.tools.check.comparison import DECISIVE, Comparison, refused
from opgen.tools.check.interpret import Interpreter
from opgen.tools.check.precise import Array, limits
from opgen.tools.check.subject import Subject
from opgen.tools.check.values import Sample

NON_FINITE = "NaN or inf"  # the row of the table

_STEP = 2.0**-21  # of each value: half the box
_STEPS = ("floor", "ceil", "rint", "trunc", "sign", "floor_divide")
_CUTS = ("remainder", "copysign", "atan2")  # smooth, but for jumps as large as their values
_NEGLIGIBLE = float(np.finfo(np.float32).tiny)


def _radius(x: Array) -> Array:
    return _STEP * np.where(x == 0, _STEP, np.abs(x))


def _is_finite(bounds: Bounds) -> Array:
    return np.isfinite(bounds.low) & np.isfinite(bounds.high) & ~bounds.nan


class _Point:
    """The forward at one sample."""

    def __init__(self, subject: Subject, sample: Sample) -> None:
        self.subject, self.sample = subject, sample
        self.forward = Interpreter(subject.operation.forward, sample.arguments, sample.seed)
        self.varying = {
            each.name: np.asarray(sample.inputs[each.name], np.float64)
            for each in subject.definition.inputs
            if each.differentiable and sample.inputs[each.name] is not None
        }
        self.given = {
            name: Bounds.exactly(x).widened(_radius(x)) for name, x in self.varying.items()
        }
        self.nodes = self.forward.run(FORMULAS, self.given, open_poles=True)
        # A saved output carries its rounding error into the backward, and so what it has lost.
        outputs = self.forward.results(self.nodes)
        self.given |= outputs
        self.defined = {
            n: _is_finite(y) for n, y in outputs.items() if f"d{n}" in sample.cotangents
        }
        for name, defined in self.defined.items():
            cotangent = sample.cotangents[f"d{name}"]
            self.given[f"d{name}"] = Bounds.exactly(cotangent.astype(np.float64))
            self.exclude(name, ~defined)

    def exclude(self, output: str, where: Array) -> None:
        """Takes elements of an output off the domain, where any gradient will do."""
        self.given[f"d{output}"] = self.given[f"d{output}"].spanning(where, -np.inf, np.inf, True)

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """Of the backward."""
        saved = {  # for their shapes and types; `given` has their values
            name: np.zeros(self.forward.shape(node), dtypes.to_numpy(self.forward.dtype(node)))
            for name, node in self.forward.outputs.items()
        }
        return saved | self.sample.arguments

    def gradients(self, graph: Graph) -> dict[str, Bounds]:
        call = Interpreter(graph, self.arguments, self.sample.seed)
        return call.results(call.run(FORMULAS, self.given))

    def in_domain(self, shape: tuple[int, ...]) -> Array:
        parts = [each if each.shape == shape else np.all(each) for each in self.defined.values()]
        return np.broadcast_to(reduce(np.logical_and, parts), shape)

    def acts_elementwise(self, name: str) -> bool:
        shape = self.varying[name].shape
        node = self.subject.operation.inputs[name]
        laid = any(each.op == "rearrange" and each.args[0] is node for each in self.forward.nodes)
        same = all(each.shape == shape for each in self.defined.values())
        return self.forward.is_pointwise and same and not laid

    def jumps(self, nodes: Mapping[Node, Bounds], shape: tuple[int, ...]) -> Array:
        """Where the forward may jump inside a box, so that a difference means nothing."""
        found = np.zeros(shape, bool)
        for node, bounds in nodes.items():
            if not node.host and (node.op in _STEPS or not bounds.is_real):
                mask = bounds.low < bounds.high
            elif not node.host and node.op in _CUTS:
                mask = bounds.high - bounds.low > np.fmax(-bounds.low, bounds.high) / 2
            else:
                continue
            fits = np.ndim(mask) <= len(shape) and all(
                size in (1, whole) for size, whole in zip(np.shape(mask)[::-1], shape[::-1])
            )
            found |= mask if fits else np.any(mask)
        return found

    def rise(self, name: str, step: Array, elementwise: bool) -> Bounds:
        """Half the change in the sum of cotangents times outputs, from x - step to x + step."""
        x, apply, forward = self.varying[name], DIFFERENCES.apply, self.forward
        ends = [
            forward.results(forward.run(DIFFERENCES, {name: Bounds.exactly(at)}, self.nodes))
            for at in (x + step, x - step)
        ]
        total = Bounds.exactly(np.float64(0))
        for output in self.defined:
            change = apply("subtract", [end[output] for end in ends])
            term = apply("multiply", [change, self.given[f"d{output}"]])
            total = apply("add", [total, term if elementwise else _total(term)])
        return apply("multiply", [total, DIFFERENCES.constant(0.5)])


def _total(terms: Bounds) -> Bounds:
    shape = np.broadcast_shapes(*map(np.shape, terms))
    total = DIFFERENCES.reduce("sum", terms.broadcast(shape), tuple(range(len(shape))))
    return total.map(lambda field: np.reshape(field, ()))


def _comparison(
    check: str, output: str, got: Bounds, expected: Bounds, defined: Array, labels: tuple[str, str]
) -> Comparison:
    known = defined & _is_finite(expected)
    # A backward that can be nothing but NaN is wrong. One that may be is left to `non_finite`.
    apart = ~expected.widened(_NEGLIGIBLE).admits(got) & (~got.nan | np.isnan(got.low))
    decisive = known & got.within(DECISIVE) & expected.within(DECISIVE)
    shape = np.shape(known)
    value = np.broadcast_to(got.value, shape)
    return Comparison(
        check, "backward", output, value, expected.broadcast(shape), known & apart, decisive, labels
    )


def _differences(point: _Point, backward: Mapping[str, Bounds], label: str) -> Iterator[Comparison]:
    rng = np.random.default_rng(0)
    for name, x in point.varying.items():
        got, step, jumps = backward[f"d{name}"], _radius(x), point.jumps(point.nodes, x.shape)
        labels = label, "finite differences"
        if point.acts_elementwise(name):
            slope = FORMULAS.apply("divide", [point.rise(name, step, True), Bounds.exactly(step)])
            defined = point.in_domain(x.shape) & ~jumps
        else:  # along one random direction, as each element would cost evaluations of its own
            step = np.where(jumps & ~np.all(jumps), 0, step * rng.choice([-1.0, 1.0], x.shape))
            box = point.forward.run(FORMULAS, {name: Bounds.exactly(x).widened(np.abs(step))})
            slope = FORMULAS.apply(
                "divide", [point.rise(name, step, False), FORMULAS.constant(_STEP)]
            )
            got = _total(FORMULAS.apply("multiply", [got, Bounds.exactly(step / _STEP)]))
            defined = point.in_domain(()) & ~point.jumps(box, ())
            labels = f"{label}, along a random direction", labels[1]
        yield _comparison("finite differences", f"d{name}", got, slope, defined, labels)


def _label(subject: Subject) -> str:
    return "written backward" if subject.definition.backward else "backward"


def compare(subject: Subject, sample: Sample) -> list[Comparison]:
    point = _Point(subject, sample)
    if failed := refused(subject, point.arguments):
        return failed
    backward = point.gradients(subject.operation.backward.graph)
    label = _label(subject)
    found = []
    if subject.derived:
        for name, derived in point.gradients(subject.derived).items():
            shape = derived.value.shape
            # Off the domain, `given` has left the gradients unbounded, unless they are constants.
            defined = point.in_domain(shape) | ~np.isnan(backward[name].low)
            labels = label, "derived gradient"
            found.append(_comparison(labels[1], name, backward[name], derived, defined, labels))
    return [*found, *_differences(point, backward, label)]


def non_finite(subject: Subject, sample: Sample) -> list[Comparison]:
    """Notes where the backward, run in the sample's type, loses a gradient that the type can hold.

    Textbook forms such as `e / (1 + e)` do so far from 0, so it is no failure.
    """
    assert subject.derived
    outputs = subject.call("forward", sample.arguments, "numpy", sample.seed)
    arguments = outputs | sample.arguments
    if failed := refused(subject, arguments):
        return failed
    results = subject.call("backward", arguments, "numpy", sample.seed)
    lost = {n: dx for n, dx in results.items() if dx is not None and not np.all(np.isfinite(dx))}
    if not lost:
        return []
    point = _Point(subject, sample)
    for name in point.defined:  # where the forward is lost too, the backward is not to blame
        point.exclude(name, ~np.isfinite(outputs[name]))
    derived, found = point.gradients(subject.derived), []
    for name, result in lost.items():
        expected, dtype = derived[name], result.dtype.name
        fits = np.fmax(-expected.low, expected.high) < float(limits(dtype).max)
        known = _is_finite(expected) & fits
        wrong, labels = known & ~np.isfinite(result), (_label(subject), "derived gradient")
        if np.any(wrong):
            each = Comparison(NON_FINITE, "backward", name, result, expected, wrong, known, labels)
            found.append(each._replace(dtype=dtype, advisory=True))
    return found
