"""The functions of the language that are more than one pointwise primitive.

Each takes nodes, with Python's own rules for positions, keywords and defaults. The tracer uses them
too, so a traced NumPy call means what it means in an opdef.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from opgen.ir import build, dtypes, integers, meta
from opgen.ir.build import FormulaError
from opgen.ir.meta import ABSENT, FALSE, TRUE, const
from opgen.ir.node import Kind, Node
from opgen.ir.primitives import ALIASES, PRIMITIVES
from opgen.ir.structural import structure
from opgen.language import arithmetic, bits, indexing, limits
from opgen.language.values import Value, as_number, axes_value, flag

_POSITIONS = ("argmax", "argmin")


def _total(how: str, v: Node, axes: Node) -> Node:
    if how == "logsumexp":
        return build.logsumexp(v, axes)
    if how in ("any", "all"):
        return build.reduce("max" if how == "any" else "min", build.convert(v, Kind.BOOL), axes)
    if how in _POSITIONS:
        return indexing.position_of(how.removeprefix("arg"), v, axes)
    if how != "mean":
        return arithmetic.total(how, v, axes)
    total = build.reduce("sum", build.convert(v, Kind.REAL), axes)
    return build.apply("divide", total, meta.size(v.shape, axes))


def _is_pair(v: Node, axis: Value | None) -> bool:
    """Whether `max(v, axis)` can only have been meant as Python's `max(a, b)`."""
    if not isinstance(axis, Node) or axis is ABSENT:
        return False
    return v.host or not axis.host or axis.kind is Kind.REAL


def _reduction(how: str, keeps: bool) -> Callable[..., Node]:
    def function(v: Node, axis: Value | None = None, keepdims: Node | None = None) -> Node:
        if how in ("max", "min") and _is_pair(v, axis):
            hint = f"for two values, write {how}imum(a, b)"
            raise FormulaError(f"`{how}` reduces an array over axes", hint)
        if keepdims is None:
            keepdims = const(keeps and axis is not None and axis is not ABSENT)
        given = ABSENT if axis is None else axes_value(axis)
        axes = meta.host("filled_axes" if how in _POSITIONS else "axes", Kind.AXES, given, v.shape)
        total = _total(how, v, axes)
        return build.select(flag(keepdims, "keepdims"), total, build.squeeze(total, axes))

    return function


def _ndim(v: Node) -> Node:
    return meta.host("ndim", Kind.INT, v.shape)


def _size(v: Node, axis: Value = ABSENT) -> Node:
    return meta.size(v.shape, meta.axes(axes_value(axis), v.shape))


def _index(v: Node, axis: Value) -> Node:
    return build.index(v.shape, meta.axis(axes_value(axis), v.shape))


def _expand_dims(v: Node, axis: Value) -> Node:
    return build.rearrange(v, meta.host("expand_order", Kind.ORDER, axes_value(axis), v.shape))


def _split(v: Node, n: Value, axis: Value, interleaved: Node = FALSE) -> Value:
    if isinstance(n, tuple):
        if interleaved is not FALSE:
            raise FormulaError("only equal pieces can be interleaved")
        return indexing.split_at(v, n, axis)
    if n.op != "const" or n.kind is not Kind.INT or not 1 <= n.param <= limits.PIECES:
        raise FormulaError(f"the number of pieces must be an integer from 1 to {limits.PIECES}")
    along = meta.axis(axes_value(axis), v.shape)
    return tuple(build.split(v, n.param, along, flag(interleaved, "interleaved")))


def _concat(pieces: Value, axis: Value, interleaved: Node = FALSE) -> Node:
    if not isinstance(pieces, tuple) or not pieces:
        raise FormulaError("`concat` takes a list of arrays", "write concat([a, b], axis)")
    if len(pieces) > limits.PIECES:
        raise FormulaError(f"`concat` takes at most {limits.PIECES} arrays", "join them in groups")
    pieces = tuple(map(as_number, pieces))
    along = meta.axis(axes_value(axis), pieces[0].shape)
    return build.concat(along, flag(interleaved, "interleaved"), *pieces)


def dtype_kind(dtype: Node) -> Kind:
    while dtype.op in ("promote", "dtype_or", "select") and dtype.args:
        dtype = dtype.args[-1]
    if dtype.op == "const":
        return dtypes.KINDS[dtype.param]
    return Kind(dtype.param) if dtype.op == "dtype_of" else Kind.REAL


def _cast(v: Node, dtype: Node) -> Node:
    dtype = bits.dtype_argument("cast", dtype)
    if None in bits.possible_kinds(dtype):
        hint = "to round to it, write from_bits(to_bits(v, dtype), dtype)"
        raise FormulaError("`cast` takes a type of arrays, which this format is not", hint)
    stored = arithmetic.store_as(v, dtype_kind(dtype), dtype)
    return (
        stored
        if stored.host or stored.kind is not Kind.INT
        else integers.as_unsigned(stored, meta.is_uint64(dtype))
    )


def _clip(x: Node, min: Node = ABSENT, max: Node = ABSENT) -> Node:
    if x.kind is Kind.INT and max is ABSENT and min.kind is Kind.INT and meta.is_none(min) is FALSE:
        return arithmetic.apply("maximum", x, min)  # no int64 is above every uint64
    if min is ABSENT or max is ABSENT:  # keeps ints ints
        low, high = (-(2**63), 2**63 - 1) if x.kind is Kind.INT else (-math.inf, math.inf)
        min, max = const(low) if min is ABSENT else min, const(high) if max is ABSENT else max
    min = build.select(meta.is_none(min), const(-math.inf), min)
    max = build.select(meta.is_none(max), const(math.inf), max)
    return arithmetic.apply("clip", x, min, max)


def _broadcast_like(v: Node, like: Node) -> Node:
    return build.broadcast(v, meta.broadcast_shapes([v.shape, like.shape]))


def _sum_like(v: Node, like: Node) -> Node:
    return build.sum_to(build.convert(v, Kind.REAL), like.shape)


def _along_order(w: Node, x: Node, axis: Value) -> Node:
    return meta.host("along_order", Kind.ORDER, axes_value(axis), x.shape, w.shape)


def _lay_along(w: Node, x: Node, axis: Value) -> Node:
    return build.rearrange(w, _along_order(w, x, axis))


def _sum_along(v: Node, w: Node, x: Node, axis: Value) -> Node:
    if w.op == "rearrange" and w.args[1] is _along_order(w.args[0], x, axis):
        w = w.args[0]  # an input with `along`, whose name stands for it as laid
    order = _along_order(w, x, axis)
    total = _sum_like(v, build.rearrange(w, order))
    return build.rearrange(total, meta.host("inverse_order", Kind.ORDER, order, w.shape))


def _split_like(v: Node, pieces: Value, axis: Value, interleaved: Node = FALSE) -> Value:
    whole = _concat(pieces, axis, interleaved)
    joined = structure(whole)
    assert joined
    v = build.sum_to(v, whole.shape)
    return tuple(build.make(joined.transpose([v], at)) for at in range(len(joined.values())))


class Builtin(NamedTuple):
    call: Callable[..., Any]
    arity: int | None = None  # of a primitive, which takes no keywords


def _primitive(name: str) -> Builtin:
    return Builtin(partial(arithmetic.apply, name), len(PRIMITIVES[name].derivatives))


def _logical(name: str) -> Builtin:
    """NumPy's, which test any number for truth, where `&` works on the bits of an int."""

    def function(*args: Node) -> Node:
        return build.apply(name, *(build.convert(arg, Kind.BOOL) for arg in args))

    return Builtin(function, len(PRIMITIVES[name].derivatives))


_REDUCTIONS = ("sum", "mean", "max", "min", "logsumexp")
_LATE_REDUCTIONS = (*_POSITIONS, "any", "all")
_FIRST_AXIS = const(0)

# The first that a call finds, before any op.
FUNCTIONS = (
    {name: _primitive(name) for name, row in PRIMITIVES.items() if row.public}
    | {alias: _primitive(name) for alias, name in ALIASES.items() if alias.startswith("arc")}
    | {how: Builtin(_reduction(how, keeps=True)) for how in _REDUCTIONS}
    | {
        "clip": Builtin(_clip),
        "ndim": Builtin(_ndim),
        "size": Builtin(_size),
        "index": Builtin(_index),
        "expand_dims": Builtin(_expand_dims),
        "split": Builtin(_split),
        "concat": Builtin(_concat),
        "cast": Builtin(_cast),
        "stop_gradient": Builtin(build.stop_gradient, 1),
        "surrogate": Builtin(lambda value, like: build.surrogate(value, like)),
    }
)

# Found last, so that an op of the same name keeps its callers. New functions go here.
LATE_FUNCTIONS = (
    {"broadcast_like": Builtin(_broadcast_like), "sum_like": Builtin(_sum_like)}
    | {"lay_along": Builtin(_lay_along), "sum_along": Builtin(_sum_along)}
    | {"split_like": Builtin(_split_like)}
    | {name: Builtin(function) for name, function in indexing.FUNCTIONS.items()}
    | {how: Builtin(_reduction(how, keeps=True)) for how in _LATE_REDUCTIONS}
    | {"to_bits": Builtin(bits.to_bits), "from_bits": Builtin(bits.from_bits)}
    | {"bitwise_xor": _primitive("bitwise_xor")}
    | {alias: _primitive(name) for alias, name in ALIASES.items()}
    | {"power": _primitive("pow"), "pow": _primitive("pow"), "square": _primitive("square")}
)

# What `np.NAME` means.
NUMPY_FUNCTIONS = (
    FUNCTIONS
    | LATE_FUNCTIONS
    | {name: _primitive(name) for name, row in PRIMITIVES.items() if row.operator}
    | {how: Builtin(_reduction(how, keeps=False)) for how in (*_REDUCTIONS, *_LATE_REDUCTIONS)}
    | {
        "amax": Builtin(_reduction("max", keeps=False)),
        "amin": Builtin(_reduction("min", keeps=False)),
        "bitwise_and": _primitive("logical_and"),
        "bitwise_or": _primitive("logical_or"),
        "invert": _primitive("logical_not"),
        "true_divide": _primitive("divide"),
        "mod": _primitive("remainder"),
        "positive": Builtin(lambda v: v, 1),
        "reciprocal": Builtin(lambda v: build.formula("1 / v", v=v), 1),
        "split": Builtin(lambda v, n, axis=_FIRST_AXIS: _split(v, n, axis)),
        "concatenate": Builtin(lambda pieces, axis=_FIRST_AXIS: _concat(pieces, axis)),
        "concat": Builtin(lambda pieces, axis=_FIRST_AXIS: _concat(pieces, axis)),
    }
    | {name: _logical(name) for name in ("logical_and", "logical_or", "logical_not")}
)

CONSTANTS = {"pi": const(math.pi), "inf": const(math.inf), "nan": const(math.nan)} | {
    name: meta.dtype(name) for name in dtypes.NAMED
}
NUMPY_CONSTANTS = CONSTANTS | {"e": const(math.e), "True_": TRUE, "False_": FALSE}
