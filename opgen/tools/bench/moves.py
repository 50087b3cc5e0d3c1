"""Spells the structural ops of one call as a user of NumPy, PyTorch or JAX would."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from opgen.codegen.positions import extreme_position
from opgen.codegen.printer import Binding, Text, operate
from opgen.ir import index_maps as maps
from opgen.ir.indexing import Gather, Scatter, Shift
from opgen.ir.node import Node, arrays
from opgen.ir.structural import Reduce, Structural, Uniform, structure
from opgen.tools.bench.dialects import Dialect
from opgen.tools.bench.resolved import Resolved

Shape = tuple[int, ...]

_MOST_TAPS = 32  # of a window that is spelt as slices
_LEAST_STEP = 128  # elements, for a loop over the steps of a recurrence to pay


class Value(NamedTuple):
    """The text has the elements of an array of `shape`, in order, but has the shape `written`."""

    text: Text
    shape: Shape
    written: Shape

    @staticmethod
    def of(text: Text, shape: Sequence[int]) -> Value:
        return Value(text, tuple(shape), tuple(shape))


def position_of(call: Resolved, node: Node) -> tuple[str, Node] | None:
    """The function and its operand, for an `argmax` or `argmin` along one axis."""
    found = extreme_position(node)
    is_along_one = found and len(call.evaluate(node.args[1])) == 1
    return (found[0], call.resolve(found[1])) if found and is_along_one else None


def _with(shape: Sequence[int], axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis:][1:])


def _padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def _rows(table: Shape, index: Shape, full: Shape, axis: int) -> tuple[Shape, int, Shape] | None:
    """If indices take whole rows: the table without axes of size 1, its axis, and their shape."""
    table, index = _padded(table, len(full)), _padded(index, len(full))
    own = [at for at in range(-len(full), 0) if at != axis and table[at] != 1]
    rest = [at for at in range(-len(full), 0) if at == axis or (at not in own and full[at] != 1)]
    if any(index[at] != 1 or rest[0] < at < rest[-1] for at in own):
        return None
    kept = sorted([*own, axis])
    listed = tuple(1 if at in own else full[at] for at in range(-len(full), 0))
    return tuple(table[at] for at in kept), kept.index(axis), listed


class Moves:
    """`fill` spells a template of the dialect, and `zero` a 0-d zero of a node's type."""

    def __init__(
        self,
        call: Resolved,
        dialect: Dialect,
        fill: Callable[..., Text],
        zero: Callable[[Node], Text],
    ) -> None:
        self._call, self._dialect, self._fill, self._zero = call, dialect, fill, zero

    def repeats_operands(self, node: Node) -> bool:
        """Whether its spelling may name an operand more than once."""
        op = structure(node)
        if isinstance(op, Gather | Scatter):
            return not self._call.is_inside(op)
        return isinstance(op, Shift) and not self._call.is_constant(op.by)

    def _reshaped(self, value: Value, shape: Sequence[int] | None = None) -> Text:
        shape = value.shape if shape is None else tuple(shape)
        return value.text if shape == value.written else self._fill("reshape", value.text, shape)

    def _spread(self, value: Value, full: Shape, shape: Shape | None = None) -> Text:
        """Broadcast to `full`, and then reshaped."""
        if math.prod(value.shape) != math.prod(full):
            value = Value.of(self._fill("broadcast_to", self._reshaped(value), full), full)
        return self._reshaped(value, full if shape is None else shape)

    def _line(self, size: int, axis: int) -> Text:
        return self._reshaped(Value.of(self._fill("arange", size), [size]), (size, *[1] * ~axis))

    def _flipped(self, text: Text, axis: int, when: bool) -> Text:
        return self._fill("flip", text, (axis,)) if when else text

    def _key(self, part: maps.Sliced, size: int) -> str:
        """The subscript for so many elements, in rising order."""
        first, last = sorted([part.start, part.start + part.step * (size - 1)])
        step = f":{abs(part.step)}" * (abs(part.step) > 1)
        span = f"{first or ''}:{last + 1}{step}" if size else ":0"
        return f"..., {span}{', :' * ~part.axis}"

    def _slice(self, text: Text, part: maps.Sliced, size: int) -> Text:
        taken = Text(f"{text.within(Binding.ATOM)}[{self._key(part, size)}]")
        return self._flipped(taken, part.axis, part.step < 0)

    def _pad(self, text: Text, rank: int, axis: int, before: int, after: int) -> Text:
        pairs = [(0, 0)] * rank
        pairs[axis] = before, after
        from_last = tuple(n for pair in pairs[axis:][::-1] for n in pair)
        return self._fill("pad", text, tuple(pairs), from_last) if before or after else text

    def spell(self, op: Structural, shape: Shape, args: Sequence[Value]) -> Text:
        index_map, fill = op.index_map(self._call.evaluate), self._fill
        match index_map:
            case maps.Counted() if isinstance(op, Uniform):
                return fill("uniform", shape, op.draw)
            case maps.Counted(strides):
                sizes = [size if stride else 1 for size, stride in zip(shape, strides)]
                count = math.prod(sizes)
                return self._spread(Value(fill("arange", count), tuple(sizes), (count,)), shape)
            case maps.Looked(axis) if isinstance(op, Gather):
                return self._gather(op, shape, args[0], args[1], axis, self._call.is_inside(op))
            case maps.Looked(axis) if isinstance(op, Shift):
                return self._shift(op, shape, args[0], args[1], axis)
            case maps.Sent(axis, how) if isinstance(op, Scatter):
                return self._scatter(op, args, axis, how)
            case maps.Scanned() as scan:
                return self._scan(scan, shape, args)
            case maps.Permuted() | maps.Regrouped() if self._call.reshapes(op.node()):
                return self._reshaped(args[0], shape)
        return self._of_whole(op, index_map, shape, args)

    def _of_whole(
        self, op: Structural, index_map: maps.IndexMap, shape: Shape, args: Sequence[Value]
    ) -> Text:
        fill, source = self._fill, args[0].shape
        text = self._reshaped(args[0])
        match index_map:
            case maps.Repeated():
                return fill("broadcast_to", text, shape)
            case maps.Reduced(how, over) if isinstance(op, Reduce):
                found = position_of(self._call, op.node())
                return fill(found[0], text, over[0]) if found else fill(how, text, over)
            case maps.Reduced(how, over):
                full = np.broadcast_shapes(source, shape)
                text, axes = self._spread(args[0], full), tuple(at + len(full) for at in over)
                return fill("reshape", fill(how, text, axes) if axes else text, shape)
            case maps.Permuted(order):
                taken = [axis for axis in order if axis is not None]
                rest = [at for at in range(len(source)) if at not in taken]
                return fill("reshape", fill("transpose", text, (*taken, *rest)), shape)
            case maps.Sliced(axis) as part:
                return self._slice(text, part, shape[axis])
            case maps.Embedded(part):
                text, size = self._flipped(text, part.axis, part.step < 0), source[part.axis]
                if abs(part.step) > 1:
                    return fill("embed", text, shape, self._key(part, size))
                before = min(part.start, part.start + part.step * max(size - 1, 0))
                after = shape[part.axis] - before - size
                return self._pad(text, len(shape), part.axis, before, after)
            case maps.Joined(slices) as joined:
                pieces = f"[{', '.join(self._reshaped(arg).code for arg in args)}]"
                if slices[0].step > 1:
                    return fill("reshape", fill("stack", pieces, joined.axis), shape)
                return fill("concatenate", pieces, joined.axis)
            case maps.Ranked(axis):
                return fill("argtopk", text, shape[axis], axis)
        raise NotImplementedError(f"`{op.name}` has no spelling for a peer")

    def _inside(self, index: Value, size: int) -> Text:
        at = self._reshaped(index)
        return operate("&", [operate(">=", [at, Text("0")]), operate("<", [at, Text(str(size))])])

    def _gather(
        self, op: Gather | Shift, shape: Shape, table: Value, index: Value, axis: int, valid: bool
    ) -> Text:
        fill, size = self._fill, table.shape[axis]
        if not valid:
            near = index._replace(text=fill("clip", index.text, 0, size - 1))
            found = self._gather(op, shape, table, near, axis, True)
            return fill("where", self._inside(index, size), found, self._zero(op.source))
        if rows := _rows(table.shape, index.shape, shape, axis):
            core, along, listed = rows
            count = math.prod(listed)
            ids = self._spread(index, listed, (count,))
            taken = fill("take", self._reshaped(table, core), ids, along)
            return self._reshaped(Value.of(taken, _with(core, along, count)), shape)
        texts = (self._reshaped(each, _padded(each.shape, len(shape))) for each in (table, index))
        return fill("take_along_axis", *texts, axis, _with(shape, axis, size), shape)

    def _shifted(self, text: Text, shape: Shape, axis: int, by: int) -> Text:
        lost = min(abs(by), shape[axis])
        before, after = (lost, 0) if by > 0 else (0, lost)
        kept = self._slice(text, maps.Sliced(axis, 1, after), shape[axis] - lost) if by else text
        return self._pad(kept, len(shape), axis, before, after)

    def _shift(self, op: Shift, shape: Shape, source: Value, by: Value, axis: int) -> Text:
        given = any(node.op in ("input", "uniform") for node in arrays([op.by]))
        if not given and (window := self._window(op, shape, source, axis)):
            return window
        places = operate("-", [self._line(shape[axis], axis), self._reshaped(by)])
        index = Value.of(places, _with(_padded(by.shape, -axis), axis, shape[axis]))
        return self._gather(op, shape, source, index, axis, False)

    def _window(self, op: Shift, shape: Shape, source: Value, axis: int) -> Text | None:
        """A few fixed distances along one axis are the taps of a window: each is a padded slice."""
        distances = np.array(self._call.value(op.by), ndmin=len(shape))
        varying = [at for at in range(-len(shape), 0) if np.any(np.diff(distances, axis=at))]
        own = _padded(source.shape, len(shape))
        text = self._reshaped(source, own)
        if not varying and distances.size:
            moved = self._shifted(text, own, axis, int(distances.flat[0]))
            return self._spread(Value.of(moved, own), shape)
        if len(varying) == 1 and shape[across := varying[0]] <= _MOST_TAPS:
            taps = []
            for at in range(shape[across]):
                part = (
                    text if own[across] == 1 else self._slice(text, maps.Sliced(across, 1, at), 1)
                )
                distance = int(np.take(distances, at, across).flat[0])
                taps.append(self._shifted(part, _with(own, across, 1), axis, distance).code)
            window = self._fill("concatenate", f"[{', '.join(taps)}]", across)
            return self._spread(Value.of(window, _with(own, across, len(taps))), shape)
        return None

    def _scatter(self, op: Scatter, args: Sequence[Value], axis: int, how: str) -> Text:
        base, index, updates = args
        if self._call.is_inside(op):
            return self._send(base, index, updates, axis, how)
        size = base.shape[axis]  # What falls outside goes to one more slot, which is cut off.
        at = self._fill("where", self._inside(index, size), self._reshaped(index), size)
        wider = self._pad(self._reshaped(base), len(base.shape), axis, 0, 1)
        base, index = Value.of(wider, _with(base.shape, axis, size + 1)), Value.of(at, index.shape)
        sent = self._send(base, index, updates, axis, how)
        return self._slice(sent, maps.Sliced(axis, 1, 0), size)

    def _send(self, base: Value, index: Value, updates: Value, axis: int, how: str) -> Text:
        fill, rest = self._fill, _with(base.shape, axis, 1)
        full = np.broadcast_shapes(rest, index.shape, updates.shape)
        if rows := _rows(base.shape, index.shape, full, axis):
            core, along, listed = rows
            ids = self._spread(index, listed, (count := math.prod(listed),))
            values = self._spread(updates, full, _with(core, along, count))
            texts = self._reshaped(base, core), ids, values, along, ":, " * along
            return self._reshaped(Value.of(fill(f"{how}_rows", *texts), core), base.shape)
        values = self._spread(updates, full)
        if _with(full, axis, 1) == rest and f"{how}_along" in self._dialect.templates:
            return fill(
                f"{how}_along", self._reshaped(base), self._spread(index, full), values, axis
            )
        places = [self._line(size, at).code for at, size in enumerate(rest, -len(rest))]
        places[axis] = self._spread(index, full).code
        return fill(f"{how}_at", self._reshaped(base), f"({', '.join(places)},)", values)

    def _scan(self, scan: maps.Scanned, shape: Shape, args: Sequence[Value]) -> Text:
        axis = scan.axis
        texts = [self._flipped(self._spread(arg, shape), axis, scan.reverse) for arg in args]
        if scan.how == "linear":
            loops = self._dialect.loops and math.prod(shape) >= _LEAST_STEP * shape[axis]
            found = self._fill("recur_steps" if loops else "recur_doubling", *texts, axis)
        else:
            found = self._fill(f"cum{scan.how}", texts[-1], axis + len(shape))
        return self._flipped(found, axis, scan.reverse)
