"""Maps a kernel onto CUDA threads: a team for each task, sized by the length of its row."""

from __future__ import annotations

from opgen.ir import dtypes
from opgen.ir.evaluate import Evaluator
from opgen.plan.launch import (
    Launch,
    Threads,
    Tile,
    Variant,
    divisor,
    form_of,
    pack,
    tile_of,
    whole,
)
from opgen.plan.machines import ceil_div, clamp
from opgen.plan.passes import Body, BodyBuilder, Operand
from opgen.plan.schedule import Cut, Kernel, cut
from opgen.plan.terms import Var, volume

_BLOCK = 256  # as in cuda/reduce.cuh
_ROW_BLOCK = 128  # the fewest threads in a block of short rows
_HELD_BYTES = 64  # of each operand, in the registers of one thread
_INT_REACH = 2**31 - 2**16  # leaves room for the threads past the end
# The bytes that a thread may hold for each element, and the block size that leaves it the
# registers for them.
_REGISTER_BOUNDS = ((4, 1024), (12, 512), (40, 256))


def _power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


def _is_streamed(operand: Operand) -> bool:
    return operand.role == "load" and operand.per_row and operand.mode != "shared"


def _pack_size(body: Body, real: str) -> int:
    """Enough elements for 16 bytes of a half type, and for all four words of a Philox call."""
    sizes = [dtypes.ITEM_BYTES[op.dtype] for op in body.operands if op.mode == "unit"]
    return 8 if 2 in sizes and real == "float32" else 4


def _register_bound(body: Body, real: str) -> int:
    """The largest team that can hold its row in registers; 0 if none can."""
    wide = dtypes.ITEM_BYTES[real]
    held = sum(dtypes.ITEM_BYTES[op.dtype] for op in body.operands if _is_streamed(op))
    held += sum(wide for op in body.operands if op.role == "partial")
    held += sum(8 if each.type == "Int" else wide for each in body.kept)
    held += 4 * len(body.seeds) + (8 if wide == 8 else 0)
    return next((threads for most, threads in _REGISTER_BOUNDS if held <= most), 0)


def _grid(kernel: Kernel, tile: Tile) -> tuple[list[Cut], tuple[int, ...]]:
    """The axes of the grid of tasks, and which of them count the tile's three loops."""
    used = [
        kernel.lane not in kernel.over or tile.lanes is kernel.chunks,
        tile.segments is kernel.chunks,
        kernel.blocks is not None,
    ]
    grid = [each for each, counted in zip(tile, used) if counted] + tile.rest(kernel.rows)
    tiled = tuple(sum(used[:at]) if counted else -1 for at, counted in enumerate(used))
    return grid or [cut(Var(1), 1)], tiled


def prepare(kernel: Kernel, evaluate: Evaluator, real: str) -> Launch:
    form = form_of(kernel)
    builder = BodyBuilder(kernel, evaluate, keeps=form == "rows")
    size = _pack_size(builder.body, real)
    tile = tile_of(kernel, size, kernel.blocks or whole(Var(1)))
    (grid, tiled), segments = _grid(kernel, tile), tile.rest(kernel.over)
    tasks = volume(each.counter for each in grid)
    packs = ceil_div(tile.lanes.step, size)  # in a run
    share = packs * tile.segments.step * volume(each.loop for each in segments)  # in a row

    steps, bound = 0, _BLOCK
    if form == "pointwise":
        steps = 2 if sum(op.role == "load" for op in builder.body.operands) <= 4 else 1
        block, per_block = (_BLOCK, 1), _BLOCK * steps
    elif form == "columns":
        width = min(_power_of_two(tile.lanes.counter.size), 32 if share <= 256 else 8)
        team = min(_BLOCK // width, _power_of_two(share))
        block, per_block = (_BLOCK // team, team), _BLOCK // team
    else:
        steps = _HELD_BYTES // dtypes.ITEM_BYTES[real] // size
        bound = _register_bound(builder.body, real)
        if share > steps * bound:  # each pass reads the row again, from L2 if it fits
            steps, bound = 0, clamp(bound, _BLOCK, 2 * _BLOCK)
            builder = BodyBuilder(kernel, evaluate, keeps=False)
        team = min(_power_of_two(ceil_div(share, steps or 1)), bound)
        per_block = max(_ROW_BLOCK // team, 1)
        block = team, per_block

    reach = max(
        sum(abs(stride) * (loop.size + 64) for loop, stride in access.strides.items())
        for access in builder.accesses
    )
    index_type = "int" if max(reach, tasks, share * size) < _INT_REACH else "long long"
    loads = {op for each in builder.body.passes for op in each.reads if op.role == "load"}
    early = sorted(op.slot for op in loads if form == "pointwise" or (steps and _is_streamed(op)))
    segment_rank = len(segments) + (tile.segments.loop in kernel.over)
    threads = Threads(index_type, size, steps, bound, len(grid), segment_rank, tiled, tuple(early))
    return Launch(
        Variant(real, form, builder.body, threads),
        pack(builder, [tasks, share, *divisor(packs)], tile, [*grid, *segments]),
        tasks=ceil_div(tasks, per_block),
        block=block,
    )
