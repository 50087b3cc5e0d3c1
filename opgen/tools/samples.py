"""Valid arguments for an op, from its `samples` hints and by trying what its checks accept."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opgen.caching import cached_property
from opgen.ir import dtypes
from opgen.ir.evaluate import Evaluator
from opgen.ir.node import Kind, Node, ancestors, walk
from opgen.language.definition import REQUIRED, Attribute, Input
from opgen.language.operation import Operation
from opgen.language.source import error
from opgen.runtime.function import Function
from opgen.runtime.op import Op

Shape = tuple[int, ...]
Shapes = dict[str, Shape]
Range = tuple[float, float]

_ROW = 1024
_RANKS = (2, 1, 3, 4, 5, 6, 7, 8, 0)
_TRIES = 2000  # of attribute values, and of shapes
_NUMBER = re.compile(r"(?<![\w.])\d+\.?\d*(?:[eE][-+]?\d+)?")
# In the order tried: the domains of most formulas, of log, asin, logit, acosh and so on.
_REAL_RANGES: tuple[Range, ...] = (
    *((-3, 3), (0.05, 3), (-0.95, 0.95), (0.05, 0.95), (1.05, 4), (-3, -0.05), (-4, -1.05)),
    *((-0.1, 0.1), (5, 20), (-20, -5), (200, 1000), (-1000, -200)),
)
_INT_RANGES: tuple[Range, ...] = ((0, 4), (1, 4), (0, 1), (0, 0))
_PLAIN_VALUES: dict[str, tuple[Any, ...]] = {
    "float": (0.5, 1.5, -0.75, 0.1, 3.0, 0.0, 1.0),
    "int": (2, 1, 3, 0, -1, 4, 8),
    "bool": (True, False),
    "axis": (-1, 0, 1),
    "axes": (-1, 0, 1, (-2, -1), None),
}


def nearest_first(options: Sequence[Sequence[Any]]) -> Iterator[tuple[Any, ...]]:
    """The product of the options, those that differ least from all the first ones first."""
    places = [at for at, values in enumerate(options) if len(values) > 1]
    for count in range(len(places) + 1):
        for changed in itertools.combinations(places, count):
            yield from itertools.product(
                *(values[1:] if at in changed else values[:1] for at, values in enumerate(options))
            )


def shape_of(elements: int, rank: int, row: int | None = None) -> Shape:
    """About so many elements, in rows of 1024 where there are enough of them."""
    if rank <= 1:
        return (row or elements,) * rank
    row = row or (_ROW if elements >= 4 * _ROW else 2 ** math.ceil(math.log2(elements or 1) / 2))
    rows = max(round(elements / row), 1)
    side = 2 ** int(math.log2(rows) / (rank - 1))
    return (max(round(rows / side ** (rank - 2)), 1), *[side] * (rank - 2), row)


def draw(kind: Kind, bounds: Range, shape: Shape, dtype: str, rng: np.random.Generator) -> Any:
    """Uniform values. `dtype` is that of floats."""
    if kind is Kind.BOOL:
        return np.asarray(rng.random(shape) < 0.6)
    low, high = bounds
    low = low if math.isfinite(low) else min(high, 3) - 6
    high = high if math.isfinite(high) else max(low, -3) + 6
    if kind is Kind.INT:
        return np.asarray(rng.integers(math.ceil(low), math.floor(high), shape, endpoint=True))
    values: NDArray[Any] = np.asarray(rng.random(shape))
    values *= high / 2 - low / 2
    values += low / 2
    values *= 2
    with np.errstate(over="ignore"):
        return values.astype(dtypes.to_numpy(dtype), copy=False)


def rehearse(function: Function, arguments: Sequence[Any]) -> list[tuple[Shape, str] | None]:
    """Each output's shape and dtype. It runs no kernel, but raises what the call would."""
    call, specialised = function.prepare(function.bind(arguments)[0])
    graph, evaluate = function.graph, call.evaluate

    def operands(node: Node) -> Sequence[Node]:
        return (node.args[0].args[node.param],) if node.op == "result" else evaluate.live_args(node)

    # `prepare` leaves out the kernels' arguments, such as `size(x, 1)` and the axis of an `index`,
    # and all of a surrogate's `like`.
    for node in walk((out.value for out in graph.outputs if evaluate(out.present)), operands):
        if node not in graph.seeds:
            call.value(node if node.host else node.shape)
    return specialised.outputs


class Sampler:
    """Finds attribute values, shapes and value ranges that an op accepts."""

    def __init__(self, operation: Operation) -> None:
        self.definition = definition = operation.definition
        self.attrs = [each for each in definition.attrs if each.sets is None]
        self._function = Op(lambda: operation).forward
        required = " ".join(str(item.value) for item in definition.require)
        self._numbers = [float(text) for text in dict.fromkeys(_NUMBER.findall(required))]

    def positional(self, arguments: Mapping[str, Any]) -> list[Any]:
        """As `Function.run` takes them. What is left out is None."""
        declared: list[Input | Attribute] = [*self.definition.inputs, *self.definition.attrs]
        return [arguments.get(each.name) for each in declared]

    def output_shapes(
        self, attrs: Mapping[str, Any], shapes: Mapping[str, Shape]
    ) -> list[Shape] | None:
        """None where the op refuses the call."""
        types = {Kind.REAL: "float32", Kind.INT: "int64", Kind.BOOL: "bool"}
        arrays = {
            each.name: np.broadcast_to(np.zeros((), types[each.kind]), shapes[each.name])
            for each in self.definition.inputs
            if each.name in shapes
        }
        try:
            outputs = rehearse(self._function, self.positional({**arrays, **attrs}))
        except (TypeError, ValueError):
            return None
        return [tuple(output[0]) for output in outputs if output]

    def values(self, attr: Attribute) -> list[Any]:
        """Values worth trying, the default first. `require` may refuse some."""
        found = [] if attr.default is REQUIRED else [attr.default]
        if attr.name in self.definition.samples.attrs:
            found += self.definition.samples.attrs[attr.name]
        else:
            found += attr.choices or _PLAIN_VALUES[attr.type]
            near = [v for n in self._numbers for v in (n, -n, n + 1, -n - 1, n / 2, 2 * n)]
            if attr.type in ("float", "int"):
                found += near if attr.type == "float" else [int(v) for v in near if abs(v) < 2**62]
        return list(dict.fromkeys(found))

    def _companions(self, each: Input, first: Shape, attrs: Mapping[str, Any]) -> list[Shape]:
        """Shapes that an input may have beside a first one."""
        if each.along is not None:
            along = attrs.get(each.along) if isinstance(each.along, str) else each.along
            axes = range(len(first)) if along is None else np.atleast_1d(along).tolist()
            fits = all(-len(first) <= axis < len(first) for axis in axes)
            return [tuple(first[axis] for axis in axes) if fits else ()]
        found = [first, *(first[:at] + first[at + 1 :] for at in reversed(range(len(first))))]
        if first:
            found += [first[-1:], first[:1], (*first[:-1], first[-1] // 2), (*first[:-1], 1), ()]
        return list(dict.fromkeys(found))

    def fit(
        self, attrs: Mapping[str, Any], given: Mapping[str, Shape], tries: int = 64
    ) -> Shapes | None:
        """Shapes for all the inputs, given that of the first and perhaps of others."""
        inputs = self.definition.inputs
        first = given[inputs[0].name]
        options = [
            [given[each.name]] if each.name in given else self._companions(each, first, attrs)
            for each in inputs
        ]
        alike = [tuple(o[min(at, len(o) - 1)] for o in options) for at in range(len(first) + 6)]
        for chosen in dict.fromkeys([*alike, *itertools.islice(nearest_first(options), tries)]):
            shapes = {each.name: shape for each, shape in zip(inputs, chosen)}
            outputs = self.output_shapes(attrs, shapes)
            # Shapes that fit by an accident of broadcasting give an outer product.
            room = 64 * max(math.prod(shape) for shape in chosen) if len(inputs) > 1 else math.inf
            if outputs is not None and (
                len(given) == len(inputs) or all(math.prod(s) <= max(room, 1) for s in outputs)
            ):
                return shapes
        return None

    def hinted(self, attrs: Mapping[str, Any]) -> list[Shapes]:
        """The shapes of `samples` that go with these attributes."""
        first = self.definition.inputs[0].name
        found = [
            self.fit(attrs, hint if first in hint else {first: max(hint.values(), key=len), **hint})
            for hint in self.definition.samples.shapes
            if hint
        ]
        return [shapes for shapes in found if shapes]

    def _scaled(self, attrs: Mapping[str, Any], shapes: Shapes, elements: int) -> Shapes:
        """The shapes with the first input's leading axis, or else its rows too, made longer."""
        name = self.definition.inputs[0].name
        first = shapes[name]
        if not first or not math.prod(first):
            return shapes
        trials = [shapes]
        if len(first) > 1 and elements >= 4 * _ROW:
            # A last axis that is a fixed fraction of the first input's stays that fraction.
            trials[:0] = [
                {
                    key: (*shape[:-1], shape[-1] * _ROW // first[-1])
                    if shape and first[-1] in (shape[-1], 2 * shape[-1])
                    else shape
                    for key, shape in shapes.items()
                }
            ]
        for trial in trials:
            length = max(round(elements / math.prod(trial[name][1:])), 1)
            options = [
                [(length, *shape[1:]), shape] if shape[:1] == first[:1] else [shape]
                for shape in trial.values()
            ]
            for chosen in itertools.islice(nearest_first(options), 64):
                scaled = dict(zip(trial, chosen))
                if scaled[name][0] == length and self.output_shapes(attrs, scaled) is not None:
                    return scaled
        return shapes

    def _first_shapes(self, elements: int) -> Iterator[Shape]:
        yield from (shape_of(elements, rank) for rank in _RANKS)
        sizes = [int(number) for number in self._numbers if 1 <= number <= 4096]
        for size, rank in itertools.product([*sizes, 3 * 4 * 5 * 7], _RANKS[:5]):
            shape = shape_of(elements, rank, size)
            yield from ((*shape[at:], *shape[:at]) for at in range(rank))

    def shapes(self, attrs: Mapping[str, Any], elements: int) -> Shapes | None:
        """With about so many elements in the first input."""
        for shapes in self.hinted(attrs):
            return self._scaled(attrs, shapes, elements)
        return self.first_fit(attrs, self._first_shapes(elements))

    def first_fit(self, attrs: Mapping[str, Any], firsts: Iterable[Shape]) -> Shapes | None:
        name = self.definition.inputs[0].name
        return next(filter(None, (self.fit(attrs, {name: first}) for first in firsts)), None)

    def attributes_allowed(self, attrs: Mapping[str, Any]) -> bool:
        """Whether the conditions that read no shape hold."""
        graph = self._function.graph
        bound = {node: attrs.get(node.param[0]) for node in graph.parameters if node.host}
        evaluate = Evaluator(bound)
        return all(
            evaluate.or_none(check.condition)
            for check in graph.checks
            if all(node.host for node in ancestors([check.condition]))
        )

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """Each attribute's default, or a value that `require` accepts."""
        names = [each.name for each in self.attrs]
        options = [self.values(each) for each in self.attrs]
        required = [o if a.default is REQUIRED else o[:1] for a, o in zip(self.attrs, options)]
        trials = (
            dict(zip(names, values))
            for each in (required, options)
            for values in itertools.islice(nearest_first(each), _TRIES)
        )
        for attrs in itertools.islice(filter(self.attributes_allowed, trials), 40):
            if self.shapes(attrs, 256):
                return attrs
        raise error(
            (self.definition.require or [self.definition.forward])[0].key,
            f"found no attribute values and shapes that `{self.definition.name}` accepts",
            "give some in `samples`, as in {attrs: {n: [3]}, shapes: [{x: [4, 6]}]}",
        )

    def arrays(
        self,
        shapes: Mapping[str, Shape],
        ranges: Mapping[str, Range],
        dtype: str,
        rng: np.random.Generator,
    ) -> dict[str, Any]:
        return {
            each.name: draw(each.kind, ranges[each.name], shapes[each.name], dtype, rng)
            for each in self.definition.inputs
            if each.name in shapes
        }

    def ranges(self, attrs: Mapping[str, Any], shapes: Mapping[str, Shape]) -> dict[str, Range]:
        """For each input, its hinted range, or one on which the outputs are finite."""
        hints, inputs = self.definition.samples.ranges, self.definition.inputs
        options = [
            [hints[each.name]]
            if each.name in hints
            else {Kind.REAL: _REAL_RANGES, Kind.INT: _INT_RANGES}.get(each.kind, [(0, 1)])
            for each in inputs
        ]
        alike = [tuple(o[at % len(o)] for o in options) for at in range(len(_REAL_RANGES))]
        nearest = list(itertools.islice(nearest_first(options), 150))
        single = 1 + sum(len(each) - 1 for each in options)
        best: tuple[float, dict[str, Range]] = (-1.0, {})
        for chosen in dict.fromkeys([*nearest[:single], *alike, *nearest]):
            ranges = {each.name: bounds for each, bounds in zip(inputs, chosen)}
            arrays = self.arrays(shapes, ranges, "float32", np.random.default_rng(0))
            given = self.positional({**arrays, **attrs})
            outputs = self._function.run(given, backend="numpy", seed=0)
            finite = min(np.mean(np.isfinite(each)) if each.size else 1.0 for each in outputs)
            best = max(best, (float(finite), ranges), key=lambda pair: pair[0])
            if finite == 1:
                break
        return best[1]


def example(
    operation: Operation,
    elements: int = 256,
    dtype: str = "float32",
    rng: np.random.Generator | None = None,
) -> dict[str, object]:
    """Keyword arguments for the op's forward, with about so many elements in the first input."""
    sampler = Sampler(operation)
    attrs = sampler.defaults
    small = sampler.shapes(attrs, 256)
    assert small is not None  # `defaults` has found that it fits
    shapes = sampler.shapes(attrs, elements) or small
    ranges = sampler.ranges(attrs, small)
    return sampler.arrays(shapes, ranges, dtype, rng or np.random.default_rng(0)) | attrs
