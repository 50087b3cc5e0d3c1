"""Values for the int inputs that an op uses as positions along an axis."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from opgen.ir import numpy_math
from opgen.ir.indexing import Scatter, Shift
from opgen.ir.node import Node
from opgen.ir.structural import unwrap
from opgen.tools.samples.probe import Lookup, Probe, Shape, lookups, origins

_STARTS = (0, 1, 2, 3, 4, 8, 16, 64, 256, 1024, -1, -2)
_REACH = 4096  # How far beyond its axis an index is followed: the formula may divide it first.


class Use(NamedTuple):
    """How one input is used."""

    low: int
    high: int  # From `low` to this, it stays inside every axis.
    sizes: tuple[int, ...]  # of those axes
    unique: bool  # A scatter has promised that it has no repeats.


def _promises_unique(op: Lookup | Node) -> bool:
    """Repeats do no harm where all of them put the same number."""
    return isinstance(op, Scatter) and op.how == "put" and not unwrap(op.updates).host


class Indices:
    """The index inputs of one call, by name in `uses`."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._lookups: dict[str, list[Lookup | Node]] = {}  # A node looks in a constant table.
        tables = [node for node in probe.nodes if node.op == "lookup"]
        for op in (*lookups(probe.nodes), *tables):
            for name in origins(self._index(op), probe.operands):
                self._lookups.setdefault(name, []).append(op)
        self.uses = self._uses() if self._lookups else {}

    @staticmethod
    def _index(op: Lookup | Node) -> Node:
        return op.args[0] if isinstance(op, Node) else op.values()[1]

    def _size(self, op: Lookup | Node) -> int:
        if isinstance(op, Node):
            return len(op.param)
        return self._probe.shape(op.values()[0])[int(self._probe.evaluate(op.axis)[0])]

    def _positions(self, name: str, arrays: Mapping[str, Any]) -> Iterator[tuple[Any, Any]]:
        ops = self._lookups[name]
        return zip(ops, self._probe.values([*map(self._index, ops)], arrays))

    def _strays(self, name: str, numbers: Mapping[str, int]) -> int:
        """How many positions lie outside their axis, if each input is one number throughout."""
        arrays = {each: np.int64(number) for each, number in numbers.items()}
        count = 0
        for op, at in self._positions(name, arrays):
            size = self._size(op)
            lowest = 1 - size if isinstance(op, Shift) else 0
            count += int(np.count_nonzero((at < lowest) | (at >= size)))
        return count

    def _highest(self, name: str, lows: Mapping[str, int]) -> int:
        low, size = lows[name], max(map(self._size, self._lookups[name]))
        least = self._strays(name, lows)

        def is_outside(number: int) -> bool:
            return self._strays(name, {**lows, name: number}) > least

        if not size or (is_outside(size) and not is_outside(size - 1)):
            return max(size - 1, low)
        beyond = range(low, low + _REACH * size)
        if not any(map(is_outside, (low + size, beyond[-1]))):  # as after `%` or `clip`
            return low + max(2 * size, 256) - 1
        end = low + size if is_outside(low + size) else beyond[-1]
        return low + bisect_left(range(low, end), True, key=is_outside) - 1

    def _uses(self) -> dict[str, Use]:
        """The ranges are found by trial, since a formula may compute with an index."""
        lows = dict.fromkeys(self._lookups, 0)
        for name in lows:
            if self._strays(name, lows):
                lows[name] = min(_STARTS, key=lambda low: self._strays(name, lows | {name: low}))
        highs = {name: self._highest(name, lows) for name in lows}
        # Two inputs may add up to one index.
        while len(lows) > 1 and any(self._strays(n, highs) > self._strays(n, lows) for n in lows):
            widest = max(lows, key=lambda name: highs[name] - lows[name])
            highs[widest] = (lows[widest] + highs[widest]) // 2
        return {
            name: Use(
                lows[name],
                highs[name],
                tuple(dict.fromkeys(map(self._size, ops))),
                any(map(_promises_unique, ops)),
            )
            for name, ops in self._lookups.items()
        }

    def are_inside(self, arrays: Mapping[str, Any]) -> bool:
        return all(
            np.all((arrays[name] >= use.low) & (arrays[name] <= use.high))
            for name, use in self.uses.items()
        )

    def are_unique(self, arrays: Mapping[str, Any]) -> bool:
        """Whether they keep every promise of that."""
        return not any(self._collides(n, arrays) for n, use in self.uses.items() if use.unique)

    def _collides(self, name: str, arrays: Mapping[str, Any]) -> bool:
        for op, at in self._positions(name, arrays):
            if _promises_unique(op):
                base, axis = self._probe.shape(op.base), self._probe.evaluate(op.axis)
                hits = count_hits(base, at, axis)
                if np.any(hits > 1):
                    return True
        return False

    def without_repeats(
        self, name: str, arrays: Mapping[str, Any], low: int, high: int, rng: np.random.Generator
    ) -> Any:
        """New values for one of the arrays. If there are too few to go round, the rest are -1."""
        shape, count = np.shape(arrays[name]), high + 1 - low
        size = math.prod(shape)
        for axis in (at for at in range(len(shape)) if shape[at] <= count < size):
            orders = np.argsort(rng.random((*shape[:axis], count, *shape[axis + 1 :])), axis)
            trial = low + np.take(orders, range(shape[axis]), axis)
            if not self._collides(name, {**arrays, name: trial}):
                return trial
        if size > count and not self._collides(name, arrays):
            return arrays[name]
        drawn = rng.choice(max(count, size), size, replace=False).reshape(shape)
        return np.where(drawn < count, low + drawn, -1)


def count_hits(shape: Shape, at: Any, axis: tuple[int]) -> Any:
    """How many indices name each element. It has size 1 where they name whole rows."""
    varies = (1,) * len(shape) + np.shape(at)
    slots = [n if k in axis or varies[k] > 1 else 1 for k, n in enumerate(shape, -len(shape))]
    return numpy_math.scatter(np.zeros(slots, np.int64), at, 1, axis, "add")
