"""Cuts a kernel into tasks for the thread pool. No choice here changes a result's bits."""

from __future__ import annotations

from opgen.ir import dtypes
from opgen.ir.evaluate import Evaluator
from opgen.ir.sizes import bets, choose, clamp, heuristic, is_one, least
from opgen.plan.body import Body
from opgen.plan.flow import Flow
from opgen.plan.keeping import in_cache
from opgen.plan.launch import Launch, Variant, form_of, pack, paired, tile_of
from opgen.plan.machines import CpuModel
from opgen.plan.passes import BodyBuilder
from opgen.plan.schedule import Kernel
from opgen.plan.terms import Term, Var, ceil_div, cut, volume

_STRIP = 1024  # as in cpu/tile.h: the widest tile of columns, and the draws made at once
_BAND = 8  # as in cpu/tile.h: the most rows that go through each pass together
_BAND_ELEMENTS = 2048  # with more, the operands of a gradient leave L1
_COLUMN_RUNS = (64, 128, 256, 512, _STRIP)  # the widths of a tile of columns, from 32 up
_ROW_CACHE = 1 << 18  # elements of a row that are still worth keeping between passes
_COLUMN_CACHE = 1 << 16  # elements of a tile of columns that stay in L2
_STREAM_BYTES = 12 << 20  # of output, from which stores go around the cache
_STREAM_SLOT_BYTES = 1 << 19  # the same for a scatter's rows, which are seldom in the cache
_PARALLEL_WORK = 3 << 18  # in `Primitive.cost`, from which threads pay
_CROSSED_BYTES = 1024  # of a transposed operand's runs; memory delivers shorter ones at half speed
_SCATTERED_RUN = 256  # cache lines that a gather or a scatter keeps open
_SHUFFLED_STEPS = (2, -1)  # strides that cpu/memory.h reads as whole vectors
_CACHE_LINE = 64


def _tile_fits_cache(length: int) -> bool:
    return length * 64 <= _COLUMN_CACHE


def _kept(flow: Flow) -> dict[Term, int]:
    length, columns = volume(flow.kernel.over), flow.kernel.columns
    # The compiler lifts a row's own values out of the loop along it. Those of columns differ by
    # lane and are computed again, which is still cheaper than a buffer that leaves the cache.
    with heuristic():
        has_passes = len(flow.roots) > 1
        kept = in_cache(flow, has_passes and columns and bool(_tile_fits_cache(length)))
    if flow.hoists_on_cpu:  # Nothing is recalled before a run.
        kept = {term: at for term, at in kept.items() if flow.along_lanes(term)}
    return kept if kept and bets(length * (32 if columns else 1) <= _ROW_CACHE) else {}


def _column_run(kernel: Kernel, body: Body, cpu: CpuModel) -> int:
    """As wide as streams well, but enough tiles for all threads, and in cache if read again."""
    chunks, lane = kernel.chunks, kernel.lane
    length = chunks.step if chunks else volume(kernel.over)
    others = volume(kernel.rows) // lane.size * (chunks.counter.size if chunks else 1)
    cached = len(body.passes) > 1 and _tile_fits_cache(length)
    run = 32
    for wider in _COLUMN_RUNS:
        idle = others * ceil_div(lane.size, wider) < cpu.tasks
        run = choose(idle | (cached & (length * wider > _COLUMN_CACHE)), run, wider)
    return run


def _pointwise_run(kernel: Kernel, body: Body, crossed: tuple[int, ...], cpu: CpuModel) -> int:
    strided = [each for each in body.operands if each.mode == "strided"]
    if strided and len(kernel.space) > 1:
        # The next rows use the other words of each Philox call, or the rest of each cache line.
        scattered = any(each.role != "draw" and each.slot not in crossed for each in strided)
        return _SCATTERED_RUN if scattered else _STRIP
    return _task_size(kernel, cpu)


def _task_size(kernel: Kernel, cpu: CpuModel) -> int:
    return clamp(volume(kernel.space) // (4 * cpu.tasks * _STRIP) * _STRIP, _STRIP, cpu.TASK)


def _crossed(kernel: Kernel, builder: BodyBuilder, rows: Var) -> tuple[int, ...]:
    """The inputs of a pointwise kernel that are contiguous across its rows, not along them."""
    found = tuple(
        op.slot
        for op in builder.body.operands
        if (op.role, op.mode) == ("load", "strided")
        and is_one(builder.accesses[op.slot].strides.get(rows, 0))
    )
    pays = found and not kernel.over and bets(least(rows.size, kernel.lane.size) >= 16)
    return found if pays else ()


def _row_loop(kernel: Kernel, builder: BodyBuilder) -> Var:
    """The loop to block: the one along which a strided operand is contiguous, or the fastest."""
    outer = [loop for loop in kernel.rows if loop is not kernel.lane]
    strided = [builder.accesses[op.slot] for op in builder.body.operands if op.mode == "strided"]
    dense = [loop for loop in outer if any(is_one(each.strides.get(loop, 0)) for each in strided)]
    return (dense or outer or [Var(1)])[-1]


@heuristic()
def _streams(kernel: Kernel, body: Body) -> bool:
    """Whether its stores go around the cache, which spares them a read of each line."""
    last, fewest = body.passes[-1], _STREAM_BYTES
    stores = [op for op, _ in last.writes if op.role == "store"]
    if last.send and last.send.how == "put" and kernel.lane.size >= _SCATTERED_RUN:
        stores, fewest = [last.send.slots], _STREAM_SLOT_BYTES
    if any(store.revisited for store in kernel.stores):
        fewest = 4 * _STREAM_BYTES
    return volume(kernel.space) * sum(dtypes.ITEM_BYTES[op.dtype] for op in stores) >= fewest


def prepare(kernel: Kernel, evaluate: Evaluator, real: str, cpu: CpuModel) -> Launch:
    length, lane = volume(kernel.over), kernel.lane
    flow = Flow(kernel, early_sums=True)
    builder = BodyBuilder(flow, evaluate, _kept(flow))
    body, rows = builder.body, _row_loop(kernel, builder)
    crossed = _crossed(kernel, builder, rows)
    if kernel.columns:
        run = _column_run(kernel, body, cpu)
    else:
        run = _pointwise_run(kernel, body, crossed, cpu)
    per_row = length * (1 if lane in kernel.over else least(run, lane.size))
    block = ceil_div(_task_size(kernel, cpu), 4 * per_row) * 4
    if crossed:
        widest = max(dtypes.ITEM_BYTES[op.dtype] for op in body.operands if op.slot in crossed)
        share = volume(kernel.space) // (cpu.tasks * per_row * 16) * 16
        block = clamp(share, 16, _CROSSED_BYTES // widest)
    if kernel.over:
        block = choose(per_row > _task_size(kernel, cpu), 1, block)
    tile = tile_of(kernel, run, kernel.blocks or cut(rows, block))
    grid, segments = [*tile, *tile.rest(kernel.rows)], tile.rest(kernel.over)
    band = clamp(_BAND_ELEMENTS // length, 1, _BAND) if form_of(kernel) == "rows" else 1

    if crossed:
        buffer_bytes = block * (widest * per_row + 2 * _CACHE_LINE)
    else:
        runs = band * tile.segments.step * volume(each.loop for each in segments)
        buffer_bytes = 8 * runs * ceil_div(least(tile.lanes.step, lane.size), 16) * 16
    buffer_bytes = (ceil_div(buffer_bytes, _CACHE_LINE) | 5) * _CACHE_LINE  # odd: they don't alias
    buffer_bytes *= bool(body.kept or crossed)
    elements = volume(kernel.space)
    cost = 8 + 30 * len(body.seeds) + sum(each.cost + 2 * len(each.reads) for each in body.passes)
    segmented = tile.segments.loop in kernel.over
    steps = enumerate(each.strides.get(lane, 0) for each in builder.accesses)
    fixed = tuple((slot, n) for slot, step in steps for n in _SHUFFLED_STEPS if bets(step == n))
    if form_of(kernel) == "pointwise":
        band = ceil_div(_STRIP, per_row)
    head = [_streams(kernel, body), buffer_bytes, band, len(grid), len(segments)]
    form, pairs = form_of(kernel), paired(kernel, builder)
    return Launch(
        Variant(real, form, body, None, segmented, crossed, fixed, pairs),
        pack(builder, head, tile, [*grid, *segments]),
        tasks=volume(each.counter for each in grid),
        parallel=elements * cost >= _PARALLEL_WORK,
        scratch=buffer_bytes * (len(body.kept) + len(crossed)),
    )
