"""The launch plan for one call signature: its buffers, and the kernels that fill them."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from opgen.ir import capacity, dtypes, shapes, validity
from opgen.ir.evaluate import AbsentError, Evaluator
from opgen.ir.node import Node, arrays, walk
from opgen.ir.sizes import plain
from opgen.plan import checkpoints, cpu_launch, cuda_choice, traffic
from opgen.plan.launch import Launch
from opgen.plan.layout import plan_layout
from opgen.plan.lower import Lowerer
from opgen.plan.machines import CpuModel, Machine
from opgen.plan.program import Program
from opgen.plan.schedule import Kernel, Scheduler
from opgen.plan.survey import Survey
from opgen.plan.terms import Access, Address, Buffer
from opgen.plan.writes import Writer


class Specialised(NamedTuple):
    """What one call's shapes, dtypes and switches make of a program, on any back end."""

    real: str  # the compute type
    outputs: list[tuple[tuple[int, ...], str] | None]  # shape and dtype; None where not present
    live: set[Node]
    draws: bool


def specialise(program: Program, evaluate: Evaluator) -> Specialised:
    """Checks that the shapes fit, which also joins the axes that belong together."""
    graph = program.graph
    present = [bool(evaluate(output.present)) for output in graph.outputs]
    live = walk(
        (node for node, wanted in zip(program.outputs, present) if wanted), evaluate.live_args
    )
    for node in live:
        if node.op == "absent" or (node.op == "input" and evaluate(node) is None):
            name = f"`{node.param[0]}`" if node.param else "an argument"
            raise AbsentError(f"{name} is None, but the formula computes with it")
        if node.op in ("broadcast", "sum_to"):
            shapes.broadcast_shapes(evaluate(node.shape), evaluate(node.args[0].shape))
        if not node.host:
            validity.check(node, evaluate)
    floats = dtypes.promote(*(evaluate(node.dtype) for node in program.float_inputs))
    outputs = [
        (tuple(map(plain, evaluate(node.shape))), evaluate(dtype) or floats or "float64")
        if wanted
        else None
        for node, dtype, wanted in zip(program.outputs, program.dtypes, present)
    ]
    widths = {floats or "float64", *map(evaluate.or_none, program.fixed_dtypes)}
    widths |= {output[1] for output in outputs if output}
    real = "float64" if "float64" in widths else "float32"
    return Specialised(real, outputs, set(live), any(node.op == "uniform" for node in live))


class Plan(NamedTuple):
    inputs: dict[Node, Buffer]
    outputs: list[Buffer | None]
    temporaries: list[Buffer]
    launches: list[Launch]
    in_place: set[tuple[Buffer, Buffer]]  # (input, output): they may be the same memory

    @property
    def traffic(self) -> float:
        """On CUDA, as a multiple of the minimum."""
        return traffic.ratio(self.launches, {*self.inputs.values(), *self.outputs})


def make_plan(
    program: Program,
    evaluate: Evaluator,
    specialised: Specialised,
    inputs: Mapping[Node, Buffer],
    out_strides: Sequence[tuple[int, ...] | None],
    target: str,
    out_aligned: Sequence[bool],
    aliases: Collection[tuple[Node, int]] = (),
    cpu: CpuModel | None = None,
) -> Plan:
    """`aliases` pairs an input with the position of an output that is the very same array."""
    require = partial(capacity.require_compilable, program.graph.name)
    require(capacity.operations(specialised.live), "operations", capacity.OPERATIONS)
    real = specialised.real
    outputs: list[Buffer | None] = []
    for output, found, strides, aligned in zip(
        program.graph.outputs, specialised.outputs, out_strides, out_aligned
    ):
        outputs.append(found and Buffer(output.name, *found, strides, aligned))
    survey = Survey(program, evaluate, specialised.live, inputs)
    require(len(survey.combining), "reductions and scans", capacity.REDUCTIONS)
    same = {(inputs[node], buffer) for node, at in aliases if (buffer := outputs[at])}
    writer = Writer(Lowerer(program, evaluate, survey), survey, real, same)
    stored = set(map(writer.store, checkpoints.choose(program, survey)))
    for buffer, node in zip(outputs, program.outputs):
        if buffer:
            writer.write(buffer, node)
    stores, terms = plan_layout(writer.roots)
    for buffer in outputs:
        if buffer and buffer.strides is None:  # it is empty
            buffer.lay_out(range(len(buffer.shape)))
    known = {*inputs.values(), *outputs}

    def schedule(machine: Machine) -> list[Kernel]:
        return Scheduler(stores, terms, machine, real, evaluate).run()

    if target == "cpu":
        kernels = schedule(cpu := cpu or CpuModel())
        launches = [cpu_launch.prepare(kernel, evaluate, real, cpu) for kernel in kernels]
    else:
        kernels, launches = cuda_choice.cheapest(schedule, evaluate, real, known)
    if _has_short_results(program, specialised):
        launches = [
            each._replace(variant=each.variant._replace(short_results=True)) for each in launches
        ]
    widest = max((len(each.params.accesses) for each in launches), default=0)
    require(widest, "arrays or slices in one kernel", capacity.OPERANDS)
    launches = checkpoints.share_memory(launches, stored) if stored else launches
    used = dict.fromkeys(buffer for each in launches for _, buffer in each.params.buffers)
    in_place = {
        (source, result)
        for source in inputs.values()
        for result, strides in zip(outputs, out_strides)
        if result and strides is not None and _may_overwrite(source, result, kernels, launches)
    }
    return Plan(dict(inputs), outputs, [b for b in used if b not in known], launches, in_place)


def _has_short_results(program: Program, specialised: Specialised) -> bool:
    """Whether loose calls or tails lead to some results, and those are all 16-bit floats."""
    calls = program.loose | program.stage.precision.tails.keys()
    reached = {
        output[1]
        for node, output in zip(program.outputs, specialised.outputs)
        if calls and output and not calls.isdisjoint(arrays([node]))
    }
    return specialised.real == "float32" and bool(reached) and reached <= {*dtypes.HALVES}


def _may_overwrite(
    source: Buffer, result: Buffer, kernels: Sequence[Kernel], launches: Sequence[Launch]
) -> bool:
    """Whether no element of `source` is read after that of `result` is written."""
    written: list[Access] = []
    for kernel, each in zip(kernels, launches):
        reads = [access for access in each.params.accesses if access.source is source]
        if reads and written:
            return False
        writes = [access for access in each.params.accesses if access.source is result]
        if reads and writes:
            everywhere = {store.target for store in kernel.stores}
            patterns = {(a.offset, frozenset(a.strides.items())) for a in (*reads, *writes)}
            looks = any(isinstance(access, Address) for access in (*reads, *writes))
            if looks or len(patterns) > 1 or not everywhere.issuperset(writes):
                return False
        written += writes
    return True
