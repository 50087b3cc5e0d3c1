"""Folders for work in progress, which a later run removes if their process was killed.

Each holds a file that its process keeps locked. The system drops the lock however the process
ends, and unlike a process's number, it means the same in every container.
"""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import functools
import os
import re
import time
from pathlib import Path

_OLD = 24 * 3600  # seconds after which a thing is litter, where no lock can say so
_ROOM = 16 << 20  # bytes, which is more than a compiler writes for one kernel

_open: set[Scratch] = set()


class Scratch:
    """A new private folder in `parent`. It lasts until the end of a `with`, or of the process."""

    def __init__(self, parent: Path, prefix: str) -> None:
        self.path = parent / f"{prefix}{os.urandom(8).hex()}"
        self._owner, self._lock = os.getpid(), -1
        _open.add(self)
        try:
            self.path.mkdir(0o700)
            self._lock = os.open(self.path / "lock", os.O_CREAT | os.O_RDWR, 0o600)
            with contextlib.suppress(OSError):  # Not every file system has locks.
                fcntl.flock(self._lock, fcntl.LOCK_EX)
                # It gets this name only now, so that no sweep finds it before it is locked.
                os.rename(self.path / "lock", self.path / _lock_name())
        except BaseException:
            self.remove()
            raise

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.remove()

    def remove(self) -> None:
        if self in _open and os.getpid() == self._owner:  # A forked child leaves its parent's.
            lock, self._lock = self._lock, -1
            if lock >= 0:
                os.close(lock)
            _remove(self.path)
            _open.discard(self)


def sweep(parent: Path, prefix: str) -> None:
    """Remove this user's scratch folders in `parent` whose processes have ended."""
    for path in matching(parent, re.escape(prefix) + "[0-9a-f]{16}"):
        with contextlib.suppress(OSError):
            locks = matching(path, "lock-.*")
            for lock in locks:
                with lock.open("r+b") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if path.lstat().st_uid == os.geteuid() and (
                path / _lock_name() in locks or is_old(path)
            ):
                _remove(path)


def require_room(folder: Path) -> None:
    """Raise OSError if the disk of a scratch folder, or its owner's quota, is nearly full."""
    probe = folder / "room"
    try:
        with probe.open("wb") as file:
            os.posix_fallocate(file.fileno(), 0, _ROOM)
    except (AttributeError, OSError):  # Not every system can reserve room.
        probe.write_bytes(os.urandom(_ROOM))
    probe.unlink()


def matching(parent: Path, pattern: str) -> list[Path]:
    try:
        return [parent / name for name in os.listdir(parent) if re.fullmatch(pattern, name)]
    except OSError:
        return []


def is_old(path: Path) -> bool:
    return time.time() - path.lstat().st_mtime > _OLD


@functools.cache
def _lock_name() -> str:
    """It names the running system, since a shared file system may not show another one's locks."""
    try:
        return "lock-" + Path("/proc/sys/kernel/random/boot_id").read_text("ascii").strip()
    except OSError:
        return "lock-" + os.uname().nodename


def _remove(folder: Path) -> None:
    import shutil

    shutil.rmtree(folder, ignore_errors=True)


@atexit.register
def _remove_all() -> None:
    for each in list(_open):
        each.remove()
