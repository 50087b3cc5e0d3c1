"""The higher-precision side of `check`, against mpmath and plain float32 arithmetic."""

import mpmath
import numpy as np
import pytest

import opgen
from opgen.ir.node import Kind
from opgen.ir.primitives import PRIMITIVES, Typing
from opgen.language import library
from opgen.tools.check import bit_bounds, precise
from opgen.tools.check.bounds import FLOAT32, Bounds
from opgen.tools.check.subject import Subject
from opgen.tools.samples import example

EXACT = {
    "erf": mpmath.erf,
    "erfc": mpmath.erfc,
    "sigmoid": lambda x: 1 / (1 + mpmath.exp(-x)),
    "sigmoid_slope": lambda x: mpmath.exp(x) / (1 + mpmath.exp(x)) ** 2,
}
ON_REALS = [name for name, row in PRIMITIVES.items() if row.typing is not Typing.AS_GIVEN]


@pytest.mark.parametrize("wide", [np.float64, np.longdouble])
@pytest.mark.parametrize("name", EXACT)
def test_functions_keep_nearly_all_digits_of_the_wide_type(name, wide):
    points = np.concatenate([np.linspace(-26, 26, 61), np.linspace(0.9, 2.1, 25), [1e-30]])
    with mpmath.workprec(200):
        for x, got in zip(points, precise.function(name)(points.astype(wide))):
            top, bottom = got.as_integer_ratio()
            error = abs(mpmath.mpf(top) / bottom - (exact := EXACT[name](mpmath.mpf(x))))
            assert error <= 64 * float(np.finfo(wide).eps) * abs(exact), x


def test_the_stream_starts_with_random123s_known_answer():
    words = np.array([0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8])
    np.testing.assert_array_equal(precise.uniform(0, (4,), 0), (words >> 8) / 2**24)


@pytest.mark.parametrize("name", ON_REALS)
@np.errstate(all="ignore")
def test_bounds_hold_whatever_float32_makes_of_a_point_inside_them(name):
    rng, count = np.random.default_rng(0), 4000
    sizes = [0, 1e-45, 1e-30, 0.3, 0.5, 1, 1.5, 1.6, 2, 3, 3.2, 90, 1e20, 3e38, np.inf]
    pool = np.sort(np.array([*sizes, *(-size for size in sizes)], np.float32))
    points, bounds = [], []
    for _ in PRIMITIVES[name].derivatives:
        at = rng.integers(len(pool), size=count)
        low, high = (
            pool[np.clip(at + sign * rng.choice([0, 0, 1, 9], count), 0, len(pool) - 1)]
            for sign in (-1, 1)
        )
        nan = rng.random(count) < 0.1
        points.append(np.where(nan & (rng.random(count) < 0.5), np.nan, pool[at]))
        bounds.append(Bounds(*(each.astype(float) for each in (pool[at], low, high)), nan))
    got = np.asarray(PRIMITIVES[name].evaluate(*points))
    admitted = FLOAT32.apply(name, bounds).admits(Bounds.exactly(got))
    assert admitted.all(), [
        (p[~admitted][0], b.low[~admitted][0], b.high[~admitted][0]) for p, b in zip(points, bounds)
    ]


def test_bounds_are_a_few_ulp_wide_until_something_cancels():
    x, one = Bounds.exactly(np.array([1e-6, 2.0])), FLOAT32.constant(1)
    found = FLOAT32.apply("subtract", [FLOAT32.apply("exp", [x]), one])
    assert found.within(24 * 2**-23).tolist() == [False, True]


@pytest.mark.parametrize("name", list(library.built_in()))
def test_an_example_is_a_valid_call_of_about_the_size_asked_for(name):
    operation = library.built_in()[name]
    arguments = example(operation, 2**14, "float16")
    arrays = (arguments[each.name] for each in operation.definition.inputs)
    first = next(each for each in arrays if each.size > 2**10)  # Ids may come before their table.
    assert first.shape[-1] == 1024
    assert 2**13 < first.size < 2**15
    for each in operation.definition.inputs:
        assert (arguments[each.name].dtype == np.float16) == (each.kind is Kind.REAL)
    outputs = Subject(name).call("forward", example(operation), "numpy", seed=0)
    assert all(np.isfinite(output).all() for output in outputs.values())


def test_an_example_meets_require_and_the_domain():
    op = opgen.loads(
        "inputs: [x, w]\noutputs: [y]\nattrs: {n: {type: int}}\n"
        "require: [n > 40, ndim(x) == 4, 'size(x, 1) == 3']\nforward: y = acosh(x) * log(-w) / n"
    )
    assert np.isfinite(op(**example(Subject(op).operation), backend="numpy")).all()


def test_the_bounds_of_bits_and_entries_cover_what_rounding_can_reach():
    x = Bounds(*np.float64([[1.06, 1e-9], [1.05, -1e-9], [1.07, 2e-9]]), np.False_)
    bits = bit_bounds.to_bits(x, "float8_e4m3fn")
    assert (bits.value[0], bits.low[0], bits.high[0]) == (0x38, 0x38, 0x39)
    assert bits.low[1] <= 0 and bits.high[1] >= 0x80
    numbers = bit_bounds.from_bits(bits, "float8_e4m3fn", FLOAT32)
    assert (numbers.low[0], numbers.high[0], *numbers.nan) == (1, 1.125, False, True)
    at = Bounds(*np.int64([[0, -1, 2], [0, -1, 2], [2, -1, 3]]), np.False_)
    entries = bit_bounds.lookup(at, (1.0, -4.0, 2.0), FLOAT32)
    assert [each.tolist() for each in entries[1:]] == [[-4, 2, 2], [2, 2, 2], [False, False, True]]
