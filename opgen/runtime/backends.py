"""Chooses the back end of a call and runs it there."""

from __future__ import annotations

import os
import warnings
from typing import Any

from opgen.errors import BackendUnavailable
from opgen.runtime import numpy_backend
from opgen.runtime.cpu import backend as cpu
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
    if backend is None:
        backend = os.environ.get("OPGEN_BACKEND") or None
        check_name(op, backend, "OPGEN_BACKEND")
    return backend


def run(request: Request, backend: str | None) -> tuple[list[Any], str]:
    """The results, and the back end that gave them."""
    if backend is None:
        settings = tuple(map(os.environ.get, ("CC", "CXX", "PATH"))) if _no_compiler else None
        if settings not in _no_compiler:
            try:
                return cpu.run(request), "cpu"
            except BackendUnavailable as problem:
                _no_compiler.add(tuple(map(os.environ.get, ("CC", "CXX", "PATH"))))
                warnings.warn(f"opgen is using its slow `numpy` back end: {problem}", stacklevel=5)
        backend = "numpy"
    if backend in ("cuda", "cuda-sim"):
        from opgen.runtime.cuda import backend as cuda

        return cuda.run(request, backend), backend
    return (cpu.run if backend == "cpu" else numpy_backend.run)(request), backend
