"""The bytes of global memory that a CUDA plan moves, and the fewest that any plan could."""

from collections import Counter
from collections.abc import Collection, Sequence

from opgen.ir import dtypes
from opgen.ir.sizes import example
from opgen.plan.flow import Flow
from opgen.plan.launch import Launch
from opgen.plan.passes import BodyBuilder
from opgen.plan.terms import (
    Buffer,
    Lookup,
    Ordered,
    Ranking,
    Store,
    Term,
    Update,
    read_from,
    volume,
)


def moved(flow: Flow, builder: BodyBuilder) -> tuple[tuple[Buffer, int], ...]:
    """By one launch. What many elements share, such as a weight, is in cache and counts once.

    A lookup counts the elements that it reads. Where one pass would thus read more than all of a
    buffer, as the taps of a window or repeated indices do, the cache has the rest.
    """
    passes = builder.body.passes
    uses = Counter(op.slot for each in passes for op in (*each.reads, *each.starts))
    lookups: dict[Term | None, Term] = {t.address: t for t in flow.terms if isinstance(t, Lookup)}
    tables = set(map(read_from, lookups.values()))
    ordered = {s.target: s for s in flow.kernel.stores if isinstance(s.value, Ordered)}
    found, by_pass = Counter[Buffer](), Counter[tuple[Buffer, int]]()
    for op, access in zip(builder.body.operands, builder.accesses):
        if not isinstance(buffer := access.source, Buffer):
            continue
        size, term = dtypes.ITEM_BYTES[buffer.dtype], lookups.get(access, access)
        if op.role in ("slots", "ranks"):
            found[buffer] += example(_ordered_elements(ordered[access])) * size
        elif op.role in ("load", "table"):
            size *= example(volume(flow.loops(term)))
            for at in range(uses[op.slot] if op.slot in uses and flow.is_streamed(term) else 1):
                by_pass[buffer, at] += size
        else:
            found[buffer] += example(volume(access.strides)) * size
    for (buffer, _), size in by_pass.items():
        found[buffer] += min(size, _distinct_bytes(buffer)) if buffer in tables else size
    return tuple(found.items())


def _ordered_elements(store: Store) -> int:
    """Every index is taken to be in range. To add is to read and to write."""
    if isinstance(store.value, Ranking):
        return volume(store.target.strides) * store.value.count
    assert isinstance(store.value, Update)
    return volume(store.space) * (2 if store.value.how == "add" else 1)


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
        size *= example(length) if example(stride) else 1
    return size
