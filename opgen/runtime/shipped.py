"""Using a cache that another compiler has filled, most often on another machine.

An entry's key says what was built: the source, the flags and the processor. Who built it is kept
apart, as the *maker* of each of the entry's files. Any maker's file is a right build of the key, so
a machine with no compiler can *borrow* one. A machine that has a compiler uses only that one's
files, so that changing it has an effect, unless its cache is plainly one that was shipped.
"""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from opgen.codegen.code import generator_digest
from opgen.errors import BackendUnavailable
from opgen.runtime import cache

T = TypeVar("T")

_ADVICE = (
    "To warm it, make the same call on a machine with a compiler, with the same OPGEN_CPU and the "
    "same versions of opgen and Python, and copy that machine's cache here. `opgen doctor` lists "
    "what a cache holds."
)


class Label(NamedTuple):
    """What a cached kernel is. It is stored beside the kernel, and no look-up depends on it."""

    target: str
    machine: str  # a processor's name, or a GPU's arch
    kernel: str
    generator: str

    @classmethod
    def of(cls, target: str, machine: str, kernel: str) -> "Label":
        return cls(target, machine, kernel, generator_digest(target))

    @property
    def current(self) -> bool:
        """Whether this version of opgen would ask for the kernel."""
        return self.generator == generator_digest(self.target)


def kernels(target: str) -> list[Label]:
    """Return a label for each of a back end's kernels in the cache."""
    rows = [text.split("\n") for text in cache.labels()]
    return [Label(*row) for row in rows if len(row) == len(Label._fields) and row[0] == target]


def usable(target: str, machine: str) -> list[Label]:
    """Return those of `kernels` that this version of opgen could run on `machine`."""
    return [each for each in kernels(target) if each.machine == machine and each.current]


def comes_first(*settings: str) -> bool:
    """Whether any maker's file is preferred to compiling. Each of `settings` names a compiler."""
    if any(os.environ.get(name, "").strip() for name in settings):
        return False
    return bool(os.environ.get("OPGEN_CPU", "").strip()) or not cache.is_writable()


def borrow(
    key: Sequence[str], suffix: str, load: Callable[[Path], T], refusals: list[str]
) -> T | None:
    """Return `load` of any maker's file. `refusals` gets the reason for each that does not load."""
    for path in cache.files(key, suffix):
        try:
            return load(path)
        except OSError as error:  # It needs a newer C library, say, or a newer driver.
            refusals.append(str(error))
    return None


def obtain(
    key: Sequence[str],
    suffix: str,
    own: Callable[[], T],
    load: Callable[[Path], T],
    borrows_first: bool,
    label: Label | None = None,
) -> T:
    """Return `own()`, which fetches `key` with this machine's compiler, or else `borrow`."""
    refusals: list[str] = []
    if borrows_first and (found := borrow(key, suffix, load, refusals)) is not None:
        return found
    try:
        built = own()
    except BackendUnavailable as problem:
        if not borrows_first and (found := borrow(key, suffix, load, refusals)) is not None:
            return found
        raise BackendUnavailable(f"{problem}\n{_lack(label, refusals)}") from None
    if label:
        cache.label(key, suffix, "\n".join(label))
    return built


def _lack(label: Label | None, refusals: Sequence[str]) -> str:
    place = f"The cache in {cache.cache_dir()}"
    what = f"this call's kernel for {label.machine}" if label else "a library that opgen needs"
    if not refusals:
        return f"{place} lacks {what}. {_ADVICE}"
    return (
        f"{place} has {what}, but it does not load here: {'; '.join(refusals)}. "
        "Fill the cache on a system that is no newer than this one."
    )
