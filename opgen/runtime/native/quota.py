"""The CPU time that Linux's control groups allow this process, as a container's limit does."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")


def cpu_quota() -> int | None:
    """Return the least quota of our group and those above it, in CPUs rounded up, if any is set."""
    try:
        return min(filter(None, map(_quota, _groups())), default=None)
    except (OSError, ValueError):
        return None


def _groups() -> Iterator[Path]:
    """The folders of those groups, in version 1's hierarchy `cpu` and in version 2's only one."""
    ours = {}
    for line in _lines(_PROCESS / "cgroup"):
        _, controllers, group = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            ours["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    for line in _lines(_PROCESS / "mountinfo"):
        if " - cgroup" not in line:
            continue
        mount, _, system = line.partition(" - ")
        kind, *_, options = system.split(" ")
        if kind not in ours or (kind == "cgroup" and "cpu" not in options.split(",")):
            continue
        # A container mounts only its own part of the hierarchy, from `root` down.
        root, folder = map(_unescaped, mount.split(" ")[3:5])
        if ours[kind].is_relative_to(root) and ".." not in ours[kind].relative_to(root).parts:
            below = ours[kind].relative_to(root)
            yield from (Path(folder, each) for each in (below, *below.parents))


def _quota(group: Path) -> int | None:
    for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        try:
            quota, period = map(int, b" ".join((group / f).read_bytes() for f in files).split())
        except (OSError, ValueError):  # Version 2 writes "max" for no quota, and version 1, -1.
            continue
        if quota > 0 and period > 0:
            return -(-quota // period)
    return None


def _lines(path: Path) -> list[str]:
    return [os.fsdecode(line) for line in path.read_bytes().splitlines()]


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), path)
