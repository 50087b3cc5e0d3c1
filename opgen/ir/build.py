"""Constructors of array nodes. They convert kinds, fold constants and simplify as they go."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Protocol

from opgen.ir import dtypes, meta, patterns, simplify
from opgen.ir.evaluate import compute
from opgen.ir.indexing import Embed, Gather, Regroup, Scatter, Shift, Slice, TopK
from opgen.ir.meta import ABSENT, FALSE, TRUE, ZERO, const
from opgen.ir.node import SCALAR, WEAK, Kind, Node, intern
from opgen.ir.primitives import PRIMITIVES, Typing
from opgen.ir.scans import CumMax, Recur
from opgen.ir.structural import (
    Broadcast,
    Concat,
    Index,
    Piece,
    Rearrange,
    Reduce,
    Structural,
    SumTo,
    Uniform,
)

CONVERSIONS = {Kind.BOOL: "to_bool", Kind.INT: "to_int", Kind.REAL: "to_real"}
_BITWISE = {"logical_and": "bitwise_and", "logical_or": "bitwise_or", "logical_not": "invert"}
_ON_BITS = dict.fromkeys(("left_shift", "right_shift"), "`<<` and `>>` take")
_ON_BITS["bitwise_xor"] = "`bitwise_xor` takes"
# How a value compared with a draw on its left is rounded to the grid of the draws.
_ROUNDING = {"greater_equal": "up", "less": "up", "greater": "down", "less_equal": "down"}
_MIRRORED = {"up": "down", "down": "up", "exact": "exact"}


class FormulaError(TypeError):
    """An operation does not apply to these kinds of value."""


class Rule(Protocol):
    """A written backward. Its repr identifies it."""

    def pullback(
        self,
        arguments: Sequence[Node],
        results: Sequence[Node],
        cotangents: Sequence[Node | None],
        live: Node,
    ) -> list[Node | None]:
        """A gradient per argument. Where the bool `live` is false, the cotangents are masked."""


def _array(
    op: str, args: Sequence[Node], param: object, kind: Kind, shape: Node, dtype: Node
) -> Node:
    return intern(op, args, param, kind, lambda _: (shape, dtype))


def array_input(name: str, kind: Kind, optional: bool = False) -> Node:
    """An array that each call supplies."""

    def describe(node: Node) -> tuple[Node, Node]:
        shape = meta.host("shape_of", Kind.SHAPE, node)
        return shape, meta.host("dtype_of", Kind.DTYPE, node, param=kind)

    return intern("input", (), (name, optional), kind, describe)


def slot(name: str, kind: Kind, shape: Node, dtype: Node) -> Node:
    """A stand-in for an array of known shape, to be substituted before the graph runs."""
    return _array("slot", (shape, dtype), name, kind, shape, dtype)


def _pointwise(op: str, args: Sequence[Node], kind: Kind, param: object = None) -> Node:
    if all(arg.host for arg in args):
        node = intern(op, args, param, kind)
        if all(arg.op in ("const", "zero") for arg in args):
            return const(compute(node, [arg.param if arg.op == "const" else 0.0 for arg in args]))
        return node

    def describe(_: Node) -> tuple[Node, Node]:
        shape = meta.broadcast_shapes(arg.shape for arg in args if not arg.host)
        return shape, meta.plain_dtype(kind, args)

    return intern(op, args, param, kind, describe)


def _require_numbers(args: Sequence[Node]) -> None:
    for arg in args:
        if not arg.kind.numeric:
            what = {Kind.TEXT: "an enum choice", Kind.AXES: "an axis", Kind.DTYPE: "a dtype"}
            raise FormulaError(f"{what.get(arg.kind, 'this value')} is not a number")


def convert(node: Node, kind: Kind) -> Node:
    """The value as another kind. A real becomes an int by saturating to int64."""
    plain = convert_signed(node, kind)
    unsigned = meta.is_uint64(node.dtype) if (node.kind, kind) == (Kind.INT, Kind.REAL) else FALSE
    if unsigned is FALSE:
        return plain
    # Halved, a uint64 fits an int64. Keeping its lowest bit makes it round as the whole would.
    half = formula("(n // 2) & top | n & 1", n=node, top=const(2**63 - 1))
    exact = formula("where(n < 0, 2.0 * half, plain)", n=node, half=half, plain=plain)
    return select(unsigned, exact, plain)


def is_for_uint64(node: Node) -> bool:
    """Whether it is a `select` whose second branch serves every call without a uint64."""
    if node.op != "select":
        return False
    condition = node.args[0]
    while condition.op in ("logical_and", "logical_or"):
        condition = condition.args[0]
    return condition.op == "is_choice" and condition.args[0].kind is Kind.DTYPE


def convert_signed(node: Node, kind: Kind) -> Node:
    """As `convert`, with every int taken for an int64."""
    if node.kind is kind or node is ABSENT:
        return node
    _require_numbers([node])
    if node.kind is Kind.REAL and kind is Kind.INT:
        return saturate(node, meta.dtype("int64"))
    inner = node.args[0] if node.op == "typed" else node
    if inner.op in ("to_int", "to_real") and inner.args[0].kind is Kind.BOOL:
        return convert(inner.args[0], kind)
    return _pointwise(CONVERSIONS[kind], (node,), kind)


def saturate(node: Node, dtype: Node) -> Node:
    return _pointwise("saturate", (node, dtype), Kind.INT)


def to_bits(node: Node, dtype: Node) -> Node:
    return _pointwise("to_bits", (convert(node, Kind.REAL), dtype), Kind.INT)


def from_bits(node: Node, dtype: Node) -> Node:
    return _pointwise("from_bits", (convert(node, Kind.INT), dtype), Kind.REAL)


def lookup(at: Node, entries: tuple[float, ...]) -> Node:
    """An entry of a constant table, which has only floats or only ints."""
    kind = Kind.REAL if isinstance(entries[0], float) else Kind.INT
    return _pointwise("lookup", (convert(at, Kind.INT),), kind, entries)


def needs_no_rounding(node: Node, dtype: Node = WEAK) -> bool:
    """Whether it is a real literal that every inferred float type holds, and `dtype` too."""
    if node.op == "const" and node.kind is Kind.REAL:
        fits = not meta.may_be_float8(dtype) or dtypes.held_by_float8(node.param)
        return fits and dtypes.held_by_all(node.param)
    return node is ZERO or node is ABSENT


def cast(node: Node, dtype: Node) -> Node:
    """Rounds a real, or wraps an int, to a storage type of its own kind."""
    is_held = node.op == "input" and dtype in (node.dtype, meta.promote([node.dtype]))
    if dtype is WEAK or is_held or needs_no_rounding(node, dtype):
        return node
    return _pointwise("cast", (node, dtype), node.kind)


def store_as(node: Node, kind: Kind, dtype: Node) -> Node:
    """The value that storing `node` in `dtype`, a type of `kind`, would leave."""
    _require_numbers([node])
    if kind is Kind.INT and node.kind is Kind.REAL:
        return saturate(node, dtype)
    if Kind.BOOL in (kind, node.kind):
        return convert(node, kind)
    return cast(convert(node, kind), dtype)


def typed(node: Node, dtype: Node) -> Node:
    """The same values, unrounded, to be stored as `dtype` should they become an output."""
    if node.dtype is dtype or node is ABSENT:
        return node
    return _array("typed", (node, dtype), None, node.kind, node.shape, dtype)


def is_zero(node: Node) -> bool:
    return node is ZERO or (node.op == "broadcast" and node.args[0] is ZERO)


def _fold_zero(op: str, args: tuple[Node, ...]) -> Node | None:
    """Lets a missing cotangent vanish from a written backward, even beside an inf."""
    first, last = is_zero(args[0]), is_zero(args[-1])
    if op == "multiply" or (first and op in ("divide", "negative")):
        result = ZERO
    elif op == "add" or (last and op == "subtract"):
        result = args[0] if last else args[1]
    elif op == "subtract":
        result = apply("negative", args[1])
    else:
        return None
    return broadcast(result, meta.broadcast_shapes(arg.shape for arg in args))


def is_draw(node: Node) -> bool:
    """Whether it is a draw, or a choice between draws and the constants 0 and 1."""
    pending, seen, draws = [node], set[Node](), False
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if node.op in ("rearrange", "broadcast", "typed"):
            pending.append(node.args[0])
        elif node.op in ("select", "where"):
            pending += node.args[1:]
        elif node.op == "uniform":
            draws = True
        elif node.op != "const" or node.param not in (0, 1):
            return False
    return draws


def _snap_to_grid(op: str, args: tuple[Node, ...]) -> tuple[Node, ...]:
    """Makes the comparison of a draw with a host value exact in any compute type."""

    def snapped(value: Node, other: Node, rounding: str) -> Node:
        if value.host and value.op != "threshold" and is_draw(other):
            return _pointwise("threshold", (value,), Kind.REAL, rounding)
        return value

    left, right = args
    rounding = _ROUNDING.get(op, "exact")
    return snapped(left, right, _MIRRORED[rounding]), snapped(right, left, rounding)


def _coerce(op: str, args: tuple[Node, ...]) -> tuple[str, tuple[Node, ...], Kind]:
    """The primitive to use, its arguments in the kinds that it takes, and the result's kind."""
    typing = PRIMITIVES[op].typing
    widest = max(arg.kind for arg in args)
    if op == "where":
        kind = max(args[1].kind, args[2].kind)
        return op, (convert(args[0], Kind.BOOL), *(convert(arg, kind) for arg in args[1:])), kind
    if typing is Typing.AS_GIVEN:
        if widest is Kind.REAL:
            names = _ON_BITS.get(op, "`&`, `|` and `~` take")
            raise FormulaError(f"{names} bools or ints, not floats")
        if op == "bitwise_xor" and widest is Kind.BOOL:
            return _coerce("not_equal", args)
        op = _BITWISE.get(op, op) if widest is Kind.INT else op
        kind = Kind.INT if op in _ON_BITS else widest
    elif typing in (Typing.REAL, Typing.PREDICATE):
        kind = Kind.REAL
    else:
        kind = max(widest, Kind.INT)
    args = tuple(convert(arg, kind) for arg in args)
    if typing is Typing.COMPARISON:
        args = _snap_to_grid(op, args)
    return op, args, Kind.BOOL if typing in (Typing.COMPARISON, Typing.PREDICATE) else kind


@lru_cache(maxsize=4096)  # tracing a function again repeats its steps
def apply(op: str, *args: Node) -> Node:
    """A pointwise primitive."""
    _require_numbers(args)
    if op in ("floor", "ceil", "trunc") and args[0].kind is Kind.INT:
        return args[0]
    op, args, kind = _coerce(op, args)
    if op == "where" and args[0].op == "const":
        shape = meta.broadcast_shapes(arg.shape for arg in args)
        return broadcast(args[1] if args[0].param else args[2], shape)
    if op in ("logical_and", "logical_or") and (TRUE in args or FALSE in args):
        neutral = TRUE if op == "logical_and" else FALSE
        if neutral in args:
            return args[1] if args[0] is neutral else args[0]
    if (is_zero(args[0]) or is_zero(args[-1])) and (folded := _fold_zero(op, args)):
        return folded
    constant = all(arg.op == "const" for arg in args)
    rewritten = None if constant else simplify.rewrite(op, args, apply)
    return rewritten or _shift_exponentials(op, args) or _pointwise(op, args, kind)


def formula(text: str, **bindings: Node) -> Node:
    """The node for a formula of pointwise primitives."""
    return patterns.fill(patterns.parse(text), bindings, apply)


def select(condition: Node, then: Node, otherwise: Node) -> Node:
    """One of two values, by a host condition. The other is never evaluated."""
    if condition.op == "const":
        return then if condition.param else otherwise
    if condition.op == "logical_not":
        return select(condition.args[0], otherwise, then)
    if then.op == "select" and then.args[0] is condition:
        then = then.args[1]
    if otherwise.op == "select" and otherwise.args[0] is condition:
        otherwise = otherwise.args[2]
    present = [branch for branch in (then, otherwise) if branch is not ABSENT]
    kinds = {branch.kind for branch in present}
    if then is otherwise or not all(kind.numeric for kind in kinds):
        if len(kinds) > 1 and kinds != {Kind.AXES, Kind.INT}:
            raise FormulaError("the two branches give different kinds of value")
        return meta.host_select(condition, then, otherwise)
    kind = max(kinds)
    then, otherwise = convert(then, kind), convert(otherwise, kind)
    if then.host and otherwise.host:
        return meta.host_select(condition, then, otherwise)
    shape = meta.host_select(condition, then.shape, otherwise.shape)
    dtype = meta.host_select(condition, then.dtype, otherwise.dtype)
    return _array("select", (condition, then, otherwise), None, kind, shape, dtype)


def make(op: Structural) -> Node:
    """A structural op. One that needs no conversion and never folds has no case here."""
    match op:
        case Broadcast(source, target) if source.shape is target:
            return source
        case Broadcast(source, target) if source.op == Broadcast.name:
            op = Broadcast(source.args[0], target)
        case SumTo(source) | Reduce(source, how="sum") if is_zero(source):
            return broadcast(ZERO, op.shape())
        case SumTo(source, target) if meta.within(source.shape, target):
            return broadcast(source, target)
        case SumTo(source, target) if target.op == "reduced" and target.args[0] is source.shape:
            return reduce("sum", source, target.args[1])
        case Reduce(source, axes, how):
            _require_numbers([source])
            if source.kind is Kind.BOOL:
                counted = reduce(how, convert(source, Kind.INT), axes)
                return counted if how == "sum" else formula("x > 0", x=counted)
        case Rearrange(source, order):
            if source is ABSENT or (order.op == "along_order" and source.shape is SCALAR):
                return source
        case Concat(axis, interleaved, pieces):
            _require_numbers(pieces)
            kind = max(part.kind for part in pieces)
            op = Concat(axis, interleaved, tuple(convert(part, kind) for part in pieces))
        case Uniform(seed, extent, draw) if seed.op == "skip_draws":
            op = Uniform(seed.args[0], extent, draw + seed.param)
        case Slice(v) | Embed(v) | Regroup(v) | Gather(v) | Shift(v) if is_zero(v):
            return broadcast(ZERO, op.shape())
        case Scatter(base, indices, updates, axis, how):
            _require_numbers([base, updates])
            kind = max(base.kind, updates.kind)
            if kind is Kind.BOOL and how == "add":  # of masks: whether any is set
                hits, more = (convert(each, Kind.REAL) for each in (base, updates))
                return formula("n > 0", n=make(Scatter(hits, indices, more, axis, how)))
            op = Scatter(convert(base, kind), indices, convert(updates, kind), axis, how)
        case Recur(factor, term, axis, reverse):
            _require_numbers([factor, term])
            if is_zero(term):
                return broadcast(ZERO, op.shape())
            kind = max(factor.kind, term.kind, Kind.INT)
            op = Recur(convert(factor, kind), convert(term, kind), axis, reverse)
        case CumMax(source, axis) if source.kind is Kind.BOOL:
            return formula("n > 0", n=make(CumMax(convert(source, Kind.INT), axis)))
        case TopK(source, axis, count) if source.kind is Kind.BOOL:
            op = TopK(convert(source, Kind.INT), axis, count)
    return op.node()


def broadcast(node: Node, shape: Node) -> Node:
    """`node`, which must fit `shape`, with exactly that shape."""
    return make(Broadcast(node, shape))


def sum_to(node: Node, shape: Node) -> Node:
    return make(SumTo(node, shape))


def reduce(how: str, node: Node, axes: Node) -> Node:
    return make(Reduce(node, axes, how))


def _shifted_exp(node: Node, axes: Node) -> tuple[Node, Node]:
    top = stop_gradient(reduce("max", node, axes))
    shift = formula("where(isfinite(top), top, 0)", top=top)
    return formula("exp(x - shift)", x=node, shift=shift), shift


def logsumexp(node: Node, axes: Node) -> Node:
    scaled, shift = _shifted_exp(convert(node, Kind.REAL), axes)
    return apply("add", _pointwise("log", [reduce("sum", scaled, axes)], Kind.REAL), shift)


def _shift_exponentials(op: str, args: tuple[Node, ...]) -> Node | None:
    """Keeps `log(sum(exp(x)))` and `exp(x) / sum(exp(x))` from overflowing."""
    total = args[-1]
    squeezed = op == "log" and total.op == "rearrange"
    if squeezed:
        total = total.args[0]
    if total.op != "reduce" or total.param != "sum" or total.args[0].op != "exp":
        return None
    power, axes = total.args
    exponent = power.args[0]
    if exponent.op == "subtract" and exponent.args[1].op in ("reduce", "stop_gradient", "where"):
        return None  # already shifted
    if op == "log":
        result = logsumexp(exponent, axes)
        return rearrange(result, args[0].args[1]) if squeezed else result
    if op == "divide" and args[0] is power:
        scaled, _ = _shifted_exp(exponent, axes)
        return _pointwise("divide", [scaled, reduce("sum", scaled, axes)], Kind.REAL)
    return None


def rearrange(node: Node, order: Node) -> Node:
    return make(Rearrange(node, order))


def move_axis(node: Node, source: int, destination: int) -> Node:
    return rearrange(node, meta.move_order(source, destination, node.shape))


def squeeze(node: Node, axes: Node) -> Node:
    return rearrange(node, meta.host("squeeze_order", Kind.ORDER, axes, node.shape))


def split(node: Node, count: int, axis: Node, interleaved: Node) -> list[Node]:
    _require_numbers([node])
    shapes = (meta.host("piece_shape", Kind.SHAPE, node.shape, axis, param=count),) * count
    return [make(Piece(node, axis, interleaved, shapes, at)) for at in range(count)]


def concat(axis: Node, interleaved: Node, *pieces: Node) -> Node:
    return make(Concat(axis, interleaved, pieces))


def index(shape: Node, axis: Node) -> Node:
    return make(Index(shape, axis))


def skip_draws(seed: Node, count: int) -> Node:
    """The stream of `seed` with its first `count` draws taken."""
    if seed.op == "skip_draws":
        seed, count = seed.args[0], count + seed.param
    return meta.host("skip_draws", Kind.SEED, seed, param=count) if count else seed


def uniform(seed: Node, shape: Node, draw: int) -> Node:
    return make(Uniform(seed, shape, draw))


def stop_gradient(node: Node) -> Node:
    if node.host or node.kind is not Kind.REAL:
        return node
    return _array("stop_gradient", (node,), None, node.kind, node.shape, node.dtype)


def surrogate(value: Node, like: Node) -> Node:
    value, like = convert(value, Kind.REAL), convert(like, Kind.REAL)
    if value.host and like.host:
        return value
    return _pointwise("surrogate", (value, like), Kind.REAL)


def call(rule: Rule, values: Sequence[Node], arguments: Sequence[Node]) -> list[Node]:
    """`values`, computed from `arguments`, but differentiated by `rule`."""
    node = _array("call", (*values, *arguments), (rule, len(values)), Kind.CALL, SCALAR, WEAK)
    return [result(node, position) for position in range(len(values))]


def result(node: Node, position: int) -> Node:
    value = node.args[position]
    return _array("result", (node,), position, value.kind, value.shape, value.dtype)
