"""Times several contenders in turns, so that a drift of the machine touches them all alike."""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple

Thunk = Callable[[], Any]
Clock = Callable[[Thunk, int], float]  # the seconds that so many calls take

_BATCH_SECONDS = 0.01
_FEWEST_ROUNDS = 3
HOPELESS = 3  # times the runner-up: more rounds would change no ratio to the fastest


class Timing(NamedTuple):
    """In seconds per call. `low` and `high` are the quartiles of the rounds."""

    median: float
    low: float
    high: float
    rounds: int
    first: float = 0.0  # the first call in this process, with the disk caches as they were

    @property
    def spread(self) -> float:
        return (self.high - self.low) / self.median


def summarise(samples: Sequence[float]) -> Timing:
    if len(samples) == 1:
        return Timing(samples[0], samples[0], samples[0], 1)
    low, median, high = statistics.quantiles(samples, method="inclusive")
    return Timing(median, low, high, len(samples))


def wall_clock(call: Thunk, count: int) -> float:
    """Each result is dropped before the next call, so freeing it is part of the time."""
    start = time.perf_counter()
    for _ in repeat(None, count):
        call()
    return time.perf_counter() - start


def wait_until_idle() -> None:
    """Returns once no thread of this process spins, or after 0.3 s.

    A pool keeps its cores busy for a while after its work, at the next contender's expense.
    """
    for _ in range(60):
        before = time.process_time()
        time.sleep(0.005)  # a running thread's time is booked at scheduler ticks, 4 ms apart
        if time.process_time() - before < 0.001:
            return


def race(calls: Mapping[str, Thunk], rounds: int, clock: Clock = wall_clock) -> dict[str, Timing]:
    """Every contender has been called before."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        return _race(calls, rounds, clock)
    finally:
        if collecting:
            gc.enable()


def _race(calls: Mapping[str, Thunk], rounds: int, clock: Clock) -> dict[str, Timing]:
    samples: dict[str, list[float]] = {name: [] for name in calls}
    counts: dict[str, int] = {}
    running = list(calls)
    for done in range(1, rounds + 1):
        turn = done % len(running)
        for name in running[turn:] + running[:turn]:
            wait_until_idle()
            if name not in counts:
                counts[name], seconds = _calibrate(calls[name], clock)
            else:
                if counts[name] > 1:  # wakes its threads, and brings its data back into cache
                    clock(calls[name], max(1, counts[name] // 4))
                seconds = clock(calls[name], counts[name])
            samples[name].append(seconds / counts[name])
        if done >= _FEWEST_ROUNDS and len(running) > 2:
            best = {name: min(samples[name]) for name in running}
            limit = max(HOPELESS * sorted(best.values())[1], _BATCH_SECONDS)
            running = [name for name in running if best[name] <= limit]
    return {name: summarise(times) for name, times in samples.items()}


def _calibrate(call: Thunk, clock: Clock) -> tuple[int, float]:
    """A number of calls that takes about _BATCH_SECONDS or more, and what it took."""
    count = 1
    while (seconds := clock(call, count)) < _BATCH_SECONDS / 2:
        count = max(2 * count, int(count * _BATCH_SECONDS / max(seconds, 1e-5)))
    return count, seconds
