"""Turns a call's host nodes into steps, which the executor runs on each call's own numbers.

What depends on no number, such as a size, is worked out here and becomes a constant. A *guard* is a
step that refuses a call. There is one for each `require`, and one for each number or condition that
has shaped the plan, such as that of an `if` between two arrays.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from opgen.ir import dtypes, formats
from opgen.ir.node import Kind, Node, ancestors, walk
from opgen.plan.call import Call, to_word

# In the order of the enum in runtime/native/evaluate.c. Most are named after their primitive.
_NAMES = """
    exp exp2 expm1 log log2 log1p sin cos tan asin acos atan
    sinh cosh tanh asinh acosh atanh erf erfc atan2 hypot pow
    add subtract multiply divide floor_divide remainder negative square cube minimum
    maximum clip abs sign floor ceil rint trunc copysign sqrt rsqrt xlogy sigmoid
    sigmoid_slope logaddexp round threshold_up threshold_down threshold_exact
    less less_equal greater greater_equal equal not_equal isnan isinf isfinite to_bool
    saturate narrow to_bits
    int_add int_subtract int_multiply int_floor_divide int_remainder int_negative int_minimum
    int_maximum int_clip int_abs int_sign int_less int_less_equal int_greater
    int_greater_equal int_equal int_not_equal int_bitwise_and int_bitwise_or int_invert
    int_logical_not int_to_bool int_to_real int_left_shift int_right_shift int_bitwise_xor
    from_bits bit_length
    where constant guard size_add size_subtract size_multiply
"""
INSTRUCTIONS = {name: number for number, name in enumerate(_NAMES.split())}
_SAME_AS = {
    "int_logical_and": "int_bitwise_and",
    "int_logical_or": "int_bitwise_or",
    "int_where": "where",
    "int_select": "where",
}
# Each type's digits, and the power of two that its numbers stay below.
_FORMATS = {"float32": (24, 128), "float16": (11, 16), "bfloat16": (8, 128)}

Step = tuple[int, int, int, int]  # an instruction and its operands


class StepList:
    """The `arguments` have the slots from `first` on, and each step has the next one."""

    values: dict[Node, int]  # the slot of each argument of the kernels

    def __init__(self, first: int, arguments: Sequence[Any]) -> None:
        self.arguments = list(arguments)
        self.steps: list[Step] = []
        self._slots = {each: at for at, each in enumerate(arguments, first)}
        self._next = first + len(arguments)
        self._made: dict[Step, int] = {}

    def _slot(self, node: Node) -> int:
        return self._slots[node] if node in self._slots else self._constant(self._value(node))

    def _value(self, node: Node) -> Any:
        raise NotImplementedError

    def _compute(self, node: Node, operands: Sequence[Node]) -> int | None:
        """None where the executor has no instruction for it."""
        source, op = operands[0], node.op
        if op == "to_int":
            return self._slot(source)
        if op in ("cast", "saturate"):
            return self._convert(node, self._slot(source), self._value(operands[1]))
        if op in ("to_bits", "from_bits"):
            return self._on_bits(op, self._slot(source), self._value(operands[1]))
        name = f"{op}_{node.param}" if op == "threshold" else op
        name = name if source.kind is Kind.REAL else f"int_{name}"
        name = _SAME_AS.get(name, name)
        return self._step(name, *map(self._slot, operands)) if name in INSTRUCTIONS else None

    def _convert(self, node: Node, slot: int, dtype: str | None) -> int | None:
        if dtype in (None, "float64"):
            return slot
        if dtype in _FORMATS:
            return self._step("round", slot, *map(self._constant, _FORMATS[dtype]))
        if dtype in dtypes.FLOAT8:
            return self._on_bits("from_bits", self._on_bits("to_bits", slot, dtype), dtype)
        if dtype not in dtypes.INTEGERS:
            return None
        mask = 2 ** (8 * dtypes.ITEM_BYTES[dtype]) - 1
        low = 0 if dtype.startswith("u") else -(mask + 1) // 2
        lowest = self._constant(low)
        if node.op == "saturate":
            return self._step("saturate", slot, lowest, self._constant(min(low + mask, 2**63 - 1)))
        above = self._step("int_subtract", slot, lowest)
        wrapped = self._step("int_bitwise_and", above, self._constant(mask))
        return self._step("int_add", wrapped, lowest)

    def _on_bits(self, name: str, slot: int, dtype: str | None) -> int:
        return self._step(name, slot, self._constant(formats.NAMES.index(dtype or "float64")))

    def _constant(self, value: Any) -> int:
        return self._step("constant", to_word(value))

    def _step(self, name: str, first: int, second: int = 0, third: int = 0) -> int:
        step = INSTRUCTIONS[name], first, second, third
        if step not in self._made:
            self._made[step] = self._next + len(self.steps)
            self.steps.append(step)
        return self._made[step]


class HostProgram(StepList):
    """The steps for calls whose sizes are those of `call`."""

    def __init__(self, call: Call, first: int, values: Sequence[Node], real: str) -> None:
        """`values` are the kernels' arguments, and `real` is the type that they compute in."""
        graph = call.program.graph
        super().__init__(first, [*graph.seeds, *call.numbers])
        self._call = call

        guarded = [*(check.condition for check in graph.checks), *call.program.switches]
        roots = [node for node in (*guarded, *values) if node.host]
        self._varying = set(self.arguments)
        for node in ancestors(roots):
            if any(arg in self._varying for arg in _read_by(node)):
                self._varying.add(node)
        for node in walk(roots, self._operands):
            self._translate(node)
        self._guard(guarded)
        self.values = {node: self._kernel_argument(node, real) for node in values}

    def _operands(self, node: Node) -> Sequence[Node]:
        """Both branches of a choice are computed, if the numbers make it and both are numbers."""
        if node not in self._varying:
            return ()
        if node.op != "select":
            return _read_by(node)
        condition, *branches = node.args
        if self._value(condition) is None:
            return (condition,)
        if condition in self._varying and node.kind.numeric:
            usable = (each.kind is node.kind and self._value(each) is not None for each in branches)
            if all(usable):
                return node.args
        return condition, self._call.evaluate.taken(node)

    def _translate(self, node: Node) -> None:
        """Gives the node a slot, or else guards all that could change its value."""
        operands = self._operands(node)
        if not any(each in self._slots for each in operands):
            return
        if node.op == "select" and len(operands) == 2:
            self._guard(operands[:1])
            slot = self._slots.get(operands[1])
        else:
            slot = None if self._value(node) is None else self._compute(node, operands)
            if slot is None:
                self._guard(operands)
        if slot is not None:
            self._slots[node] = slot

    def _kernel_argument(self, node: Node, real: str) -> int:
        if node.kind is Kind.SEED and node in self._slots:
            return self._slots[node]
        word = self._call.word(node, real)  # It raises for a value that the call lacks.
        if node not in self._slots:
            return self._step("constant", word)
        narrow = node.kind is Kind.REAL and real == "float32"
        return self._step("narrow", self._slots[node]) if narrow else self._slots[node]

    def _guard(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node in self._slots:
                self._step("guard", self._slots[node], to_word(self._value(node)))

    def _value(self, node: Node) -> Any:
        return self._call.evaluate.or_none(node)


def _read_by(node: Node) -> Sequence[Node]:
    """The arguments whose values count. Of an array, or under `is_none`, only the type does."""
    return [arg for arg in node.args if arg.host] if node.host and node.op != "is_none" else ()
