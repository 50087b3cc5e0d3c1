"""Runs an exported plan on Python's own executor and kernels, so that no library is built."""

from array import array
from functools import partial
from itertools import chain

import numpy as np
from export_calls import SEED

from opgen.ir import dtypes
from opgen.plan.call import to_word
from opgen.plan.encoding import pack
from opgen.plan.machines import CpuModel
from opgen.runtime import host
from opgen.runtime.cuda import simulator
from opgen.runtime.native import loader


def resolved(entry, candidate, sizes, numbers, machine=CpuModel.TASKS):
    """The plan's words and slots for a call, or None if a guard fails."""
    words = [*chain.from_iterable(candidate.words)]
    given = [*[SEED] * len(entry.seeds), *numbers, *map(sizes.get, entry.sizes), machine]
    given += [0] * len(entry.aliases)
    slots = array("Q", [*[0] * words[0], *map(to_word, given), *[0] * words[3]])
    if not loader.extension().evaluate(pack(words), slots):
        return None
    for word, slot in candidate.fills:
        words[word] = slots[slot]
    return words, slots


def serving(entry, candidates, sizes, numbers, machine=CpuModel.TASKS):
    """Each candidate whose guards hold, with its words and slots. The library's choice is first."""
    found = [(each, resolved(entry, each, sizes, numbers, machine)) for each in candidates]
    valid = [(each, *made) for each, made in found if made]
    return sorted(valid, key=lambda each: each[2][each[0].cost_slot])


def output_shapes(entry, candidate, slots):
    sizes = iter(candidate.shape_slots)
    flagged = [dims is not None for dims in entry.inputs.values()] + [False] * len(candidate.arrays)
    shapes = [
        None if given else tuple(slots[next(sizes)] for _ in each.shape)
        for each, given in zip(candidate.arrays, flagged)
    ]
    return shapes[len(entry.inputs) :]


def guarded_copy(values, offset):
    """It starts `offset` elements past an aligned address, with a margin to show stray writes."""
    room = np.full(values.nbytes + 512, 0xFF, np.uint8)
    start = 128 + -room.ctypes.data % 64 + offset * values.itemsize
    copy = room[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    return (
        copy,
        lambda: (room[:start] == 0xFF).all() and (room[start + values.nbytes :] == 0xFF).all(),
    )


def run(entry, target, candidate, words, slots, inputs, offset=0):
    device = host.CPU if target == "cpu" else simulator.device()
    code = entry.function.code
    kernels = [
        device.kernel(code.key(each, target), partial(code.source, each, target), code.kernel_name)
        for each in candidate.variants
    ]
    types = zip(output_shapes(entry, candidate, slots), candidate.arrays[len(inputs) :])
    outputs = [np.empty(shape, dtypes.to_numpy(each.dtype)) for shape, each in types]
    arrays, margins = zip(*(guarded_copy(each, offset) for each in (*inputs, *outputs)))
    for at, (copy, source) in enumerate(zip(arrays, [*inputs, *[None] * len(outputs)])):
        if source is not None:
            copy[...] = source
        slots[at] = copy.ctypes.data
    library, where = loader.load(), pack([*device.head, *kernels, 0])
    assert not library.opgen_run(pack(words), where, slots.buffer_info()[0], None), (
        library.opgen_error()
    )
    assert all(is_whole() for is_whole in margins)
    return arrays[len(inputs) :]
