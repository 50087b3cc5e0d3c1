"""`opgen doctor`: which back ends run a kernel here, and which kernels the cache holds."""

from __future__ import annotations

import platform
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator
from importlib import metadata

import numpy as np

import opgen
from opgen.errors import BackendUnavailable, CompileError
from opgen.runtime import backends, processor, shipped
from opgen.runtime.cache import cache_dir
from opgen.runtime.compiler import find_compiler
from opgen.runtime.function import copier
from opgen.runtime.native import features, loader
from opgen.runtime.native.threads import get_num_threads

_OPTIONAL = {"torch": "torch", "dask": "dask", "pycuda": "cuda", "matplotlib": "plot"}
_MOST_NAMES = 40


def _calls() -> str:
    lacking = "Python's C headers" if loader.available() else "a C compiler"
    return "" if loader.loaded_extension() else f"; calls cost more without {lacking}"


def _describe(backend: str) -> str:
    if backend == "numpy":
        return f"NumPy {np.__version__}"
    if backend == "cpu":
        return f"{' '.join(find_compiler().command)}, {get_num_threads()} thread(s){_calls()}"
    return backends.probe(backend) + (_calls() if backend == "cuda" else "")


def _machines(backend: str) -> list[str]:
    """The names of the machines whose cached kernels could run here."""
    try:
        if backend == "cuda":
            from opgen.runtime.cuda import driver

            return list(dict.fromkeys(arch for _, arch in driver.listed()))
        features.require_chosen()
        return [processor.name()] if backend == "cpu" and loader.available() else []
    except BackendUnavailable:
        return []


def _status(backend: str) -> str:
    x = np.arange(100, dtype=np.float32)
    try:
        (y,) = copier("float32").run([x], backend=backend)
        verdict = "works" if np.array_equal(x, y) else "gives wrong results"
        return f"{verdict}: {_describe(backend)}"
    except (BackendUnavailable, CompileError) as problem:
        count = sum(len(shipped.usable(backend, each)) for each in _machines(backend))
        if not count:
            return f"unavailable: {problem}"
        cause = str(problem).removeprefix("copy: ").partition("\n")[0]
        return f"works from the cache alone, with {count} kernel(s){_calls()}. {cause}"


def _holdings(backend: str) -> Iterator[str]:
    """A paragraph for each kind of machine that the cache has kernels for."""
    groups: dict[str, Counter[str]] = defaultdict(Counter)
    machines = _machines(backend)
    for label in shipped.kernels(backend):
        use = "" if label.machine in machines else ", not used here"
        kind = f"for {label.machine}{use}" if label.current else "of other versions of opgen"
        groups[kind][label.kernel.removesuffix("_kernel")] += 1
    for kind, names in sorted(groups.items()):
        listed = [name if n == 1 else f"{name} ({n})" for name, n in sorted(names.items())]
        if len(listed) > _MOST_NAMES:
            listed[_MOST_NAMES:] = [f"and {len(listed) - _MOST_NAMES} more"]
        text = f"{'cached':<11}{names.total()} {backend} kernel(s) {kind}: {', '.join(listed)}"
        yield textwrap.fill(text, 100, subsequent_indent=" " * 11, break_on_hyphens=False)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return f"not installed (the extra `{_OPTIONAL[package]}`)"


def report() -> str:
    lines = [
        f"opgen {opgen.__version__}, Python {platform.python_version()}, cache in {cache_dir()}",
        "",
    ]
    lines += [f"{backend:<11}{_status(backend)}" for backend in backends.NAMES]
    lines += ["", *([*_holdings("cpu"), *_holdings("cuda")] or [f"{'cached':<11}no kernels"])]
    return "\n".join([*lines, "", *(f"{name:<11}{_version(name)}" for name in _OPTIONAL)])
