"""How each kind of machine wants a reduction cut up.

The answers depend on shapes alone, never on the number of threads in use: they fix the order of
the additions, and with it the bits of the result.
"""

import os
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from opgen.plan.terms import Var, volume


class Work(NamedTuple):
    """One kernel's reduction."""

    rows: int  # results
    length: int  # elements in each
    columns: int  # results that lie side by side in memory; 0 where the reduced elements do
    chained: bool  # the kernel goes on to use the results, which cutting it up would prevent
    finishing: bool  # it gathers partial results, and so is small beside the kernel before it


class Machine(Protocol):
    def lane(self, space: Sequence[Var], over: Sequence[Var]) -> Var:
        """The loop to vectorise, of those ordered from slowest to fastest."""

    def chunk(self, work: Work) -> int:
        """How many of a row's elements one task reduces."""

    def block(self, rows: int) -> int:
        """How many rows one task sums into its partial gradient."""


def clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


class CpuModel:
    PARALLEL = 1 << 15  # elements from which threads pay
    TASK = 1 << 14  # elements in a task
    TASKS = max(4, os.cpu_count() or 1)  # tasks that keep the machine busy

    def lane(self, space: Sequence[Var], over: Sequence[Var]) -> Var:
        # Gathering across many short rows beats folding a part-filled vector for each.
        fastest = space[-1]
        if (
            over
            and fastest.size < (12 if fastest in over else 5)
            and volume(space) >= self.PARALLEL
        ):
            return next((loop for loop in reversed(space) if loop.size >= 64), fastest)
        return fastest

    def chunk(self, work: Work) -> int:
        rows, length, columns, chained, finishing = work
        if rows * length < 2 * self.PARALLEL or finishing:
            return length
        if not columns:
            return length if rows >= self.TASKS else max(self.TASK, length // 1024)
        if rows // columns * ceil_div(columns, 32 if chained else 1024) >= self.TASKS * (
            1 if chained else 8
        ):
            return length
        return max(clamp(length // 8, 32, 256), self.TASK // columns)

    def block(self, rows: int) -> int:
        return clamp(rows // (2 * self.TASKS), 32, 128)


class GpuModel:
    THREADS = 1 << 16  # threads that keep a large GPU busy

    def lane(self, space: Sequence[Var], over: Sequence[Var]) -> Var:
        return space[-1]

    def chunk(self, work: Work) -> int:
        rows, length, columns, chained, finishing = work
        if not columns:
            fits_a_block = length <= 1 << 14 or (rows >= 128 and length <= 1 << 20)
            return length if fits_a_block else max(1 << 13, length // 2048)
        threads = 8 * rows  # 32 down each pack of 4 columns
        busy = finishing or threads >= self.THREADS or rows * length < self.THREADS
        if length <= (8192 if busy else 2048 if chained else 128):
            return length
        return clamp(length * threads // (8 * self.THREADS), max(64, 4096 // columns), 4096)

    def block(self, rows: int) -> int:
        return clamp(rows // 1024, 8, 128)
