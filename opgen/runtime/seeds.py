"""The process-wide generator that gives a seed to each random call that names none."""

import itertools
import operator
import os
import threading

_GAMMA = 0x9E3779B97F4A7C15
_MASK = 2**64 - 1

# SplitMix64's state only ever steps by _GAMMA, so its start and a counter of steps hold it, and
# `next` on a counter is atomic. The C dispatcher holds this list too, and draws from it without
# running Python code.
states = [(int.from_bytes(os.urandom(8), "little"), itertools.count(1))]

_fork_numbers = itertools.count(1)
_forking = threading.local()


class Seeds(tuple[int, ...]):
    """One seed for each of a graph's streams, remembered from an earlier call."""


def manual_seed(seed: int) -> None:
    """Restart the sequence of seeds from `seed`, an int in [0, 2**64)."""
    global _fork_numbers
    if isinstance(seed, bool) or not hasattr(seed, "__index__"):
        raise TypeError(f"seed must be an int, not {type(seed).__name__}")
    seed = operator.index(seed)
    if not 0 <= seed <= _MASK:
        raise ValueError(f"seed must be in [0, 2**64), not {seed}")
    states[0] = seed, itertools.count(1)
    _fork_numbers = itertools.count(1)


def next_seed() -> int:
    """Return the next output of SplitMix64."""
    start, steps = states[0]
    return _mix(start + next(steps) * _GAMMA)


def _mix(state: int) -> int:
    state &= _MASK
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    state = (state ^ state >> 27) * 0x94D049BB133111EB & _MASK
    return state ^ state >> 31


def _number_fork() -> None:
    # Kept per thread, because two threads may both get here before either forks.
    _forking.number = next(_fork_numbers)


def _branch_off() -> None:
    """Move a child to a sequence set by its parent's state and its place among its siblings."""
    manual_seed(_mix(next_seed() + getattr(_forking, "number", 0) * _GAMMA))


os.register_at_fork(before=_number_fork, after_in_child=_branch_off)
