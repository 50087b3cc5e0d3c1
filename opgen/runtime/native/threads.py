"""How many threads the `cpu` back end uses. None of this needs a compiler."""

import operator
import os
import warnings
from collections.abc import Callable

from opgen.runtime.native.quota import cpu_quota

_count: int | None = None
_resize_pool: Callable[[int, bool], object] | None = None


def set_num_threads(n: int) -> None:
    """Use at most `n` threads for a call, the calling thread included."""
    global _count
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"the number of threads must be an int, not {type(n).__name__}")
    n = operator.index(n)
    if not 1 <= n < 2**31:
        raise ValueError(f"the number of threads must be in [1, 2**31), not {n}")
    _count = n
    if _resize_pool is not None:
        _resize_pool(n, True)


def get_num_threads() -> int:
    """Return the number set, else OPGEN_NUM_THREADS, else OMP_NUM_THREADS, else the CPUs allowed.

    A container's CPU quota limits those. The default is settled when the first kernel is loaded.
    """
    return _count or _default_count()


def attach_pool(resize: Callable[[int, bool], object]) -> None:
    """Tell `resize` the number of threads and whether it was set for opgen, now and on a change."""
    global _count, _resize_pool
    chosen = bool(_count or os.environ.get("OPGEN_NUM_THREADS", "").strip().isdecimal())
    _count, _resize_pool = get_num_threads(), resize
    resize(_count, chosen)


def _default_count() -> int:
    for variable in ("OPGEN_NUM_THREADS", "OMP_NUM_THREADS"):
        setting = os.environ.get(variable, "").strip()
        # OpenMP allows a list, with one number for each level of nesting.
        first = setting.partition(",")[0].strip()
        if first.isdecimal() and 1 <= int(first) < 2**31:
            return int(first)
        if setting:
            warnings.warn(f"ignoring {variable}={setting!r}: not a positive integer", stacklevel=3)
    return cpu_count()


def cpu_count() -> int:
    """Return the CPUs that this process may use, within any container's quota."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cpus, cpu_quota() or cpus)
