"""Checks that this processor has the instructions of OPGEN_CPU, before any kernel is loaded."""

import ctypes
import functools
from pathlib import Path

from opgen.errors import CompileError, SettingError
from opgen.runtime import compiler, processor


def require_chosen() -> None:
    """Raise SettingError if no compiler knows OPGEN_CPU, or if its code would not run here."""
    if (target := processor.chosen()) and (lacking := _lacking(target)):
        raise SettingError(
            f"OPGEN_CPU={target} needs {', '.join(lacking)}, which this processor lacks. "
            "Choose an older one, and fill the cache for that."
        )


@functools.cache
def _lacking(target: str) -> list[str]:
    source = Path(__file__).with_suffix(".c").read_text("utf-8")

    def load(*flags: str) -> ctypes.CDLL:
        return ctypes.CDLL(str(compiler.library([source], lambda: source, flags, "c")))

    find = load().opgen_lacking
    find.argtypes, find.restype = [ctypes.c_void_p, ctypes.c_int], ctypes.c_char_p
    try:
        needs = ctypes.c_char.in_dll(load(processor.NATIVE, "-DOPGEN_NEEDS"), "opgen_needs")
    except CompileError as error:
        raise SettingError(
            f"OPGEN_CPU={target} is no value of -march that the compiler knows.\n{error}"
        ) from None
    lacking: list[str] = []
    while name := find(ctypes.addressof(needs), len(lacking)):
        lacking.append(name.decode())
    return lacking
