"""Chooses the back end of a call and runs it there."""

from __future__ import annotations

import os
import sys
import warnings
from typing import Any

from opgen.errors import BackendUnavailable
from opgen.runtime import host, numpy_backend
from opgen.runtime.compiler import find_compiler
from opgen.runtime.fast_path import ENVIRONMENT, SETTING, Trail
from opgen.runtime.native import loader
from opgen.runtime.request import Request

NAMES = ("numpy", "cpu", "cuda", "cuda-sim")

_no_compiler: set[tuple[str | None, ...]] = set()  # the settings under which `cpu` has failed


def check_name(op: str, backend: object, what: str = "`backend`") -> None:
    if backend is not None and (not isinstance(backend, str) or backend not in NAMES):
        raise ValueError(f"{op}: {what} must be one of {', '.join(NAMES)}, not {backend!r}")


def choose(op: str, backend: str | None, on_device: bool) -> str | None:
    """None leaves it to `run`: `cpu` where that works."""
    check_name(op, backend)
    if on_device:
        if backend not in (None, "cuda"):
            raise ValueError(
                f"{op}: device arrays run on `cuda`; copy them to the host for {backend!r}"
            )
        return "cuda"
    if backend is None and (setting := ENVIRONMENT.get(SETTING)):
        backend = os.fsdecode(setting)
        check_name(op, backend, "OPGEN_BACKEND")
    return backend


def _run_on_cpu(request: Request) -> tuple[list[Any], Trail]:
    results, ready = host.run(request, host.CPU)
    return results, Trail(request, ready)


def run(request: Request, backend: str | None) -> tuple[list[Any], Trail | None]:
    """The results, and how to get them again, where the dispatcher could."""
    if backend is None:
        settings = tuple(map(os.environ.get, ("CC", "CXX", "PATH"))) if _no_compiler else None
        if settings not in _no_compiler:
            try:
                return _run_on_cpu(request)
            except BackendUnavailable as problem:
                _no_compiler.add(tuple(map(os.environ.get, ("CC", "CXX", "PATH"))))
                warnings.warn(f"opgen is using its slow `numpy` back end: {problem}", stacklevel=5)
    if backend == "cpu":
        return _run_on_cpu(request)
    if backend == "cuda":
        from opgen.runtime.cuda import backend as cuda

        return cuda.run(request)
    if backend == "cuda-sim":
        from opgen.runtime.cuda import simulator

        return host.run(request, simulator.device())[0], None
    return numpy_backend.run(request), None


def probe(backend: str) -> str:
    """Describes what "cuda" or "cuda-sim" runs on, or raises BackendUnavailable."""
    if backend == "cuda":
        from opgen.runtime.cuda import driver

        return driver.describe()
    from opgen.runtime.cuda import simulator

    simulator.device()
    return f"CUDA source on the host, compiled with {' '.join(find_compiler().command)}"


def release_memory() -> None:
    """Give back the freed outputs that are kept for reuse, and let go of borrowed device arrays."""
    if extension := loader.loaded_extension():
        extension.release_memory()
    if driver := sys.modules.get("opgen.runtime.cuda.driver"):
        for gpu in list(driver.gpus.values()):
            gpu.hold()
