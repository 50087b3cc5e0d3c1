"""The accuracy of math.h, against float64 for float32 and against mpmath for float64."""

import functools
import math

import mpmath
import numpy as np
import pytest
from vector_harness import (
    COMPILE_ONLY,
    REALS,
    RUNNABLE,
    assert_identical,
    combinations,
    compile_library,
    library,
    loop,
    random_bits,
    special_values,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

MAX_ULP = 4


def sigmoid(x):
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x)))


# name: (float64 reference, mpmath reference)
UNARY = {
    "exp": (np.exp, mpmath.exp),
    "exp2": (np.exp2, lambda x: 2**x),
    "expm1": (np.expm1, mpmath.expm1),
    "log": (np.log, mpmath.log),
    "log2": (np.log2, lambda x: mpmath.log(x, 2)),
    "log1p": (np.log1p, mpmath.log1p),
    "sigmoid": (sigmoid, lambda x: 1 / (1 + mpmath.exp(-x))),
    "sigmoid_slope": (lambda x: sigmoid(x) * sigmoid(-x), lambda x: mpmath.sech(x / 2) ** 2 / 4),
    "tanh": (np.tanh, mpmath.tanh),
    "sin": (np.sin, mpmath.sin),
    "cos": (np.cos, mpmath.cos),
    "tan": (np.tan, mpmath.tan),
    "asin": (np.arcsin, mpmath.asin),
    "acos": (np.arccos, mpmath.acos),
    "atan": (np.arctan, mpmath.atan),
    "sinh": (np.sinh, mpmath.sinh),
    "cosh": (np.cosh, mpmath.cosh),
    "asinh": (np.arcsinh, mpmath.asinh),
    "acosh": (np.arccosh, mpmath.acosh),
    "atanh": (np.arctanh, mpmath.atanh),
    "erf": (np.vectorize(math.erf), mpmath.erf),
    "erfc": (np.vectorize(math.erfc), mpmath.erfc),
    "rsqrt": (lambda x: 1 / np.sqrt(x), lambda x: 1 / mpmath.sqrt(x)),
}
BINARY = {
    "pow": (np.power, mpmath.power),
    "atan2": (np.arctan2, mpmath.atan2),
    "hypot": (np.hypot, mpmath.hypot),
    "logaddexp": (
        np.logaddexp,
        lambda a, b: max(a, b) + mpmath.log1p(mpmath.exp(-abs(a - b))),
    ),
    "xlogy": (
        lambda x, y: np.where((x == 0) & ~np.isnan(y), 0, x * np.log(y)),
        lambda x, y: x * mpmath.log(y),
    ),
}
OWN = UNARY | BINARY
ROUGH = {name: UNARY[name][0] for name in ("exp", "sigmoid", "sigmoid_slope")} | {
    "gaussian": lambda x: np.exp(-x * x / 2),
    "twice_normal_cdf": lambda x: UNARY["erfc"][0](-x / math.sqrt(2)),
}
EXACT = ["floor", "ceil", "rint", "trunc", "sqrt", "isnan", "isinf", "isfinite"]
DIVISIONS = ["floor_divide", "remainder"]


def arity(name):
    return 2 if name in (*BINARY, *DIVISIONS) else 1


def function_loop(name):
    call = f"{name}({', '.join('ab'[: arity(name)])})"
    out = "bool" if name.startswith("is") else "Scalar"
    return loop(f"run_{name}", call, out, *[("Real", "Scalar")] * arity(name))


SOURCE = "".join(map(function_loop, [*OWN, *DIVISIONS, *EXACT, "exp_nonpositive"]))
SOURCE += "".join(
    loop(f"rough_{name}", f"{name}<ROUGH>(a)", "Scalar", ("Real", "Scalar")) for name in ROUGH
)
SOURCE += "".join(loop(f"int_{f}", f"{f}(a, b)", "i64", *[("Int", "i64")] * 2) for f in DIVISIONS)


@pytest.fixture(params=RUNNABLE)
def target(request):
    return request.param


@pytest.fixture(params=REALS)
def lib(request, target):
    return library(SOURCE, target, request.param)


def samples(name, real, size, seed):
    """Ordinary arguments, every magnitude, and the places where each function is hardest."""
    rng = np.random.default_rng(seed)
    info = np.finfo(real)
    lowest, highest = math.log(info.smallest_subnormal), math.log(info.max)

    def uniform(low, high):
        return rng.uniform(low, high, size)

    anything = random_bits(rng, real, size)
    small = np.exp(uniform(-20, 0)) * rng.choice([-1, 1], size)
    if name == "pow":
        x = np.concatenate([abs(anything), uniform(0.5, 2), 1 + small]).astype(real)
        y = rng.uniform(lowest, highest, len(x)) / np.log(x)
        columns = [[x, uniform(-9, 9)], [y, np.rint(uniform(-9, 9))]]
    elif name == "logaddexp":
        # The larger is not negative, since no short formula survives a result that cancels to 0.
        columns = [
            [uniform(0, 3), np.zeros(size), -abs(small)],
            [uniform(-9, 9), uniform(lowest, 0), abs(small)],
        ]
    elif name in ("atan2", "hypot"):
        near = anything * uniform(-2, 2)
        columns = [
            [anything, anything, uniform(-2, 2), uniform(-9, 9) * info.tiny],
            [rng.permutation(anything), near, uniform(-2, 2), uniform(-9, 9) * info.tiny],
        ]
    elif name == "xlogy":
        columns = [[uniform(-9, 9), small], [uniform(0, 3), abs(anything)]]
    else:
        hardest = {
            "exp2": [uniform(lowest, highest) / math.log(2)],
            "log": [1 + small, uniform(0, 1) * info.tiny],
            "log1p": [abs(small) - 1],
            "sin": [np.rint(np.exp(uniform(0, 22))) * (np.pi / 2)],
            "asin": [np.sign(small) - small, 0.5 + small / 8],
            "acosh": [1 + abs(small), abs(anything)],
            "sinh": [np.sign(small) * (highest + uniform(-1, 1))],
            "erfc": [uniform(0, math.sqrt(-lowest))],
        }
        hardest |= {"log2": hardest["log"], "cos": hardest["sin"], "cosh": hardest["sinh"]}
        hardest |= {"acos": hardest["asin"], "atanh": hardest["asin"]}
        hardest["tan"] = [*hardest["sin"], hardest["sin"][0] / 2]
        parts = [anything, small, uniform(-1, 1), uniform(-7, 7), uniform(lowest, -lowest)]
        columns = [parts + hardest.get(name, [])]
    return [np.concatenate(parts).astype(real) for parts in columns]


@functools.cache
def references(name, real, size, seed):
    """Arguments, the rounded results, and what that rounding dropped, in ULP."""
    inputs = samples(name, real, size, seed)
    estimate = OWN[name][0](*(x.astype(np.float64) for x in inputs))
    rounded = estimate.astype(real)
    if real is np.float32:
        return inputs, rounded, (estimate - rounded) / last_place(rounded)
    dropped = np.zeros(len(rounded))
    with mpmath.workprec(120):
        for i in np.flatnonzero(np.isfinite(rounded) & (rounded != 0)):
            exact = OWN[name][1](*(mpmath.mpf(x[i]) for x in inputs))
            dropped[i] = (exact - float(rounded[i])) / float(last_place(rounded[i]))
    return inputs, rounded, dropped


def last_place(x):
    return np.spacing(np.minimum(abs(x), np.nextafter(np.finfo(x.dtype).max, x.dtype.type(0))))


def ulp_errors(actual, rounded, dropped=0):
    same = (actual == rounded) | (np.isnan(actual) & np.isnan(rounded))
    errors = abs((actual.astype(np.float64) - rounded) / last_place(rounded) - dropped)
    return np.where(np.isfinite(errors), errors, np.where(same, 0, np.inf))


def worst_error(lib, name, size, seed):
    inputs, rounded, dropped = references(name, lib.real, size, seed)
    errors = ulp_errors(lib.map(f"run_{name}", lib.real, *inputs), rounded, dropped)
    return errors.max(), [x[errors.argmax()] for x in inputs]


@pytest.mark.parametrize("name", OWN)
def test_accuracy(lib, name):
    error, where = worst_error(lib, name, 20_000 if lib.real is np.float32 else 250, seed=0)
    assert error <= MAX_ULP, where


@pytest.mark.sweep
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", OWN)
def test_accuracy_densely(lib, name):
    error, where = worst_error(lib, name, 300_000 if lib.real is np.float32 else 10_000, seed=1)
    assert error <= MAX_ULP, where


@pytest.mark.parametrize("name", OWN)
def test_special_values(lib, name):
    inputs = combinations(special_values(lib.real), arity(name))
    reference = OWN[name][0]
    expected = reference(*(x.astype(np.float64) for x in inputs)).astype(lib.real)
    actual = lib.map(f"run_{name}", lib.real, *inputs)
    limits = ~np.isfinite(expected) | (expected == 0)
    assert_identical(actual[limits], expected[limits])
    # logaddexp adds a correction to its larger argument, whose last place limits the result.
    scale = np.maximum(abs(expected), abs(np.maximum(*inputs))) if name == "logaddexp" else expected
    assert (abs(actual - expected) / last_place(scale))[~limits].max() <= MAX_ULP


@pytest.mark.parametrize(
    ("name", "x", "y"),
    [
        *[(name, 0, 1) for name in ("exp", "exp2", "cos", "cosh", "erfc")],
        *[(name, np.inf, 1) for name in ("sigmoid", "tanh", "erf")],
        *[(name, 1, 0) for name in ("acos", "acosh")],
        ("sigmoid", 0, 0.5),
        ("sigmoid_slope", 0, 0.25),
        ("expm1", -np.inf, -1),
        ("erfc", -np.inf, 2),
        ("exp2", -140, 2.0**-140),
        ("log2", 2.0**-140, -140),
    ],
)
def test_landmarks_are_exact(lib, name, x, y):
    assert lib.map(f"run_{name}", lib.real, np.array([x], lib.real))[0] == y


@pytest.mark.parametrize("name", ["sigmoid", "tanh", "erf", "sin", "cos"])
def test_bounded_functions_stay_within_one(lib, name):
    x = np.linspace(-45, 45, 200_000, dtype=lib.real)
    assert abs(lib.map(f"run_{name}", lib.real, x)).max() <= 1


@pytest.mark.parametrize(
    ("name", "arguments", "turns"),
    [("asin", [1], 0.5), ("acos", [-1], 1), ("atan", [np.inf], 0.5), ("atan2", [0.0, -0.0], 1)],
)
def test_angles_end_where_numpys_do(lib, name, arguments, turns):
    inputs = [np.array([each], lib.real) for each in arguments]
    assert lib.map(f"run_{name}", lib.real, *inputs)[0] == lib.real(turns * np.pi)


def test_hypot_of_whole_triangles_is_exact_at_any_scale(lib):
    info = np.finfo(lib.real)
    unit = np.ldexp(lib.real(1), np.arange(info.minexp - info.nmant, info.maxexp - 2))
    assert_identical(lib.map("run_hypot", lib.real, 3 * unit, -4 * unit), 5 * unit)


@pytest.mark.parametrize("name", DIVISIONS)
def test_real_division_is_exact_where_the_quotient_is_small(lib, name):
    """One huge quotient sends its whole vector to libm, so these are sorted."""
    rng, size = np.random.default_rng(0), 50_000
    b = np.concatenate([random_bits(rng, lib.real, size), rng.normal(size=size).astype(lib.real)])
    times = 2 ** rng.uniform(-3, np.finfo(lib.real).nmant + 3, len(b)) * rng.choice([-1, 1], len(b))
    multiples = (b * np.rint(times)).astype(lib.real)
    near = [np.nextafter(multiples, lib.real(side)) for side in (-np.inf, np.inf)]
    special = combinations(special_values(lib.real), 2)
    a = np.concatenate([(b * times).astype(lib.real), multiples, *near, special[0]])
    b = np.concatenate([np.tile(b, 4), special[1]])
    order = np.argsort(np.nan_to_num(abs(a / b)))
    a, b = a[order], b[order]
    assert_identical(lib.map(f"run_{name}", lib.real, a, b), getattr(np, name)(a, b))


@pytest.mark.parametrize("name", DIVISIONS)
@pytest.mark.parametrize("largest", [9, 2**24, 2**31 - 1, 2**31, 2**32])
def test_integer_division_is_exact_on_both_sides_of_32_bits(lib, name, largest):
    rng = np.random.default_rng(0)
    ends = combinations(np.array([-largest, 1 - largest, -1, 0, 1, largest - 1, largest]), 2)
    a, b = rng.integers(-largest, largest, (2, 20_000)) >> rng.integers(0, 32, (2, 20_000))
    a, b = np.concatenate([ends[0], a, a - np.fmod(a, b)]), np.concatenate([ends[1], b, b])
    assert_identical(lib.map(f"int_{name}", np.int64, a, b), getattr(np, name)(a, b))


def test_small_integer_powers_are_exact(lib):
    x, y = (grid.ravel() for grid in np.meshgrid(np.arange(-12, 13), np.arange(7)))
    actual = lib.map("run_pow", lib.real, x.astype(lib.real), y.astype(lib.real))
    np.testing.assert_array_equal(actual, x**y)


@pytest.mark.parametrize("name", EXACT)
def test_exact_functions(lib, name):
    anything = random_bits(np.random.default_rng(0), lib.real, 5000)
    x = np.concatenate([special_values(lib.real), np.arange(-9, 9, 0.25, lib.real), anything])
    expected = getattr(np, name)(x)
    assert_identical(lib.map(f"run_{name}", expected.dtype, x), expected)


@pytest.mark.parametrize("name", OWN)
def test_lanes_ignore_their_neighbours(lib, name):
    inputs = samples(name, lib.real, 200, seed=2)
    order = np.random.default_rng(0).permutation(len(inputs[0]))
    shuffled = lib.map(f"run_{name}", lib.real, *(x[order] for x in inputs))
    assert_identical(shuffled, lib.map(f"run_{name}", lib.real, *inputs)[order])


@pytest.mark.parametrize("bits", REALS)
@pytest.mark.parametrize("other", COMPILE_ONLY)
def test_compiles_for_other_processors(other, bits, tmp_path):
    compile_library(SOURCE, other, bits, tmp_path / "math.so")


def test_exp_nonpositive_has_the_bits_of_exp(lib):
    everywhere = random_bits(np.random.default_rng(0), lib.real, 50_000)
    in_range = np.linspace(0, -1.2 * np.log(np.finfo(lib.real).smallest_subnormal), 100_001)
    x = -abs(np.concatenate([everywhere, in_range.astype(lib.real), special_values(lib.real)]))
    x = np.append(x, lib.real(0))
    assert_identical(lib.map("run_exp_nonpositive", lib.real, x), lib.map("run_exp", lib.real, x))


@pytest.mark.parametrize("name", ROUGH)
def test_a_rough_function_keeps_its_bound_and_its_limits(target, name):
    lib = library(SOURCE, target, 32)
    x = np.float32([*np.linspace(-16, 16, 40_001), *np.linspace(-110, 110, 20_001)])
    x = np.concatenate([x, special_values(np.float32)])
    wanted = ROUGH[name](np.float64(x)).astype(np.float32)
    found = lib.map(f"rough_{name}", np.float32, x)
    np.testing.assert_allclose(found, wanted, rtol=4e-5, atol=3e-45)
