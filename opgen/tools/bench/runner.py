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
from opgen.tools.bench.cases import SEED, Case
from opgen.tools.bench.devices import Host
from opgen.tools.bench.peers import Peer
from opgen.tools.bench.timing import Thunk, Timing, race

OURS = "opgen"
_SEEDS = 16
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

    def plain(self) -> dict[str, Any]:
        return self._asdict() | {
            "timings": {name: timing._asdict() for name, timing in self.timings.items()},
            "ratio": self.ratio(),
            "bandwidth": self.bandwidth,
        }

    @staticmethod
    def from_plain(data: Mapping[str, Any]) -> Result:
        timings = {name: Timing(**timing) for name, timing in data["timings"].items()}
        return Result(*(data[field] for field in Result._fields))._replace(timings=timings)


def _bytes(arrays: Sequence[Any]) -> int:
    return sum(int(getattr(each, "nbytes", 0)) for each in arrays)


class Runner:
    """With no rounds, each contender is compiled and checked, and has its first call's time."""

    def __init__(self, device: Host, peers: Sequence[Peer], rounds: int) -> None:
        self.device, self.peers, self.rounds = device, peers, rounds
        self._limits: dict[int, float] = {}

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

    def run(self, case: Case) -> Result:
        with np.errstate(all="ignore"):
            return self._run(case)

    def _run(self, case: Case) -> Result:
        ours = case.ours(None)
        results, seconds = self._first(ours)
        given = [*ours.args, *ours.keywords.values()] if isinstance(ours, partial) else []
        traffic = case.held_bytes + _bytes([*given, *agreement.flatten(results)])
        traffic -= case.unread_bytes()
        expected = [agreement.sample(results)]
        del results
        if case.draws:
            expected = [agreement.sample(case.ours(SEED + at)()) for at in range(_SEEDS)]
        calls, first, formulas, left_out = {OURS: ours}, {OURS: seconds}, {}, {}
        for peer in self.peers:
            try:
                peer.start(case.dtype)
                entry = case.theirs(peer)
                results, first[peer.name] = self._first(entry.call)
                problem = agreement.difference(agreement.sample(results), expected, case.dtype)
                del results
            except Exception as error:  # a peer may lack a dtype or a function, or a compiler
                problem = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:200]
            if problem:
                left_out[peer.name] = problem
                continue
            calls[peer.name] = entry.call
            if entry.source:
                formulas[peer.name] = entry.source
        if case.elements <= _REFERENCE_LIMIT or len(calls) == 1:
            _check_reference(case, expected[0])
        if self.rounds:
            timings = race(calls, self.rounds, self.device.clock)
        else:
            timings = {name: Timing(first[name], first[name], first[name], 0) for name in calls}
        timings = {name: timing._replace(first=first[name]) for name, timing in timings.items()}
        return Result(*case[:4], traffic, self.limit(traffic), timings, formulas, left_out)


def _check_reference(case: Case, ours: agreement.Sample) -> None:
    if case.reference is None:
        return
    if problem := agreement.difference(ours, [agreement.sample(case.reference())], case.dtype):
        what = f"{case.name} {case.direction} in {case.dtype}"
        raise WrongResult(f"{what} disagrees with the `numpy` back end: {problem}")
