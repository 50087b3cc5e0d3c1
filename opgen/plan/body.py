"""A kernel's body, as the templates read it: its operands, its passes and their statements.

Nothing here holds a size, so it serves as the key of the compiled kernel.
"""

from typing import Any, NamedTuple

from opgen.ir.node import Kind
from opgen.plan.invocations import Invocation, Variable


class Operand(NamedTuple):
    slot: int  # among the kernel's strides
    name: str  # of the field that holds its address, or its first position
    value: str  # of the variable that holds its element
    role: str  # load, draw, index, store or partial; table, position, slots or ranks
    type: str  # Real, Int or Bool
    dtype: str
    mode: str  # along the lanes: unit, shared or strided
    per_row: bool  # differs from row to row
    seed: str = ""
    draw: int = 0


class Assignment(NamedTuple):
    """An `Expression`, with the variables of its operands."""

    target: Variable
    op: str
    kind: Kind
    param: Any
    operands: tuple[str, ...]


class Bounded(NamedTuple):
    """A `Bound`. `size` and `stride` are fields."""

    position: Operand | None  # None for 0
    by: str  # a variable, or "" for 0
    size: str
    stride: str  # "" where it moves no address


class Fetch(NamedTuple):
    """A `Lookup`. Along the lanes, its places are in one of three modes.

    They are all `shared`; or the last is `sliding`, one element with each lane, as is the address;
    or `each` lane has its own.
    """

    target: Variable
    table: Operand | None  # None where it only tests the places
    places: tuple[Bounded, ...]
    mode: str


class Step(NamedTuple):
    """A `Scan`. Its direction is the body's."""

    target: Variable
    how: str  # Sum, Max, Linear or Previous
    operands: tuple[str, ...]


class Send(NamedTuple):
    """An `Update`. Where the mode is `shared`, the lanes have neighbouring slots."""

    how: str  # add or put
    slots: Operand
    places: tuple[Bounded, ...]
    mode: str  # shared or each
    value: str


class Rank(NamedTuple):
    """A `Ranking`. `k` and `stride` are fields, and k is at most `most`."""

    ranks: Operand
    value: Variable
    most: int
    k: str
    stride: str


Statement = Invocation | Assignment | Fetch | Step


class Total(NamedTuple):
    name: str
    type: str
    how: str  # Sum, Max or Min
    term: str


class Pass(NamedTuple):
    reads: tuple[Operand, ...]
    recalls: tuple[Variable, ...]  # kept by an earlier pass
    results: tuple[Variable, ...]  # of earlier passes' reductions, and of preludes
    calls: tuple[Statement, ...]
    keeps: tuple[Variable, ...]
    totals: tuple[Total, ...]
    writes: tuple[tuple[Operand, str], ...]
    cost: int
    prefetches: tuple[Operand, ...] = ()  # of the next band
    # Where work is hoisted out of the elements:
    prelude: "Pass | None" = None  # what is the same along the row; it keeps all that it makes
    shared_calls: tuple[Statement, ...] = ()  # what is the same along the lanes
    starts: tuple[Operand, ...] = ()  # the tables, positions, slots and ranks that it uses
    send: Send | None = None
    rank: Rank | None = None


class Body(NamedTuple):
    operands: tuple[Operand, ...]
    scalars: tuple[Variable, ...]
    constants: tuple[Assignment, ...]
    seeds: tuple[str, ...]
    kept: tuple[Variable, ...]
    passes: tuple[Pass, ...]
    per_row: Pass | None  # runs once for each row, after the others
    numbers: tuple[str, ...] = ()  # fields that the plan fills with an int
    reverse: bool = False  # each pass goes from the end of a row to its start
