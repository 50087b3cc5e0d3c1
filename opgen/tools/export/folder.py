"""Writes an export, all or nothing. A list in the folder says which of its files opgen wrote."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

from opgen.codegen import writing
from opgen.hashing import blake2b
from opgen.tools.export.flags import ExportError

MANIFEST = "opgen-export.txt"
_HEAD = "# The files that `opgen export` wrote here, which it may replace. Do not edit.\n"
_LINE = re.compile(r"^([0-9a-f]{32})  ((?:\w+/)*\w[\w.]*)$", re.MULTILINE)


def _digest(data: bytes) -> str:
    """Git may have changed the ends of the lines."""
    return blake2b(data.replace(b"\r\n", b"\n"), digest_size=16).hexdigest()


def _in_the_way(path: Path, why: str) -> ExportError:
    return ExportError(f"{path} is in the way, {why}; move it, or give -o another folder")


def written_before(folder: Path) -> dict[str, str]:
    """The digest of each file of an earlier export."""
    path = folder / MANIFEST
    for place in (folder, *folder.parents):
        if os.path.lexists(place) and not place.is_dir():
            raise _in_the_way(place, "and it is no folder")
    if not os.path.lexists(path):
        return {}
    text = path.read_text("utf-8-sig", "replace") if path.is_file() else ""
    if path.is_symlink() or not text.startswith(_HEAD):
        raise _in_the_way(path, "and opgen did not write it")
    return {name: digest for digest, name in _LINE.findall(text)}


def write(folder: Path, files: Mapping[str, bytes]) -> tuple[int, int]:
    """Returns how many files it wrote, and how many it removed."""
    before, changes = written_before(folder), dict[Path, bytes | None]()

    def holds(name: str, digest: str | None) -> bool:
        path = folder / name
        return not path.is_symlink() and path.is_file() and _digest(path.read_bytes()) == digest

    for name, data in files.items():
        if holds(name, _digest(data)):
            continue
        for place in (folder / each for each in Path(name).parents[:-1]):
            if os.path.lexists(place) and not place.is_dir():
                raise _in_the_way(place, "and it is no folder")
        if os.path.lexists(folder / name) and not holds(name, before.get(name)):
            why = (
                "it was changed after opgen wrote it"
                if name in before
                else "opgen did not write it"
            )
            raise _in_the_way(folder / name, f"and {why}")
        changes[folder / name] = data
    stale = [name for name, digest in before.items() if name not in files and holds(name, digest)]
    count = len(changes)
    changes |= dict.fromkeys(folder / name for name in stale)
    lines = [f"{_digest(data)}  {name}\n" for name, data in sorted(files.items())]
    if not holds(MANIFEST, _digest(manifest := "".join([_HEAD, *lines]).encode())):
        changes[folder / MANIFEST] = manifest
    places = {folder / each for name in (*files, *before) for each in Path(name).parents}
    fresh = {place for place in (*places, *folder.parents) if not place.exists()}
    for place in places:
        writing.sweep(place)
    try:
        writing.change_all(changes)
    except OSError as problem:
        raise ExportError(f"{folder} could not be written, and is as it was: {problem}") from None
    finally:
        for place in sorted(fresh | {(folder / name).parent for name in stale}, reverse=True):
            with contextlib.suppress(OSError):  # Only an empty folder can be removed.
                place.rmdir()
    return count, len(stale)
