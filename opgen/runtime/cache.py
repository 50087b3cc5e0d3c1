"""A content-addressed store of built files, shared between processes.

A file is `<digest of the key>/<digest of its maker>-<digest of the bytes><suffix>`, where the maker
is the compiler that built it. Because the name carries the checksum, one rename publishes both,
and processes that race need no lock: each gets a whole file, even if their builds differ. No file
is deleted, so a path that was handed out stays valid.
"""

import contextlib
import errno
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from opgen import scratch
from opgen.errors import BackendUnavailable, CompileError
from opgen.hashing import blake2b

# Threads that miss the same key share one build.
_build_locks: dict[str, threading.Lock] = {}
os.register_at_fork(after_in_child=_build_locks.clear)

_private_folders: list[Path] = []
_swept: set[Path] = set()

_BUILDING, _TEMPORARY = "building-", "opgen-"
_LABEL = "label"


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


def is_writable() -> bool:
    """Say whether what is built now stays for later processes, as far as permissions tell."""
    root = cache_dir()
    return os.access(root, os.W_OK) or not root.exists()


def files(key: Sequence[str], suffix: str) -> Iterator[Path]:
    """Yield the intact files stored under `key` by any maker, in a fixed order."""
    return _intact(_entry_name(key, suffix), "", suffix)


def lookup(key: Sequence[str], suffix: str, maker: str = "") -> Path | None:
    """Return the intact file that `maker` stored under `key`, if there is one."""
    return next(_intact(_entry_name(key, suffix), _mark(maker), suffix), None)


def label(key: Sequence[str], suffix: str, text: str) -> None:
    """Store a description with an entry, if the entry is there and has none."""
    path = cache_dir() / _entry_name(key, suffix) / _LABEL
    with contextlib.suppress(OSError), open(path, "x", encoding="utf-8") as file:
        file.write(text)


def labels() -> Iterator[str]:
    """Yield the descriptions of the entries."""
    for entry in scratch.matching(cache_dir(), "[0-9a-f]{32}"):
        with contextlib.suppress(OSError):
            yield (entry / _LABEL).read_text("utf-8", "replace")


def fetch(key: Sequence[str], suffix: str, build: Callable[[Path], None], maker: str = "") -> Path:
    """Return the file that `maker` stored under `key`, calling `build(path)` to write it on a miss.

    `path` lies in a new folder, where `build` may leave other files: they are removed.
    """
    name = _entry_name(key, suffix)
    if (root := cache_dir()) not in _swept:
        _swept.add(root)
        scratch.sweep(_workspaces(root), _BUILDING)
    if found := lookup(key, suffix, maker):
        return found
    from opgen.runtime import processes

    try:
        with _build_locks.setdefault(name, threading.Lock()):
            return lookup(key, suffix, maker) or _publish(name, _mark(maker), suffix, build)
    except KeyboardInterrupt:
        processes.interrupt()  # This thread may have waited for another's build, or started one.
        raise


def temporary() -> scratch.Scratch:
    """Return a new scratch folder in the system's temporary folder."""
    return scratch.Scratch(_sweep_temporary(), _TEMPORARY)


def _sweep_temporary() -> Path:
    import tempfile

    if (parent := Path(tempfile.gettempdir())) not in _swept:
        _swept.add(parent)
        scratch.sweep(parent, _TEMPORARY)
    return parent


def _digest(data: bytes) -> str:
    return blake2b(data, digest_size=16).hexdigest()


def _entry_name(key: Sequence[str], suffix: str) -> str:
    # The lengths keep ("ab", "c") apart from ("a", "bc").
    text = "".join(f"{len(part)}:{part}" for part in (*key, suffix))
    return _digest(text.encode(errors="surrogatepass"))


def _mark(maker: str) -> str:
    return _digest(maker.encode(errors="surrogatepass"))


def _intact(name: str, mark: str, suffix: str) -> Iterator[Path]:
    for root in (cache_dir(), *_private_folders):
        try:
            _require_executable(root)
            candidates = sorted(os.listdir(root / name))
        except OSError:
            continue
        for candidate in candidates:
            path = root / name / candidate
            made_by, _, rest = candidate.partition("-")
            with contextlib.suppress(OSError):
                if rest and mark in ("", made_by) and rest == _digest(path.read_bytes()) + suffix:
                    yield path


def _publish(name: str, mark: str, suffix: str, build: Callable[[Path], None]) -> Path:
    """Build in the cache, or else in the temporary one."""
    with contextlib.suppress(OSError):
        _sweep_temporary()
    refusal, problems = None, []
    for root in (cache_dir, _private_folder):
        try:
            return _build_in(root(), name, mark, suffix, build)
        except (BackendUnavailable, CompileError) as error:
            refusal = error  # The folder may be at fault all the same, so the other is tried.
        except OSError as error:
            if error.errno is None:
                raise
            problems.append(error)
    raise refusal or BackendUnavailable(
        f"opgen can write neither to its cache in {cache_dir()} ({problems[0]}) nor to a "
        f"temporary one ({problems[1]}). Make room, or set OPGEN_CACHE_DIR or TMPDIR to "
        "another folder."
    ) from (None if refusal else problems[0])


def _build_in(root: Path, name: str, mark: str, suffix: str, build: Callable[[Path], None]) -> Path:
    root.mkdir(parents=True, exist_ok=True)
    _require_executable(root)
    workspaces = _workspaces(root)
    # Earlier releases built inside the entries. All of them are looked at only once.
    for folder in [workspaces, root / name] if workspaces.is_dir() else root.glob("?" * len(name)):
        scratch.sweep(folder, _BUILDING)
    workspaces.mkdir(exist_ok=True)
    (root / name).mkdir(exist_ok=True)
    with scratch.Scratch(workspaces, _BUILDING) as workspace:
        draft = workspace / f"draft{suffix}"
        try:
            build(draft)
        except (BackendUnavailable, CompileError):
            scratch.require_room(workspace)  # Without it, a compiler cannot even say what is wrong.
            raise
        final = root / name / f"{mark}-{_digest(draft.read_bytes())}{suffix}"
        os.replace(draft, final)
        return final


def _workspaces(root: Path) -> Path:
    return root / f"workspaces-{os.geteuid()}"


def _require_executable(folder: Path) -> None:
    if os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0):
        raise PermissionError(
            errno.EACCES, "mounted noexec, so no library loads from it", str(folder)
        )


def _private_folder() -> Path:
    """Return a temporary folder that stands in for a cache folder that cannot be used."""
    # A forked child shares its parent's folder, but may outlive it.
    if not _private_folders or not _private_folders[-1].is_dir():
        _private_folders[:] = [temporary().path]
    return _private_folders[-1]
