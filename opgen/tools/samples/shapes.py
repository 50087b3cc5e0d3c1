"""Shapes for an op whose inputs have axes of their own, as a table and its indices do.

Given the shape of one input, the *lead*, the others start with size 1 on all axes, which
broadcasts against anything. Each axis then grows: to a size that the graph lines it up with, or to
any size if it is *free*.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from opgen.caching import cached_property
from opgen.ir.evaluate import Evaluator
from opgen.ir.indexing import Gather, Regroup, Scatter, Shift, Slice, TopK
from opgen.ir.node import Kind, Node, ancestors, walk
from opgen.ir.scans import Sequential
from opgen.ir.shapes import Dim
from opgen.ir.structural import structure
from opgen.runtime.function import Function
from opgen.tools.samples.probe import (
    Probe,
    Shape,
    Shapes,
    any_branch,
    lookups,
    nearest_first,
    origins,
)

Attrs = Mapping[str, Any]

_RANK_TRIES, _GROWTH_TRIES, _SIZE_TRIES = 150, 12, 64
_FEW = 4  # the least size of a free axis: a convolution's width, or a state's
_LARGEST_STEP = 2**14
_CUTTING = ("unflattened", "sliced", "top_shape")


class ShapeSearch:
    """`accepts` says whether the op takes some attributes and shapes, `require` and all."""

    def __init__(self, function: Function, accepts: Callable[[Attrs, Shapes], bool]) -> None:
        self._function, self._accepts = function, accepts
        graph = function.graph
        self._nodes = walk((out.value for out in graph.outputs if not out.value.host), any_branch)
        found = lookups(self._nodes)
        self._indices = {name for op in found for name in origins(op.values()[1])}
        names = [node.param[0] for node in graph.inputs]
        self.lead = next((name for name in names if name not in self._indices), names[0])
        self._tables = {
            name for op in found if not isinstance(op, Shift) for name in origins(op.values()[0])
        }
        # Tables come first, and then indices, as the others take their sizes from those.
        self._names = sorted(names, key=lambda n: (n not in self._tables, n not in self._indices))
        self._declared = names
        kinds = (Slice, Regroup, TopK, Sequential)
        self.is_needed = bool(found) or any(isinstance(structure(n), kinds) for n in self._nodes)

    def _probe(self, attrs: Attrs, shapes: Mapping[str, Shape]) -> Probe:
        return Probe(self._function, attrs, shapes)

    @cached_property
    def _rank_checks(self) -> list[Node]:
        conditions = (check.condition for check in self._function.graph.checks)
        return [c for c in conditions if all(node.op != "size" for node in ancestors([c]))]

    @cached_property
    def _certain(self) -> list[Node]:
        """The shapes of the arrays that are computed whatever branches are taken."""

        def always(node: Node) -> Sequence[Node]:
            return () if node.op == "select" else any_branch(node)

        outputs = (out.value for out in self._function.graph.outputs if not out.value.host)
        return [node.shape for node in walk(outputs, always)]

    @cached_property
    def _lead_only(self) -> list[Node]:
        """Those that no other input has a part in."""
        return [
            shape
            for shape in self._certain
            if all(n.op != "input" or n.param[0] == self.lead for n in ancestors([shape]))
        ]

    def is_hopeless(self, attrs: Attrs) -> bool:
        """Whether they cut an axis in a way that suits no length, as a top-k of 0 does."""
        for node in (shape for shape in self._certain if shape.op in _CUTTING):
            source, axis, *counts = node.args
            evaluate = self._probe(attrs, {}).evaluate
            numbers = [evaluate.or_none(count) for count in counts]
            if None not in numbers:
                length = Dim(math.prod(abs(number) or 1 for number in numbers))
                given = {source: (length,), axis: (-1,), **dict(zip(counts, numbers))}
                if Evaluator(given).or_none(node) is None:
                    return True
        return False

    @cached_property
    def _counts(self) -> list[Node]:
        """The numbers that the formula cuts or regroups an axis by, which no size goes into."""
        roots = [node.shape for node in self._nodes if structure(node) and node.shape.args]
        counts = (a for s in ancestors(roots) if s.op in _CUTTING for a in s.args[2:])
        return [
            node
            for node in ancestors(counts)
            if node.kind is Kind.INT and all(each.host for each in ancestors([node]))
        ]

    def variants(self, attrs: Attrs, shape: Shape) -> Iterator[Shape]:
        """A shape for the lead, and those near it whose sizes go with the formula's numbers."""
        yield shape
        evaluate = self._probe(attrs, {}).evaluate
        numbers = {abs(evaluate.or_none(node) or 0) for node in self._counts}
        numbers = {number for number in numbers if 1 < number <= _LARGEST_STEP}
        products = {a * b for a in numbers for b in (*numbers, 2)}
        steps = [*sorted(numbers, reverse=True), *sorted(products - numbers), math.lcm(*numbers)]
        steps = [step for step in steps if 1 < step <= _LARGEST_STEP]
        axes = [*([at] for at in reversed(range(len(shape)))), range(len(shape))]
        for least, step, changed in itertools.product((2, 0), steps, axes):
            rounded = (max(-(-n // step), least) * step if least else step for n in shape)
            trial = tuple(new if at in changed else shape[at] for at, new in enumerate(rounded))
            if math.prod(trial) <= max(64 * math.prod(shape), 2**17):
                yield trial
        if numbers and len(shape) == 2:  # Pieces may go together at one length only.
            yield from ((shape[0], n) for n in range(2, min(3 * sum(numbers), 256)))

    def _starts(self, name: str, lead: Shape) -> list[Shape]:
        rank = len(lead)
        first = [1] if name in self._indices else [2] if name in self._tables else [rank]
        ranks = dict.fromkeys([*first, *range(rank, 0, -1), rank + 1, 0])
        ones = ((1,) * each for each in ranks)  # which a slice or a split may not take
        return list(dict.fromkeys([*ones, lead, lead[:-1], lead[1:]]))

    def loses_all(self, attrs: Attrs, shapes: Shapes) -> bool:
        """Whether some value is empty though the lead is not, as a slice of a short axis is."""
        arrays = self._probe(attrs, shapes).shapes or ()
        return any(0 in shape for shape in arrays) and 0 not in shapes[self.lead]

    def oddness(self, attrs: Attrs, shapes: Shapes) -> int:
        """How many signs there are that shapes fit by an accident of broadcasting."""
        probe = self._probe(attrs, shapes)
        rank = len(shapes[self.lead])
        outputs = [out.value for out in probe.graph.outputs if probe.evaluate(out.present)]
        count = int(any(len(probe.shape(node)) > rank for node in outputs))
        count += sum(not shape for shape in shapes.values()) * bool(rank)
        count += self.loses_all(attrs, shapes)
        for op in lookups(probe.nodes):
            source, index = op.values()[:2]
            if origins(index, probe.operands):
                count += len(probe.shape(source)) != len(probe.shape(index))
                tables = origins(source, probe.operands) if isinstance(op, Gather) else []
                count += any(len(shapes[n]) < 2 for n in tables if n not in self._indices)
                if isinstance(op, Scatter):
                    count += len(probe.shape(op.updates)) > len(probe.shape(index))
        return count

    def _grown(
        self, attrs: Attrs, shapes: Shapes, fixed: Iterable[str]
    ) -> tuple[Shapes, list[int]]:
        """Each free axis gets a size that no other has, and the list has those sizes."""
        free = []
        for name in (name for name in self._names if name not in fixed):
            for at in reversed(range(len(shapes[name]))):
                met = {n for shape in self._probe(attrs, shapes).shapes or () for n in shape}
                fresh = next(n for n in itertools.count(5, 2) if n not in met and 2 * n not in met)
                for size in (fresh, *sorted(met - {1}, reverse=True)):
                    trial = shapes | {name: (*shapes[name][:at], size, *shapes[name][at + 1 :])}
                    if self._probe(attrs, trial).shapes is not None:
                        shapes = trial
                        free += [size] * (size == fresh)
                        break
        return shapes, free

    def _resized(
        self, attrs: Attrs, shapes: Shapes, free: Sequence[int], least: int
    ) -> Shapes | None:
        """With free axes so long that the largest arrays on them are nearly as large as the lead.

        They stay shorter than its own axes, so that a scatter has a slot for each index.
        """
        lead = shapes[self.lead]
        arrays, sizes = self._probe(attrs, shapes).shapes or [], dict.fromkeys(free, 1)
        for label in free:
            rest = [math.prod(sizes.get(n, n) for n in each) for each in arrays if label in each]
            sizes[label] = max(math.prod(lead) * 3 // 4 // max([1, *rest]), least or label)
        room = 4 * max(self._largest(attrs, shapes), 1024)  # A slice hides an axis's label.
        options = [list(dict.fromkeys([sizes[label], label, 2, *lead, 1])) for label in free]
        for chosen in itertools.islice(nearest_first(options), _SIZE_TRIES):
            new = dict(zip(free, chosen))
            trial = {name: tuple(new.get(n, n) for n in shapes[name]) for name in self._declared}
            if self._accepts(attrs, trial) and self._largest(attrs, trial) <= room:
                return trial
        return None

    def _largest(self, attrs: Attrs, shapes: Shapes) -> int:
        return max(map(math.prod, self._probe(attrs, shapes).shapes or ()), default=0)

    def enlarged(self, attrs: Attrs, shapes: Shapes) -> Shapes:
        """Hinted shapes whose lead was made larger, with tables and indices to match."""
        names = [name for name in self._names if name in self._tables | self._indices]
        for size in dict.fromkeys(n for name in names for n in shapes[name]):
            if size > 1 and size not in shapes[self.lead]:
                trial = self._resized(attrs, shapes, [size], 0)
                shapes = trial if trial and _total(trial) > _total(shapes) else shapes
        return shapes

    def fit(self, attrs: Attrs, given: Mapping[str, Shape]) -> Shapes | None:
        """Shapes for all the inputs, given the lead's and perhaps others."""
        lead = given[self.lead]
        alone = self._probe(attrs, given).evaluate
        if any(alone.or_none(shape) is None for shape in self._lead_only):
            return None
        options = [[given[n]] if n in given else self._starts(n, lead) for n in self._names]
        starts = self._ranked_starts(attrs, options)
        trials = (self._completed(attrs, s, given) for s in itertools.islice(starts, _GROWTH_TRIES))
        return next(filter(None, trials), None)

    def _ranked_starts(self, attrs: Attrs, options: Sequence[Sequence[Shape]]) -> Iterator[Shapes]:
        """The combinations whose ranks go together, the least odd first."""
        odd = []
        for chosen in itertools.islice(nearest_first(options), _RANK_TRIES):
            shapes = dict(zip(self._names, chosen))
            probe = self._probe(attrs, shapes)
            if all(map(probe.evaluate.or_none, self._rank_checks)) and probe.shapes is not None:
                if oddness := self.oddness(attrs, shapes):
                    odd.append((oddness, shapes))
                else:
                    yield shapes
        yield from (shapes for _, shapes in sorted(odd, key=lambda pair: pair[0]))

    def _completed(self, attrs: Attrs, shapes: Shapes, fixed: Iterable[str]) -> Shapes | None:
        return self._resized(attrs, *self._grown(attrs, shapes, fixed), _FEW)


def _total(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))
