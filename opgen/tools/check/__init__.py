"""Proves an op right: its kernels, its gradient, and its formula against a reference."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opgen.tools.check import kernels, run
from opgen.tools.check.subject import Subject

__all__ = ["check"]


def check(op: object, reference: Callable[..., Any] | None = None) -> None:
    """Raises AssertionError, with the smallest failing input, unless the op is right.

    `op` is an op's function, its name or its opdef's path. The function of a generated package runs
    that package's code. `reference` takes NumPy arrays and the attributes, as the op does.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    if reference is not None and not callable(reference):
        raise TypeError(f"opgen.check: `reference` is a function, not {type(reference).__name__}")
    report = run.check_op(Subject(op), kernels.working_backends(), reference=reference)
    if report.failures:
        raise AssertionError(report.message)
