"""Constructors of host nodes: constants, attributes, shapes and dtypes."""

from __future__ import annotations

from collections.abc import Iterable

from opgen.ir.dtypes import FLOAT8
from opgen.ir.node import SCALAR, WEAK, Kind, Node, intern

ABSENT = intern("absent", (), None, Kind.REAL)  # None, for an optional input or attribute
ZERO = intern("zero", (), None, Kind.REAL)  # a missing cotangent: unlike 0.0, it swallows inf


def const(value: bool | int | float) -> Node:
    if isinstance(value, bool):
        return intern("const", (), value, Kind.BOOL)
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return intern("const", (), int(value), Kind.INT)
    return intern("const", (), float(value), Kind.REAL)


TRUE, FALSE = const(True), const(False)


def is_literal_zero(node: Node) -> bool:
    return node is ZERO or (node.op == "const" and node.param == 0)


def literal(value: object, kind: Kind) -> Node:
    """A constant that is no number: text, axes, a dtype's name."""
    return intern("const", (), value, kind)


def attribute(name: str, kind: Kind, optional: bool = False) -> Node:
    """A host value that each call supplies."""
    return intern("attr", (), (name, optional), kind)


def host(op: str, kind: Kind, *args: Node, param: object = None) -> Node:
    """An application of one of `evaluate`'s functions."""
    return intern(op, args, param, kind)


def host_select(condition: Node, then: Node, otherwise: Node) -> Node:
    """Chooses between host values of one kind; either may be ABSENT."""
    if condition.op == "const":
        return then if condition.param else otherwise
    if then is otherwise:
        return then
    if (then, otherwise) == (TRUE, FALSE):
        return condition
    kind = otherwise.kind if then is ABSENT else then.kind
    return intern("select", (condition, then, otherwise), None, kind)


def is_none(node: Node) -> Node:
    while node.op in ("rearrange", "stop_gradient", "typed", "to_real", "to_int", "to_bool"):
        node = node.args[0]
    if node.op == "select":
        condition, then, otherwise = node.args
        return host_select(condition, is_none(then), is_none(otherwise))
    if node.op in ("input", "attr") and node.param[1]:
        return host("is_none", Kind.BOOL, node)
    return const(node is ABSENT)


def _atoms(node: Node, op: str) -> tuple[Node, ...]:
    return node.args if node.op == op else (node,)


def _merge(op: str, kind: Kind, atoms: Iterable[Node]) -> Node:
    """A canonical node for an operation that ignores order and repetition."""
    ordered = sorted(atoms, key=lambda atom: atom.digest)
    return ordered[0] if len(ordered) == 1 else intern(op, ordered, None, kind)


def _implied(atom: Node, others: set[Node], depth: int = 8) -> bool:
    """Whether a shape is sure to broadcast to the shape that `others` make together."""
    if atom in others:
        return True
    if atom.op in ("reduced", "kept", "laid"):
        parts = atom.args[:1]
    elif atom.op == "select":
        parts = atom.args[1:]
    elif atom.op == "broadcast_shapes":
        parts = atom.args
    else:
        return False
    return depth > 0 and all(_implied(part, others, depth - 1) for part in parts)


def _broadcast_by(atom: Node) -> list[Node]:
    """The shapes that the shape of a lookup has broadcast together already."""
    shapes = {"gathered": atom.args[2:], "shifted": atom.args[::2]}.get(atom.op, ())
    return [part for shape in shapes for part in _atoms(shape, "broadcast_shapes")]


def within(shape: Node, target: Node) -> bool:
    atoms = _atoms(target, "broadcast_shapes")
    return _implied(shape, {*atoms, *(part for atom in atoms for part in _broadcast_by(atom))})


def broadcast_shapes(shapes: Iterable[Node]) -> Node:
    """Canonical, so that shapes that must be equal are usually the same node."""
    distinct = set(shapes) - {SCALAR}
    if len(distinct) <= 1:
        return next(iter(distinct), SCALAR)
    atoms = {atom for shape in distinct for atom in _atoms(shape, "broadcast_shapes")}
    atoms -= {part for atom in atoms for part in _broadcast_by(atom)}
    needed = []
    for atom in list(atoms):
        atoms.remove(atom)  # A copy for each would make a sum of many slices take cubic time.
        if atom.op == "shape_of" or not _implied(atom, atoms):
            needed.append(atom)
        atoms.add(atom)
    return _merge("broadcast_shapes", Kind.SHAPE, needed)


def may_be_float8(dtype: Node, depth: int = 4) -> bool:
    if dtype.op in ("select", "dtype_or"):
        return not depth or any(may_be_float8(each, depth - 1) for each in dtype.args[-2:])
    return dtype.param in FLOAT8 if dtype.op == "const" else dtype.op != "promote"


def promote(dtypes: Iterable[Node]) -> Node:
    """The type of what is computed from these. Even that of one differs from it, for a float8."""
    atoms = {atom for dtype in set(dtypes) for atom in _atoms(dtype, "promote")}
    if len(atoms) == 1 and all(map(may_be_float8, atoms)):
        return intern("promote", [*atoms], None, Kind.DTYPE)
    return _merge("promote", Kind.DTYPE, atoms)


def dtype_or(first: Node, second: Node) -> Node:
    """`first`, unless that is the weak type of a Python scalar."""
    if first is WEAK:
        return second
    is_weak_too = second in (first, WEAK) or _atoms(second, "promote") == (first,)
    if is_weak_too or first.op == "const":
        return first
    return host("dtype_or", Kind.DTYPE, first, second)


def dtype(name: str) -> Node:
    return literal(name, Kind.DTYPE)


def is_dtype(node: Node, name: str) -> Node:
    """Whether an int's dtype is the named one in a call."""
    if node.op == "dtype_or":
        return is_dtype(node.args[node.args[0] is WEAK], name)
    if node.op == "select":
        return host_select(node.args[0], *(is_dtype(branch, name) for branch in node.args[1:]))
    if node.op == "const" or node is WEAK:
        return const(node.param == name)
    return host("is_choice", Kind.BOOL, node, param=name)


def is_uint64(node: Node) -> Node:
    return is_dtype(node, "uint64")


def plain_dtype(kind: Kind, args: Iterable[Node]) -> Node:
    """That of a result of this kind, computed from `args`."""
    if kind is Kind.REAL:
        return promote(arg.dtype for arg in args if arg.kind is Kind.REAL)
    return dtype("int64" if kind is Kind.INT else "bool")


def axes(value: Node, shape: Node) -> Node:
    """An axis argument as the user gave it (ABSENT: all axes), checked against a shape."""
    return host("axes", Kind.AXES, value, shape)


def axis(value: Node, shape: Node) -> Node:
    return host("axis", Kind.AXES, value, shape)


def move_order(source: int, destination: int, shape: Node) -> Node:
    return host("move_order", Kind.ORDER, const(source), const(destination), shape)


def size(shape: Node, along: Node) -> Node:
    return host("size", Kind.INT, shape, along)
