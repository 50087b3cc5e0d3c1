"""A plan as the executor reads it: the words of `OpgenPlan` in runtime/native/executor.h."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

from opgen.ir import dtypes
from opgen.ir.node import Node
from opgen.plan.call import Call
from opgen.plan.host import HostProgram
from opgen.plan.planner import Plan, Specialised
from opgen.plan.terms import Buffer

MOST_WORDS = 16384  # of a kernel's argument, which the executor keeps on its stack


class Encoded(NamedTuple):
    data: bytes
    sizes: list[int]  # of the buffers, in bytes
    arguments: list[Node]  # their slots follow the buffers'
    step_count: int
    values: dict[Node, int]  # the slot of each argument of the kernels
    patches: list[list[tuple[int, int]]]  # for each launch: a call adds the slot to the word
    draws: bool


def pack(words: Iterable[int]) -> bytes:
    return array("Q", [word % 2**64 for word in words]).tobytes()


def _size_of(buffer: Buffer | None) -> int:
    return math.prod(buffer.shape) * dtypes.ITEM_BYTES[buffer.dtype] if buffer else 0


def encode(plan: Plan, call: Call, specialised: Specialised) -> Encoded:
    """It serves every call that has `call.fixed` and these strides, and that passes its guards."""
    buffers = [*plan.inputs.values(), *plan.outputs, *plan.temporaries]
    read = dict.fromkeys(node for launch in plan.launches for _, node in launch.params.values)
    host = HostProgram(call, len(buffers), list(read), specialised.real)
    slots: dict[object, int] = {buffer: at for at, buffer in enumerate(buffers)}
    slots.update(host.values.items())
    draws = specialised.draws and bool(call.program.graph.seeds)
    sizes, patches = list(map(_size_of, buffers)), []

    words = [len(buffers), len(plan.temporaries), len(host.arguments), len(host.steps)]
    words += [len(plan.launches), draws, *sizes, *chain.from_iterable(host.steps)]
    for launch in plan.launches:
        fixed = launch.params.words
        if len(fixed) > MOST_WORDS:
            raise ValueError(f"{call.name}: too many operands for one kernel; fuse less")
        patches.append([(word, slots[source]) for word, source in launch.params.patches])
        words += [launch.tasks, *launch.block, launch.parallel, launch.scratch]
        words += [len(fixed), len(patches[-1]), *fixed, *chain.from_iterable(patches[-1])]
    return Encoded(pack(words), sizes, host.arguments, len(host.steps), host.values, patches, draws)
