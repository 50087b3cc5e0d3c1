"""Runs a case: checks every contender's result, and then races those that agree."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import opgen
from opgen.tools.bench import agreement
from opgen.tools.bench.cases import SEED, Case, Entry
from opgen.tools.bench.devices import Host
from opgen.tools.bench.forms import Absent
from opgen.tools.bench.peers import Peer
from opgen.tools.bench.timing import HOPELESS, Thunk, Timing, race

OURS = "opgen"
_SEEDS = 16
_LONG = 0.1  # seconds, beside which a first call's own costs are small
_REFERENCE_LIMIT = 2**18  # elements; above it the slow `numpy` back end only settles disputes


class WrongResult(Exception):
    """opgen's result differs from that of its reference back end."""


class Result(NamedTuple):
    name: str
    direction: str
    dtype: str
    elements: int
    traffic: int  # bytes of opgen's results, and of what it must read of its arguments
    limit: float  # bytes per second that the best plain copy reads and writes
    timings: dict[str, Timing]
    formulas: dict[str, str]  # the source of each peer that was given the formula
    left_out: dict[str, str]  # peers that failed or disagreed, and how
    # Of a backward for which some peer is given more than opgen: the forward that each needs first.
    forwards: dict[str, Timing] | None = None

    @property
    def bandwidth(self) -> float:
        return self.traffic / self.timings[OURS].median

    @property
    def fastest_peer(self) -> str | None:
        peers = [name for name in self.timings if name != OURS]
        return min(peers, key=lambda name: self.timings[name].median, default=None)

    def ratio(self, peer: str | None = None) -> float | None:
        """That peer's time, or the fastest peer's, over opgen's."""
        theirs = self.timings.get(peer or self.fastest_peer or "")
        return theirs and theirs.median / self.timings[OURS].median

    def joint_ratio(self, peer: str | None = None) -> float | None:
        """The same for forward plus backward, where the backwards alone do different work."""
        forwards = self.forwards or {}
        sums = {name: each.median + self.timings[name].median for name, each in forwards.items()}
        ours = sums.pop(OURS, math.nan)
        theirs = sums.get(peer) if peer else min(sums.values(), default=None)
        return theirs and theirs / ours

    def score(self, peer: str | None = None) -> float | None:
        """The ratio that counts in a summary."""
        return self.joint_ratio(peer) if self.forwards else self.ratio(peer)

    def plain(self) -> dict[str, Any]:
        return self._asdict() | {
            "timings": {name: timing._asdict() for name, timing in self.timings.items()},
            "forwards": {name: timing._asdict() for name, timing in (self.forwards or {}).items()},
            "ratio": self.ratio(),
            "joint_ratio": self.joint_ratio(),
            "bandwidth": self.bandwidth,
        }

    @staticmethod
    def from_plain(data: Mapping[str, Any]) -> Result:
        timings, forwards = (
            {name: Timing(**timing) for name, timing in data.get(key, {}).items()}
            for key in ("timings", "forwards")
        )
        found = Result(**{field: data[field] for field in Result._fields if field in data})
        return found._replace(timings=timings, forwards=forwards or None)


def _bytes(arrays: Sequence[Any]) -> int:
    return sum(int(getattr(each, "nbytes", 0)) for each in arrays)


class Runner:
    """With no rounds, each contender is compiled and checked, and has its first call's time."""

    def __init__(self, device: Host, peers: Sequence[Peer], rounds: int) -> None:
        self.device, self.peers, self.rounds = device, peers, rounds
        self._limits: dict[int, float] = {}
        self._latest: tuple[Case, Result] | None = None

    def setting(self) -> dict[str, Any]:
        versions = {peer.library: peer.version for peer in self.peers}
        return {"machine": self.device.describe(), "versions": {OURS: opgen.__version__} | versions}

    def limit(self, traffic: int) -> float:
        """Bytes per second of the best copy that moves about as many bytes."""
        size = 2 ** round(math.log2(max(traffic / 2, 4)))
        if size not in self._limits:
            copies = self.device.copies(size)
            for call in copies.values():
                call()
            timings = race(copies, max(self.rounds, 1), self.device.clock)
            self._limits[size] = 2 * size / min(each.median for each in timings.values())
        return self._limits[size]

    def _first(self, call: Thunk) -> tuple[Any, float]:
        self.device.wait()
        start = time.perf_counter()
        results = call()
        self.device.wait()
        return results, time.perf_counter() - start

    def _race(self, calls: Mapping[str, Thunk], first: Mapping[str, float]) -> dict[str, Timing]:
        """NumPy has nothing to compile, so where it is far behind, its first call is its time."""
        others = [first[name] for name in calls if name not in (OURS, "numpy")]
        behind = first.get("numpy", 0) > max(HOPELESS * min(others, default=math.inf), _LONG)
        racing = {name: call for name, call in calls.items() if not (behind and name == "numpy")}
        timings = race(racing, self.rounds, self.device.clock) if racing and self.rounds else {}
        return {
            name: timings.get(name, Timing(seconds, seconds, seconds, 0))._replace(first=seconds)
            for name, seconds in first.items()
            if name in calls
        }

    def run(self, case: Case) -> Result:
        latest, self._latest = self._latest, None
        with np.errstate(all="ignore"):
            result, entries = self._run(case)
            if case.forward and any(each.given_more for each in entries.values()):
                keeping = {OURS: case.keeping} | {n: e.keeping for n, e in entries.items()}
                forwards = self._keeping({name: call for name, call in keeping.items() if call})
                timed = latest and latest[0] is case.forward and latest[1]
                forwards = (timed or self._run(case.forward)[0]).timings | forwards
                result = result._replace(
                    forwards={name: forwards[name] for name in result.timings if name in forwards}
                )
        if case.direction == "forward":
            self._latest = case, result
        return result

    def _keeping(self, calls: Mapping[str, Thunk]) -> dict[str, Timing]:
        return self._race(calls, {name: self._first(call)[1] for name, call in calls.items()})

    def _run(self, case: Case) -> tuple[Result, dict[str, Entry]]:
        ours = case.ours(None)
        results, seconds = self._first(ours)
        given = [*ours.args, *ours.keywords.values()] if isinstance(ours, partial) else []
        traffic = case.held_bytes + _bytes([*given, *agreement.flatten(results)])
        traffic -= case.unread_bytes()
        expected = [agreement.sample(results)]
        del results
        if case.draws:
            expected = [agreement.sample(case.ours(SEED + at)()) for at in range(_SEEDS)]
        entries, first, left_out = {}, {OURS: seconds}, {}
        for peer in self.peers:
            try:
                peer.start(case.dtype)
                entry = case.theirs(peer)
                results, first[peer.name] = self._first(entry.call)
                problem = agreement.difference(agreement.sample(results), expected, case.dtype)
                del results
            except Absent:
                continue
            except Exception as error:  # a peer may lack a dtype or a function, or a compiler
                problem = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:200]
            if problem:
                left_out[peer.name] = problem
            else:
                entries[peer.name] = entry
        if case.elements <= _REFERENCE_LIMIT or not entries:
            _check_reference(case, expected[0])
        timings = self._race({OURS: ours} | {n: e.call for n, e in entries.items()}, first)
        formulas = {name: each.source for name, each in entries.items() if each.source}
        return Result(*case[:4], traffic, self.limit(traffic), timings, formulas, left_out), entries


def _check_reference(case: Case, ours: agreement.Sample) -> None:
    if case.reference is None:
        return
    if problem := agreement.difference(ours, [agreement.sample(case.reference())], case.dtype):
        what = f"{case.name} {case.direction} in {case.dtype}"
        raise WrongResult(f"{what} disagrees with the `numpy` back end: {problem}")
