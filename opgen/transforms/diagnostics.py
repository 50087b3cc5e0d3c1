"""Errors and warnings about a traced function, which point at the line that the user wrote."""

from __future__ import annotations

import dis
import linecache
import re
import traceback
import warnings
from collections.abc import Mapping
from typing import NamedTuple, NoReturn

from opgen.callers import is_users, users_frame
from opgen.errors import TraceWarning
from opgen.runtime.function import tracing

_JAX_REFUSAL = re.compile(r"opgen\.transforms\..*Tracer|<traced (array|number)>")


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
    getattr(tracing.get(), "refusals", []).append(problem)
    raise problem


def is_users_own(problem: Exception) -> bool:
    """Whether a `raise` or an `assert` in the user's code made it."""
    step = problem.__traceback__
    while step and step.tb_next:
        step = step.tb_next
    if step is None or not is_users(step.tb_frame):
        return False
    return dis.opname[step.tb_frame.f_code.co_code[step.tb_lasti]] == "RAISE_VARARGS"


def blame_jax(problem: Exception) -> None:
    """Raises a clearer error, if the user's code gave a tracer to a function of JAX's."""
    steps = list(traceback.walk_tb(problem.__traceback__))
    users = [step for step in steps if is_users(step[0])]
    # JAX takes its own frames out of a traceback, and its compiled functions have none.
    in_jax = any(str(frame.f_globals.get("__name__")).startswith("jax.") for frame, _ in steps)
    if users and (in_jax or _JAX_REFUSAL.search(str(problem))):
        place = SourceLine(users[-1][0].f_code.co_filename, users[-1][1])
        raise TraceError(
            f"{place}: a function of JAX cannot take a value that opgen is tracing; use ops, "
            "operators and NumPy's functions (np.tanh for jnp.tanh), which also serve JAX's "
            "arrays here, or call it outside the function. To index a JAX array, pass it as an "
            "argument"
        ) from problem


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
