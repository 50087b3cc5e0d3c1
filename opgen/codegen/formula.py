"""Nodes back in the opdef language: for comments, and for a gradient that can be pasted back."""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterable, Mapping, Sequence

from opgen.caching import cached_property
from opgen.codegen import positions
from opgen.codegen.plain import Plain
from opgen.codegen.printer import Binding, Printer, Text, call, conditional, number, operate
from opgen.ir import build, dtypes, formats, meta
from opgen.ir.comparisons import is_widened
from opgen.ir.indexing import Embed, Gather, Regroup, Scatter, Shift, Slice, TopK
from opgen.ir.node import SCALAR, Kind, Node, arrays, walk
from opgen.ir.primitives import PRIMITIVES
from opgen.ir.rewrite import Stripper
from opgen.ir.scans import Sequential
from opgen.ir.structural import (
    Broadcast,
    Concat,
    Piece,
    Rearrange,
    Reduce,
    Structural,
    SumTo,
    Uniform,
    structure,
)
from opgen.language.functions import CONSTANTS, FUNCTIONS, LATE_FUNCTIONS
from opgen.language.operation import Operation
from opgen.plan.naming import Namer, reduced_axes

_CHECKED = ("axes", "axis", "indexed_axis", "filled_axes", "axis_number", "cut")
_TRANSPARENT = ("to_real", "to_int", "threshold", "dtype_or", *_CHECKED)
_COMMENT_WIDTH = 144
_REARRANGEMENTS = {  # each order, and its inverse
    "along_order": ("laid along {}", "with all but {} dropped"),
    "expand_order": ("with {} added", "with {} dropped"),
    "squeeze_order": ("with {} dropped", "with {} added"),
}
_REGROUPINGS = {  # by how the axis was given, and whether two axes become one
    ("axis", False): "with {} as two",
    ("axis", True): "with {} whole again",
    ("next_axis", True): "with {} and the next as one",
    ("next_axis", False): "with {} and the next apart again",
}
_POWERS = {"square": 2, "cube": 3}
_RENAMED = {"indexed_ndim": "ndim", "axes_range": "range"}


def _by_shape(nodes: Sequence[Node]) -> dict[Node, Node]:
    """The first array of each shape."""
    return {node.shape: node for node in reversed(nodes) if not node.host and node.op != "call"}


def _spelt_by_parts(shape: Node) -> Sequence[Node]:
    """The shapes that broadcast to this one, or the choice between two."""
    if shape.op == "scattered":
        return shape.args[:1]
    return shape.args if shape.op in ("broadcast_shapes", "select") else ()


class FormulaPrinter(Printer):
    """A shape is written as an array that has it, chosen from `known`, or else by `alike`.

    A draw names its shape unless that is `draw_shape`.
    """

    def __init__(
        self,
        names: Mapping[Node, str],
        namer: Namer,
        known: Iterable[Node],
        draw_shape: Node | None = None,
        alike: Mapping[Node, Node] | None = None,
    ) -> None:
        super().__init__(names, namer)
        self._draw_shape, self._known = draw_shape, list(known)
        self._like = {**(alike or {}), **_by_shape(self._known)}

    def _stand_in(self, node: Node) -> Node:
        """What is written for an operand: an axis as it was given, and an array for a shape."""
        while node.op in _CHECKED and node not in self.bound:
            node = node.args[0]
        return self._example(node) if node.kind is Kind.SHAPE else node

    def _example(self, shape: Node) -> Node:
        like = self._like.get(shape)
        # An array that is made from the shape cannot say what that is, unless it has a name.
        if like and (like in self.names or not (shape in like.args and _spelt_by_parts(shape))):
            return like
        if shape.op == "shape_of":
            return shape.args[0]
        return meta.const(0) if shape is SCALAR else shape

    def _draw_arguments(self, draw: Uniform) -> tuple[list[Node], list[Node]]:
        """Its axes, if any, and the arrays that broadcast to its shape, unless that is the op's."""
        shape, *axes = draw.extent.args if draw.extent.op == "kept" else [draw.extent]
        if self._draw_shape in (None, shape):
            return axes, []
        parts = shape.args if shape.op == "broadcast_shapes" else [shape]
        return axes, [self._least_drawn.get(part, part) for part in parts]

    @cached_property
    def _least_drawn(self) -> dict[Node, Node]:
        """For each shape, the array that needs the earliest draws: printing it skips no number."""
        last: dict[Node, int] = {}
        for node in arrays(self._known):
            own = node.param if node.op == "uniform" else -1
            last[node] = max([own, *(last.get(arg, -1) for arg in node.args)])
        return _by_shape(sorted(self._known, key=lambda node: last.get(node, -1)))

    def operands(self, node: Node) -> Sequence[Node]:
        args: Sequence[Node] = node.args
        if node.op in _TRANSPARENT or is_widened(node):
            args = args[:1]
        elif build.is_for_uint64(node):  # the formula gets the other branch again when it is read
            args = args[2:]
        elif node.op == "slot" or node.kind is Kind.SHAPE:
            args = _spelt_by_parts(node)
        elif found := positions.spelling(node):
            return [self._stand_in(arg) for arg in found.operands]
        match structure(node):
            case Rearrange(source, order):
                made = order.args[0] if order.op == "inverse_order" else order
                args = (source, *made.args[: 3 if made.op == "along_order" else 1])
            case Piece(source, axis, interleaved) as piece if _is_equal_split(piece):
                args = (source, axis, interleaved)
            case Uniform() as draw:
                axes, likes = self._draw_arguments(draw)
                args = [*axes, *likes]
        return [self._stand_in(arg) for arg in args]

    def spell(self, node: Node, operands: Sequence[Text]) -> Text:
        op = node.op
        if op in _TRANSPARENT or is_widened(node) or build.is_for_uint64(node):
            return operands[0]
        if found := positions.spelling(node):
            return found.spell(*operands)
        if op == "subtract" and node.args[0] is positions.FIRST:
            return operate("-", operands[1:])
        if op in _POWERS:
            return operate("**", [operands[0], number(_POWERS[op])])
        if op == "sigmoid_slope":
            sides = call("sigmoid", operands[0]), call("sigmoid", operate("-", operands))
            return operate("*", sides)
        if op in PRIMITIVES:
            symbol = PRIMITIVES[op].operator
            return operate(symbol, operands) if symbol else call(op, *operands)
        if structural := structure(node):
            return self._structural(structural, operands)
        match op:
            case "const" if node.kind is Kind.DTYPE:
                # An opdef may have a value of its own with the name of a later format.
                is_late = node.param in formats.NAMES and node.param not in dtypes.FLOATS
                return Text(f'"{node.param}"' if is_late else node.param)
            case "const":
                return (
                    number(node.param)
                    if node.kind is Kind.REAL
                    else Text(ascii(node.param), Binding.PREFIX)
                )
            case "zero" | "absent":
                return Text("0" if op == "zero" else "None")
            case "input" | "attr":
                return Text(node.param[0])
            case "select" if node.args[1:] == (meta.FALSE, meta.TRUE):
                return Text(f"not {operands[0].within(Binding.SUM)}", Binding.CONDITIONAL)
            case "select":
                return conditional(*operands)
            case "to_bool":
                return operands[0] if node.host else operate("!=", [operands[0], number(0.0)])
            case "is_none":
                return operate("is", [operands[0], Text("None")])
            case "is_choice":
                return operate("==", [operands[0], Text(ascii(node.param))])
            case "dtype_of":
                return Text(f"{operands[0].within(Binding.ATOM)}.dtype")
            case "promote" if len(operands) == 1:
                return operands[0]
            case "promote":
                return Text(
                    "(" + " + ".join(o.code.removesuffix(".dtype") for o in operands) + ").dtype"
                )
            case "axes_tuple":
                return Text(f"({', '.join(o.code for o in operands)}{',' * (len(operands) == 1)})")
            case "lookup":
                return Text(f"{list(node.param)}[{operands[0].code}]")
            case "saturate":
                return call("cast", *operands)
            case "broadcast_shapes" | "scattered":
                return _nested("broadcast_like", operands)
        return call(_RENAMED.get(op, op), *operands)

    def _structural(self, op: Structural, operands: Sequence[Text]) -> Text:
        """An op that the language calls by its own name, on its own operands, has no case here."""
        match op:
            case Reduce(how=how):
                keeps = ["keepdims=True"] if operands[1].code == "None" else []
                return call(how, *operands, *keeps)
            case Broadcast():
                return call("broadcast_like", *operands)
            case SumTo():
                return call("sum_like", *operands)
            case Uniform():
                count = len(self._draw_arguments(op)[0])
                axes, likes = operands[:count], operands[count:]
                like = [f"like={_nested('broadcast_like', likes).code}"] if likes else []
                return call("uniform", *(f"axes={each.code}" for each in axes), *like)
            case Concat():
                axis, interleaved, *pieces = operands
                return call("concat", _listed(pieces), axis, *_flag(interleaved))
            case Piece():
                whole, axis, interleaved, *pieces = operands
                if _is_equal_split(op):
                    parts = call("split", whole, str(len(op.shapes)), axis, *_flag(interleaved))
                else:
                    parts = call("split_like", whole, _listed(pieces), axis, *_flag(interleaved))
                return Text(f"{parts.code}[{op.position}]")
            case Rearrange():
                return _rearranged(op, operands)
        return call(op.name, *operands)


def _is_equal_split(piece: Piece) -> bool:
    return piece.shapes[0].op == "piece_shape"


def _nested(function: str, operands: Sequence[Text]) -> Text:
    result = operands[0]
    for operand in operands[1:]:
        result = call(function, result, operand)
    return result


def _listed(items: Sequence[Text]) -> str:
    return f"[{', '.join(each.code for each in items)}]"


def _flag(interleaved: Text) -> list[str]:
    return [] if interleaved.code == "False" else [f"interleaved={interleaved.code}"]


def _may_be_none(axes: Node, text: Text) -> bool:
    return text.code.isidentifier() and meta.is_none(positions.given_axis(axes)) is not meta.FALSE


def _rearranged(op: Rearrange, operands: Sequence[Text]) -> Text:
    order = op.order
    inverse = order.op == "inverse_order"
    made = (order.args[0] if inverse else order).op
    value, axis, *likes = operands
    if made == "along_order":
        return (
            call("sum_along", value, likes[1], likes[0], axis)
            if inverse
            else call("lay_along", value, likes[0], axis)
        )
    if (made == "expand_order") == inverse:
        return call("max" if op.kind() is Kind.BOOL else "sum", value, axis, "keepdims=False")
    if axis.code == "None":
        return value
    expanded = call("expand_dims", value, axis)
    if made == "squeeze_order" and _may_be_none(order.args[0].args[0], axis):
        return conditional(operate("is", [axis, Text("None")]), value, expanded)
    return expanded


def gradient_formula(operation: Operation) -> str:
    """What the op's `backward` is, or would be if it were written out."""
    definition = operation.definition
    if not operation.differentiable:
        return "none\n"
    if definition.backward is not None:
        return f"{definition.backward.value}".rstrip() + "\n"
    found, readable = operation.open_gradients()
    strip = Stripper()
    readable = {name: strip(node) for name, node in readable.items()}
    known = [*readable.values(), *arrays(readable.values())]
    plain, found = Plain({node: node for node in known}), {n: strip(d) for n, d in found.items()}
    roots = {f"d{name}": _as_written(plain(node), readable[name]) for name, node in found.items()}
    namer = Namer([*keyword.kwlist, *readable, *roots, *FUNCTIONS, *CONSTANTS])
    known += arrays(roots.values())
    earlier = {shape: plain(node) for shape, node in _by_shape(arrays(found.values())).items()}
    printer = FormulaPrinter({}, namer, known, strip(operation.draw_shape), earlier)
    printer.bound = {node: name for name, node in reversed(readable.items()) if node.op != "const"}
    printer.names = dict(printer.bound)
    lines = _redraws(printer, list(roots.values()))
    for name, node in roots.items():
        # A sum at the top would be taken apart into terms, and each summed to the input's shape.
        apart = node.op in ("add", "subtract", "negative") and len(_term_shapes(node)) > 1
        if node not in printer.bound:
            written = printer.statements([node], {} if apart else {node: name})
            lines += [f"{each.name} = {each.code}" for each in written]
        if printer.bound[node] != name:
            lines.append(f"{name} = {printer.bound[node]}")

    def unhidden(called: re.Match[str]) -> str:
        """A late function is found after an op of its name, but never under `np.`."""
        name = called[0]
        is_hidden = name in LATE_FUNCTIONS and name not in FUNCTIONS and name in operation.callees
        return f"np.{name}" if is_hidden else name

    return re.sub(r"(?<![\w.])\w+(?=\()", unhidden, "\n".join(lines)) + "\n"


def _term_shapes(node: Node) -> set[Node]:
    parts = walk(
        [node], lambda each: each.args if each.op in ("add", "subtract", "negative") else ()
    )
    return {part.shape for part in parts}


def _as_written(gradient: Node, laid: Node) -> Node:
    """Without the last sum and change of layout, which a `backward` leaves to opgen."""
    if gradient.op == "broadcast" and gradient.shape.op == "shape_of":
        return _as_written(gradient.args[0], laid)
    if gradient.op == "select" and any(branch.host for branch in gradient.args[1:]):
        condition, *branches = gradient.args
        return build.select(condition, *(_as_written(branch, laid) for branch in branches))
    if laid.op == "rearrange" and not gradient.host:
        own = gradient.op == "rearrange" and gradient.args[1].args[0] is laid.args[1]
        gradient = gradient.args[0] if own else build.rearrange(gradient, laid.args[1])
    return (
        gradient.args[0] if gradient.op == "sum_to" and gradient.shape is laid.shape else gradient
    )


def _redraws(printer: FormulaPrinter, roots: Sequence[Node]) -> list[str]:
    """Draws are numbered in the order of the text, so unnamed ones come first, and in order."""
    needed = walk(roots, lambda node: () if node in printer.bound else printer.operands(node))
    draws = {
        node.param: node for node in needed if node.op == "uniform" and node not in printer.bound
    }
    lines = []
    for position in range(max(draws, default=-1) + 1):
        if position in draws:
            written = printer.statements([draws[position]], {})
            lines += [f"{each.name} = {each.code}" for each in written]
        else:
            lines.append(f"{printer.namer('skipped')} = uniform()")
    return lines


def host_comments(
    bound: Mapping[Node, str], names: Mapping[Node, str], nodes: Sequence[Node]
) -> list[str]:
    """How the host computes each number in `bound` that is no plain attribute."""
    printer = FormulaPrinter(names, Namer(), [node for node in nodes if node in names])
    wanted = [node for node in bound if node.host and node.kind.numeric and node.op != "attr"]
    texts = {n: Text(name) for n, name in names.items() if not n.host or n.op == "select"}

    def spelt(node: Node) -> Text:
        text = printer.spell(node, [texts[each] for each in printer.operands(node)])
        return text if len(text.code) <= _COMMENT_WIDTH else Text("...")

    # One walk for all the comments, which may share long chains of conditions.
    parts = (part for node in wanted for part in printer.operands(node))
    for node in walk(parts, lambda node: () if node in texts else printer.operands(node)):
        texts[node] = texts.get(node) or spelt(node)
    lines = []
    for node in wanted:
        code = spelt(node).code + ", rounded to the grid of the draws" * (node.op == "threshold")
        if code != bound[node]:
            lines.append(f"{bound[node]} = {code}")
    return lines


class AxisComments:
    """Says in a few words along what a structural op works. `known` may stand for shapes."""

    def __init__(self, names: Mapping[Node, str], known: Sequence[Node]) -> None:
        self._names = names
        self._like = _by_shape([node for node in known if node in names])

    def _example(self, shape: Node) -> Node | None:
        while shape not in self._like and shape.op == "laid":
            shape = shape.args[1]
        return self._like.get(shape)

    def _axis(self, axis: Node) -> str:
        while axis not in self._names and axis.op in _TRANSPARENT:
            axis = axis.args[0]
        if axis in self._names:
            return self._names[axis]
        if (at := positions.position(axis)) is not None:
            return f"axis {at}"
        if axis.op == "axes_range" and axis.args[1].op == "ndim" and axis.args[0].op == "const":
            return f"the axes from {axis.args[0].param} on"
        if axis.op == "axes_tuple" and all(each.op == "const" for each in axis.args):
            return f"axes {', '.join(str(each.param) for each in axis.args)}".rstrip()
        return "all axes" if axis.op == "absent" else ""

    def __call__(self, node: Node) -> str:
        words, axis = "along {}", reduced_axes(node)
        match structure(node):
            case SumTo(target=target) if axis is None:
                like = self._example(target)
                return f"to the shape of {self._names[like]}" if like else "over broadcast axes"
            case Piece(axis=axis, shapes=shapes, position=position):
                words = f"part {position + 1} of {len(shapes)} along {{}}"
            case Regroup(axis=axis) as op if axis.op in ("axis", "next_axis"):
                merges = (axis.op == "next_axis") != (op.target is axis.args[1])
                words, axis = _REGROUPINGS[axis.op, merges], axis.args[0]
            case Shift(axis=axis) | Gather(axis=axis) | Slice(axis=axis) | Concat(axis=axis):
                pass
            case Embed(axis=axis):
                words = "into zeros, along {}"
            case Scatter(axis=axis, how=how):
                words = "adds along {}" if how == "add" else "puts along {}"
            case TopK(axis=axis):
                words = "the largest along {}"
            case Sequential(axis=axis, backwards=backwards):
                words = "backwards along {}" if backwards is meta.TRUE else words
            case Rearrange(order=order):
                inverse = order.op == "inverse_order"
                made = order.args[0] if inverse else order
                if made.op == "move_order":
                    ends = [each.param for each in made.args[:2]][:: -1 if inverse else 1]
                    return "axis {} becomes axis {}".format(*ends)
                if made.op == "squeeze_order" and self._axis(made.args[0]) == "all axes":
                    return "from a scalar" if inverse else "to a scalar"
                if made.op in _REARRANGEMENTS:
                    words, axis = _REARRANGEMENTS[made.op][inverse], made.args[0]
        name = self._axis(axis) if axis else ""
        return name and words.format(name)
