"""Every operator and function, with its derivative, against NumPy and mpmath."""

import functools
import itertools

import mpmath as mp
import numpy as np
import pytest
from language_support import close, columns, floats, op, rows, same, table

from opgen.language.functions import FUNCTIONS

inf, nan = np.inf, np.nan
WIDE = [-9, -2.5, -0.3, -1e-6, 1e-6, 0.7, 3, 9]
UNIT = [-0.999, -0.6, -0.1, -1e-6, 1e-6, 0.3, 0.8, 0.999]
POSITIVE = [1e-6, 0.01, 0.3, 0.999, 1.001, 2, 40, 1e6]
TAILS = [-80, -30, -10, -1e-8, 1e-8, 10, 30, 80]
FAR = [-200, -100, -20, -1e-8, 1e-8, 20, 100, 200]


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


# A formula, its value in exact arithmetic, and the points at which to try it.
PRIMITIVE = {
    **{
        f"{name}(x)": (getattr(mp, name), WIDE)
        for name in ["sin", "cos", "tan", "atan", "asinh", "erf", "erfc"]
    },
    **{
        f"{name}(x)": (getattr(mp, name), TAILS)
        for name in ["exp", "expm1", "sinh", "cosh", "tanh"]
    },
    **{f"{name}(x)": (getattr(mp, name), UNIT) for name in ["asin", "acos", "atanh", "log1p"]},
    **{f"{name}(x)": (getattr(mp, name), POSITIVE) for name in ("sqrt", "log")},
    "acosh(x)": (mp.acosh, [1.001, 1.1, 1.5, 2, 7, 40, 1e6, 1e30]),
    "rsqrt(x)": (lambda x: 1 / mp.sqrt(x), POSITIVE),
    "log2(x)": (lambda x: mp.log(x, 2), POSITIVE),
    "exp2(x)": (lambda x: 2**x, TAILS),
    "sigmoid(x)": (sigmoid, TAILS),
    "abs(x)": (abs, WIDE),
    "atan2(x, -2)": (lambda x: mp.atan2(x, -2), WIDE),
    "atan2(2, x)": (lambda x: mp.atan2(2, x), WIDE),
    "hypot(x, 2)": (lambda x: mp.hypot(x, 2), WIDE),
    "hypot(2, x)": (lambda x: mp.hypot(x, 2), WIDE),
    "xlogy(x, 3)": (lambda x: x * mp.log(3), WIDE),
    "xlogy(3, x)": (lambda x: 3 * mp.log(x), POSITIVE),
    "logaddexp(x, 2)": (lambda x: mp.log(mp.exp(x) + mp.exp(2)), TAILS),
    "logaddexp(2, x)": (lambda x: mp.log(mp.exp(x) + mp.exp(2)), TAILS),
    "copysign(x, -1)": (lambda x: -abs(x), WIDE),
    "copysign(2, x)": (lambda x: 2 * mp.sign(x), WIDE),
    "(1/2) * x - pi": (lambda x: x / 2 - mp.pi, WIDE),
    "3 / -x + x / 4": (lambda x: -3 / x + x / 4, WIDE),
    "x % 1.375": (lambda x: x % 1.375, WIDE),
    "7.25 % x": (lambda x: mp.mpf(7.25) % x, [-9, -2.5, -0.75, -3, 0.5, 2, 3, 9]),
    "1.5 ** x": (lambda x: mp.mpf(1.5) ** x, WIDE),
    "2 ** x": (lambda x: 2**x, WIDE),
    **{f"x ** {n}": (lambda x, n=n: x**n, WIDE) for n in (-3, -2, -1, 0, 1, 2, 3, 4, 5)},
    **{f"x ** {n}": (lambda x, n=n: x**n, POSITIVE) for n in (-0.5, 0.5, 1.25)},
}

# As textbooks write them. Computed that way, each overflows or cancels at some of its points.
TEXTBOOK = {
    "1 / (1 + exp(-x))": FAR,
    "1.0 / (exp(-x) + 1.0)": FAR,
    "(1 + exp(-x)) ** -1": FAR,
    "x / (1 + exp(-x))": [-80, -20, -3, -1e-8, 1e-8, 20, 100, 200],
    "exp(x) / (1 + exp(x))": FAR,
    "exp(-x) / (1 + exp(-x)) ** 2": [-200, -100, -20, -1, 1, 20, 100, 200],
    "1 - 1 / (1 + exp(-x))": FAR,
    "log(1 + exp(x))": FAR,
    "log(1 / (1 + exp(-x)))": FAR,
    "log(1 - 1 / (1 + exp(-x)))": FAR,
    "log(exp(x) + exp(-2 * x))": FAR,
    "exp(x) - 1": TAILS,
    "1 - exp(x)": TAILS,
    "3 * exp(x) - 3": TAILS,
    "log(1 + x)": UNIT,
    "log(1 - x)": UNIT,
    "(exp(x) - exp(-x)) / (exp(x) + exp(-x))": FAR,
    "(exp(2 * x) - 1) / (exp(2 * x) + 1)": FAR,
    "(1 - exp(-2 * x)) / (1 + exp(-2 * x))": FAR,
    "sinh(x) / cosh(x)": FAR,
    "1 + erf(x)": WIDE,
    "1 - erf(x)": WIDE,
    "1 + tanh(x)": TAILS,
    "1 - tanh(x)": TAILS,
    "1 - tanh(x) ** 2": TAILS,
}
STABLE = {text: (eval(f"lambda x: {text}", dict(vars(mp))), at) for text, at in TEXTBOOK.items()}


@functools.cache
def exact(text):
    function, points = (PRIMITIVE | STABLE)[text]
    with mp.workdps(250):
        at, step = [mp.mpf(float(x)) for x in floats(*points)], mp.mpf(10) ** -40
        slopes = [(function(x + step) - function(x - step)) / (2 * step) for x in at]
        return [float(function(x)) for x in at], list(map(float, slopes))


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 1e-5), (np.float64, 1e-13)])
def test_values_and_derivatives_match_exact_arithmetic(backend, dtype, rtol):
    cases = PRIMITIVE | STABLE
    function = rows(list(cases))
    x = floats(*(points for _, points in cases.values())).astype(dtype)
    values, slopes = function(x, backend=backend), function.grad(x, 1.0, backend=backend)
    tiny = max(np.finfo(dtype).tiny, 1e-190)  # below that, the reference's own digits run out
    for text, value, slope in zip(cases, values, slopes):
        assert value.dtype == slope.dtype == dtype
        close(value, exact(text)[0], rtol, tiny, text)
        close(slope, exact(text)[1], rtol, tiny, f"the derivative of {text}")


SPECIAL = floats(-inf, -7, -2.5, -1, -0.5, -0.0, 0.0, 0.5, 1, 1.5, 2.5, 3, inf, nan)
A, B = (np.array(side) for side in zip(*itertools.product(SPECIAL, SPECIAL)))
EXACT = [
    *(
        f"a {symbol} b"
        for symbol in ["+", "-", "*", "/", "//", "%", "<", "<=", ">", ">=", "==", "!="]
    ),
    *(
        f"np.{name}(a, b)"
        for name in ["minimum", "maximum", "copysign", "logical_and", "logical_or"]
    ),
    *(f"np.{name}(a)" for name in str.split("abs sign floor ceil rint trunc sqrt square")),
    *(
        f"np.{name}(a)"
        for name in str.split("isnan isinf isfinite logical_not negative reciprocal")
    ),
    *("-a", "+a", "np.where(a > 0, a, b)", "np.where(a, a, b)", "np.clip(a, b, 2)"),
    *("np.clip(a, -1, b)", "np.clip(a, None, b)", "(a > 0) & (b > 0)", "(a > 0) | ~(b > 0)"),
    *("a * 0", "a - a", "a / a", "a + np.inf", "a * np.nan", "a - (b - a)", "a / (b / 2)"),
]
ROUNDED = [
    *(
        f"np.{name}(a)"
        for name in str.split("exp exp2 expm1 log log2 log1p sin cos tan sinh cosh tanh")
    ),
    *(f"np.arc{name}(a)" for name in ["sin", "cos", "tan", "sinh", "cosh", "tanh"]),
    *("np.arctan2(a, b)", "np.hypot(a, b)", "np.logaddexp(a, b)", "a ** b", "-a ** 2", "(-a) ** 3"),
]


def test_a_formula_means_what_numpy_means_at_special_values(backend):
    results = table(EXACT + ROUNDED, "[a, b]")(A, B, backend=backend)
    for text, result in zip(EXACT + ROUNDED, results):
        with np.errstate(all="ignore"):
            expected = eval(text, {"np": np, "a": A, "b": B})
        assert result.dtype == expected.dtype, text
        close(result, expected, 0 if text in EXACT else 1e-6, label=text)


def test_functions_that_numpy_lacks_at_special_values(backend):
    formulas = ["sigmoid(x)", "erf(x)", "erfc(x)", "rsqrt(x)", "xlogy(0, x)", "xlogy(x, 0)"]
    results = table(formulas)(floats(-inf, 0, inf, nan), backend=backend)
    expected = [[0, 0.5, 1], [-1, 0, 1], [2, 1, 0], [nan, inf, 0], [0, 0, 0], [inf, 0, -inf]]
    same(results, [[*row, nan] for row in expected])


def test_the_tables_above_cover_every_pointwise_function():
    written = " ".join([*PRIMITIVE, *EXACT, *ROUNDED])
    elsewhere = """sum mean max min logsumexp ndim size index expand_dims split concat cast
        stop_gradient surrogate"""
    assert {name for name in FUNCTIONS if f"{name}(" not in written} == set(elsewhere.split())


KINKS = {  # at x = -1, 0, 1
    "abs(x)": [-1, 0, 1],
    "relu(x)": [0, 0, 1],
    "maximum(x, 0)": [0, 0.5, 1],
    "minimum(0, x)": [1, 0.5, 0],
    "maximum(x, x)": [1, 1, 1],
    "clip(x, 0, 1)": [0, 1, 1],
    "clip(0, x, 2)": [0, 0, 1],
    "clip(0, -2, x)": [1, 0, 0],
    "max(abs(x) + x * x, 1)": [-4.5, 0, 4.5],
    "sign(x) + floor(x) + ceil(x) + rint(x) + trunc(x) + x // 2 + (x > 0)": [0, 0, 0],
    "x ** 0": [0, 0, 0],
    "0 ** (x + 2)": [0, 0, 0],
    "stop_gradient(x * x) * x": [1, 0, 1],
    "surrogate(rint(x), x * x)": [-2, 0, 2],
    "cast(3 * x, float16)": [3, 3, 3],
}


def test_gradients_at_kinks_and_under_gradient_control(backend):
    slopes = rows(list(KINKS)).grad(floats(*[[-1, 0, 1]] * len(KINKS)), 1.0, backend=backend)
    for (text, expected), slope in zip(KINKS.items(), slopes):
        same(slope, expected, text)


UNTAKEN = {  # the point, and the gradient there
    "where(x > 0, x, expm1(x))": (100, 1),
    "where(x > 0, 0, exp(x))": (100, 0),
    "where(x > 0, sqrt(x), 0)": (-1, 0),
    "where(x != 0, sin(x) / x, 1)": (0, 0),
    "where(x > 0, x * log(x), 2 * x)": (0, 2),
    "where(x > 0, where(x > 9, log(x), sqrt(x)), x)": (-4, 1),
    "where(x > 0, sqrt(x), 0) + where(x > 1, 2 * sqrt(x), x)": (-4, 1),
    "where(x > 0, x * nan, x) * 3": (-1, 3),
    "where(x < 0, elu(exp(x) * x), x)": (100, 1),
    "where(x < 0, mish(exp(x) - exp(2 * x)), x)": (100, 1),
    "where(x > 0, sum(log(x) * x, 0), x)": (-1, 1),
    "where(x > 0, softmax(log(x)), x)": (-1, 1),
    "where(x > 0, expand_dims(sqrt(x), 0), x)": (-1, 1),
    "maximum(-sqrt(x), 5)": (0, 0),
}


def test_a_branch_not_taken_contributes_exactly_zero(backend):
    xs = [floats(x) for x, _ in UNTAKEN.values()]
    slopes = columns(list(UNTAKEN)).grad(*xs, *[1.0] * len(xs), backend=backend)
    for (text, (_, expected)), slope in zip(UNTAKEN.items(), slopes):
        same(slope, [expected], text)


@pytest.mark.filterwarnings("error")
def test_untaken_branches_raise_no_numpy_warning():
    function = op("y = where(x > 0, log(x), exp(-x) / x)")
    with np.errstate(all="raise"):
        same(function(floats(1, -200, 0), backend="numpy"), [0, -inf, inf])


def test_surrogate_and_stop_gradient_keep_their_values(backend):
    function = table(["surrogate(rint(x), exp(x))", "stop_gradient(x)", "0 < x < 2"])
    same(function(floats(0.75, 200), backend=backend), [[1, 200], [0.75, 200], [1, 0]])


def test_exponentials_under_a_sum_do_not_overflow(backend):
    function = table(["log(sum(exp(x), -1))", "logsumexp(x, -1)", "exp(x) / sum(exp(x), -1)"])
    x = np.array([[1000, 1000], [-1000, -inf], [-inf, -inf]])
    written, called, shares = function(x, backend=backend)
    for result in (written, called):
        close(result, [[1000 + np.log(2)], [-1000], [-inf]])
    same(shares, [[0.5, 0.5], [1, 0], [nan, nan]])


def test_a_power_of_one_half_from_an_attribute_is_cs_pow(backend):
    function = op("__debug__ = x ** p\ny = __debug__ + __debug__", attrs="{p: {type: float}}")
    y = function(floats(-inf, -0.0, 9, -1), 0.5, backend=backend)
    same(y, [inf, 0, 6, nan])
    assert not np.signbit(y[1])
