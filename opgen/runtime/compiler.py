"""Finding the host's C and C++ compiler, and building cached shared libraries with it.

Nothing here starts a process until a library is missing from the cache. `library` is the way to get
one, since it also works where there is no compiler, from a cache that was filled elsewhere.
"""

import ctypes
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from opgen.errors import BackendUnavailable, CompileError
from opgen.runtime import cache, processor, shipped

_DRIVERS = ("c++", "g++", "clang++", "cc", "gcc", "clang")
_ADVICE = "Install g++ or clang (`apt install g++`), or run `pip install ziglang`."
_SETTINGS = ("CXX", "CC")


class Compiler(NamedTuple):
    """A GCC-style driver, which compiles either language when told which with `-x`."""

    command: tuple[str, ...]
    identity: str
    """Changes with the compiler and with the system that it builds for."""

    def library(
        self,
        key: Sequence[str],
        source: Callable[[], str],
        flags: Sequence[str],
        language: str = "c++",
    ) -> Path:
        """As the function `library`, but only a build of this very compiler will do."""

        def build(target: Path) -> None:
            failure = self._compile(source(), flags, language, target)
            if failure is None:
                return
            broken = self._compile("int probe(void) { return 0; }\n", (), language, target)
            if broken is None:
                raise CompileError(failure)
            raise BackendUnavailable(
                f"`{' '.join(self.command)}` cannot compile {language.upper()}. "
                f"Check CXX and CC, if they are set. {_ADVICE}\n{broken}"
            )

        return cache.fetch(_key(key, flags, language), ".so", build, self._maker(flags))

    def cached(
        self, key: Sequence[str], flags: Sequence[str], language: str = "c++"
    ) -> Path | None:
        """Return what `library` would, or None if it would have to compile."""
        return cache.lookup(_key(key, flags, language), ".so", self._maker(flags))

    def _maker(self, flags: Sequence[str]) -> str:
        return "\0".join([self.identity, *flags])

    def _compile(self, text: str, flags: Sequence[str], language: str, target: Path) -> str | None:
        """Write `target`, or return an account of what went wrong."""
        import shlex

        from opgen.runtime import processes

        source = target.with_name("source.c" if language == "c" else "source.cpp")
        source.write_text(text, encoding="utf-8")
        command = [*self.command, "-x", language, *processor.spelt(flags, self.command)]
        command += ["-shared", "-fPIC", str(source), "-o", str(target), "-lm"]
        status, log = processes.run(command, target.parent)
        if status == 0 and target.is_file():
            return None
        outcome = f"exited with status {status}" if status else "wrote no library"
        return f"{shlex.join(command)} {outcome}\n{log}".rstrip()


def library(
    key: Sequence[str],
    source: Callable[[], str],
    flags: Sequence[str],
    language: str = "c++",
    label: shipped.Label | None = None,
) -> Path:
    """Return the shared library built from `source()`, by this machine's compiler or another's.

    `key` must determine the source and the headers that it includes. Their folders, in `-I` flags,
    may differ between machines. The flag -march=native means the processors of OPGEN_CPU, if that
    is set: call `native.features.require_chosen` before loading such a library.
    """

    def own() -> Path:
        return find_compiler().library(key, source, flags, language)

    first = shipped.comes_first(*_SETTINGS)
    return shipped.obtain(_key(key, flags, language), ".so", own, _loadable, first, label)


def borrow(key: Sequence[str], flags: Sequence[str], language: str = "c++") -> Path | None:
    """Return any compiler's cached build of a library, for a machine that lacks its headers."""
    return shipped.borrow(_key(key, flags, language), ".so", _loadable, [])


def would_compile(key: Sequence[str], flags: Sequence[str], language: str = "c++") -> bool:
    """Say whether `library` would start a compiler."""
    try:
        if shipped.comes_first(*_SETTINGS) and borrow(key, flags, language):
            return False
        return not find_compiler().cached(key, flags, language)
    except BackendUnavailable:
        return False


def find_compiler() -> Compiler:
    """Return $CXX, else $CC, else the first usual driver on PATH, else the ziglang wheel's.

    A compiler that exists but does not work is found out by `Compiler.library`.
    """
    command = _from_environment() or _from_path() or _from_ziglang()
    if command is None:
        raise BackendUnavailable(f"No C++ compiler was found. {_ADVICE}")
    facts = [*map(_describe_word, command), _describe_cpu(), _libc_version()]
    return Compiler(command, "\n".join(facts))


def _from_environment() -> tuple[str, ...] | None:
    for variable in _SETTINGS:
        setting = os.environ.get(variable, "").strip()
        if not setting:
            continue
        import shlex

        try:
            # The whole setting is tried first, since a path may hold spaces.
            program, *arguments = [setting] if _which(setting) else shlex.split(setting)
        except ValueError as error:
            raise BackendUnavailable(f"{variable}={setting!r} is not a command: {error}") from None
        if path := _which(program):
            return (path, *arguments)
        raise BackendUnavailable(
            f"{variable}={setting!r} names no program. Correct or unset it. {_ADVICE}"
        )
    return None


def _from_path() -> tuple[str, ...] | None:
    return next(((path,) for path in map(_which, _DRIVERS) if path), None)


def _from_ziglang() -> tuple[str, ...] | None:
    import importlib.util

    spec = importlib.util.find_spec("ziglang")
    path = _which(str(Path(spec.origin).with_name("zig"))) if spec and spec.origin else None
    return (path, "cc") if path else None


def _which(program: str) -> str | None:
    """Do the job of `shutil.which`, whose import loads three compression libraries."""
    for folder in [""] if os.sep in program else os.get_exec_path():
        path = os.path.join(folder, program)
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return os.path.abspath(path)
    return None


def _describe_word(word: str) -> str:
    # Any word may be the real compiler, as in "ccache g++".
    path = _which(word)
    return word if path is None else f"{word} {file_identity(path)}"


def file_identity(path: str | Path) -> str:
    """Return a part of a cache key that changes when the compiler at `path` does."""
    status = os.stat(path)
    return f"{os.path.realpath(path)} {status.st_size} {status.st_mtime_ns}"


def _key(key: Sequence[str], flags: Sequence[str], language: str) -> list[str]:
    """What is built, with nothing of who builds it or of where things lie."""
    options = [flag for flag in flags if not flag.startswith("-I")]
    return [_describe_cpu(), language, "\0".join(options), *key]


def _describe_cpu() -> str:
    # The C library's version is left to the system's loader, which knows what each file needs.
    libc = _libc_version().partition(" ")[0]
    return " ".join([sys.platform, os.uname().machine, libc, processor.name()])


def _libc_version() -> str:
    try:
        return os.confstr("CS_GNU_LIBC_VERSION") or ""
    except (ValueError, OSError):
        return ""


def _loadable(path: Path) -> Path:
    ctypes.CDLL(str(path))
    return path
