"""What follows from a call's types and attributes: its checks, its output types and its plans."""

from __future__ import annotations

import struct
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from opgen.caching import Memo, cached_property
from opgen.ir import dtypes
from opgen.ir.evaluate import AbsentError, ArrayType, Evaluator
from opgen.ir.graph import Check
from opgen.ir.node import Kind, Node
from opgen.ir.shapes import Dim, ShapeError
from opgen.plan.machines import CpuModel
from opgen.plan.planner import Plan, Specialised, make_plan, specialise
from opgen.plan.program import Program
from opgen.plan.terms import Buffer

ArraySignature = tuple[Any, ...]  # an array's shape and dtype
Strides = tuple[int, ...] | None

_WORD, _REAL = struct.Struct("Q"), struct.Struct("d")


def array_type(signature: ArraySignature) -> ArrayType:
    shape, dtype = signature
    return ArrayType(tuple(map(Dim, shape)), dtype)


class Call:
    """`signatures` has, per parameter, an array's signature, None, a number or an attribute."""

    def __init__(
        self,
        name: str,
        program: Program,
        signatures: Sequence[Any],
        evaluator: Callable[[Mapping[Node, Any]], Evaluator] = Evaluator,
    ) -> None:
        self.name, self.program, self.signatures = name, program, signatures
        self._evaluator = evaluator
        self._given = dict(zip(program.graph.parameters, signatures))
        # A plan takes these as arguments: attributes, seeds, and inputs given as Python numbers.
        self.numbers = {
            node: value
            for node, value in self._given.items()
            if isinstance(value, int | float) and node.kind is not Kind.AXES
        }
        self.scalars = {node: value for node, value in self.numbers.items() if not node.host}
        self.evaluate = self.new_evaluator()
        self.memo = Memo[Any](16)  # what the runtime has made of it, for each layout
        with self.explained():
            for check in program.graph.checks:
                if not self.evaluate(check.condition):
                    raise self._failure(check)

    @cached_property
    def structure(self) -> tuple[Any, ...]:
        """Calls that agree in this differ only in the numbers passed to their kernels."""
        inputs = self.program.graph.inputs
        types = [() if node in self.scalars else self._given[node] for node in inputs]
        return (*types, *map(self.evaluate.or_none, self.program.switches))

    @cached_property
    def fixed(self) -> tuple[Any, ...]:
        """All that a plan may assume of the call, but its arrays' strides and alignment."""
        attributes = (... if n in self.numbers else v for n, v in self._given.items() if n.host)
        return (*self.structure, *attributes)

    def new_evaluator(self) -> Evaluator:
        bound = dict(self._given)
        for node in self.program.graph.inputs:
            if bound[node] is not None:
                bound[node] = array_type(((), None) if node in self.scalars else bound[node])
        return self._evaluator(bound)

    def _failure(self, check: Check) -> Exception:
        values = [(label, self.evaluate.or_none(node)) for label, node in check.values]
        shown = ", ".join(f"{label} = {value!r}" for label, value in values if value is not None)
        op = self.name if check.op in self.name else f"{self.name}: {check.op}"
        hint = f"; {check.hint}" if check.hint else ""
        return check.error(f"{op} requires {check.text}{shown and ', but got '}{shown}{hint}")

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Adds the op and its arguments to errors from evaluation."""
        try:
            yield
        except ShapeError as problem:
            shown = [
                f"{node.param[0]}={value}" if node.host else f"{node.param[0]} has shape {value[0]}"
                for node, value in self._given.items()
                if node.kind is Kind.AXES or (not node.host and isinstance(value, tuple))
            ]
            given = f" ({', '.join(shown)})" if shown else ""
            raise ValueError(f"{self.name}: {problem}{given}") from None
        except AbsentError as problem:
            raise TypeError(f"{self.name}: {problem}") from None

    def specialise(self, evaluate: Evaluator | None = None) -> Specialised:
        with self.explained():
            return specialise(self.program, evaluate or self.new_evaluator())

    def plan(
        self,
        target: str,
        strides: Mapping[Node, Strides],
        out: Sequence[Strides],
        misaligned: Container[Node | int] = (),
        aliases: Collection[tuple[Node, int]] = (),
        cpu: CpuModel | None = None,
    ) -> Plan:
        """Strides are in bytes. `misaligned` has inputs' nodes, and positions in `out`.

        `aliases` pairs an input with a position in `out` that holds the very same array.
        """
        evaluate = self.new_evaluator()
        found = self.specialise(evaluate)

        def in_elements(steps: Strides, dtype: str) -> Strides:
            return steps and tuple(step // dtypes.ITEM_BYTES[dtype] for step in steps)

        buffers = {}
        for node, steps in strides.items():
            shape, dtype = self._given[node]
            steps = in_elements(steps, dtype)
            buffers[node] = Buffer(node.param[0], shape, dtype, steps, node not in misaligned)
        given = [
            output and in_elements(steps, output[1]) for steps, output in zip(out, found.outputs)
        ]
        aligned = [at not in misaligned for at in range(len(out))]
        with self.explained():
            return make_plan(
                self.program, evaluate, found, buffers, given, target, aligned, aliases, cpu
            )

    def value(self, node: Node) -> Any:
        """Of a host node, or of an input given as a Python number."""
        if node in self.scalars:
            return self.scalars[node]
        with self.explained():
            value = self.evaluate(node)
            if value is None and node.kind.numeric:
                name = f"`{node.param[0]}`" if node.op == "attr" else "a value"
                raise AbsentError(f"{name} is None, but the formula computes with it")
        return value

    def word(self, node: Node, real: str) -> int:
        """The bits of a kernel argument."""
        value = self.value(node)
        if node.kind is Kind.REAL:
            with np.errstate(all="ignore"):
                (value,) = _WORD.unpack(np.array(value, real).tobytes().ljust(8, b"\0"))
        return to_word(value)


def to_word(number: float) -> int:
    """The bits of a float64, or of an int64 or a bool."""
    word: int = _WORD.unpack(_REAL.pack(number))[0] if isinstance(number, float) else number
    return word % 2**64
