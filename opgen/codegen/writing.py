"""Changing several files so that either all change or none does."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

from opgen import scratch

_PREFIX = ".opgen-building-"


def change_all(changes: Mapping[Path, bytes | None]) -> None:
    """Gives each file its bytes, or removes it for None. After an exception, none has changed."""
    with contextlib.ExitStack() as stack:
        # All that needs room on the disk comes first, and beside its place.
        folders, moves = {}, []
        for number, (path, data) in enumerate(changes.items()):
            if path.parent not in folders:
                path.parent.mkdir(parents=True, exist_ok=True)
                folders[path.parent] = stack.enter_context(scratch.Scratch(path.parent, _PREFIX))
            new, old = (folders[path.parent] / f"{number}.{age}" for age in ("new", "old"))
            if data is not None:
                new.write_bytes(data)
            if path.exists():
                _keep(path, old)
            moves.append((path, None if data is None else new, old if old.exists() else None))
        with _signals_deferred(), stack.pop_all(), contextlib.ExitStack() as undo:
            for path, after, before in moves:
                undo.callback(_put, before, path)
                _put(after, path)
            undo.pop_all()


def sweep(folder: Path) -> None:
    """Removes what a `change_all` that was killed has left in `folder`."""
    scratch.sweep(folder, _PREFIX)


def _keep(path: Path, copy: Path) -> None:
    try:
        os.link(path, copy)
    except OSError:
        shutil.copy2(path, copy)


def _put(source: Path | None, path: Path) -> None:
    # Python trusts bytecode whose source has the same size and the same second on it.
    for bytecode in (path.parent / "__pycache__").glob(f"{path.stem}.*.pyc"):
        bytecode.unlink(missing_ok=True)
    if source is None:
        path.unlink(missing_ok=True)
    else:
        source.replace(path)


@contextlib.contextmanager
def _signals_deferred() -> Iterator[None]:
    """A signal mask would not do: another thread, such as one of NumPy's, would take the signal."""
    caught: list[int] = []
    handlers = {}
    try:
        if threading.current_thread() is threading.main_thread():
            for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
                if signal.getsignal(each) is not None:
                    handlers[each] = signal.signal(each, lambda number, _: caught.append(number))
        yield
    finally:
        for each, handler in handlers.items():
            signal.signal(each, handler)
        for number in caught:
            signal.raise_signal(number)
