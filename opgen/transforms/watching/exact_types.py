"""Warns of `type(x)` and `a is b` in a traced function: the tests that no stand-in can pass."""

from __future__ import annotations

import dis
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from opgen.callers import is_users
from opgen.transforms.diagnostics import SourceLine
from opgen.transforms.tracer import Tracer

_TYPE = (
    "`type` gives the class of a traced value's stand-in, so the function may take another branch "
    "than in a plain call; use isinstance"
)
_IDENTITY = "these are one array in the plain call, but two stand-ins while it is traced"


def _variables(*steps: dis.Instruction) -> list[str]:
    """One instruction may load two."""
    loaded = (each.argval for each in steps if each.opname.startswith(("LOAD_FAST", "LOAD_DEREF")))
    return [name for each in loaded for name in (each if isinstance(each, tuple) else [each])]


@lru_cache(maxsize=1024)
def _asked(code: CodeType) -> dict[int, list[list[str]]]:
    """For each line, the variable that starts an argument of `type`, or the two of an `is`."""
    found: dict[int, list[list[str]]] = {}
    lines = {at: line for start, end, line in code.co_lines() for at in range(start, end)}
    steps = [each for each in dis.get_instructions(code) if each.opname != "PUSH_NULL"]
    for at, step in enumerate(steps):
        if (step.opname, step.argval) == ("LOAD_GLOBAL", "type"):
            names = _variables(steps[at + 1])[:1]
        elif step.opname == "IS_OP" and _variables(steps[at - 1]):
            names = _variables(*steps[at - 2 : at])[-2:]
            names = names if len(names) == 2 else []
        else:
            continue
        if names:
            found.setdefault(lines[step.offset] or 0, []).append(names)
    return found


def _check(frame: FrameType, event: str, _: object) -> Any:
    for names in _asked(frame.f_code).get(frame.f_lineno, ()) if event == "line" else ():
        values = [frame.f_locals.get(name) for name in names]
        tracers = [each for each in values if isinstance(each, Tracer)]
        if not tracers:
            continue
        trace, line = tracers[0].level.trace, SourceLine(frame.f_code.co_filename, frame.f_lineno)
        real = [trace.examples.get(v.node) if isinstance(v, Tracer) else v for v in values]
        if len(values) == 1:
            trace.warnings[line] = _TYPE
        elif values[0] is not values[1] and all(hasattr(each, "shape") for each in real):
            trace.fleeting = "it tests whether two arrays are the same one"
            if real[0] is real[1]:
                trace.warnings[line] = _IDENTITY
    return _check


def line_hook(frame: FrameType) -> Callable[..., Any] | None:
    """What `sys.settrace` should tell of each line of this call, if anything.

    A library asks for a type to find a method, as `copy.copy` does, and stand-ins have those.
    """
    return _check if is_users(frame) and _asked(frame.f_code) else None
