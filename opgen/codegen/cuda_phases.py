"""Cuts a CUDA pass where the whole batch of a thread's packs must be ready before it goes on.

First come the lookups of whole packs, so that they are all under way at once. Then each scan, for
which the team's threads meet, ends a phase.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from opgen.plan.body import Assignment, Fetch, Pass, Statement, Step
from opgen.plan.invocations import Invocation, Variable


class Phase(NamedTuple):
    work: Pass  # with only what this phase reads and does
    shared: tuple[Variable, ...] = ()  # that it takes from the start of the batch
    fetched: tuple[Fetch, ...] = ()  # likewise
    taken: tuple[Variable, ...] = ()  # from earlier phases
    scanned: tuple[Variable, ...] = ()  # from earlier scans
    saved: tuple[Variable, ...] = ()  # for later phases
    steps: tuple[Step, ...] = ()  # whose operands it makes


class Phases(NamedTuple):
    start: Phase | None  # what is the same along a pack, and what is `fetched` with that
    phases: tuple[Phase, ...]


def _made(calls: Iterable[Statement]) -> list[Variable]:
    return [
        value
        for call in calls
        for value in (call.results if isinstance(call, Invocation) else [call.target])
    ]


def _used(calls: Iterable[Statement]) -> set[str]:
    names: set[str] = set()
    for call in calls:
        if isinstance(call, Invocation):
            names.update(call.arguments, re.findall(r"given<\d+>\((\w+)\)", "".join(call.cuts)))
        elif isinstance(call, Assignment | Step):
            names.update(call.operands)
        else:
            names.update(place.by for place in call.places)
    return names


def _used_at_the_end(work: Pass) -> set[str]:
    names = {value.name for value in work.keeps} | {total.term for total in work.totals}
    names.update(value for _, value in work.writes)
    if work.send:
        names.update([work.send.value], (place.by for place in work.send.places))
    return names | ({work.rank.value.name} if work.rank else set())


def _among(values: Iterable[Variable], names: set[str]) -> tuple[Variable, ...]:
    return tuple(value for value in values if value.name in names)


def _reading(work: Pass, names: set[str], ends: bool = False) -> Pass:
    """`work` with no calls, and only the inputs of those names."""
    work = work._replace(
        reads=tuple(op for op in work.reads if op.value in names),
        recalls=_among(work.recalls, names),
        results=_among(work.results, names),
        calls=(),
        shared_calls=(),
    )
    return work if ends else work._replace(keeps=(), totals=(), writes=(), send=None, rank=None)


def slot_of(work: Pass) -> Pass:
    """The part of a scatter's pass that finds the slot, which a whole pack shares."""
    assert work.send
    names, calls = {place.by for place in work.send.places}, list[Statement]()
    for call in reversed(work.shared_calls):
        if _among(_made([call]), names):
            names |= _used([call])
            calls.insert(0, call)
    return _reading(work, names)._replace(shared_calls=tuple(calls))


def phases_of(work: Pass) -> Phases:
    fetched = [c for c in work.calls if isinstance(c, Fetch) and c.table and c.mode != "each"]
    groups: list[list[Statement]] = [[]]
    for call in work.calls:
        if _among(_made(c for c in groups[-1] if isinstance(c, Step)), _used([call])):
            groups.append([])
        if call not in fetched:
            groups[-1].append(call)
    if any(isinstance(call, Step) for call in groups[-1]):
        groups.append([])
    if len(groups) == 1 and not fetched:
        return Phases(None, (Phase(work),))

    used = [*map(_used, groups[:-1]), _used(groups[-1]) | _used_at_the_end(work)]
    shared = _among(_made(work.shared_calls), set().union(*used))
    phases: list[Phase] = []
    for at, (group, names) in enumerate(zip(groups, used)):
        calls = tuple(call for call in group if not isinstance(call, Step))
        phase = Phase(
            _reading(work, names, group is groups[-1])._replace(calls=calls),
            _among(shared, names),
            tuple(call for call in fetched if call.target.name in names),
            _among((value for earlier in phases for value in earlier.saved), names),
            _among(_made(step for earlier in phases for step in earlier.steps), names),
            _among(_made(calls), set().union(*used[at + 1 :])),
            tuple(call for call in group if isinstance(call, Step)),
        )
        phases.append(phase)
    first = _reading(work, _used([*work.shared_calls, *fetched]))
    start = Phase(first._replace(shared_calls=work.shared_calls), (), (*fetched,), saved=shared)
    return Phases(start if fetched or shared else None, tuple(phases))
