"""Each peer's own best form of the built-in ops, by op name. A user's op never uses these.

An entry takes the peer's arrays and the attributes that it supports, by name, and returns a
`Form`, or None where the shapes don't suit it. In any other case the peer gets the op's formula.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Function = Callable[..., Any]

NF4_LEVELS = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)


class Absent(Exception):
    """The peer has no such op, and takes no part in the case."""


class Form(NamedTuple):
    """How a library's own user would write an op.

    `forward` takes the inputs, and `backward` the cotangent and then what `saved` returns: inputs,
    and such results as opgen's backward is given too.

    A backward that is given more than that has a `keeping` forward. It returns the result and then
    the rest of the backward's arguments, or the result alone if that is what the backward takes.
    """

    forward: Function
    backward: Function
    saved: Callable[[], Sequence[Any]]
    keeping: Function | None = None


def forward_only(forward: Function) -> Form:
    """For an op that has no gradient."""
    return Form(forward, tuple, tuple)
