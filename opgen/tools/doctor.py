"""`opgen doctor`: which back ends work here, found by running a kernel on each."""

from __future__ import annotations

import platform
from importlib import metadata

import numpy as np

import opgen
from opgen.errors import BackendUnavailable, CompileError
from opgen.runtime import backends
from opgen.runtime.cache import cache_dir
from opgen.runtime.compiler import find_compiler
from opgen.runtime.function import copier
from opgen.runtime.native import loader
from opgen.runtime.native.threads import get_num_threads

_OPTIONAL = {"torch": "torch", "dask": "dask", "pycuda": "cuda", "matplotlib": "plot"}


def _describe(backend: str) -> str:
    if backend == "numpy":
        return f"NumPy {np.__version__}"
    if backend == "cuda-sim":
        return backends.probe(backend)
    lacking = "Python's C headers" if loader.available() else "a C compiler"
    calls = "" if loader.loaded_extension() else f"; calls cost more without {lacking}"
    if backend == "cuda":
        return backends.probe(backend) + calls
    return f"{' '.join(find_compiler().command)}, {get_num_threads()} thread(s){calls}"


def _status(backend: str) -> str:
    x = np.arange(100, dtype=np.float32)
    try:
        (y,) = copier("float32").run([x], backend=backend)
        verdict = "works" if np.array_equal(x, y) else "gives wrong results"
        return f"{verdict}: {_describe(backend)}"
    except (BackendUnavailable, CompileError) as problem:
        return f"unavailable: {problem}"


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
    return "\n".join([*lines, "", *(f"{name:<11}{_version(name)}" for name in _OPTIONAL)])
