"""Chooses the back end of a call and runs it there."""

from __future__ import annotations

import os
import sys
import warnings
from itertools import product
from typing import Any

import numpy as np

from opgen.callers import users_frame
from opgen.errors import BackendUnavailable, OverCapacity, SettingError
from opgen.runtime import head_start, host, numpy_backend, processor, shipped
from opgen.runtime.compiler import find_compiler
from opgen.runtime.fast_path import ENVIRONMENT, SETTING, Trail
from opgen.runtime.native import loader
from opgen.runtime.request import Request

NAMES = ("numpy", "cpu", "cuda", "cuda-sim")

_SETTINGS = ("CC", "CXX", "PATH", "OPGEN_CACHE_DIR", "OPGEN_CPU")
# The values of those under which `cpu` has failed, and whether the cache serves other calls there.
_failed: dict[tuple[str | None, ...], bool] = {}
_warned: set[str] = set()  # the ops of which it has missed a kernel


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


def compiles(backend: str | None) -> bool:
    """Whether a call on host arrays that names `backend` is for a compiler."""
    if named := backend or os.environ.get("OPGEN_BACKEND"):
        return named != "numpy"
    try:
        find_compiler()
    except BackendUnavailable:
        return False
    return True


def _run_on_cpu(request: Request) -> tuple[list[Any], Trail | None]:
    try:
        if (results := head_start.run(request, host.CPU)) is not None:
            return results, None
        results, ready = host.run(request, host.CPU)
    except OverCapacity:
        find_compiler()  # Without one, a call of any size may go to `numpy`.
        raise
    return results, Trail(request, ready)


def _try_cpu(request: Request) -> tuple[list[Any], Trail | None] | None:
    """None, after a warning, where the call has neither a compiler nor its kernels in the cache."""
    serves_others = _failed.get(_settings()) if _failed else None
    if serves_others is False or (serves_others and _misses(request)):
        return None
    try:
        return _run_on_cpu(request._replace(arrays=dict(request.arrays)))  # It may copy inputs.
    except SettingError:
        raise
    except BackendUnavailable as problem:
        if (settings := _settings()) not in _failed:
            _failed[settings] = bool(shipped.usable("cpu", processor.name())) and loader.available()
        name, which = request.call.name, ""
        if _failed[settings]:
            _misses(request).append(True)
            if name in _warned:
                return None
            _warned.add(name)
            which = f" for the calls of {name} that the cache cannot serve"
        cause = str(problem).removeprefix(f"{name}: ")
        message = f"opgen is using its slow `numpy` back end{which}: {cause}"
        warnings.warn(message, stacklevel=users_frame()[1])
        return None


def _settings() -> tuple[str | None, ...]:
    return tuple(map(os.environ.get, _SETTINGS))


def _misses(request: Request) -> list[bool]:
    """It is empty until a call like this one has missed, and then spares the others a plan."""
    request.check_out(request.out)
    inputs = request.arrays.values()
    strides = [None if each is None else each.strides for each in (*inputs, *request.out)]
    overlaps = [
        source.ctypes.data - target.ctypes.data if np.may_share_memory(source, target) else None
        for source, target in product(inputs, request.out)
        if target is not None
    ]
    key = request.call.fixed, _settings(), *strides, *overlaps
    found: list[bool] = request.memo.get(key, list)
    return found


def run(request: Request, backend: str | None) -> tuple[list[Any], Trail | None]:
    """The results, and how to get them again, where the dispatcher could."""
    if backend is None and (ran := _try_cpu(request)):
        return ran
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
