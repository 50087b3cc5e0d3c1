"""The bytes of global memory that a CUDA plan moves, and the fewest that any plan could."""

from collections import Counter
from collections.abc import Collection, Sequence

from opgen.ir import dtypes
from opgen.plan.flow import Flow
from opgen.plan.launch import Launch
from opgen.plan.passes import BodyBuilder
from opgen.plan.terms import Buffer, volume


def moved(flow: Flow, builder: BodyBuilder) -> tuple[tuple[Buffer, int], ...]:
    """By one launch. What many elements share, such as a weight, is in cache and counts once."""
    reads = Counter(op.slot for each in builder.body.passes for op in each.reads)
    found = Counter[Buffer]()
    for slot, access in enumerate(builder.accesses):
        if isinstance(access.source, Buffer):
            times = reads[slot] if slot in reads and flow.is_streamed(access) else 1
            size = dtypes.ITEM_BYTES[access.source.dtype]
            found[access.source] += times * volume(access.strides) * size
    return tuple(found.items())


def total(launches: Sequence[Launch]) -> int:
    return sum(size for launch in launches for _, size in launch.moved)


def ratio(launches: Sequence[Launch], own: Collection[Buffer | None]) -> float:
    """Over moving once what the launches need of `own`, the arguments and results."""
    needed = Counter[Buffer]()
    for launch in launches:
        needed.update({buffer: size for buffer, size in launch.moved if buffer in own})
    least = sum(min(size, _distinct_bytes(buffer)) for buffer, size in needed.items())
    return total(launches) / least if least else 1.0


def _distinct_bytes(buffer: Buffer) -> int:
    size = dtypes.ITEM_BYTES[buffer.dtype]
    for length, stride in zip(buffer.shape, buffer.strides or ()):
        size *= length if stride else 1
    return size
