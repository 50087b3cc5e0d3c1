"""Finds the user's own code on the stack, for an error or a warning to point at."""

import sys
from types import FrameType

_LIBRARIES = {"opgen", "numpy", "torch", "jax", *sys.stdlib_module_names} - {"__main__"}


def is_users(frame: FrameType) -> bool:
    """Whether its code is neither opgen's, nor generated, nor Python's or an array library's."""
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    generated = hasattr(frame.f_globals.get(frame.f_code.co_name), "_opgen")
    generated = generated or frame.f_code.co_filename.startswith("<op ")  # by `opgen.load`
    return package not in _LIBRARIES and not generated


def users_frame() -> tuple[FrameType, int]:
    """The innermost frame of the user's, and its stack level."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and not is_users(frame):
        frame, level = frame.f_back, level + 1
    return frame, level
