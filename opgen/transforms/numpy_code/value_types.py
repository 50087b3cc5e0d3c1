"""Gives a traced NumPy call the value that NumPy gives it, and the dtype that the language does.

NumPy itself says which type a result has. An int wraps to that type, and its node carries both
dtypes: NumPy's, which later steps see, and the language's, in which it is stored as a result.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from opgen.ir import build, comparisons, dtypes, integers, meta
from opgen.ir.comparisons import FLOAT32_INTEGERS
from opgen.ir.integers import COMPARISONS
from opgen.ir.meta import ABSENT, const
from opgen.ir.node import WEAK, Kind, Node, ancestors
from opgen.ir.primitives import ALIASES, PRIMITIVES
from opgen.ir.rewrite import Rewriter
from opgen.language import arithmetic
from opgen.language.functions import NUMPY_FUNCTIONS
from opgen.transforms.diagnostics import SourceLine, users_line
from opgen.transforms.numpy_code import float8, intervals
from opgen.transforms.numpy_code.intervals import Interval
from opgen.transforms.numpy_code.operands import (
    INT64,
    ROUNDINGS,
    Typed,
    as_bits,
    compare_ints,
    int_power,
    is_huge,
    on_ints,
    result_type,
)
from opgen.transforms.numpy_code.rounding import VIEWS, FloatStep, Roundings

_PRIMITIVE_OF = ALIASES | {
    "power": "pow",
    "mod": "remainder",
    "true_divide": "divide",
    "bitwise_and": "logical_and",
    "bitwise_or": "logical_or",
    "invert": "logical_not",
    "amax": "max",
    "amin": "min",
    "concatenate": "concat",
}
_TRUTH_TESTS = ("logical_and", "logical_or", "logical_not")
_REDUCTIONS = ("sum", "mean", "max", "min")
_SEARCHES = ("argmax", "argmin", "any", "all")
# For a scan that NumPy has no function for, one whose result has the same type.
_TYPED_LIKE = {"cummax": "max", "cummin": "min", "logcumsumexp": "exp"}
_DECISIONS = (*ROUNDINGS, "floor_divide", "remainder", "sign", "isnan", "isinf", "isfinite")
_REPEATABLE = (
    *("add", "subtract", "multiply", "divide", "negative", "abs", "square", "sqrt", "reciprocal"),
    *("where", "minimum", "maximum", "clip", "max", "min", "concat", "copysign"),
    *("cummax", "cummin"),
)
# They magnify the rounding of a large operand.
_SENSITIVE = ("add", "subtract", "sin", "cos", "tan")
# The ints that a float type holds. float64 counts as holding all, up to its rounding.
_HELD = {
    "float16": Interval(-(2**11), 2**11),
    "bfloat16": Interval(-(2**8), 2**8),
    "float32": Interval(-FLOAT32_INTEGERS, FLOAT32_INTEGERS),
    "float64": Interval(-(2**64), 2**64),
}


class TypedTrace(Protocol):
    """What this module asks of the trace."""

    warnings: dict[SourceLine, str]

    def lift(self, value: Any) -> Node: ...

    def example(self, node: Node) -> Any: ...

    def fixed(self, node: Node) -> bool: ...


def _both(numpys: str, stored: Node) -> Node:
    """A dtype that evaluates to NumPy's. WEAK for `stored` means the type of any other real."""
    return meta.host("dtype_or", Kind.DTYPE, meta.dtype(numpys), stored)


def _distinct(number: Node) -> Node:
    """A node of its own for a host int, so that more can be known of it than of an equal one."""
    return meta.host("add", Kind.INT, number, const(0))


def _stored(dtype: Node) -> Node:
    return dtype.args[1] if dtype.op == "dtype_or" and dtype.args[0].op == "const" else dtype


class NumpyTypes:
    """What one trace knows of its values' types."""

    def __init__(self, trace: TypedTrace) -> None:
        self._trace, self.floats = trace, Roundings(trace.example)
        self._ranges: dict[Node, Interval] = {}
        self._reals: dict[Node, Node] = {}  # of powers: no overflow, and negative exponents
        self._lossy: set[Node] = set()  # reals made of ints alone, which float32 may not hold
        self._scalars: dict[Node, str] = {}  # host nodes that are NumPy's scalars, not Python's
        self._lines: dict[Node, SourceLine] = {}
        self._infinite_at: SourceLine | None = None  # where a float8 may have become infinite

    def numpy_scalar(self, node: Node, dtype: str) -> Node:
        """The NumPy scalar whose value, or whose bits for a uint64, a host node holds."""
        if dtype != "int64":
            return build.typed(node, meta.dtype(dtype))
        self._scalars[node := _distinct(node)] = dtype
        return node

    def call(self, name: str, args: Sequence[Any], named: Mapping[str, Any]) -> Any:
        """`np.name(*args, **named)`, on nodes."""
        op, function = _PRIMITIVE_OF.get(name, name), NUMPY_FUNCTIONS[name].call
        if op == "clip" and len(args) + len(named) <= 3 and named.keys() <= {"min", "max"}:
            given = dict(zip(("x", "min", "max"), args)) | dict(named)
            args, named = [given.get(key, ABSENT) for key in ("x", "min", "max")], {}
        joins = op == "concat" and bool(args) and isinstance(args[0], tuple)
        count = len(args) if op in PRIMITIVES or op == "reciprocal" else 1
        values, rest = (args[0], args[1:]) if joins else (args[:count], args[count:])

        def make(nodes: Sequence[Node]) -> Any:
            return function(*([tuple(nodes)] if joins else nodes), *rest, **named)

        typed = op in PRIMITIVES or op in _REDUCTIONS or op == "reciprocal" or joins
        if op in _SEARCHES and isinstance(values[0], Node):
            found = make([self._decisive(values[0])])
            if found.kind is Kind.INT:
                self._ranges.setdefault(found, intervals.SIZES)
            return found
        if not typed or not all(
            is_huge(v) or (isinstance(v, Node) and v.kind.numeric) for v in values
        ):
            return make([self._trace.lift(v) if is_huge(v) else v for v in values])
        if name in _TRUTH_TESTS:
            return make([self._decisive(self._real_if_huge(v)) for v in values])
        return self._typed(name, op, make, list(map(self._operand, values)))

    def scanned(self, op: str, make: Callable[[Sequence[Node]], Node], node: Node) -> Node:
        return self._typed(_TYPED_LIKE.get(op, op), op, make, [self._operand(node)])

    def moved(self, result: Node, source: Node, *others: Node) -> Node:
        """`result`, which has the type of `source`, and elements of that and of `others`."""
        start = result
        while start is not source and start.op in VIEWS:
            start = start.args[0]
        if start is source:
            return result
        result = build.typed(build.convert(result, source.kind), source.dtype)
        if source.kind is Kind.REAL:
            self.floats.remember(result, self.floats.dtype(source), [source, *others])
            if self._is_lossy(self._operand(source)):
                self._lossy.add(result)
        return result

    def _typed(
        self, name: str, op: str, make: Callable[[Sequence[Node]], Node], operands: list[Typed]
    ) -> Node:
        if op == "where":
            condition = build.convert(self._decisive(operands[0].node), Kind.BOOL)
            operands[0] = Typed(condition, "bool", Interval(0, 1))
        given = [each for each in operands[op == "where" :] if each.node is not ABSENT]
        if all(each.node.host for each in operands):
            result = self._on_host(op, make, operands)
            by_numpy = op != "abs" and not (op in PRIMITIVES and PRIMITIVES[op].operator)
            is_scalar = by_numpy or any(each.dtype for each in operands)
            is_new = result.op != "const" and all(result is not each.node for each in operands)
            if is_scalar and is_new and result.host and result.kind is not Kind.BOOL:
                self._scalars[result] = "int64" if result.kind is Kind.INT else "float64"
            return result
        if op in COMPARISONS:
            return self._compare(op, *operands)
        dtype = result_type(name, operands)
        if dtype is None:  # NumPy refuses the call, and the language may not
            return make([self.stored(each.node) for each in operands])
        if all(each.range for each in given):
            if dtypes.KINDS[dtype] is not Kind.REAL and op not in ("isnan", "isinf", "isfinite"):
                return self._integer(op, make, operands, dtype)
            if name == "fabs":  # a float in NumPy, which does not wrap, and an int in the language
                return self._integer(
                    op, make, operands, "uint64" if given[0].dtype == "uint64" else "int64"
                )
            if dtype == "float64" and make([each.node for each in operands]).kind is Kind.INT:
                return self._mixed_signs(op, make, operands)
        return self._real(op, make, operands, dtype)

    def _real_if_huge(self, value: Any) -> Node:
        node: Node = self._trace.lift(value) if is_huge(value) else value
        return node

    def _operand(self, value: Any) -> Typed:
        if is_huge(value):
            return Typed(self._trace.lift(value), None, Interval(value, value))
        node: Node = value
        if node.kind is Kind.REAL:
            return Typed(
                node, self._scalars.get(node) if node.host else self.floats.dtype(node), None
            )
        if node.host and self._trace.fixed(node):
            number = int(self._trace.example(node))
            return Typed(node, self._scalars.get(node), Interval(number, number))
        dtype = "bool" if node.kind is Kind.BOOL else self._trace.example(node.dtype)
        source = node
        while source not in self._ranges and source.op in VIEWS:
            source = source.args[0]
        whole = intervals.SIZES if node.op == "size" else intervals.of_dtype(dtype)
        return Typed(
            node, self._scalars.get(node) if node.host else dtype, self._ranges.get(source, whole)
        )

    def as_real(self, node: Node) -> Node:
        return self._reals.get(node) or build.convert(node, Kind.REAL)

    def is_stored_as_real(self, node: Node) -> bool:
        """Whether it is an int, such as `n ** 2`, for which the language has a float."""
        return node in self._reals or (node.kind is not Kind.REAL and _stored(node.dtype) is WEAK)

    def stored(self, node: Node) -> Node:
        """A value in the kind and the dtype that the language gives it."""
        if self.is_stored_as_real(node):
            return self.as_real(node)
        if (dtype := _stored(node.dtype)) is node.dtype:
            return node
        return build.typed(build.convert(node, Kind.INT), dtype)

    def _on_host(
        self, op: str, make: Callable[[Sequence[Node]], Node], operands: Sequence[Typed]
    ) -> Node:
        """Python's numbers. Its ints have no limit, so a power also has a form as a float."""
        nodes = [each.node for each in operands]
        result = make(list(map(self.stored, nodes)))
        ranges = [each.range for each in operands if each.range and each.node.kind is not Kind.REAL]
        if len(ranges) < len(nodes) or result.kind is Kind.BOOL:
            return result
        if op == "multiply" and result.kind is Kind.INT:
            real = make(list(map(self.as_real, nodes)))
            result = real if abs(self._trace.example(real)) >= 2**63 else result
        if op == "left_shift" and result.kind is Kind.INT:
            real = build.formula("a * 2.0 ** n", a=self.as_real(nodes[0]), n=nodes[1])
            result = real if abs(self._trace.example(real)) >= 2**63 else result
        if op == "remainder" and result.kind is Kind.REAL:
            self._warn_beyond_float64(nodes[0])
        if op == "square":
            op, nodes, ranges = "multiply", nodes * 2, ranges * 2
        if op == "pow" and ranges[1].low >= 0:
            whole = int_power(nodes[0], operands[1])
        elif op in arithmetic.KEEP_WHOLE and op not in ROUNDINGS:
            whole = build.apply(op, *nodes)
        else:
            return result
        if result.kind is Kind.REAL:
            if (
                whole.host
                and self._trace.fixed(whole)
                and abs(self._trace.example(result)) >= 2**63
            ):
                return result
            whole = _distinct(whole)
            self._reals[whole] = result
        if (found := intervals.image(op, ranges)) and whole.op != "const":
            self._ranges[whole] = Interval(max(found.low, INT64.low), min(found.high, INT64.high))
        return whole

    def _warn_beyond_float64(self, number: Node) -> None:
        if abs(self._trace.example(self.as_real(number))) > 2**53:
            self._trace.warnings[users_line()] = (
                "this int is computed from sizes in float64, which does not hold its last digits; "
                "write int(size) to compute with Python's ints"
            )

    def _compare(self, op: str, left: Typed, right: Typed) -> Node:
        if left.range and right.range:
            return compare_ints(op, left, right)
        if build.is_draw(left.node) or build.is_draw(right.node):
            return build.apply(op, left.node, right.node)
        if right.range and not right.node.host:
            op, left, right = comparisons.MIRRORED.get(op, op), right, left
        if left.range and not left.node.host and right.node.host:
            return comparisons.int_with_real(op, left.node, right.node)
        dtype = result_type("add", [left, right]) or "float64"
        for array, number in ((left.node, right.node), (right.node, left.node)):
            is_zero = number.op == "const" and number.param == 0
            if is_zero and dtype == "float64" and array.op in ("multiply", "divide"):
                return build.apply(op, left.node, right.node)  # no rounding changes its sign
        return build.apply(op, *self._exactly([left, right], dtype))

    def _exactly(self, operands: Sequence[Typed], dtype: str) -> list[Node]:
        """As the reals that NumPy has for them, in a step that computes in `dtype`."""
        reals = [
            self.as_real(node)
            if found and not node.host
            else self.floats.operand(self.as_real(node), dtype)
            for node, _, found in operands
        ]
        beyond_float32 = any(
            found.reach > FLOAT32_INTEGERS if found else node.host for node, _, found in operands
        )
        wide = dtype == "float64" and beyond_float32
        return [comparisons.widened(real) if wide else real for real in reals]

    def _decisive(self, node: Node) -> Node:
        return self.floats.exact(node) if node.kind is Kind.REAL and not node.host else node

    def _real(
        self, op: str, make: Callable[[Sequence[Node]], Node], operands: list[Typed], dtype: str
    ) -> Node:
        if op in _DECISIONS:
            result = build.apply(op, *self._exactly(operands, dtype))
            if dtype == "float64":
                result = comparisons.widened(result)
            self.floats.record(result, dtype, None)
            return result
        condition = [each.node for each in operands[: op == "where"]]
        operands = operands[op == "where" :]
        nodes = [self.as_real(self.floats.settled(each.node, dtype)) for each in operands]
        result = make([*condition, *nodes])
        if result.kind is not Kind.REAL or result.host:
            return result
        if self._trace.example(result.dtype) is None and any(map(self._is_lossy, operands)):
            arrays = sum(not node.host for node in nodes)
            if op in _SENSITIVE and (
                op != "add" or arrays > 1 or not _is_nudged(nodes, self._trace)
            ):
                result = comparisons.widened(result)
            self._lossy.add(result)
        is_square = op == "pow" and nodes[1] is const(2.0)
        step = FloatStep(lambda exact: make([*condition, *exact]), nodes)
        repeatable = op in _REPEATABLE or is_square
        rough = any(map(self.floats.is_rough, nodes)) or not (repeatable or dtype == "float64")
        self.floats.record(result, dtype, step if repeatable else None, rough)
        return result

    def _is_lossy(self, operand: Typed) -> bool:
        node = operand.node
        while node.op in VIEWS and node not in self._lossy:
            node = node.args[0]
        if not operand.range or operand.node.host:
            return node in self._lossy
        counts = node.op == "reduce" and node.args[0].op == "to_int"
        return operand.range.reach > FLOAT32_INTEGERS and not counts

    def _integer(
        self, op: str, make: Callable[[Sequence[Node]], Node], operands: list[Typed], dtype: str
    ) -> Node:
        """A step on ints and bools, whose result has the type `dtype` in NumPy."""
        try:
            usual = make([self.stored(each.node) for each in operands])
        except build.FormulaError:  # bits of a power, which the language takes for a float
            usual = const(0)
        values = [each for each in operands[op == "where" :] if each.node is not ABSENT]
        nodes = [as_bits(each) for each in operands]
        ranges = [each.range for each in values if each.range]
        if op == "square":
            op, nodes, ranges = "multiply", nodes * 2, ranges * 2
        found = intervals.image(op, ranges) if len(ranges) >= len(nodes) - (op == "where") else None
        if op == "sum" and _is_sum(nodes[0]):
            found = ranges[0]  # it has no more terms than one sum could have
        result = on_ints(op, make, nodes, operands)
        full = intervals.of_dtype(dtype)
        if not (found and found.within(full)):
            found = full
            if not dtype.endswith("64"):
                result = build.store_as(result, dtypes.KINDS[dtype], meta.dtype(dtype))
        result = build.convert(result, dtypes.KINDS[dtype])
        stored = WEAK if usual.kind is Kind.REAL else meta.plain_dtype(usual.kind, ())
        if op in ROUNDINGS and usual.kind is Kind.INT:
            return operands[0].node
        while result.op == "typed":
            result = result.args[0]
        plain = stored is meta.dtype(dtype)
        result = build.typed(result, stored if plain else _both(dtype, stored))
        self._ranges.setdefault(result, found)
        if op == "pow" and ranges[1].low < 0:  # NumPy raises for a negative exponent
            real = build.convert(result, Kind.REAL)
            self._reals[result] = build.formula("where(e < 0, a, b)", e=nodes[1], a=usual, b=real)
        if not plain:
            self._lines.setdefault(result, users_line())
        return result

    def _mixed_signs(
        self, op: str, make: Callable[[Sequence[Node]], Node], operands: list[Typed]
    ) -> Node:
        """NumPy takes a uint64 beside a signed int to float64, and the language to int64."""
        if not all(each.range.within(INT64) for each in operands if each.range):
            self._trace.warnings[users_line()] = (
                "NumPy computes a uint64 with a signed int in float64, but this is computed in "
                "int64, which is wrong from 2**63 on; convert one of them with .astype"
            )
        signed = [
            each._replace(node=build.typed(each.node, meta.dtype("int64")))
            if each.dtype == "uint64" and not self.is_stored_as_real(each.node)
            else each
            for each in operands
        ]
        return self._integer(op, make, signed, "int64")

    def astype(self, node: Node, dtype: str) -> Node:
        kind, target, operand = dtypes.KINDS[dtype], meta.dtype(dtype), self._operand(node)
        if dtype in dtypes.FLOAT8:
            return build.typed(self.to_float8(node, dtype), target)
        if kind is Kind.REAL:

            def make(nodes: Sequence[Node]) -> Node:
                stored = build.store_as(nodes[0], kind, target)
                return build.typed(stored, target)

            real = (
                node if node.kind is Kind.BOOL else self.as_real(self.floats.settled(node, dtype))
            )
            repeats = node.kind is Kind.REAL and not node.host
            self.floats.record(make([real]), dtype, FloatStep(make, [real]) if repeats else None)
            return make([real])
        node = self._decisive(node)
        if node.kind is Kind.REAL and dtype == "uint64":
            return integers.truncate_to_uint64(node)
        result = build.typed(build.store_as(node, kind, target), target)
        if operand.range and operand.range.within(intervals.of_dtype(dtype)):
            self._ranges.setdefault(result, operand.range)
        return result

    def to_float8(self, node: Node, dtype: str, saturates: bool = False) -> Node:
        """So few digits are left that the last one of `node` can decide them."""
        trace, real = self._trace, self.as_real(self._decisive(node))
        if saturates or float8.is_clipped(
            node, dtype, lambda number: trace.example(number) if trace.fixed(number) else None
        ):
            return build.cast(real, meta.dtype(dtype))
        self._note_infinities(dtype)
        return float8.overflowing(real, dtype)

    def reinterpreted(self, node: Node, source: str, dtype: str) -> Node:
        """The same bits in another type of the same width."""
        target = meta.dtype(dtype)
        if source in dtypes.ALL_FLOATS:
            node = float8.to_bits(self._decisive(node), source)
        if dtype in dtypes.ALL_FLOATS:
            self._note_infinities(dtype)
            return build.typed(build.from_bits(node, target), target)
        return build.typed(build.store_as(node, dtypes.KINDS[dtype], target), target)

    def _note_infinities(self, dtype: str) -> None:
        if dtype == "float8_e5m2":
            self._infinite_at = users_line()

    def results(self, nodes: Sequence[Node]) -> list[Node]:
        """The function's results, as they are stored. It warns where that loses NumPy's value."""
        example, stored = self._trace.example, list(map(self.stored, nodes))
        if self._infinite_at and any(example(node.dtype) == "float8_e5m2" for node in stored):
            self._trace.warnings[self._infinite_at] = float8.RETURNS_NO_INFINITY
        if stored == list(nodes):
            return stored
        used = ancestors([*stored, *(node.dtype for node in stored)])
        floats = [example(n.dtype) for n in used if n.op == "input" and n.kind is Kind.REAL]
        for node, result in zip(nodes, stored):
            if result is node or node.host:
                continue
            _, numpys, found = self._operand(node)
            dtype = example(result.dtype) or dtypes.promote(*floats) or "float64"
            if found and not found.within(_HELD.get(dtype) or intervals.of_dtype(dtype)):
                lines = [self._lines[n] for n in ancestors([node]) if n in self._lines]
                self._trace.warnings[lines[-1] if lines else users_line()] = (
                    f"this result is {numpys} in NumPy, but is returned as {dtype}, which does not "
                    f"hold every such value; write .astype(np.{numpys}) to keep them"
                )
        return stored

    def carry(self, rewriter: Rewriter) -> None:
        """Passes what is known of ints on to their rewritten forms."""
        done = rewriter.done
        for node in [node for node in self._ranges if node in done]:
            self._ranges.setdefault(done[node], self._ranges[node])
        for node in [node for node in self._lines if node in done]:
            self._lines.setdefault(done[node], self._lines[node])


def _is_sum(node: Node) -> bool:
    while node.op in (*VIEWS, "typed"):
        node = node.args[0]
    return node.op == "reduce" and node.param == "sum"


def _is_nudged(nodes: Sequence[Node], trace: TypedTrace) -> bool:
    """Whether one is a number too small to cancel a large int, such as an epsilon."""
    return any(n.host and trace.fixed(n) and abs(trace.example(n)) <= 1 for n in nodes)
