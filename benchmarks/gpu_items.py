"""Work on a GPU as a list of named items, which tell scripts/gpu_report.py how they ended.

A CUDA fault spoils its process for good, so the process ends there, and the script starts another
at the next item. Only the standard library is imported here.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

MARK = "@@ "  # before a record, which is a line of JSON
VARIABLE = "OPGEN_GPU_SHARE"
_PATIENCE = 120  # seconds, after which an item is taken to hang
_NOT_STARTED = 3  # the driver's error before cuInit


class Share(NamedTuple):
    """The items that a process runs: a slice of those whose name has one of `only` in it."""

    only: tuple[str, ...] = ()
    start: int = 0
    stride: int = 1

    @staticmethod
    def given() -> Share:
        return Share(*json.loads(os.environ.get(VARIABLE, "[]")))

    def has(self, name: str) -> bool:
        return not self.only or any(part in name for part in self.only)


def record(kind: str, **fields: Any) -> None:
    if VARIABLE in os.environ:
        sys.stdout.write(f"{MARK}{json.dumps({'kind': kind, **fields})}\n")
        sys.stdout.flush()


def fault() -> str | None:
    """Waits for the first GPU, and names the error that has ended this process's use of it."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    context = ctypes.c_void_p()
    status = driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    if not (status := status or driver.cuCtxPushCurrent_v2(context)):
        status = driver.cuCtxSynchronize()
        driver.cuCtxPopCurrent_v2(ctypes.byref(context))
    if status in (0, _NOT_STARTED):
        return None
    text = ctypes.c_char_p(b"")
    driver.cuGetErrorString(status, ctypes.byref(text))
    return f"CUDA error {status} ({(text.value or b'').decode()}) has spoilt this process."


@contextlib.contextmanager
def watchdog(errors: int = 2) -> Iterator[None]:
    """Ends the process if the block hangs, with its stack on the file descriptor `errors`."""
    faulthandler.dump_traceback_later(_PATIENCE, exit=True, file=errors)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def run(items: Mapping[str, Callable[[], None]]) -> list[str]:
    """Runs this process's share, and returns the names of those that failed or did not run."""
    share, failed = Share.given(), []
    names = list(filter(share.has, items))
    positions = range(share.start, len(names), share.stride)
    record("planned", names=[names[at] for at in positions])
    faulthandler.enable()
    for at in positions:
        record("began", name=names[at], next=at + share.stride)
        problem = ""
        with watchdog() if VARIABLE in os.environ else contextlib.nullcontext():
            try:
                items[names[at]]()
            except Exception:
                problem = traceback.format_exc()
            spoilt = fault()
        problem += spoilt or ""
        record("ended", name=names[at], outcome="failed" if problem else "passed", text=problem)
        if problem:
            print(f"{names[at]} FAILED\n{problem}", file=sys.stderr, flush=True)
            failed.append(names[at])
        if spoilt:
            return failed + [names[later] for later in positions if later > at]
    return failed
