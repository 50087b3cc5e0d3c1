"""Finds the plans of one function: enough to serve every call, and then some that are faster.

Each plan comes from one sample of the sizes. The search looks beside it for samples that no plan
serves yet, and goes on until it finds none. If it ever missed one, that call would be refused; it
could not get a wrong result, since each plan checks its own guards.
"""

from __future__ import annotations

import functools
import heapq
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opgen.tools.export import sampling, sums
from opgen.tools.export.candidates import Candidate
from opgen.tools.export.entry import Entry
from opgen.tools.export.flags import ExportError
from opgen.tools.export.sums import Atom, Sum, Trials, Values
from opgen.tools.export.wording import describe, narrowing_flags, refusal_text

# What it may take to serve every call:
MOST_PLANS, MOST_KERNELS = 160, 64
_MOST_VALUES = 32  # of one variable, that each need a plan of their own
_MOST_REFUSALS = 64  # that keep their own message
_MOST_RUNS = 1000  # of the planner, to find those
_MOST_TUNED = 48  # plans that are only faster
_MOST_TRIES = 250  # of the planner, to find those
_MOST_EFFORT = 250_000  # in all of those tries, which is a few seconds
_TUNED_KERNELS = 24  # above which no plan is added for its speed alone
_SMALL = 1 << 13  # elements, for which no plan is worth a kernel of its own

Record = Callable[[Mapping[Atom, int], bool], Candidate]


class Plans(NamedTuple):
    """Of one function in one float type. A call takes the first of those that cost it least."""

    running: list[Candidate]
    refusing: list[Candidate]
    typical: Candidate  # it serves sizes with nothing special about them


def _accepted(candidate: Candidate, trials: Trials) -> Any:
    passed = np.ones(trials.count, bool)
    for guard in candidate.guards:
        passed &= trials(guard) == 1
    return passed


def _chosen(candidates: Sequence[Candidate], trials: Trials) -> Values:
    """The position of the one that the library takes, or -1."""
    costs = [np.where(_accepted(each, trials), trials(each.cost), np.inf) for each in candidates]
    return np.where(np.isfinite(np.min(costs, axis=0)), np.argmin(costs, axis=0), -1)


def _escapes(candidate: Candidate) -> Sum:
    """The wishes that may save a call from a refusal: a size in its last test may broadcast."""
    if not candidate.refusal:
        return ()
    tested = set(sums.atoms_in(candidate.guards[-1:] or [candidate.cost]))
    return tuple(term for term in candidate.cost if tested.intersection(sums.atoms_in([(term,)])))


def _unserved(trials: Trials, candidates: Sequence[Candidate]) -> Trials:
    left = np.ones(trials.count, bool)
    for each in candidates:
        left &= ~(_accepted(each, trials) & (trials(_escapes(each)) == 0))
        if 2 * left.sum() < trials.count:  # Until then, the guards' values are worth keeping.
            trials, left = trials.where(left), left[left]
    return trials.where(left)


def _is_too_many(running: Sequence[Candidate], known: Sequence[Candidate]) -> bool:
    guards = filter(None, map(sums.lone_atom, {guard for each in known for guard in each.guards}))
    pins = Counter(sums.split(*atom.args)[1] for atom in guards if atom.op == "zero")
    kernels = {variant for each in running for variant in each.variants}
    return (
        len(running) > MOST_PLANS
        or len(kernels) > MOST_KERNELS
        or max(pins.values(), default=0) > _MOST_VALUES
    )


def _too_many(entry: Entry, found: Sequence[Candidate]) -> ExportError:
    """It names what the plans disagree on most."""
    holders = Counter(guard for each in found for guard in each.guards)
    blame = Counter[str]()
    for guard, count in holders.items():
        for flag in narrowing_flags(guard):
            blame[flag] += min(count, len(found) - count) * (2 if flag.startswith("--attr") else 1)
    advice = ", or ".join(flag for flag, _ in blame.most_common(2))
    return ExportError(f"{entry.name} needs too many variants. Narrow it with {advice}.")


def _cover(entry: Entry, record: Record) -> tuple[list[Candidate], list[Candidate]]:
    """The least odd samples come first, since their plans also serve most of the others."""
    running, refusals = list[Candidate](), dict[tuple[Sum, ...], Candidate]()
    known, unexplored = list[Candidate](), list[tuple[float, int]]()
    rng, waiting = np.random.default_rng(0), Trials.repeating(sampling.first(entry), 1)
    for _ in range(_MOST_RUNS):
        oddity = sampling.oddity(waiting)
        while unexplored and unexplored[0][0] + 1 < oddity.min(initial=np.inf):
            nearby = sampling.neighbours(known[heapq.heappop(unexplored)[1]], rng)
            waiting = waiting.followed_by(_unserved(nearby, known))
            oddity = sampling.oddity(waiting)
        if not waiting.count:
            return running, [*refusals.values()]
        found = record(waiting.row(at := int(oddity.argmin())), True)
        waiting = _unserved(waiting.where(np.arange(waiting.count) != at), [found])
        if not _accepted(found, Trials.repeating(found.sample, 1))[0]:
            # Its sizes overflow, as those of any sample that is as large would.
            largest = max(map(abs, found.sample.values()))
            waiting = waiting.where(np.abs([*waiting.columns.values()]).max(axis=0) < largest)
            continue
        if not found.refusal:
            running.append(found)
        elif len(refusals) < _MOST_REFUSALS or not running:
            refusals.setdefault(tuple(found.guards), found)
        if not found.refusal or refusals.get(tuple(found.guards)) is found:
            heapq.heappush(unexplored, (oddity[at], len(known)))
        known.append(found)
        if _is_too_many(running, known):
            break
    raise _too_many(entry, [*running, *refusals.values()])


def _tune(general: Sequence[Candidate], record: Record) -> list[Candidate]:
    """The plans of usual sizes come first, for as long as there is room for their kernels."""
    tuned, effort = list[Candidate](), 0
    kernels = {variant for each in general for variant in each.variants}
    waiting = sampling.likely(general, np.random.default_rng(0))
    for _ in range(_MOST_TRIES):
        if not waiting.count or len(tuned) == _MOST_TUNED or effort > _MOST_EFFORT:
            break
        found, present = record(waiting.row(0), False), [*tuned, *general]
        costs, effort = waiting(found.cost), effort + found.effort
        alike = np.union1d([0], np.flatnonzero(_accepted(found, waiting) & (costs == costs[0])))
        trials = waiting.where(alike)
        served = _chosen(present, trials)
        if not found.refusal and served[0] >= 0:
            work = [
                (e.variants, [trials(n)[0] for n in e.tasks]) for e in (found, present[served[0]])
            ]
            large, fresh = sampling.elements(found, trials) >= _SMALL, set(found.variants) - kernels
            has_room = large[0] and len(kernels) + len(fresh) <= _TUNED_KERNELS
            if work[0] != work[1] and (has_room or not fresh):
                tuned.append(found)
                kernels |= fresh
            else:  # It may yet help those that another plan serves, or that are larger.
                alike = alike[(served == served[0]) & (large <= large[0])]
        waiting = waiting.where(np.delete(np.arange(waiting.count), alike))
    return tuned


def plans(entry: Entry, dtype: str, target: str) -> Plans:
    record = functools.partial(entry.record, dtype, target)
    general, refusing = _cover(entry, record)
    if refusing and not any(map(sampling.has_elements, general)):
        furthest = max(refusing, key=lambda each: len(each.guards))
        raise ExportError(f"no call fits these flags: {refusal_text(furthest.refusal)}")
    if not general:
        raise ExportError(f"no call fits these flags: the sizes of {entry.name} overflow 64 bits")
    typical = general[0]
    for other in general:
        for ours, theirs in zip(typical.arrays, other.arrays):
            if (len(ours.shape), ours.dtype) != (len(theirs.shape), theirs.dtype):
                deciding = next(a for a, b in zip(typical.guards, other.guards) if a != b)
                flags = " and ".join(narrowing_flags(deciding))
                raise ExportError(
                    f"{entry.name}: the rank or the dtype of `{ours.name}` depends on whether "
                    f"{describe(deciding)}. Settle that with {flags}."
                )
    running = [*_tune(general, record), *general]
    return Plans(running, refusing[:_MOST_REFUSALS], typical)
