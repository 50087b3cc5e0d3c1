"""One kernel made ready to launch: the variant to compile, and the words of its `Params`.

Both targets walk a kernel the same way. A task is a tile of three loops, at one point of all the
others: a run of *lanes*, the *segments* that a reduction spans besides, and a block of *rows*. The
`Walk` in each target's `tile` header reads what `pack` writes.
"""

from collections.abc import Sequence
from itertools import permutations
from typing import NamedTuple

from opgen.ir import dtypes
from opgen.ir.node import Node
from opgen.ir.sizes import happens, least
from opgen.plan.body import Body
from opgen.plan.passes import BodyBuilder
from opgen.plan.schedule import Kernel
from opgen.plan.terms import Access, Buffer, Cut, Var, cut


class Held(NamedTuple):
    """What a CUDA thread has for each of its packs: a kept value, or a partial sum."""

    name: str
    dtype: str
    shared: int  # packs in shared memory; the rest are in registers


class Threads(NamedTuple):
    """What a CUDA variant fixes at compile time."""

    index_type: str
    pack: int  # elements that a thread moves at once
    whole: bool  # every pack is full and aligned
    skewed_by: int  # the operand to whose 16-byte boundaries each row's packs are moved, or -1
    team: int  # threads that share a row; 0 where each pack is a task of its own
    teams: int  # in a block
    steps: int  # packs for each thread; 0 where it loops over a long row
    batches: tuple[int, ...]  # for each pass, the packs that are loaded before the first is used
    held: tuple[Held, ...]
    prefetched: tuple[int, ...]  # operands that the first pass asks for, ahead of their loads
    grid_rank: int
    segment_rank: int
    tiled: tuple[int, ...]  # where the grid counts runs, segments and rows, or -1
    tracks: tuple[int, ...]  # for each operand, which of the `Walk`'s strides are its own


class Variant(NamedTuple):
    """All that the text of a kernel depends on."""

    real: str
    form: str  # pointwise, rows or columns
    body: Body
    threads: Threads | None = None
    # For the CPU:
    segmented: bool = False  # a row is more than one run
    crossed: tuple[int, ...] = ()  # the operands that each tile transposes first
    fixed_steps: tuple[tuple[int, int], ...] = ()  # operands whose stride along the lanes is known
    # For both:
    paired: tuple[tuple[int, int], ...] = ()  # stores of even and odd elements, made as one
    short_results: bool = False  # only 16-bit floats depend on its loose calls and its tails
    # For CUDA:
    listed: bool = False  # one launch serves many calls, whose `Params` it finds in a table


class Params(NamedTuple):
    accesses: list[Access]
    words: list[int]
    buffers: list[tuple[int, Buffer]]  # these words are offsets, to which an address is added
    values: list[tuple[int, Node]]  # these hold a scalar's bits or a seed

    @property
    def patches(self) -> list[tuple[int, Buffer | Node]]:
        return [*self.buffers, *self.values]


class Launch(NamedTuple):
    variant: Variant
    params: Params
    tasks: int  # on CUDA, blocks
    block: tuple[int, int] = (1, 1)
    parallel: bool = False
    scratch: int = 0
    trips: int = 1  # on CUDA, of each loop that is not unrolled
    moved: tuple[tuple[Buffer, int], ...] = ()  # on CUDA, the bytes that it reads or writes
    crowded: bool = False  # on CUDA, it holds so much that it can have few loads in flight


class Tile(NamedTuple):
    lanes: Cut
    segments: Cut
    rows: Cut

    def rest(self, loops: Sequence[Var]) -> list[Cut]:
        """Those of `loops` that are outside the tile, fastest first."""
        inside = [each.loop for each in self]
        return [cut(loop, 1) for loop in reversed(loops) if loop not in inside]


def form_of(kernel: Kernel) -> str:
    return "columns" if kernel.columns else "rows" if kernel.over else "pointwise"


def whole(loop: Var) -> Cut:
    return cut(loop, loop.size)


def tile_of(kernel: Kernel, run: int, rows: Cut) -> Tile:
    """`run` counts where the lanes are not reduced."""
    lane, chunks = kernel.lane, kernel.chunks
    if chunks and chunks.loop is lane:
        lanes, chunks = chunks, None
    else:
        lanes = whole(lane) if lane in kernel.over else cut(lane, run)
    others = [loop for loop in kernel.over if loop is not lane]
    return Tile(lanes, chunks or whole(others[-1] if others else Var(1)), rows)


def paired(kernel: Kernel, builder: BodyBuilder) -> tuple[tuple[int, int], ...]:
    """The stores that fill the even and the odd elements of one run."""
    stores = [op.slot for op, _ in builder.body.passes[-1].writes if op.role == "store"]
    places = [(slot, builder.accesses[slot]) for slot in stores]
    return tuple(
        (first, second)
        for (first, even), (second, odd) in permutations(places, 2)
        if even.source is odd.source
        and happens(even.strides.get(kernel.lane) == 2)
        and (even.offset + 1, even.strides) == (odd.offset, odd.strides)
    )


def divisor(size: int) -> tuple[int, int, int]:
    """Size, magic and shift: n // size == (mulhi(n, magic) + n) >> shift, for n below 2**31."""
    small = least(size, 2**31)
    shift = (small - 1).bit_length()
    return size, ((1 << shift) - small) * 2**32 // small + 1, shift


def pack(
    builder: BodyBuilder,
    head: Sequence[int],
    tile: Tile,
    counters: Sequence[Cut],
    tracks: Sequence[int] = (),
) -> Params:
    """`head` is the start of the `Walk`, which differs between targets.

    `tracks` are `Threads`'. The CPU has none, and takes plain sizes where CUDA takes divisors.
    """
    accesses, words, buffers = builder.accesses, list[int](), []
    for access in accesses:
        if isinstance(access.source, Buffer):
            buffers.append((len(words), access.source))
            words.append(access.offset * dtypes.ITEM_BYTES[access.source.dtype])
        else:
            words.append(access.offset)
    values = list(enumerate([*builder.scalars, *builder.seeds], len(words)))
    words += [*[0] * len(values), *builder.numbers.values(), *head]
    walked = dict(zip(tracks, accesses)).values() if tracks else accesses
    for loop, step, counter, dealt in tile:
        # Where rows are dealt out, the size is that of the tasks which get one in the last round.
        size = loop.size - (step - 1) * counter.size if dealt else loop.size
        apart = counter.size if dealt else 1
        words += [size, step, *(a.strides.get(loop, 0) * apart for a in walked)]
    for loop, step, counter, dealt in counters:
        words += divisor(counter.size) if tracks else [counter.size]
        apart = 1 if dealt else step
        words += [a.strides.get(loop, 0) * apart + a.strides.get(counter, 0) for a in walked]
    return Params(accesses, words, buffers, values)
