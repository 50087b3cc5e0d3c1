"""Errors and warnings about a traced function, which point at the line that the user wrote."""

from __future__ import annotations

import linecache
import warnings
from collections.abc import Mapping
from typing import NamedTuple, NoReturn

from opgen.callers import users_frame
from opgen.errors import TraceWarning


class TraceError(TypeError):
    """The traced function does something that a graph cannot record."""

    place: SourceLine | None = None


class SourceLine(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.number).strip()
        return f"{self.file}:{self.number}" + (f": `{text}`" if text else "")


def users_line() -> SourceLine:
    frame, _ = users_frame()
    return SourceLine(frame.f_code.co_filename, frame.f_lineno)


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


def give_warnings(found: Mapping[SourceLine, str], given: set[SourceLine]) -> None:
    """Warns of each line that is not yet in `given`. A warning that raises is given again."""
    for line, message in found.items():
        if line not in given:
            warnings.warn_explicit(message, TraceWarning, line.file, line.number)
            given.add(line)
