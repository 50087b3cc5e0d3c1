"""Runs a step's commands, and appends each line that they print to its log at once."""

from __future__ import annotations

import contextlib
import json
import math
import os
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.gpu_items import MARK, VARIABLE, Share

ROOT = Path(__file__).resolve().parents[2]
Record = dict[str, Any]


def parse(line: str) -> Record | None:
    """The record in a line of output, if there is one. A kill may have cut it short."""
    with contextlib.suppress(ValueError):
        found = json.loads(line.partition(MARK)[2])
        return found if isinstance(found, dict) and "kind" in found else None
    return None


def together(*calls: Callable[[], object]) -> None:
    threads = [threading.Thread(target=call, daemon=True) for call in calls]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


class Jobs:
    """One run of a step. A line of the log is the name of a job, a tab, and what that printed."""

    def __init__(
        self, log: Path, environment: Mapping[str, str], seconds: float, only: Sequence[str] = ()
    ) -> None:
        self.log, self.environment, self.only = log, environment, tuple(only)
        self.deadline = time.monotonic() + seconds
        self._lock = threading.Lock()
        self._running: set[int] = set()

    def _write(self, job: str, line: str) -> None:
        with self._lock, self.log.open("a", encoding="utf-8") as file:
            file.write(f"{job}\t{line}\n")

    def record(self, job: str, kind: str, **fields: Any) -> None:
        self._write(job, MARK + json.dumps({"kind": kind, **fields}))

    def leave_out(self, job: str, reason: str) -> None:
        self.record(job, "left out", reason=reason)

    def stop(self) -> None:
        self.deadline = -math.inf
        for group in self._running.copy():
            _kill(group)

    @contextlib.contextmanager
    def within(self, share: float) -> Iterator[None]:
        """Gives the block a share of the time that is left."""
        kept = max(self.deadline - time.monotonic(), 0) * (1 - share)
        self.deadline -= kept
        try:
            yield
        finally:
            self.deadline += kept

    def run(
        self, job: str, command: Sequence[str], start: int = 0, stride: int = 1, **variables: str
    ) -> bool:
        """Whether it passed. If it ends with items left to do, it is started again for those."""
        passed = True
        while True:
            if time.monotonic() >= self.deadline:
                self.leave_out(job, "the step's time was up")
                return False
            variables[VARIABLE] = json.dumps(Share(self.only, start, stride))
            status, records = self._once(job, command, variables)
            passed &= status == 0
            begun = [each["next"] for each in records if "next" in each]
            planned = [name for each in records for name in each.get("names", ())]
            if status is None or not 0 < len(begun) < len(planned):
                return passed
            start = begun[-1]

    def _once(
        self, job: str, command: Sequence[str], variables: Mapping[str, str]
    ) -> tuple[int | None, list[Record]]:
        """The exit status, which is None if time ran out, and the records."""
        self.record(job, "command", text=shlex.join([Path(command[0]).name, *command[1:]]))
        start, records = time.monotonic(), []
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env={**self.environment, **variables},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
        self._running.add(process.pid)

        def copy() -> None:
            for line in process.stdout or ():
                self._write(job, line.rstrip())
                if found := parse(line):
                    records.append(found)

        copier = threading.Thread(target=copy, daemon=True)
        copier.start()
        status = None
        with contextlib.suppress(subprocess.TimeoutExpired):
            status = process.wait(max(self.deadline - start, 0))
        if self.deadline == -math.inf:
            status = None
        _kill(process.pid)  # its workers too, or they would share the GPU with the benchmark
        self._running.discard(process.pid)
        copier.join(5)
        process.poll()  # no wait: a process can be stuck in the driver
        self.record(job, "exit", status=status, seconds=time.monotonic() - start)
        return status, records


def _kill(group: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
