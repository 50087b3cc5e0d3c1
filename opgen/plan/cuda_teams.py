"""Sizes the team of CUDA threads that shares a row, and decides where it holds the row."""

from typing import NamedTuple

from opgen.ir import dtypes
from opgen.ir.node import Kind
from opgen.ir.shapes import MOST_RANKED
from opgen.ir.sizes import bound_on, clamp, example
from opgen.ir.validity import MOST_ELEMENTS
from opgen.plan.flow import Flow
from opgen.plan.keeping import Holder, Kept
from opgen.plan.machines import GpuModel
from opgen.plan.schedule import Kernel
from opgen.plan.terms import (
    Computed,
    Lookup,
    Ranking,
    Scan,
    Store,
    Term,
    ceil_div,
    read_from,
    volume,
)

WARP = 32
_REGISTER, _VECTOR = 4, 16  # bytes


class NoRoom(Exception):
    """A kernel's partial sums do not fit on chip."""


class Team(NamedTuple):
    flow: Flow
    size: int  # threads
    teams: int  # in a block
    steps: int  # packs for each thread; 0 where it loops
    kept: dict[Term, Kept]
    shared: dict[Term | Store, int]  # of a kept value or a partial sum: its packs in shared memory
    batches: tuple[int, ...]
    crowded: bool = False  # what it holds leaves few threads, and little room to work in


def power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


def _steps(share: int, team: int) -> int:
    """Of 1, 2, 3, 4, 6, 8, 12 and so on, so that few variants serve all lengths."""
    most = power_of_two(ceil_div(share, team))
    return most * 3 // 4 if most * 3 // 4 * team >= share else most


def slides(flow: Flow, term: Term) -> bool:
    """Whether it is a lookup whose packs go along an axis, so that each may lie in two vectors."""
    bounds = term.bounds if isinstance(term, Lookup) and term.address else ()
    return any(flow.kernel.lane in bound.position.strides for bound in bounds)


def unrolled_steps(flow: Flow, real: str, pack: int) -> int:
    """The packs that a thread takes at once, where it need not hold more."""
    cost = sum(term.cost for term in flow.terms if isinstance(term, Computed))
    steps = GpuModel.STEPS * _REGISTER // dtypes.ITEM_BYTES[real]
    while steps > 1 and cost * pack * steps > GpuModel.UNROLLED_COST:
        steps //= 2
    return steps


class TeamPlanner:
    """For a kernel whose rows have `share` packs of `pack` elements.

    That the packs are `whole` changes only how many are loaded at once. Where the arrays lie thus
    has no say in the order of additions.
    """

    def __init__(self, kernel: Kernel, real: str, pack: int, share: int, whole: bool) -> None:
        self._kernel, self._real, self._pack = kernel, real, pack
        self._flow, self._whole = Flow(kernel, early=True), whole
        self._holder = Holder(self._flow, real)
        self._partials = [store for store in kernel.stores if store.accumulates]
        self._partial_size = len(self._partials) * dtypes.ITEM_BYTES[real]
        self._unrolled = unrolled_steps(self._flow, real, pack)
        self._holds = len(self._flow.reduces) > 1 or bool(self._partials)
        # Most sums down columns only finish a gradient, and are not worth many variants.
        self._share = bound_on(
            share, MOST_ELEMENTS, 32 if kernel.columns and not self._holds else 2
        )
        self._scans = [term for term in self._flow.terms if isinstance(term, Scan)]
        counts = [store.value.count for store in kernel.stores if isinstance(store.value, Ranking)]
        self._ranks = bound_on(sum(counts), MOST_RANKED)
        self._rows = example(volume(kernel.rows))

    def of_rows(self) -> Team:
        share, steps = self._share, self._unrolled
        wanted = max(self._holder.everything.sizes) + self._partial_size
        while steps > 1 and wanted > self._room(GpuModel.MOST_REGISTERS, steps):
            steps //= 2
        least = min(GpuModel.COALESCED, power_of_two(share))
        size = clamp(power_of_two(ceil_div(share, steps)), least, GpuModel.TEAM)
        if (self._scans or self._ranks) and not self._holds:
            # Its threads wait for each other, so a team is only as large as fills the card.
            filling = power_of_two(ceil_div(GpuModel.THREADS, self._rows))
            size = min(size, max(filling, WARP if self._ranks else GpuModel.ROW_BLOCK))
            size = max(size, power_of_two(self._ranks or 1))
        block = GpuModel.TEAM if self._partials else GpuModel.ROW_BLOCK
        return self._team(size, max(block // size, 1), GpuModel.ELEMENTS // self._pack)

    def of_columns(self, packs: int) -> Team:
        """`packs` lie side by side. Each is a team's, and a block has a stretch of them."""
        short = self._share <= GpuModel.BLOCK // WARP * GpuModel.STEPS
        longest = GpuModel.COLUMN * GpuModel.COALESCED // GpuModel.BLOCK
        if self._scans:
            return self._scanning_columns(packs, longest)
        width = min(power_of_two(packs), WARP if short else GpuModel.COALESCED)
        size = min(GpuModel.BLOCK // width, power_of_two(ceil_div(self._share, GpuModel.STEPS)))
        return self._team(size, GpuModel.BLOCK // size, longest)

    def _scanning_columns(self, packs: int, longest: int) -> Team:
        """A thread has its columns to itself, unless that would leave the card idle."""
        tasks = self._rows // example(self._kernel.lane.size) * packs
        size = power_of_two(ceil_div(self._share, GpuModel.STEPS))
        if size == 1 or (tasks >= GpuModel.SCANNERS and not self._holds):
            return self._team(1, GpuModel.ROW_BLOCK, longest)
        width = min(power_of_two(packs), GpuModel.COALESCED)
        while width > GpuModel.NARROWEST and tasks < width * GpuModel.PROCESSORS:
            width //= 2
        size = min(size, GpuModel.BLOCK // width)
        return self._team(size, max(width, WARP // size), longest)

    def _room(self, registers: int, steps: int) -> float:
        """The bytes for each element that so many of a thread's registers give."""
        registers -= GpuModel.DOUBLE_REGISTERS * (self._real == "float64")
        return registers * _REGISTER / (steps * self._pack)

    def _team(self, size: int, count: int, most_steps: int) -> Team:
        steps = _steps(self._share, size)
        # The code of a scan is long, and its batches wait for each other, so it is not repeated.
        unrolled = min(self._unrolled, self._scanned_at_once(False) if self._scans else steps)
        if steps <= (most_steps if self._holds else unrolled):
            return self._holding(size, count, steps)
        if self._partials:
            raise NoRoom
        flow = Flow(self._kernel)
        steps = self._unrolled if self._whole or self._scans else ceil_div(self._unrolled, 2)
        batch = min(self._batches(flow, steps, {}, steps, 0))
        return Team(flow, size, count, 0, {}, {}, (batch,) * len(flow.reduces))

    def _holding(self, size: int, count: int, steps: int) -> Team:
        def room(registers: int) -> float:
            return self._room(registers, steps) - self._partial_size

        # Where teams add their partial sums together, or reduce columns, that takes the memory.
        taken = count > 1 or self._kernel.columns
        free = 0 if taken else GpuModel.SHARED_BYTES // size // _VECTOR * _VECTOR
        spare = free / (steps * self._pack)
        flow, soft, hard = (
            self._flow,
            room(GpuModel.REGISTERS),
            room(GpuModel.MOST_REGISTERS) + spare,
        )
        if hard < 0:
            raise NoRoom
        holding = self._holder.within(max(soft, 0), hard)
        if holding.rereads:
            flow = Flow(self._kernel)
            holding = Holder(flow, self._real).within(max(soft, 0), max(soft + spare, 0))
        kept, peak, budgeted = holding.kept, max(holding.sizes), steps
        excess = int((peak - room(GpuModel.FEW_REGISTERS)) * steps * self._pack)
        if crowded := size == GpuModel.TEAM and peak > soft + spare:
            # Half as many threads have twice the registers each, and need no more to work in.
            size, steps, free, excess = size // 2, 2 * steps, 2 * free, 2 * excess
        shared = self._in_shared_memory(kept, steps, excess, free)
        batches = self._batches(flow, steps, kept, budgeted, spare if crowded else 0)
        return Team(flow, size, count, steps, kept, shared, batches, crowded)

    def _in_shared_memory(
        self, kept: dict[Term, Kept], steps: int, excess: int, free: int
    ) -> dict[Term | Store, int]:
        """Takes `excess` bytes of a thread's packs into `free` ones, the longest held first."""
        sizes: dict[Term | Store, int]
        sizes = dict.fromkeys(self._partials, dtypes.ITEM_BYTES[self._real])
        for term in sorted(
            kept, key=lambda term: (kept[term].made - kept[term].last_used, -kept[term].size)
        ):
            sizes[term] = kept[term].size
        shared = {}
        for value, size in sizes.items():
            size *= self._pack
            if size % _VECTOR == 0 and excess > 0 and free >= size:
                shared[value] = min(ceil_div(excess, size), free // size, steps)
                excess, free = excess - shared[value] * size, free - shared[value] * size
        return shared

    def _batches(
        self, flow: Flow, steps: int, kept: dict[Term, Kept], budgeted: int, relief: float
    ) -> tuple[int, ...]:
        """For each pass, as many packs as have room to be loaded at once.

        The registers are counted for a thread of `budgeted` steps, with `relief` more bytes for
        each element.
        """
        registers = GpuModel.LOAD_REGISTERS if self._whole else GpuModel.REGISTERS
        batches = []
        for at, roots in enumerate(flow.roots):
            given = {term for term, each in kept.items() if each.made < at}
            held = max(
                sum(each.size for each in kept.values() if each.made <= after < each.last_used)
                for after in (at - 1, at)
            )
            loaded = sum(
                dtypes.ITEM_BYTES[source.dtype] * (2 if slides(flow, term) else 1)
                for term in flow.needed(roots, given)
                if (source := read_from(term))
                if flow.along_lanes(term) and flow.along_row(term) and term not in kept
            )
            room = self._room(registers, budgeted) + relief - held - self._partial_size
            most = clamp(int(room * budgeted / loaded), 1, steps) if loaded else steps
            batches.append(most)
        if self._scans or self._ranks:
            # The batches of a scan fix the order of its additions, so every pass has the same.
            batches = [self._scanned_at_once(bool(kept))] * len(batches)
        return tuple(max(n for n in range(1, most + 1) if steps % n == 0) for most in batches)

    def _scanned_at_once(self, holds: bool) -> int:
        """Packs. It makes no difference whether they are whole."""
        values = sum(len(scan.args) for scan in self._scans) or 2
        wide = self._real == "float64" or any(scan.kind is Kind.INT for scan in self._scans)
        most = GpuModel.SCANNED // (values * self._pack * (2 if wide or holds else 1))
        return clamp(most, 1, GpuModel.STEPS)
