"""The packs of a CUDA kernel: their size, and where they start in its arrays."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from opgen.ir import dtypes
from opgen.ir.sizes import bets, heuristic, is_one
from opgen.plan.cuda_teams import slides
from opgen.plan.flow import Flow
from opgen.plan.machines import GpuModel
from opgen.plan.terms import (
    Access,
    Address,
    Bound,
    Buffer,
    Lookup,
    Ordered,
    Scan,
    Update,
    Var,
)

_VECTOR = 16  # bytes in the widest load
_PHILOX_WORDS = 4


def _accesses(flow: Flow) -> list[Access]:
    """Those that no index moves."""
    stores = [*flow.kernel.stores, *flow.kernel.row_stores]
    targets = [store.target for store in stores if not isinstance(store.value, Ordered)]
    return [*(t for t in flow.terms if isinstance(t, Access)), *targets]


def _lookups(flow: Flow) -> list[tuple[Address, Lookup]]:
    """With the slots of a scatter."""
    found = [term.slot if isinstance(term, Update) else term for term in flow.terms]
    return [(each.address, each) for each in found if isinstance(each, Lookup) and each.address]


def pack_size(flow: Flow, real: str) -> int:
    """Enough elements for 16 bytes of a half type, and for all four words of a Philox call."""
    scanned = sum(len(term.args) for term in flow.terms if isinstance(term, Scan))
    if flow.kernel.columns and scanned > 1:
        return 4  # Each column of a pack has its own carries, which would fill the registers.
    accesses = [*_accesses(flow), *(address for address, _ in _lookups(flow))]
    buffers = [each.source for each in accesses if flow.mode(each) == "unit"]
    sizes = [dtypes.ITEM_BYTES[each.dtype] for each in buffers if isinstance(each, Buffer)]
    taps = sum(slides(flow, term) for term in flow.terms)  # each has some work for each pack
    return 8 if (2 in sizes or taps > 1) and real == "float32" else 4


def _is_dense(access: Access, lane: Var) -> bool:
    return is_one(access.strides.get(lane, 0))


def _is_aligned(access: Access, lane: Var, size: int, bounds: Sequence[Bound] = ()) -> bool:
    """Whether each pack starts at a vector's first byte, or at a Philox call's first word.

    Where a lookup's packs slide along one of its `bounds`, it is that axis that must start and end
    at a vector's boundary.
    """
    source, unit = access.source, _PHILOX_WORDS
    if not _is_dense(access, lane) or (not isinstance(source, Buffer) and source.op == "index"):
        return True
    if isinstance(source, Buffer):
        if not source.aligned:
            return False
        unit = min(size, _VECTOR // dtypes.ITEM_BYTES[source.dtype])
    offset, steps, starts = access.offset, Counter(access.strides), list[int]()
    del steps[lane]
    for position, by, length, stride in bounds:
        if lane in position.strides:
            offset -= position.offset
            steps.subtract({loop: n for loop, n in position.strides.items() if loop is not lane})
            starts.append(length)
        elif by:
            starts.append(stride)
    return all(bets(start % unit == 0) for start in (offset, *steps.values(), *starts))


def all_aligned(flow: Flow, size: int) -> bool:
    lane = flow.kernel.lane
    return all(_is_aligned(each, lane, size) for each in _accesses(flow)) and all(
        _is_aligned(address, lane, size, lookup.bounds)
        for address, lookup in _lookups(flow)
        if flow.has_one_index(lookup)
    )


@heuristic()
def skewing(flow: Flow, size: int) -> Access | None:
    """An array whose long rows start at different places in a pack. Addresses play no part."""
    kernel, lane = flow.kernel, flow.kernel.lane
    if kernel.over not in ([], [lane]) or kernel.blocks or lane.size < GpuModel.RUN:
        return None
    for each in _accesses(flow):
        if isinstance(each.source, Buffer) and _is_dense(each, lane):
            starts = [each.strides.get(loop, 0) for loop in kernel.space if loop is not lane]
            if all(starts) and each.offset % size == 0:
                return each if any(start % size for start in starts) else None
    return None
