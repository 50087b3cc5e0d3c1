"""Errors and warnings about a traced function, which point at the line that the user wrote."""

from __future__ import annotations

import linecache
import sys
import warnings
from collections.abc import Mapping
from typing import NamedTuple, NoReturn

from opgen.errors import TraceWarning

_LIBRARIES = ("opgen", "numpy", "torch", "functools", "contextlib", "copy")


class TraceError(TypeError):
    """The traced function does something that a graph cannot record."""

    place: Place | None = None


class Place(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.number).strip()
        return f"{self.file}:{self.number}" + (f": `{text}`" if text else "")


def users_line() -> Place:
    """The innermost line on the stack that is neither opgen's nor an array library's."""
    frame = sys._getframe()
    while frame.f_back and (
        str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES
        or hasattr(frame.f_globals.get(frame.f_code.co_name), "_opgen")  # a generated function
    ):
        frame = frame.f_back
    return Place(frame.f_code.co_filename, frame.f_lineno)


def refuse(cause: str, advice: str) -> NoReturn:
    place = users_line()
    problem = TraceError(f"{place}: {cause}; {advice}")
    problem.place = place
    raise problem


def refuse_leak() -> NoReturn:
    refuse(
        "a traced value has leaked out of the function that was being traced",
        "return it from that function instead of storing it outside",
    )


def give_warnings(found: Mapping[Place, str], given: set[Place]) -> None:
    """Warns of each line that is not yet in `given`. A warning that raises is given again."""
    for line, message in found.items():
        if line not in given:
            warnings.warn_explicit(message, TraceWarning, line.file, line.number)
            given.add(line)
