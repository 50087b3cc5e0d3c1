"""One kernel made ready to launch: the variant to compile, and the words of its `Params`.

Both targets walk a kernel the same way. A task is a tile of three loops, at one point of all the
others: a run of *lanes*, the *segments* that a reduction spans besides, and a block of *rows*. The
`Walk` of each target's `tile` header reads what `_walk` writes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from opgen.codegen.machines import Cpu, ceil_div, clamp
from opgen.codegen.passes import Body, BodyBuilder
from opgen.codegen.schedule import Cut, Kernel, cut
from opgen.codegen.terms import Access, Buffer, Var, volume
from opgen.ir import dtypes
from opgen.ir.evaluate import Evaluator
from opgen.ir.node import Node

_PIECE = 1024  # as in cpu/tile.h: the widest tile of columns, and the draws made at once
_ROW_CACHE = 1 << 18  # elements of a row that are still worth keeping between passes
_STREAM_BYTES = 12 << 20  # of output, from which stores go around the cache
_CUDA_BLOCK = 256


class Threads(NamedTuple):
    """What a CUDA variant fixes at compile time."""

    index: str  # the type of offsets
    pack: int  # elements that a thread moves at once
    steps: int  # packs that it holds in registers; 0 where it loops over a long row
    bound: int  # most threads in a block
    grid_rank: int
    segment_rank: int
    tiled: tuple[int, ...]  # where the grid counts runs, segments and rows, or -1
    early: tuple[int, ...]  # the operands that are loaded before any work starts


class Variant(NamedTuple):
    real: str
    form: str  # pointwise, rows or columns
    body: Body
    threads: Threads | None = None


class Launch(NamedTuple):
    variant: Variant
    accesses: list[Access]
    words: list[int]
    buffers: list[tuple[int, Buffer]]  # these words are offsets, to which an address is added
    values: list[tuple[int, Node]]  # these hold a scalar's bits or a seed
    tasks: int  # on CUDA, blocks
    block: tuple[int, int] = (1, 1)
    parallel: bool = False
    scratch: int = 0


def _form(kernel: Kernel) -> str:
    return "columns" if kernel.columns else "rows" if kernel.over else "pointwise"


def _whole(loop: Var) -> Cut:
    return cut(loop, loop.size)


def _tile(kernel: Kernel, run: int, rows: Cut) -> tuple[Cut, Cut, Cut]:
    """The tile's lanes, segments and rows. `run` counts where the lanes are not reduced."""
    lane, chunks = kernel.lane, kernel.chunks
    if chunks and chunks.loop is lane:
        lanes, chunks = chunks, None
    else:
        lanes = _whole(lane) if lane in kernel.over else cut(lane, run)
    others = [loop for loop in kernel.over if loop is not lane]
    return lanes, chunks or _whole(others[-1] if others else Var(1)), rows


def _divisor(size: int) -> tuple[int, int]:
    """Magic and shift: n // size == (mulhi(n, magic) + n) >> shift, for n below 2**31."""
    shift = (size - 1).bit_length()
    return (((1 << shift) - size << 32) // size + 1) & 0xFFFFFFFF, shift


def _stride(access: Access, by: Cut) -> int:
    return access.strides.get(by.loop, 0) * by.step + access.strides.get(by.count, 0)


def _walk(
    accesses: Sequence[Access], tile: Sequence[Cut], counters: Sequence[Cut], extra: Sequence[int]
) -> list[int]:
    words = list(extra)
    for each in tile:
        words += [each.loop.size, each.step, *(a.strides.get(each.loop, 0) for a in accesses)]
    for each in counters:
        size = each.count.size
        words += [size, *_divisor(size), *(_stride(access, each) for access in accesses)]
    return words


def _rest(loops: Sequence[Var], tile: Sequence[Cut]) -> list[Cut]:
    """The loops outside the tile, fastest first."""
    return [cut(loop, 1) for loop in reversed(loops) if all(loop is not each.loop for each in tile)]


def _fields(
    builder: BodyBuilder,
) -> tuple[list[int], list[tuple[int, Buffer]], list[tuple[int, Node]]]:
    words, buffers = [], []
    for at, access in enumerate(builder.accesses):
        if isinstance(access.source, Buffer):
            buffers.append((at, access.source))
            words.append(access.offset * dtypes.ITEM_BYTES[access.source.dtype])
        else:
            words.append(access.offset)
    values = list(enumerate([*builder.scalars, *builder.seeds], len(words)))
    return words + [0] * len(values), buffers, values


def _cpu_run(kernel: Kernel, body: Body) -> int:
    """How many lanes go into one task, where they are not reduced."""
    lane = kernel.lane
    if kernel.columns:
        length = kernel.chunks.step if kernel.chunks else volume(kernel.over)
        others = (
            volume(kernel.rows) // lane.size * (kernel.chunks.count.size if kernel.chunks else 1)
        )
        rereads = len(body.passes) > 1 and length * 64 <= _ROW_CACHE // 4
        run = _PIECE
        while run > 32 and (
            others * ceil_div(lane.size, run) < Cpu.TASKS
            or (rereads and length * run > _ROW_CACHE // 4)
        ):
            run //= 2
        return run
    if len(kernel.space) > 1:
        if any(each.mode == "strided" and each.role != "draw" for each in body.operands):
            return 256  # the next rows use the rest of each cache line
        if any(each.role == "draw" and each.mode == "strided" for each in body.operands):
            return _PIECE  # the next rows use the other words of each Philox call
    return (
        Cpu.TASK
        if lane.size > 2 * Cpu.TASK
        else max(lane.size // 64 * 32, _PIECE)
        if len(kernel.space) == 1
        else lane.size
    )


def for_cpu(kernel: Kernel, evaluate: Evaluator, real: str) -> Launch:
    length = volume(kernel.over) * (32 if kernel.columns else 1)
    builder = BodyBuilder(kernel, evaluate, keeps=length <= _ROW_CACHE)
    body = builder.body
    run = _cpu_run(kernel, body)
    outer = [loop for loop in kernel.rows if loop is not kernel.lane]
    per_row = volume(kernel.over) * (
        1 if kernel.lane in kernel.over else min(run, kernel.lane.size)
    )
    rows = kernel.blocks or cut(outer[-1] if outer else Var(1), max(Cpu.TASK // per_row, 1))
    tile = _tile(kernel, run, rows)
    grid, segments = [*tile, *_rest(outer, tile)], _rest(kernel.over, tile)

    elements = volume(kernel.space)
    written = sum(
        dtypes.ITEM_BYTES[op.dtype] for op, _ in body.passes[-1].writes if op.role == "store"
    )
    vectors = ceil_div(min(tile[0].step, kernel.lane.size), 16)
    # An odd number of cache lines between the row buffers keeps them from aliasing.
    kept_bytes = (2 * vectors * tile[1].step * volume(each.loop for each in segments) | 5) * 64
    extra = [elements * written >= _STREAM_BYTES, kept_bytes, len(grid), len(segments)]
    words, buffers, values = _fields(builder)
    words += _walk(builder.accesses, tile, [*grid, *segments], extra)
    work = elements * (
        8 + sum(each.cost + 2 * len(each.reads) for each in body.passes) + 30 * len(body.seeds)
    )
    return Launch(
        *(Variant(real, _form(kernel), body), builder.accesses, words, buffers, values),
        tasks=volume(each.count for each in grid),
        parallel=work >= 24 * Cpu.PARALLEL,
        scratch=kept_bytes * len(body.kept),
    )


def _power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


def _register_bound(body: Body, real: str) -> int:
    """The most threads in a block that leave each enough registers for its share of a row."""
    wide = dtypes.ITEM_BYTES[real]
    held = [
        dtypes.ITEM_BYTES[op.dtype]
        for op in body.operands
        if op.role == "load" and op.per_row and op.mode != "shared"
    ]
    held += [wide for op in body.operands if op.role == "partial"]
    held += [8 if each.type == "Int" else wide for each in body.kept]
    bytes_each = sum(held) + 4 * len(body.seeds) + (8 if wide == 8 else 0)
    return 1024 if bytes_each <= 4 else 512 if bytes_each <= 12 else 256 if bytes_each <= 40 else 0


def for_cuda(kernel: Kernel, evaluate: Evaluator, real: str) -> Launch:
    form, lane = _form(kernel), kernel.lane
    builder = BodyBuilder(kernel, evaluate, keeps=form == "rows")
    narrowest = min(
        (
            dtypes.ITEM_BYTES[op.dtype]
            for op in builder.body.operands
            if op.type == "Real" and op.mode == "unit"
        ),
        default=4,
    )
    pack = 8 if narrowest == 2 and real == "float32" else 4
    tile = _tile(kernel, pack, kernel.blocks or _whole(Var(1)))
    cuts = [
        form != "rows" or tile[0] is kernel.chunks,
        tile[1] is kernel.chunks,
        bool(kernel.blocks),
    ]
    grid = [each for each, used in zip(tile, cuts) if used]
    tiled = [sum(cuts[:at]) if used else -1 for at, used in enumerate(cuts)]
    grid += _rest(kernel.rows, tile)
    grid = grid or [cut(Var(1), 1)]
    segments = _rest(kernel.over, tile)
    tasks = volume(each.count for each in grid)
    packs = ceil_div(tile[0].step, pack)  # in a run
    share = packs * tile[1].step * volume(each.loop for each in segments)  # packs in a row

    steps, bound = 0, _CUDA_BLOCK
    if form == "pointwise":
        steps = 2 if sum(op.role == "load" for op in builder.body.operands) <= 4 else 1
        block, per_block = (_CUDA_BLOCK, 1), _CUDA_BLOCK * steps
    elif form == "columns":
        width = min(_power_of_two(tile[0].count.size), 32 if share <= 256 else 8)
        depth = min(_CUDA_BLOCK // width, _power_of_two(share))
        block, per_block = (_CUDA_BLOCK // depth, depth), _CUDA_BLOCK // depth
    else:
        steps, bound = (8 if real == "float64" else 16) // pack, _register_bound(builder.body, real)
        if share > steps * bound:
            steps, bound = 0, 512 if bound >= 512 else _CUDA_BLOCK
            builder = BodyBuilder(kernel, evaluate, keeps=False)
        team = clamp(_power_of_two(ceil_div(share, steps or 1)), 1, bound)
        per_block = max(128 // team, 1)
        block = team, per_block

    reach = max(
        sum(abs(stride) * (loop.size + 64) for loop, stride in access.strides.items())
        for access in builder.accesses
    )
    index = "int" if max(reach, tasks, share * pack) < 2**31 - 2**16 else "long long"
    has_segments = tile[1].loop in kernel.over
    streamed = (op for each in builder.body.passes for op in each.reads if op.role == "load")
    early = {
        op.slot
        for op in streamed
        if form == "pointwise" or (steps and op.per_row and op.mode != "shared")
    }
    ranks = len(grid), len(segments) + has_segments
    threads = Threads(index, pack, steps, bound, *ranks, tuple(tiled), tuple(sorted(early)))
    words, buffers, values = _fields(builder)
    words += _walk(
        builder.accesses, tile, [*grid, *segments], [tasks, share, packs, *_divisor(packs)]
    )
    variant = Variant(real, form, builder.body, threads)
    return Launch(
        variant, builder.accesses, words, buffers, values, ceil_div(tasks, per_block), block
    )
