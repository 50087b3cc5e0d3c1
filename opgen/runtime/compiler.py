"""Finding the host's C and C++ compiler, and building cached shared libraries with it.

Nothing here starts a process until a library is missing from the cache.
"""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from opgen.errors import BackendUnavailable, CompileError
from opgen.runtime import cache

_DRIVERS = ("c++", "g++", "clang++", "cc", "gcc", "clang")
_ADVICE = (
    "Install g++ or clang (`apt install g++`, `xcode-select --install`), "
    "or run `pip install ziglang`."
)
# The lines of /proc/cpuinfo that decide what -march=native means, on x86, Arm, POWER and RISC-V.
_CPU_FIELDS = {"vendor_id", "cpu family", "model", "flags", "Features", "CPU part", "cpu", "isa"}


class Compiler(NamedTuple):
    """A GCC-style driver, which compiles either language when told which with `-x`."""

    command: tuple[str, ...]
    identity: str
    """Changes with the compiler and with the CPU, so that stale code is never loaded."""

    def library(
        self,
        key: Sequence[str],
        source: Callable[[], str],
        flags: Sequence[str],
        language: str = "c++",
    ) -> Path:
        """Return the shared library built from `source()`, which `key` must determine."""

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

        return cache.fetch(self._full_key(key, flags, language), ".so", build)

    def cached(
        self, key: Sequence[str], flags: Sequence[str], language: str = "c++"
    ) -> Path | None:
        """Return what `library` would, or None if it would have to compile."""
        return cache.lookup(self._full_key(key, flags, language), ".so")

    def _full_key(self, key: Sequence[str], flags: Sequence[str], language: str) -> list[str]:
        return [self.identity, language, "\0".join(flags), *key]

    def _compile(self, text: str, flags: Sequence[str], language: str, target: Path) -> str | None:
        """Write `target`, or return an account of what went wrong."""
        import shlex

        from opgen.runtime import processes

        source = target.with_name("source.c" if language == "c" else "source.cpp")
        source.write_text(text, encoding="utf-8")
        command = [*self.command, "-x", language, *map(_local_spelling, flags)]
        command += ["-shared", "-fPIC", str(source), "-o", str(target), "-lm"]
        status, log = processes.run(command, target.parent)
        if status == 0 and target.is_file():
            return None
        outcome = f"exited with status {status}" if status else "wrote no library"
        return f"{shlex.join(command)} {outcome}\n{log}".rstrip()


def find_compiler() -> Compiler:
    """Return $CXX, else $CC, else the first usual driver on PATH, else the ziglang wheel's.

    A compiler that exists but does not work is found out by `Compiler.library`.
    """
    command = _from_environment() or _from_path() or _from_ziglang()
    if command is None:
        raise BackendUnavailable(f"No C++ compiler was found. {_ADVICE}")
    return Compiler(command, "\n".join([*map(_describe_word, command), _describe_cpu()]))


def _from_environment() -> tuple[str, ...] | None:
    for variable in ("CXX", "CC"):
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


@functools.cache
def _describe_cpu() -> str:
    # A cache in a shared home folder may also serve machines with another C library.
    facts = [sys.platform, os.uname().machine, _libc_version()]
    try:
        with open("/proc/cpuinfo", "rb") as lines:
            for line in lines:
                field, _, value = line.decode(errors="replace").partition(":")
                if not field.strip():
                    break  # The other processors repeat the first.
                if field.strip() in _CPU_FIELDS:
                    facts.append(value.strip())
    except OSError:
        import importlib

        features = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
        facts += [name for name, present in features.items() if present]
    return " ".join(facts)


def _libc_version() -> str:
    try:
        return os.confstr("CS_GNU_LIBC_VERSION") or ""
    except (ValueError, OSError):
        return ""


def _local_spelling(flag: str) -> str:
    if flag == "-march=native" and os.uname().machine.startswith(("arm", "aarch64", "ppc")):
        return "-mcpu=native"
    return flag
