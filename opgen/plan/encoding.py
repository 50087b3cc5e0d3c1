"""A plan as the executor reads it: the words of `OpgenPlan` in runtime/native/executor.h."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from opgen.ir import dtypes
from opgen.ir.node import Node
from opgen.plan.call import Call
from opgen.plan.host import HostProgram, StepList
from opgen.plan.planner import Plan, Specialised
from opgen.plan.terms import Buffer

MOST_WORDS = 16384  # of a kernel's argument, which the executor keeps on its stack
_MOST_CUDA_WORDS = 512

Patches = list[tuple[int, int]]  # a call adds the slot to the word


class Encoded(NamedTuple):
    data: bytes
    sizes: list[int]  # of the buffers, in bytes
    arguments: list[Node]  # their slots follow the buffers'
    step_count: int
    values: dict[Node, int]  # the slot of each argument of the kernels
    patches: list[Patches]  # for each launch
    draws: bool


def pack(words: Iterable[int]) -> bytes:
    return array("Q", [word % 2**64 for word in words]).tobytes()


def _size_of(buffer: Buffer | None) -> int:
    return math.prod(buffer.shape) * dtypes.ITEM_BYTES[buffer.dtype] if buffer else 0


def kernel_arguments(plan: Plan) -> list[Node]:
    return [*dict.fromkeys(node for each in plan.launches for _, node in each.params.values)]


def _patches(plan: Plan, buffers: Sequence[Buffer | None], host: StepList) -> list[Patches]:
    slots: dict[object, int] = {buffer: at for at, buffer in enumerate(buffers)}
    slots.update(host.values.items())
    return [[(word, slots[each]) for word, each in one.params.patches] for one in plan.launches]


def plan_words(
    name: str, plan: Plan, buffers: Sequence[Buffer | None], host: StepList, draws: bool
) -> list[list[int]]:
    """In groups: the head with the buffers' sizes, the steps, and then each launch."""
    head = [len(buffers), len(plan.temporaries), len(host.arguments), len(host.steps)]
    groups = [[*head, len(plan.launches), draws, *map(_size_of, buffers)]]
    groups.append([*chain.from_iterable(host.steps)])
    for launch, patches in zip(plan.launches, _patches(plan, buffers, host)):
        fixed = launch.params.words
        if launch.variant.threads and len(fixed) > _MOST_CUDA_WORDS:
            raise ValueError(
                f"{name}: too many operands and unmergeable axes for one CUDA kernel; "
                "make the inputs contiguous, or fuse less"
            )
        if len(fixed) > MOST_WORDS:
            raise ValueError(f"{name}: too many operands for one kernel; fuse less")
        head = [launch.tasks, *launch.block, launch.parallel, launch.scratch]
        groups.append([*head, len(fixed), len(patches), *fixed, *chain.from_iterable(patches)])
    return groups


def encode(plan: Plan, call: Call, specialised: Specialised) -> Encoded:
    """It serves every call that has `call.fixed` and these strides, and that passes its guards."""
    buffers = [*plan.inputs.values(), *plan.outputs, *plan.temporaries]
    host = HostProgram(call, len(buffers), kernel_arguments(plan), specialised.real)
    draws = specialised.draws and bool(call.program.graph.seeds)
    data = pack(chain.from_iterable(plan_words(call.name, plan, buffers, host, draws)))
    sizes, patches = list(map(_size_of, buffers)), _patches(plan, buffers, host)
    return Encoded(data, sizes, host.arguments, len(host.steps), host.values, patches, draws)
