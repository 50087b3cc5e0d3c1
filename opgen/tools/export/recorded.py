"""Ints that record what is done with them, so that one run of the planner serves many sizes.

Arithmetic gives an expression. Anything that needs the value itself gets that of an example, and
leaves a *guard*: a condition that a call must meet to use the plan. ir/sizes.py has the exceptions,
which leave a *wish*: a call that does not meet it can use the plan, but may have a faster one.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Mapping
from typing import Any

from opgen.ir import sizes
from opgen.ir.integers import HIGHEST, LOWEST
from opgen.ir.node import Node
from opgen.ir.shapes import Measured
from opgen.plan.terms import ceil_div
from opgen.tools.export import sums
from opgen.tools.export.facts import Facts
from opgen.tools.export.sums import Atom, Sum

# What it costs a plan that a call fails one of its wishes.
_SHORTCUT, _CHOICE, _BET = 1, 4, 16


class Recording:
    """One run of the planner, on the values of `sample`.

    A `general` run takes no bets, so that its plan serves as many sizes as it can. `shaping` has
    the host nodes that the plan may depend on.
    """

    def __init__(
        self, sample: Mapping[Atom, int], general: bool, shaping: Container[Node] = ()
    ) -> None:
        self.sample, self.general, self.shaping, self.facts = sample, general, shaping, Facts()
        self.guards: list[Sum] = []  # each must be 1
        self.misses: dict[Sum, int] = {}  # each is 0 where a wish is met, and has its cost
        self.effort = 0  # operations on its ints
        self._quoted: list[Any] = []

    def variable(self, atom: Atom) -> Recorded:
        return Recorded(self, sums.of(atom), self.sample.get(atom, atom.usual))

    def number(self, value: Sum, example: int) -> Any:
        """A plain int, if no variable is left in it."""
        number, rest = sums.split(value)
        self.effort += 1
        return Recorded(self, value, int(example)) if rest else number

    def range(self, value: Any) -> tuple[int, int]:
        return self.facts.range(sum_of(value))

    def is_in_range(self, value: Any) -> bool:
        """Whether it is sure to fit an int64."""
        low, high = self.range(value)
        return (low >= LOWEST and high <= HIGHEST) or sums.applied(
            "fits", sum_of(value)
        ) in self.guards

    def forbid_overflow(self, value: Any) -> None:
        if not self.is_in_range(value):
            self.guards.append(sums.applied("fits", sum_of(value)))

    def cost(self) -> Sum:
        """Of the wishes that a call fails. A later guard may have settled some."""
        parts = []
        for miss, cost in self.misses.items():
            low, high = self.facts.range(miss)
            parts.append(
                sums.multiplied(sums.constant(low) if low == high else miss, sums.constant(cost))
            )
        return sums.added(*parts)

    def quote(self, value: object) -> str:
        """Text that stands for the value in a message."""
        self._quoted.append(value)
        return f"<{id(self)}:{len(self._quoted) - 1}>"

    def unquoted(self, message: str) -> list[Any]:
        """Its text and its values in turn."""
        parts = re.split(f"<{id(self)}:([0-9]+)>", message)
        return [self._quoted[int(part)] if at % 2 else part for at, part in enumerate(parts)]


def sum_of(value: Any) -> Sum:
    return value.value if isinstance(value, Recorded) else sums.constant(value)


def _operator(function: Callable[[Recording, Any, Any], Any], swapped: bool = False) -> Any:
    def method(self: Recorded, other: Any) -> Any:
        if not isinstance(other, int | Recorded):
            return NotImplemented
        return function(self.recording, *((other, self) if swapped else (self, other)))

    return method


def _arithmetic(on_sums: Callable[[Sum, Sum], Sum], on_ints: Callable[[int, int], int]) -> Any:
    return lambda recording, a, b: recording.number(
        on_sums(sum_of(a), sum_of(b)), on_ints(sizes.example(a), sizes.example(b))
    )


_add = _arithmetic(sums.added, int.__add__)
_subtract = _arithmetic(sums.subtracted, int.__sub__)
_multiply = _arithmetic(sums.multiplied, int.__mul__)


def _function(recording: Recording, op: str, example: int, *args: Any) -> Any:
    value = sums.applied(op, *map(sum_of, args))
    low, high = recording.facts.range(value)
    return low if low == high else recording.number(value, example)


def quotient(recording: Recording, value: Any, divisor: Any) -> Any:
    """Rounded down, and 0 for a divisor of 0."""
    a, b = sizes.example(value), sizes.example(divisor)
    low, high = recording.range(divisor)
    whole, rest = (
        ((), sum_of(value)) if low <= 0 <= high else sums.divided(*map(sum_of, (value, divisor)))
    )
    part = sums.applied("floor_divide", rest, sum_of(divisor))
    least, most = recording.facts.range(part)
    total = sums.added(whole, sums.constant(least) if least == most else part)
    return recording.number(total, a // b if b else 0)


def _floor_divide(recording: Recording, value: Any, divisor: Any) -> Any:
    if isinstance(is_zero := divisor == 0, Recorded):
        is_zero = is_zero.guarded()
    if is_zero:
        raise ZeroDivisionError
    return quotient(recording, value, divisor)


def _remainder(recording: Recording, value: Any, divisor: Any) -> Any:
    return value - divisor * _floor_divide(recording, value, divisor)


def _truth(value: Any) -> Any:
    return value if isinstance(value, Recorded) else bool(value)


def _less(recording: Recording, first: Any, second: Any) -> Any:
    gap = second - first
    if isinstance(gap, Recorded) and gap.value[-1][1] < 0:  # one atom serves it and its opposite
        return _truth(1 - _function(recording, "positive", gap.example <= 0, 1 - gap))
    return _truth(_function(recording, "positive", sizes.example(gap) > 0, gap))


def _at_least(recording: Recording, first: Any, second: Any) -> Any:
    return _truth(1 - _less(recording, first, second))


def _equal(recording: Recording, first: Any, second: Any) -> Any:
    gap = second - first
    gap = -gap if isinstance(gap, Recorded) and gap.value[-1][1] < 0 else gap
    return _truth(_function(recording, "zero", sizes.example(gap) == 0, gap))


def _extreme(recording: Recording, name: str, first: Any, second: Any) -> Any:
    low, high = recording.range(second - first)
    if low >= 0 or high <= 0:
        return first if (low >= 0) == (name == "least") else second
    example = (min if name == "least" else max)(sizes.example(first), sizes.example(second))
    return _function(recording, name, example, first, second)


def _bitwise(name: str, on_ints: Callable[[int, int], int]) -> Any:
    def function(recording: Recording, first: Any, second: Any) -> Any:
        for known, other in (first, second), (second, first):
            if known is (name == "bitwise_and") and recording.range(other) == (0, 1):
                return other
        example = on_ints(sizes.example(first), sizes.example(second))
        return _function(recording, name, example, first, second)

    return function


class Recorded(sizes.RunTimeInt):
    """It hashes as its example does. So a dict guards the keys that it finds equal, and only those:
    the planner must be right when it takes two keys for different that are the same in a call.
    """

    def __init__(self, recording: Recording, value: Sum, example: int) -> None:
        self.recording, self.value, self.example = recording, value, example

    __add__ = __radd__ = _operator(_add)
    __mul__ = __rmul__ = _operator(_multiply)
    __sub__, __rsub__ = _operator(_subtract), _operator(_subtract, True)
    __floordiv__, __rfloordiv__ = _operator(_floor_divide), _operator(_floor_divide, True)
    __mod__, __rmod__ = _operator(_remainder), _operator(_remainder, True)
    __lt__, __gt__ = _operator(_less), _operator(_less, True)
    __ge__, __le__ = _operator(_at_least), _operator(_at_least, True)
    __and__ = __rand__ = _operator(_bitwise("bitwise_and", int.__and__))
    __or__ = __ror__ = _operator(_bitwise("bitwise_or", int.__or__))
    __eq__ = _operator(_equal)
    __ne__ = _operator(lambda recording, a, b: _truth(1 - _equal(recording, a, b)))

    def __hash__(self) -> int:
        return hash(self.example)

    def __repr__(self) -> str:
        return self.recording.quote(self)

    def __pos__(self) -> Recorded:
        return Recorded(self.recording, self.value, self.example)

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return _extreme(self.recording, "most", self, -self)

    def bit_length(self) -> Any:
        return _function(self.recording, "bit_length", self.example.bit_length(), self)

    def __rlshift__(self, value: int) -> Any:
        low, high = self.recording.range(self)
        if low < 0 or high > 62:
            return value << int(self)
        return value * _function(self.recording, "power_of_two", 1 << self.example, self)

    def __index__(self) -> int:
        """Ties the plan to this very value."""
        if isinstance(same := self == self.example, Recorded):
            same.guarded()
        return self.example

    def __bool__(self) -> bool:
        return self._wished(_CHOICE) if sizes.choosing.get() else self.guarded()

    def _outcome(self) -> Any:
        """The condition that it is as true as its example is."""
        is_bool = self.recording.range(self) == (0, 1)
        truth = self if is_bool else self != 0
        return truth if self.example else 1 - truth

    def guarded(self) -> bool:
        if isinstance(condition := self._outcome(), Recorded):
            self.recording.guards.append(condition.value)
            self.recording.facts.learn(condition.value, 1, 1)
        return bool(self.example)

    def _wished(self, cost: int) -> bool:
        self._costs(1 - self._outcome(), cost)
        return bool(self.example)

    def _costs(self, miss: Any, cost: int) -> None:
        misses = self.recording.misses
        misses[sum_of(miss)] = max(misses.get(sum_of(miss), 0), cost)

    def as_axis(self) -> RecordedDim:
        return RecordedDim(self)

    def apply(self, name: str, *operands: Any) -> Any:
        recording = self.recording
        if name in ("least", "most"):
            return _extreme(recording, name, *operands)
        if name == "bound_on":
            return self._bound(*operands)
        low, high = recording.range(self)
        if name == "choose":
            example = sizes.example(operands[not self.example])
            return (
                operands[not low]
                if low == high
                else _function(recording, name, example, self, *operands)
            )
        if name == "bets" and recording.general and low != high:
            self._costs(self, _BET)
            return False
        return (
            self.guarded() if self.example else self._wished(_BET if name == "bets" else _SHORTCUT)
        )

    def _bound(self, highest: int, base: int) -> int:
        bits = base.bit_length() - 1
        fitting = min(base ** max(ceil_div((self.example - 1).bit_length(), bits), 1), highest)
        bound = highest if self.recording.general else fitting
        if isinstance(fits := self <= bound, Recorded):
            fits.guarded()
        self._costs(((bound - 1).bit_length() - (self - 1).bit_length()) // bits, _CHOICE)
        return bound


class RecordedDim(Recorded, Measured):
    def __init__(self, size: Recorded) -> None:
        super().__init__(size.recording, size.value, size.example)
        self.total = +size  # type: ignore[assignment]
