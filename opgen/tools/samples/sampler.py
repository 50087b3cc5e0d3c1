"""Finds the attribute values, shapes and values of a call that an op accepts."""

from __future__ import annotations

import contextlib
import itertools
import math
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opgen.caching import Memo, cached_property
from opgen.ir import dtypes
from opgen.ir.evaluate import Evaluator
from opgen.ir.node import Kind, Node, ancestors, walk
from opgen.ir.scans import Recur
from opgen.ir.structural import structure
from opgen.language.definition import REQUIRED, Attribute, Input
from opgen.language.operation import Operation
from opgen.language.source import error
from opgen.runtime.function import Function
from opgen.runtime.op import Op
from opgen.tools.samples.indices import Indices
from opgen.tools.samples.probe import TYPES, Probe, Shape, Shapes, nearest_first
from opgen.tools.samples.shapes import ShapeSearch

Range = tuple[float, float]

_ROW = 1024
_RANKS = (2, 1, 3, 4, 5, 6, 7, 8, 0)
_RANKS_COMPARED = 3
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
        self._search = ShapeSearch(self._function, self._accepts)
        self._indices = Memo[Indices]()

    def positional(self, arguments: Mapping[str, Any]) -> list[Any]:
        """As `Function.run` takes them. What is left out is None."""
        declared: list[Input | Attribute] = [*self.definition.inputs, *self.definition.attrs]
        return [arguments.get(each.name) for each in declared]

    def output_shapes(
        self, attrs: Mapping[str, Any], shapes: Mapping[str, Shape]
    ) -> list[Shape] | None:
        """None where the op refuses the call."""
        arrays = {
            each.name: np.broadcast_to(np.zeros((), TYPES[each.kind]), shapes[each.name])
            for each in self.definition.inputs
            if each.name in shapes
        }
        try:
            outputs = rehearse(self._function, self.positional({**arrays, **attrs}))
        except (TypeError, ValueError):
            return None
        return [tuple(output[0]) for output in outputs if output]

    def _accepts(self, attrs: Mapping[str, Any], shapes: Shapes) -> bool:
        return self.output_shapes(attrs, shapes) is not None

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
        """Shapes for all the inputs, given that of the lead and perhaps of others."""
        inputs, first = self.definition.inputs, given[self._search.lead]
        if self._search.is_needed and len(given) < len(inputs):
            laid = [each for each in inputs if each.along is not None and inputs[0].name in given]
            fixed = {e.name: self._companions(e, given[inputs[0].name], attrs)[0] for e in laid}
            if found := self._search.fit(attrs, {**fixed, **given}):
                return found
            tries //= 4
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
        lead = self._search.lead
        found = [
            self.fit(attrs, hint if lead in hint else {lead: max(hint.values(), key=len), **hint})
            for hint in self.definition.samples.shapes
            if hint
        ]
        return [shapes for shapes in found if shapes]

    def _scaled(self, attrs: Mapping[str, Any], shapes: Shapes, elements: int) -> Shapes:
        """The shapes with the lead's first axis, or else its rows too, made longer."""
        name = self._search.lead
        first = shapes[name]
        if not first or not math.prod(first):
            return shapes

        def widened(divisors: Container[int]) -> Shapes:
            """A last axis that is such a fraction of the lead's stays that fraction."""
            return {
                key: (*shape[:-1], shape[-1] * _ROW // first[-1])
                if shape and shape[-1] and first[-1] / shape[-1] in divisors
                else shape
                for key, shape in shapes.items()
            }

        trials = [shapes]
        if len(first) > 1 and elements >= 4 * _ROW:
            trials[:0] = widened((1, 2)), widened(range(_ROW))
        for trial in trials:
            length = max(round(elements / math.prod(trial[name][1:])), 1)
            options = [
                [(length, *shape[1:]), shape] if shape[:1] == first[:1] else [shape]
                for shape in trial.values()
            ]
            for chosen in itertools.islice(nearest_first(options), 64):
                scaled = dict(zip(trial, chosen))
                if scaled[name][0] == length and self._accepts(attrs, scaled):
                    return self._search.enlarged(attrs, scaled)
        return shapes

    def _first_shapes(self, elements: int) -> Iterator[Shape]:
        yield from (shape_of(elements, rank) for rank in _RANKS)
        sizes = [int(number) for number in self._numbers if 1 <= number <= 4096]
        for size, rank in itertools.product([*sizes, 3 * 4 * 5 * 7], _RANKS[:5]):
            shape = shape_of(elements, rank, size)
            yield from ((*shape[at:], *shape[:at]) for at in range(rank))

    def shapes(self, attrs: Mapping[str, Any], elements: int) -> Shapes | None:
        """With about so many elements in the lead: the first input that is no index."""
        for shapes in self.hinted(attrs):
            return self._scaled(attrs, shapes, elements)
        return self.first_fit(attrs, self._first_shapes(elements))

    def first_fit(self, attrs: Mapping[str, Any], firsts: Iterable[Shape]) -> Shapes | None:
        """With the lead's shape at or near the first of these that works."""
        search = self._search
        if not search.is_needed:
            return next(filter(None, (self.fit(attrs, {search.lead: f}) for f in firsts)), None)
        found: dict[int, tuple[int, Shapes]] = {}  # the least odd for each rank
        for first in firsts:
            if len(first) not in found and (best := self._fit_near(attrs, first)):
                found[len(first)] = best
                if not best[0] or len(found) == _RANKS_COMPARED:
                    break
        return min(found.values(), key=lambda pair: pair[0])[1] if found else None

    def _fit_near(self, attrs: Mapping[str, Any], first: Shape) -> tuple[int, Shapes] | None:
        search = self._search
        variants = dict.fromkeys(search.variants(attrs, first))
        fits = filter(None, (self.fit(attrs, {search.lead: each}) for each in variants))
        found = []
        for shapes in itertools.islice(fits, 2 * len(first) + 2):
            found.append((search.oddness(attrs, shapes), shapes))
            if not search.loses_all(attrs, shapes):
                break
        return min(found, key=lambda pair: pair[0], default=None)

    def attributes_allowed(self, attrs: Mapping[str, Any]) -> bool:
        """Whether the conditions that read no shape hold, and some shape could go with them."""
        graph = self._function.graph
        bound = {node: attrs.get(node.param[0]) for node in graph.parameters if node.host}
        evaluate = Evaluator(bound)
        return not self._search.is_hopeless(attrs) and all(
            evaluate.or_none(check.condition)
            for check in graph.checks
            if all(node.host for node in ancestors([check.condition]))
        )

    def settled(self, attrs: Mapping[str, Any]) -> dict[str, Any]:
        """The defaults, changed by those of a user's values that an attribute can take."""
        found = dict(self.defaults)
        for each in self._function.parameters:
            if each.name in attrs and each.name in found:
                with contextlib.suppress(TypeError, ValueError):
                    (found[each.name],) = self._function.bind([attrs[each.name]], [each])[0]
        return found if self.attributes_allowed(found) else self.defaults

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

    def indices(self, attrs: Mapping[str, Any], shapes: Mapping[str, Shape]) -> Indices:
        key = repr([attrs, shapes])
        return self._indices.get(key, lambda: Indices(Probe(self._function, attrs, shapes)))

    def arrays(
        self,
        attrs: Mapping[str, Any],
        shapes: Mapping[str, Shape],
        ranges: Mapping[str, Range],
        types: Mapping[str, str],
        rng: np.random.Generator,
    ) -> dict[str, Any]:
        """`types` has the floats' dtypes. An index takes its range from its axis, or its hint."""
        indices, hints = self.indices(attrs, shapes), self.definition.samples.ranges
        ranges = {**ranges, **{n: hints.get(n, use[:2]) for n, use in indices.uses.items()}}
        found = {
            name: draw(each.kind, ranges[name], shapes[name], types[name], rng)
            for each in self.definition.inputs
            if (name := each.name) in shapes
        }
        for name, use in indices.uses.items():
            if use.unique:
                low, high = max(ranges[name][0], min(use.low, -1)), min(ranges[name][1], use.high)
                bounds = math.ceil(low), math.floor(max(low, high))
                found[name] = indices.without_repeats(name, found, *bounds, rng)
        return found

    def _decays(self, probe: Probe, arrays: Mapping[str, Any]) -> bool:
        """Whether no recurrence grows, as it then would overflow on a longer axis."""
        ops = map(structure, probe.nodes)
        factors = [op.factor for op in ops if isinstance(op, Recur) and not op.factor.host]
        return not factors or all(np.all(abs(a) <= 1) for a in probe.values(factors, arrays))

    def ranges(self, attrs: Mapping[str, Any], shapes: Mapping[str, Shape]) -> dict[str, Range]:
        """For each input, its hinted range, or one on which the outputs are finite."""
        uses, probe = self.indices(attrs, shapes).uses, Probe(self._function, attrs, shapes)
        hints, inputs = self.definition.samples.ranges, self.definition.inputs
        options = [
            [hints.get(each.name) or uses[each.name][:2]]
            if each.name in hints or each.name in uses
            else {Kind.REAL: _REAL_RANGES, Kind.INT: _INT_RANGES}.get(each.kind, [(0, 1)])
            for each in inputs
        ]
        alike = [tuple(o[at % len(o)] for o in options) for at in range(len(_REAL_RANGES))]
        nearest = list(itertools.islice(nearest_first(options), 150))
        single = 1 + sum(len(each) - 1 for each in options)
        types = dict.fromkeys(shapes, "float32")
        best: tuple[float, dict[str, Range]] = (-1.0, {})
        for chosen in dict.fromkeys([*nearest[:single], *alike, *nearest]):
            ranges = {each.name: bounds for each, bounds in zip(inputs, chosen)}
            arrays = self.arrays(attrs, shapes, ranges, types, np.random.default_rng(0))
            given = self.positional({**arrays, **attrs})
            outputs = self._function.run(given, backend="numpy", seed=0)
            finite = min(np.mean(np.isfinite(each)) if each.size else 1.0 for each in outputs)
            score = float(finite) * (1 if self._decays(probe, arrays) else 0.9)
            best = max(best, (score, ranges), key=lambda pair: pair[0])
            if score == 1:
                break
        return best[1]


def example(
    operation: Operation,
    elements: int = 256,
    dtype: str = "float32",
    rng: np.random.Generator | None = None,
    attrs: Mapping[str, Any] | None = None,
) -> dict[str, object]:
    """Keyword arguments for the op's forward, with about so many elements in its lead.

    The shapes go with `attrs`, if the op accepts those at all.
    """
    sampler = Sampler(operation)
    for chosen in (sampler.settled(attrs or {}), sampler.defaults):
        if small := sampler.shapes(chosen, 256):
            break
    assert small is not None  # `defaults` has found that it fits
    shapes = sampler.shapes(chosen, elements) or small
    ranges, types = sampler.ranges(chosen, small), dict.fromkeys(shapes, dtype)
    return sampler.arrays(chosen, shapes, ranges, types, rng or np.random.default_rng(0)) | chosen
