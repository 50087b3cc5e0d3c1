"""Recorded ints against Python's own, on values other than those they were recorded with."""

import math
import operator
import random

import numpy as np
import pytest

from opgen.ir import shapes, sizes
from opgen.tools.export import sums
from opgen.tools.export.recorded import Recorded, Recording, sum_of

VARIABLES = [
    sums.variable("a", 0, 2**20),
    sums.variable("b", 0, 2**20),
    sums.variable("k", -99, 99),
]
FUNCTIONS = [
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod),
    *(operator.lt, operator.le, operator.eq, operator.ne, sizes.least, sizes.most, min, max),
    lambda a, b: sizes.choose(a > b, a + 1, b),
    lambda a, b: (a > 2) | (b > 3) & (a != b),
    lambda a, b: abs(a) | 5,
    lambda a, b: abs(a).bit_length(),
    lambda a, b: 1 << sizes.clamp(a, 0, 5),
    lambda a, b: a if a else b,
    lambda a, b: -(-a // 4) * 4,
    lambda a, b: len(range(sizes.clamp(a, 0, 3))),
]


def program(seed, values):
    choose, values = random.Random(seed), [*values, 0, 1, 2, -3, 8]
    for _ in range(7):
        pool = [*values[:3], *values[:3], *values, *values[-2:]]
        values.append(choose.choice(FUNCTIONS)(choose.choice(pool), choose.choice(pool)))
    return values


def test_where_the_guards_hold_each_expression_has_pythons_value():
    rng, checked = np.random.default_rng(0), 0
    columns = {each: rng.integers(max(each.low, -9), 13, 80) for each in VARIABLES}
    trials = sums.Trials(columns, 80)
    for seed in range(300):
        recording = Recording(trials.row(seed % 80), general=False)
        try:
            results = program(seed, map(recording.variable, VARIABLES))
        except ZeroDivisionError:
            continue
        held = np.all([np.ones(80), *(trials(guard) == 1 for guard in recording.guards)], axis=0)
        assert held[seed % 80]
        found = np.array([trials(sum_of(each)) for each in results]).T
        ranges = [*map(recording.range, results)]
        for row in np.flatnonzero(held):
            expected = program(seed, trials.row(row).values())
            assert found[row].tolist() == expected, (seed, trials.row(row))
            assert all(low <= n <= high for n, (low, high) in zip(expected, ranges)), seed
            checked += 1
    assert checked > 8000


@pytest.mark.parametrize("read", [int, float, operator.index, lambda n: len(range(n)), np.int64])
def test_whatever_reads_the_value_ties_the_plan_to_it(read):
    recording = Recording({VARIABLES[0]: 7}, general=False)
    size = recording.variable(VARIABLES[0])
    assert not isinstance(size, int) and not isinstance(shapes.Dim(size), int)
    assert read(size) == 7 and recording.range(size) == (7, 7)


def test_equal_expressions_need_no_guard():
    recording = Recording({}, general=False)
    a, b, _ = map(recording.variable, VARIABLES)
    assert math.prod([a, b, 4]) // 2 == b * (a + a) and a * b + a >= a and not recording.guards


def test_a_shortcut_is_guarded_only_where_it_is_taken():
    for value, general, taken in (1, False, True), (5, False, False), (1, True, False):
        recording = Recording({VARIABLES[0]: value}, general)
        condition = recording.variable(VARIABLES[0]) == 1
        assert isinstance(condition, Recorded) and sizes.bets(condition) is taken
        assert (len(recording.guards), len(recording.misses)) == (taken, not taken)


def test_a_slice_takes_what_pythons_does():
    bounds = [-(2**63), *range(-6, 7), 2**63 - 1]
    for size, start, stop, step in np.ndindex(5, len(bounds), len(bounds), 6):
        step = (-3, -2, -1, 1, 2, 3)[step]
        taken = range(size)[bounds[start] : bounds[stop] : step]
        expected = (taken[0], len(taken)) if taken else (0, 0)
        assert shapes.span(size, bounds[start], bounds[stop], step) == expected
