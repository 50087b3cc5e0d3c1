"""Each peer's own best form of the built-in ops, by op name. A user's op never uses these.

An entry takes the peer's arrays and the attributes that it supports, by name, and returns a
`Form`, or None where the shapes don't suit it. In any other case the peer gets the op's formula.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Function = Callable[..., Any]


class Form(NamedTuple):
    """How a library's own user would write an op.

    `forward` takes the inputs, and `backward` the cotangent and then what `saved` returns: all
    that the library's forward would have kept, which is computed outside the timing.
    """

    forward: Function
    backward: Function
    saved: Callable[[], Sequence[Any]]
