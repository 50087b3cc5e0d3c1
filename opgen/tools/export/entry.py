"""A function of the library, and one recorded run of the planner for it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from opgen.ir import dtypes, sizes
from opgen.ir.node import Kind, Node, ancestors, walk
from opgen.ir.structural import Role, role
from opgen.ir.validity import MOST_ELEMENTS
from opgen.language.definition import Attribute
from opgen.plan.call import Call, array_type
from opgen.plan.encoding import kernel_arguments
from opgen.plan.machines import CpuModel
from opgen.plan.planner import Plan
from opgen.runtime.function import Function, Gradient
from opgen.runtime.op import Op
from opgen.tools.export import sums
from opgen.tools.export.candidates import Candidate, Encoder, Planned
from opgen.tools.export.evaluation import RecordingEvaluator, unknown
from opgen.tools.export.flags import NUMBERS, Dims, Order, size_names
from opgen.tools.export.recorded import Recording
from opgen.tools.export.sums import Atom

# What a call says of its surroundings. No name of a size can look like these.
TASKS = sums.variable("(tasks)", 4, 2**20)  # as `CpuModel` has them
ALIGNED = sums.variable("(aligned)", 0, 1)  # whether every array is, to `Buffer.ALIGNMENT`

_STORED = {Kind.INT: "int64", Kind.BOOL: "bool"}


def size_variable(name: str) -> Atom:
    return sums.variable(name, 0, MOST_ELEMENTS - 1)


def _dense(signature: Any) -> tuple[int, ...] | None:
    """C order's strides, in bytes."""
    if signature is None:
        return None
    shape, dtype = signature
    after = (shape[at + 1 :] for at in range(len(shape)))
    return tuple(math.prod(rest, start=dtypes.ITEM_BYTES[dtype]) for rest in after)


def _written_over(node: Node) -> Sequence[Node]:
    """The arrays whose elements it may be, unchanged."""
    if node.op == "select":
        return node.args[1:]
    passes = node.op == "scatter" or role(node) in (Role.VIEW, Role.BROADCAST)
    return node.args[:1] if passes else ()


class Entry:
    """An op's forward, or with `gradient` its backward."""

    def __init__(self, order: Order, op: Op, gradient: Gradient | None = None) -> None:
        self.order, self.forward, self.gradient = order, op.forward, gradient
        definition, self.function = order.operation.definition, op.forward
        self.name = definition.name + ("_grad" if gradient else "")
        names = [each.name for each in definition.inputs]
        # Each input that is present, with the shape that a flag gives it, if one does.
        self.inputs: dict[Node, Dims | None] = {
            node: order.shapes[name]
            for node, name in zip(op.forward.graph.inputs, names)
            if name in order.shapes
        }
        if gradient:
            self._wire(gradient, names)
        self.numbers: list[Attribute] = [
            each
            for each in definition.attrs
            if each.type in NUMBERS and order.fixed.get(each.name, 0) is not None
        ]
        self.sizes = size_names(order.shapes)
        self.seeds = self.function.graph.seeds
        program = self.function.program
        self._shaping = {
            node
            for each in (op.forward.program, program)
            for node in ancestors([*each.switches, *(one.condition for one in each.graph.checks)])
        }
        bases = walk((node for node in program.nodes if node.op == "scatter"), _written_over)
        # For each input that a scatter may leave in place: which output is the very same array.
        count = len(self.function.graph.outputs)
        self.aliases = {
            node: sums.variable(f"({node.param[0]} is output)", 0, count)
            for node in self.inputs
            if node in bases
        }

    def _wire(self, gradient: Gradient, names: Sequence[str]) -> None:
        (function, wiring), shapes = gradient, self.order.shapes
        given = [name in shapes or self._default(name) is None for name in names]
        self.function = function.only([given[at] for at in wiring.targets])
        saved = {at: shapes.get(names[source]) for at, source in wiring.saved_inputs.items()}
        if not saved:  # The first cotangent stands for the op's one input.
            saved[min(wiring.cotangents)] = shapes.get(names[0])
        nodes = enumerate(function.graph.inputs)
        absent = {at for at in wiring.saved_inputs if saved[at] is None}
        self.inputs = {node: saved.get(at) for at, node in nodes if at not in absent}

    def _default(self, name: str) -> Any:
        return next(e.default for e in self.order.operation.definition.inputs if e.name == name)

    def arguments(self, target: str) -> list[Node | str]:
        """What a call puts in the slots after the buffers'."""
        attributes = [self.order.operation.attrs[each.name] for each in self.numbers]
        around = TASKS if target == "cpu" else ALIGNED
        aliases = [each.source for each in self.aliases.values()]
        return [*self.seeds, *attributes, *self.sizes, around.source, *aliases]

    def _signatures(self, recording: Recording, dtype: str) -> list[Any]:
        """Of the forward."""
        found = []
        for parameter in self.forward.parameters:
            node, name = parameter.node, parameter.name
            if node.host:
                fixed = self.order.fixed
                found.append(fixed[name] if name in fixed else unknown(recording, node))
            elif name in self.order.shapes:
                shape = tuple(
                    recording.variable(size_variable(n)) if isinstance(n, str) else n
                    for n in self.order.shapes[name]
                )
                found.append((shape, _STORED.get(node.kind, dtype)))
            else:
                found.append(self._default(name))
        return found

    def record(
        self, dtype: str, target: str, sample: Mapping[Atom, int], general: bool
    ) -> Candidate:
        recording = Recording(sample, general, self._shaping)
        signatures, bound = self._signatures(recording, dtype), dict[Node, Any]()

        def call_of(function: Function, signatures: Sequence[Any]) -> Call:
            for node, value in zip(function.graph.parameters, signatures):
                is_number = not node.host and isinstance(value, int | float)
                given = ((), None) if is_number else value
                bound[node] = value if node.host or value is None else array_type(given)
            evaluator = partial(RecordingEvaluator, recording)
            return Call(function.name, function.program, signatures, evaluator)

        encode = partial(Encoder(self.arguments(target), recording, bound).encode, self.inputs)
        try:
            call = call_of(self.forward, signatures)
            if self.gradient:
                call = call_of(self.function, self._for_gradient(self.gradient, call))
            found = call.specialise()
        except (TypeError, ValueError) as problem:
            return encode(str(problem))
        plan = self._plan(call, found.outputs, target, recording)
        try:
            for node in kernel_arguments(plan):
                if node not in self.seeds:
                    call.value(node)
        except TypeError as problem:
            return encode(str(problem))
        return encode(Planned(call, found, plan))

    def _for_gradient(self, gradient: Gradient, forward: Call) -> list[Any]:
        results, wiring = forward.specialise().outputs, gradient.wiring
        given = gradient.arguments(self.forward, forward.signatures, results, results)
        if not wiring.saved_inputs:
            first = min(wiring.cotangents)
            given[first] = forward.signatures[0][0], given[first][1]
        return given

    def _plan(self, call: Call, outputs: Sequence[Any], target: str, recording: Recording) -> Plan:
        lengths = [recording.variable(size_variable(name)) for name in self.sizes]
        if all(each.example for each in lengths):
            for each in lengths:  # Most expressions are simpler where no size is 0.
                each.guarded()
        given = dict(zip(call.program.graph.parameters, call.signatures))
        strides = {node: _dense(given[node]) for node in self.inputs}
        aligned = target == "cpu" or sizes.bets(recording.variable(ALIGNED))
        misaligned: list[Node | int] = [] if aligned else [*strides, *range(len(outputs))]
        present = [at for at, output in enumerate(outputs) if output]
        aliases = [
            (node, at)
            for node, alias in self.aliases.items()
            for number, at in enumerate(present, 1)
            if outputs[at][1] == given[node][1] and recording.variable(alias) == number
        ]
        cpu = CpuModel(recording.variable(TASKS))  # type: ignore[arg-type]
        return call.plan(target, strides, [*map(_dense, outputs)], misaligned, aliases, cpu)


def entries(order: Order) -> list[Entry]:
    """The op, and its gradient if that has anything to give."""
    op = Op(lambda: order.operation)
    gradient = op.forward.gradient_for([True] * len(op.forward.parameters))
    names = [each.name for each in order.operation.definition.inputs]
    wanted = gradient and any(names[at] in order.shapes for at in gradient.wiring.targets)
    return [Entry(order, op), *([Entry(order, op, gradient)] if wanted else [])]
