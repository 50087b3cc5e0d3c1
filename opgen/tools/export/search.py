"""Finds the plans of one function: enough to serve every call, and then some that are faster.

Each plan comes from one sample of the sizes. The search looks beside it for samples that no plan
serves yet, and goes on until it finds none. If it ever missed one, that call would be refused; it
could not get a wrong result, since each plan checks its own guards.
"""

from __future__ import annotations

import functools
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
MOST_PLANS, MOST_KERNELS = 400, 64
_MOST_VALUES = 40  # of one variable, that each need a plan of their own
_MOST_REFUSALS = 64  # that keep their own message
_MOST_RUNS = 1500  # of the planner, to find those
_MOST_TUNED = 48  # plans that are only faster
_MOST_TRIES = 250  # of the planner, to find those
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


def _unserved(trials: Trials, candidates: Sequence[Candidate]) -> Trials:
    """A size of 1 may broadcast, so a refusal holds only for the calls that meet its wishes."""
    for each in candidates:
        served = _accepted(each, trials)
        if each.refusal:
            served &= trials(each.cost) == 0
        trials = trials.where(~served) if served.any() else trials
    return trials


def _is_too_many(running: Sequence[Candidate]) -> bool:
    guards = filter(None, map(sums.lone_atom, {guard for each in running for guard in each.guards}))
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
    running, refusals = list[Candidate](), dict[tuple[Sum, ...], list[Candidate]]()
    rng, waiting = np.random.default_rng(0), Trials.repeating(sampling.first(entry), 1)
    for _ in range(_MOST_RUNS):
        if not waiting.count:
            return running, [alike[0] for alike in refusals.values()]
        at = sampling.plainest(waiting)
        found = record(waiting.row(at), True)
        alike = refusals.setdefault(tuple(found.guards), []) if found.refusal else running
        alike.append(found)
        if not found.refusal and _is_too_many(running):
            break
        waiting = _unserved(waiting.where(np.arange(waiting.count) != at), [found])
        is_wanted = len(alike) == 1 and (len(refusals) <= _MOST_REFUSALS or not running)
        if is_wanted or not found.refusal:
            known = [*running, *(each for alike in refusals.values() for each in alike)]
            waiting = waiting.followed_by(_unserved(sampling.neighbours(found, rng), known))
    raise _too_many(entry, [*running, *(alike[0] for alike in refusals.values())])


def _tune(general: Sequence[Candidate], record: Record) -> list[Candidate]:
    """The plans of usual sizes come first, for as long as there is room for their kernels."""
    tuned: list[Candidate] = []
    kernels = {variant for each in general for variant in each.variants}
    waiting = sampling.likely(general, np.random.default_rng(0))
    for _ in range(_MOST_TRIES):
        if not waiting.count or len(tuned) == _MOST_TUNED:
            break
        found, present = record(waiting.row(0), False), [*tuned, *general]
        costs = waiting(found.cost)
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
    if not general:
        furthest = max(refusing, key=lambda each: len(each.guards))
        raise ExportError(f"no call fits these flags: {refusal_text(furthest.refusal)}")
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
