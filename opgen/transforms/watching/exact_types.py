"""Warns where a traced function asks for `type(x)`, the one test that no stand-in can pass."""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from opgen.transforms.diagnostics import SourceLine
from opgen.transforms.tracer import Tracer

_MESSAGE = (
    "`type` gives the class of a traced value's stand-in, so the function may take another branch "
    "than in a plain call; use isinstance"
)


@lru_cache(maxsize=1024)
def _asked(code: CodeType) -> dict[int, list[str]]:
    """For each line, the variables with which an argument of `type` starts."""
    found: dict[int, list[str]] = {}
    if "type" not in code.co_names:
        return found
    lines = {at: line for start, end, line in code.co_lines() for at in range(start, end)}
    steps = [each for each in dis.get_instructions(code) if each.opname != "PUSH_NULL"]
    for step, following in zip(steps, steps[1:]):  # noqa: RUF007
        if (step.opname, step.argval) == ("LOAD_GLOBAL", "type"):
            found.setdefault(lines[step.offset] or 0, []).append(str(following.argval))
    return found


def _check(frame: FrameType, event: str, _: object) -> Any:
    for name in _asked(frame.f_code).get(frame.f_lineno, ()) if event == "line" else ():
        if isinstance(value := frame.f_locals.get(name), Tracer):
            line = SourceLine(frame.f_code.co_filename, frame.f_lineno)
            value.level.trace.warnings[line] = _MESSAGE
    return _check


def line_hook(frame: FrameType) -> Callable[..., Any] | None:
    """What `sys.settrace` should tell of each line of this call, if anything.

    A library asks for a type to find a method, as `copy.copy` does, and stand-ins have those.
    """
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    of_library = package in sys.stdlib_module_names or package in ("numpy", "torch")
    return _check if _asked(frame.f_code) and not of_library else None
