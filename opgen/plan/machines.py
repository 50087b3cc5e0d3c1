"""How each kind of machine wants a reduction cut up.

The answers depend on shapes alone, never on the number of threads in use: they fix the order of
the additions, and with it the bits of the result. Conditions are joined with `&` and `|`, so that
an export sees one test for each choice.
"""

import os
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from opgen.ir.sizes import choose, clamp, heuristic, least, most
from opgen.plan.terms import Cut, Var, ceil_div, cut, volume


class Work(NamedTuple):
    """One kernel's reduction."""

    rows: int  # results
    length: int  # elements in each
    columns: int = 0  # results that lie side by side in memory; 0 where the reduced elements do
    chained: bool = False  # the kernel goes on to use the results, which cutting it up prevents
    finishing: bool = False  # it gathers partial results, and is small beside the one before it


class Machine(Protocol):
    MOMENTS: bool  # whether chunks give what a dependent sum is merged from: see moments.py

    def lane(self, space: Sequence[Var], over: Sequence[Var]) -> Var:
        """The loop to vectorise, of those ordered from slowest to fastest."""

    def chunk(self, work: Work) -> int:
        """How many of a row's elements one task reduces."""

    def blocks(self, rows: Var, work: Work) -> Cut | None:
        """The rows that one task sums into its partial gradient; None for a kernel of its own."""


class CpuModel:
    MOMENTS = False
    PARALLEL = 1 << 15  # elements from which threads pay
    TASK = 1 << 14  # elements in a task
    # All the machine's processors, since neither affinity nor a CPU quota may change the bits.
    # These tasks keep it busy. A cache for OPGEN_CPU must serve machines of any size alike.
    TASKS = 16 if os.environ.get("OPGEN_CPU", "").strip() else max(4, os.cpu_count() or 1)

    def __init__(self, tasks: int | None = None) -> None:
        self.tasks = self.TASKS if tasks is None else tasks

    @heuristic()
    def lane(self, space: Sequence[Var], over: Sequence[Var]) -> Var:
        # Gathering across many short rows beats a part-filled vector for each, and its fold.
        fastest = space[-1]
        is_short = fastest.size < (12 if fastest in over else 5)
        if space[1:] and is_short & (volume(space) >= self.PARALLEL):
            return next((loop for loop in reversed(space) if loop.size >= 64), fastest)
        return fastest

    @heuristic()
    def chunk(self, work: Work) -> int:
        rows, length, columns, chained, finishing = work
        if columns:
            tiles = rows // columns * ceil_div(columns, 32 if chained else 1024)
            busy = tiles >= self.tasks * (1 if chained else 8)
            chunk = most(clamp(length // 8, 32, 256), self.TASK // columns)
        else:
            busy, chunk = rows >= self.tasks, most(self.TASK, length // 1024)
        is_small = rows * length < 2 * self.PARALLEL
        return length if finishing or busy | is_small | (chunk >= length) else chunk

    def blocks(self, rows: Var, work: Work) -> Cut | None:
        return cut(rows, clamp(rows.size // (2 * self.tasks), 16, 128))


class GpuModel:
    """Every threshold of the CUDA planner. They are reasoned for an H100, and none is measured.

    `partials` lets a kernel of rows keep a weight's partial gradient. `tiles` cuts up long rows
    even where there are enough of them to fill the card. cuda_choice.py tries both ways of each.
    """

    MOMENTS = True

    # The card.
    PROCESSORS = 132
    THREADS = 1 << 17  # that keep it busy
    LAUNCH_BYTES = 1 << 20  # of traffic, that take about as long as one more launch
    CROWDED = 1.25  # times as long that a byte takes, in a kernel that fills the registers
    GOOD_TRAFFIC = 1.2  # times the minimum, up to which no other plan is tried

    # A block.
    BLOCK = 256  # threads of a pointwise or columns kernel
    ROW_BLOCK = 128  # the fewest threads, where short rows share one
    TEAM = 512  # the most threads in a row, which leaves each of them 128 registers
    COALESCED = 8  # threads whose neighbouring packs fill a cache line
    SHARED_BYTES = 46 << 10  # that it may hold, of the 48 KiB that every GPU allows

    # A thread.
    STEPS = 4  # packs that it takes, and has in flight, as a rule; half as many in float64
    UNROLLED_COST = 4096  # of those packs, in `Primitive.cost`, above which it takes fewer
    POINTWISE_STEPS = 2  # where each pack has a place of its own to work out
    POINTWISE_LOADS = 4  # above this many, it takes one pack
    ELEMENTS = 64  # the most that it holds
    FEW_REGISTERS = 48  # for what it holds between passes, above which shared memory takes a part
    REGISTERS = 64  # above which it would rather compute a value again
    MOST_REGISTERS = 76  # above which it must read an input again
    LOAD_REGISTERS = 88  # for what it holds and for whole packs in flight
    DOUBLE_REGISTERS = 16  # fewer of each, where it computes in float64

    # Rows.
    ROW = TEAM * ELEMENTS  # the longest that one block holds
    LOOPED_ROW = 1 << 20  # the longest that one block loops over
    MANY_ROWS = 128  # from which a block for each row fills the card
    TILE = 4096  # elements in a chunk of a longer row
    CHUNKS = 2048  # the most in a row, where its chunks need not stay on chip
    RUN = 1024  # the shortest row that is worth a team or a skew of its own in any kernel

    # Columns.
    COLUMN = 256  # the longest that one block holds
    LOOPED_COLUMN = 8192  # the longest that one block loops over
    IDLE_COLUMN = 2048  # the same, where that leaves the card part idle and saves launches
    COLUMN_CHUNK = 128  # the shortest chunk

    # Scans and rankings.
    SCANNED = 32  # values of its scans that a thread has at once, or entries of a ranking
    SCANNERS = 1 << 15  # threads, from which each goes down its columns alone
    NARROWEST = 4  # packs side by side in a block, where wider blocks would be too few

    # Scatters that add.
    OWNERS = 1024  # the most that look through the same indices
    OWNED = 8  # the fewest indices for each
    LOOKS = 4  # indices that a thread loads at once
    SENT_RUN = 8  # the fewest neighbours with one index that move in packs

    # Partial gradients.
    PARTIAL_ROWS = 14  # in a block, from which two partial sums add under 20% to the traffic
    PARTIAL_WAVES = 2  # blocks for each processor
    PARTIAL_TERMS = 128  # the most that a thread adds up one after another

    def __init__(self, partials: bool = True, tiles: bool = False) -> None:
        self._partials, self._tiles = partials, tiles

    def lane(self, space: Sequence[Var], over: Sequence[Var]) -> Var:
        return space[-1]

    @heuristic()
    def chunk(self, work: Work) -> int:
        return self._column_chunk(work) if work.columns else self._row_chunk(work)

    def _row_chunk(self, work: Work) -> int:
        rows, length, _, chained, finishing = work
        longest = choose(rows >= self.MANY_ROWS, self.LOOPED_ROW, self.ROW)
        if self._tiles and not finishing:
            longest = 2 * self.TILE
        if length <= longest:
            return length
        # Where rows start between two packs, a chunk leaves room for the pack that a skew adds.
        tile = self.TILE - (64 if length % 8 else 0)
        return tile if chained or self._tiles else most(2 * self.TILE, length // self.CHUNKS)

    def _column_chunk(self, work: Work) -> int:
        rows, length, columns, chained, finishing = work
        threads = 8 * rows  # 32 down each pack of 4 columns
        busy = finishing or (threads >= self.THREADS) | (2 * rows * length < self.THREADS)
        if chained:
            longest = choose(busy, self.LOOPED_COLUMN, self.IDLE_COLUMN)
            tile = self.COLUMN * most(1, 4 * self.COALESCED // columns)
            return length if length <= (tile if self._tiles else longest) else tile
        if length <= choose(busy, self.LOOPED_COLUMN, self.COLUMN_CHUNK):
            return length
        shortest = most(self.COLUMN_CHUNK, self.TILE // columns)
        return clamp(length * threads // (4 * self.THREADS), shortest, self.TILE)

    def blocks(self, rows: Var, work: Work) -> Cut | None:
        if not self._partials:
            return None
        teams = most(1, 2 * self.TILE // most(work.length, 1))  # about as many as share a block
        waves = clamp(work.rows // (self.PARTIAL_ROWS * self.PROCESSORS), 1, self.PARTIAL_WAVES)
        count = least(ceil_div(waves * self.PROCESSORS * rows.size, work.rows), rows.size // teams)
        count = most(count, ceil_div(rows.size, self.PARTIAL_TERMS * least(teams, self.TEAM // 8)))
        return Cut(rows, ceil_div(rows.size, count), Var(count), dealt=True)
