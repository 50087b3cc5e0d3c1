"""Maps a kernel onto CUDA threads: the grid of tasks, and what a variant may take as known."""

from __future__ import annotations

import copy
from collections.abc import Sequence

from opgen.ir.evaluate import Evaluator
from opgen.ir.sizes import bets, clamp, example, heuristic, is_one, least
from opgen.plan import traffic
from opgen.plan.cuda_packs import all_aligned, pack_size, skewing
from opgen.plan.cuda_teams import WARP, Team, TeamPlanner, power_of_two, unrolled_steps
from opgen.plan.flow import Flow
from opgen.plan.launch import (
    Held,
    Launch,
    Threads,
    Tile,
    Variant,
    divisor,
    form_of,
    pack,
    paired,
    tile_of,
    whole,
)
from opgen.plan.machines import GpuModel
from opgen.plan.passes import BodyBuilder
from opgen.plan.schedule import Kernel
from opgen.plan.terms import (
    Access,
    Computed,
    Cut,
    Update,
    Var,
    ceil_div,
    cut,
    read_from,
    volume,
)

_INT_REACH = 2**31 - 2**16  # leaves room for the threads past the end


@heuristic()
def _in_runs(flow: Flow, real: str, size: int) -> Kernel | None:
    """A pointwise kernel as one of rows that reduces nothing, where that saves its packs work."""
    kernel, lane = flow.kernel, flow.kernel.lane
    if kernel.over:
        return None
    run = GpuModel.ROW_BLOCK * unrolled_steps(flow, real, size) * size
    if len(kernel.space) > 1:
        skewed = skewing(flow, size)
        shares = any(
            isinstance(t, Access | Computed) and not flow.along_lanes(t) for t in flow.terms
        )
        if not (shares or skewed) or lane.size < GpuModel.RUN:
            return None
        runs = ceil_div(lane.size, run - 64 * bool(skewed))
        run = ceil_div(lane.size, runs * 64) * 64
    rows = copy.copy(kernel)
    rows.over, rows.chunks = [lane], cut(lane, run)
    return rows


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


def _packs_alone(flow: Flow, real: str, size: int) -> Team:
    """Each pack is found from its own number, which suits rows of any length."""
    few = sum(map(flow.along_lanes, filter(read_from, flow.terms))) <= GpuModel.POINTWISE_LOADS
    steps = min(GpuModel.POINTWISE_STEPS if few else 1, unrolled_steps(flow, real, size))
    return Team(flow, 0, GpuModel.BLOCK, steps, {}, {}, (steps,))


def _held(team: Team, builder: BodyBuilder, real: str) -> tuple[Held, ...]:
    found = [
        Held(f"{builder.variable(term).name}_kept", each.dtype, team.shared.get(term, 0))
        for term, each in team.kept.items()
    ]
    for store in team.flow.kernel.stores:
        if store.accumulates:
            name = builder.body.operands[builder.accesses.index(store.target)].name
            found.append(Held(f"{name}_held", real, team.shared.get(store, 0)))
    return tuple(found)


def _prefetched(team: Team, builder: BodyBuilder) -> tuple[int, ...]:
    """The inputs that would be waited for: the next row's, or those first read after a barrier."""
    flow, passes = team.flow, builder.body.passes
    if not team.steps or flow.kernel.columns:
        return ()
    reads = {op for each in passes for op in each.reads if op.mode == "unit"}
    wanted = reads if flow.kernel.blocks else reads - set(passes[0].reads)
    return tuple(sorted(op.slot for op in wanted if flow.is_streamed(builder.accesses[op.slot])))


def _index_type(accesses: Sequence[Access], lane: Var, overshoot: int, *counts: int) -> str:
    """Threads work out the places of packs up to `overshoot` elements past a row's end."""
    reaches = (
        sum(
            abs(stride) * (loop.size + (overshoot if loop is lane else 64))
            for loop, stride in access.strides.items()
        )
        for access in accesses
    )
    return "int" if all(bets(n < _INT_REACH) for n in (*reaches, *counts)) else "long long"


def _tracks(flow: Flow, accesses: Sequence[Access]) -> tuple[int, ...]:
    """The taps of a window step alike, and are too many to have strides of their own."""
    if not flow.looks_up:
        return tuple(range(len(accesses)))
    found: dict[frozenset[tuple[Var, int]], int] = {}
    return tuple(found.setdefault(frozenset(each.strides.items()), len(found)) for each in accesses)


def _adding(kernel: Kernel, update: Update, evaluate: Evaluator, real: str) -> Launch:
    """Owners share out the slots: see send.cuh. Each has a team for each row of the kernel.

    Where neighbours have one index, a warp takes a run of their packs. Otherwise each thread takes
    single elements, which to the templates are packs along a loop that nothing moves with.
    """
    flow, lane, share = Flow(kernel), kernel.lane, volume(kernel.over)
    size, (address, (bound,)) = pack_size(flow, real), (update.slot.address, update.slot.bounds)
    assert address
    with heuristic():
        in_packs = is_one(address.strides.get(lane, 0)) and bool(lane.size >= GpuModel.SENT_RUN)
    if in_packs and flow.has_one_index(update.slot):
        team, run = WARP, WARP * size
    else:
        alone = kernel.columns and example(volume(kernel.rows)) >= GpuModel.SCANNERS
        team, run = 1 if alone else min(WARP, power_of_two(example(share))), size
        kernel = copy.copy(kernel)
        kernel.lane = lane = Var(size)
        flow = Flow(kernel)
    tile = tile_of(kernel, run, whole(Var(1)))
    (grid, tiled), segments = _grid(kernel, tile), tile.rest(kernel.over)
    tasks, teams = volume(each.counter for each in grid), GpuModel.ROW_BLOCK // team
    most = least(least(GpuModel.OWNERS, bound.size), share // GpuModel.OWNED)
    owners = clamp(GpuModel.THREADS // (tasks * team), 1, most)
    builder = BodyBuilder(flow, evaluate, {}, hoists=True)
    builder.numbers["owners"] = owners
    counted = tasks * owners, share, *(loop.size for loop in kernel.space)
    threads = Threads(
        _index_type(builder.accesses, lane, run, *counted),
        size,
        all_aligned(flow, size) and bets(lane.size % size == 0),
        *(-1, team, teams, 1, (GpuModel.LOOKS,), (), ()),
        *(len(grid), len(segments) + 1, tiled),
        _tracks(flow, builder.accesses),
    )
    return Launch(
        Variant(real, "columns", builder.body._replace(numbers=(*builder.numbers,)), threads),
        pack(builder, [tasks, share, *divisor(1)], tile, [*grid, *segments], threads.tracks),
        tasks=ceil_div(tasks * owners, teams),
        block=(team, teams),
        trips=ceil_div(example(share), team * GpuModel.LOOKS),
        moved=traffic.moved(flow, builder),
    )


def prepare(kernel: Kernel, evaluate: Evaluator, real: str) -> Launch:
    if kernel.closed and isinstance(update := kernel.stores[0].value, Update):
        if update.how == "add":
            return _adding(kernel, update, evaluate, real)
        kernel = copy.copy(kernel)
        kernel.over = []  # What is put needs no order.
    form, flow = form_of(kernel), Flow(kernel)
    size = pack_size(flow, real)
    kernel = _in_runs(flow, real, size) or kernel
    tile = tile_of(kernel, size, kernel.blocks or whole(Var(1)))
    (grid, tiled), segments = _grid(kernel, tile), tile.rest(kernel.over)
    tasks = volume(each.counter for each in grid)
    packs = ceil_div(tile.lanes.step, size)  # in a run
    skewed = skewing(flow, size) if kernel.over else None
    if skewed and (example(packs) + 1) * size > GpuModel.ROW >= example(packs) * size:
        skewed = None  # With one more pack, the row would no longer stay on chip.
    elif skewed:
        packs = ceil_div(tile.lanes.step + size - 1, size)
    share = packs * tile.segments.step * volume(each.loop for each in segments)  # in a row
    lane = kernel.lane
    all_whole = all_aligned(flow, size) and not skewed and bets(lane.size % size == 0)

    if not kernel.over:
        team = _packs_alone(flow, real, size)
        block, per_block = (team.teams, 1), team.teams * team.steps
    elif kernel.columns:
        side_by_side = example(tile.lanes.counter.size)
        team = TeamPlanner(kernel, real, size, share, all_whole).of_columns(side_by_side)
        block, per_block = (team.teams, team.size), team.teams
    else:
        team = TeamPlanner(kernel, real, size, share, all_whole).of_rows()
        block, per_block = (team.size, team.teams), 1 if kernel.blocks else team.teams
    made = {term: each.made for term, each in team.kept.items()}
    builder = BodyBuilder(team.flow, evaluate, made, hoists=True)

    accesses, tracks = builder.accesses, _tracks(flow, builder.accesses)
    overshoot = 64 + team.size * (team.steps or GpuModel.STEPS) * size * (lane in kernel.over)
    counted = tasks, share * size, *(loop.size for loop in kernel.space)
    threads = Threads(
        _index_type(accesses, lane, overshoot, *counted),
        size,
        all_whole,
        tracks[accesses.index(skewed)] if skewed else -1,
        *(team.size, team.teams, team.steps, team.batches),
        _held(team, builder, real),
        _prefetched(team, builder),
        len(grid),
        len(segments) + (tile.segments.loop in kernel.over),
        tiled,
        tracks,
    )
    rounds = ceil_div(tile.rows.step, team.teams)
    return Launch(
        Variant(real, form, builder.body, threads, paired=paired(kernel, builder)),
        pack(builder, [tasks, share, *divisor(packs)], tile, [*grid, *segments], tracks),
        tasks=ceil_div(tasks, per_block),
        block=block,
        trips=example(rounds if team.steps else ceil_div(share, team.size * min(team.batches))),
        moved=traffic.moved(team.flow, builder),
        crowded=team.crowded,
    )
