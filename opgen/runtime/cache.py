"""A content-addressed store of built files, shared between processes.

An entry is `<digest of the key>/<digest of the bytes><suffix>`. Because the name carries the
checksum, one rename publishes both, and processes that race need no lock: each gets a whole
file, even if their builds differ. Nothing is deleted, so a path that was handed out stays valid.
"""

import atexit
import os
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from opgen.hashing import blake2b

# Threads that miss the same key share one build.
_build_locks: dict[str, threading.Lock] = {}
os.register_at_fork(after_in_child=_build_locks.clear)

_private_folders: list[Path] = []


def cache_dir() -> Path:
    """Return OPGEN_CACHE_DIR, else the user's cache folder. It may not exist yet."""
    if chosen := os.environ.get("OPGEN_CACHE_DIR"):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    if sys.platform == "linux":
        # platformdirs gives this answer too, but importing it costs more than a warm first call.
        base = os.environ.get("XDG_CACHE_HOME", "").strip()
        if not os.path.isabs(base):
            base = os.path.expanduser("~/.cache")
        return Path(base, "opgen") if os.path.isabs(base) else _private_folder()
    import platformdirs

    return platformdirs.user_cache_path("opgen", appauthor=False)


def lookup(key: Sequence[str], suffix: str) -> Path | None:
    """Return the intact file stored under `key`, if there is one."""
    return _find(_entry_name(key, suffix), suffix)


def fetch(key: Sequence[str], suffix: str, build: Callable[[Path], None]) -> Path:
    """Return the file stored under `key`, calling `build(path)` to write it on a miss.

    `path` lies in an empty folder, where `build` may leave other files: they are removed.
    """
    name = _entry_name(key, suffix)
    if found := _find(name, suffix):
        return found
    with _build_locks.setdefault(name, threading.Lock()):
        return _find(name, suffix) or _publish(name, suffix, build)


def _digest(data: bytes) -> str:
    return blake2b(data, digest_size=16).hexdigest()


def _entry_name(key: Sequence[str], suffix: str) -> str:
    # The lengths keep ("ab", "c") apart from ("a", "bc").
    text = "".join(f"{len(part)}:{part}" for part in (*key, suffix))
    return _digest(text.encode(errors="surrogatepass"))


def _find(name: str, suffix: str) -> Path | None:
    for root in (cache_dir(), *_private_folders):
        try:
            _require_executable(root)
            candidates = sorted(os.listdir(root / name))
        except OSError:
            continue
        for candidate in candidates:
            path = root / name / candidate
            try:
                if candidate == _digest(path.read_bytes()) + suffix:
                    return path
            except OSError:
                continue
    return None


def _publish(name: str, suffix: str, build: Callable[[Path], None]) -> Path:
    import shutil

    try:
        workspace = _make_workspace(cache_dir(), name)
    except OSError:
        workspace = _make_workspace(_private_folder(), name)
    try:
        draft = workspace / f"draft{suffix}"
        build(draft)
        final = workspace.parent / (_digest(draft.read_bytes()) + suffix)
        os.replace(draft, final)
        return final
    finally:
        shutil.rmtree(workspace, ignore_errors=True)


def _make_workspace(root: Path, name: str) -> Path:
    root.mkdir(parents=True, exist_ok=True)
    _require_executable(root)
    workspace = root / name / f"building-{os.urandom(8).hex()}"
    workspace.mkdir(parents=True)
    return workspace


def _require_executable(folder: Path) -> None:
    if os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0):
        raise PermissionError(f"{folder} is mounted noexec, so no library loads from it")


def _private_folder() -> Path:
    """Return a temporary folder that stands in for a cache folder that cannot be used."""
    # A forked child shares its parent's folder, but may outlive it.
    if not _private_folders or not _private_folders[-1].is_dir():
        import tempfile

        folder = Path(tempfile.mkdtemp(prefix="opgen-"))
        atexit.register(_remove_private_folder, folder, os.getpid())
        _private_folders[:] = [folder]
    return _private_folders[-1]


def _remove_private_folder(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        import shutil

        shutil.rmtree(folder, ignore_errors=True)
