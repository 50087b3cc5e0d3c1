"""Where the elements of a structural op's result come from, in one call's numbers.

The planner turns these into loops and strides, so an op whose map is one of them needs no kernel
support of its own. Axes are negative, as in `shapes`.
"""

from typing import NamedTuple

from opgen.ir.shapes import Axes, Order


class Counted(NamedTuple):
    """No array is read. Each element is a function of the number `sum(stride * position)`."""

    strides: tuple[int, ...]


class Repeated(NamedTuple):
    """The source is broadcast."""


class Permuted(NamedTuple):
    """Axis `i` of the result is axis `order[i]` of the source. All other axes have size 1."""

    order: Order


class Sliced(NamedTuple):
    """Position `i` along the axis of a part is position `step * i + start` of the whole."""

    axis: int
    step: int
    start: int


class Joined(NamedTuple):
    """Each source fills one slice of the result, all along the same axis."""

    slices: tuple[Sliced, ...]

    @property
    def axis(self) -> int:
        return self.slices[0].axis


class Reduced(NamedTuple):
    """The sum, max or min over some axes of the source, whose other axes are broadcast."""

    how: str
    over: Axes


class Embedded(NamedTuple):
    """The source fills one slice of the result, and the rest is 0."""

    part: Sliced

    @property
    def axis(self) -> int:
        return self.part.axis


class Regrouped(NamedTuple):
    """`axis` of one array is `axis - 1` and `axis` of the other: the source, if it `merges`."""

    axis: int
    merges: bool


class Looked(NamedTuple):
    """The second operand gives a position of the first along the axis, where there may be none.

    If that is `relative`, it is a distance back from the element's own position.
    """

    axis: int
    relative: bool


class Sent(NamedTuple):
    """The second operand says where along the first's axis each element of the third goes."""

    axis: int
    how: str  # add or put


class Ranked(NamedTuple):
    """The positions of the largest elements along the axis."""

    axis: int


class Scanned(NamedTuple):
    """Each element follows from the operands there, and from the element before it on the axis."""

    axis: int
    how: str  # sum, max or linear
    reverse: bool


# These need the whole of their axis at once.
Along = Embedded | Regrouped | Looked | Sent | Ranked | Scanned
IndexMap = Counted | Repeated | Permuted | Sliced | Joined | Reduced | Along
