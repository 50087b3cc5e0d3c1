"""Finds the user's own code on the stack, for an error or a warning to point at."""

import sys
from types import FrameType

_LIBRARIES = ("opgen", "numpy", "torch", "functools", "contextlib", "copy")


def users_frame() -> tuple[FrameType, int]:
    """The innermost frame that is neither opgen's nor an array library's, and its stack level."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and (
        str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES
        or hasattr(frame.f_globals.get(frame.f_code.co_name), "_opgen")  # a generated function
    ):
        frame, level = frame.f_back, level + 1
    return frame, level
