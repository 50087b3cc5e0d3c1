"""The CPU has the normal distribution's two functions in one piece, unless a cut lies inside."""

import math

import mpmath
import numpy as np
import pytest

import opgen

CDF, BELL = "erfc(-sqrt(0.5) * x)", "exp(-0.5 * x**2)"


def op_of(*formulas):
    names = [f"y{at}" for at in range(len(formulas))]
    forward = "".join(f"\n  {name} = {text}" for name, text in zip(names, formulas))
    return opgen.loads(f"inputs: [x]\noutputs: {names}\nforward: |{forward}\nbackward: none")


@pytest.mark.parametrize(("dtype", "end"), [(np.float32, 15), (np.float64, 40)])
def test_tails_are_within_4_ulp(dtype, end):
    x = np.append(np.linspace(-end, end, 1001), [-1e30, 1e30, -np.inf, np.inf]).astype(dtype)
    references = lambda x: 2 * mpmath.ncdf(x), lambda x: mpmath.exp(-x * x / 2)
    for found, reference in zip(
        op_of(CDF, BELL)(np.append(x, dtype("nan")), backend="cpu"), references
    ):
        with mpmath.workprec(100):
            exact = np.array(
                [float(reference(mpmath.mpf(float(each)))) for each in x.clip(-99, 99)]
            )
        assert (abs(found[:-1] - exact) <= 4 * np.spacing(exact.astype(dtype))).all()
        assert np.isnan(found[-1])


def test_an_argument_that_is_kept_between_passes_is_used():
    cdf, bell = "-sqrt(0.5) * tanh(x)", "sigmoid(x)**2"  # costly, so the first pass keeps them
    op = op_of(f"erfc({cdf}) / sum({cdf}, -1)", f"exp(-0.5 * {bell}) / sum({bell}, -1)")
    x = np.linspace(0.1, 2, 120).reshape(3, 40)
    np.testing.assert_allclose(op(x, backend="cpu"), op(x, backend="numpy"), rtol=1e-13)


@pytest.mark.parametrize(
    ("formula", "is_whole"),
    [
        (f"0.5 * {CDF} + x * (sqrt(0.5 / pi) * {BELL})", True),
        (f"{BELL} * x / sqrt(2 * pi) + {CDF} / 2", True),
        (f"0.5 * {CDF} + x * (0.4 * {BELL})", False),
        (f"0.5 * {CDF} - x * (sqrt(0.5 / pi) * {BELL})", False),
        (f"0.5 * erfc(sqrt(0.5) * x) + x * (sqrt(0.5 / pi) * {BELL})", False),
        (f"0.5 * {CDF} + abs(x) * (sqrt(0.5 / pi) * {BELL})", False),
    ],
)
def test_only_the_slope_of_gelu_is_computed_as_that(formula, is_whole):
    op, x = op_of(formula), np.array([-np.inf, -9, -2, 0, 0.3, 5, 1e30, np.inf, np.nan])
    assert ("Real(scaled_gelu_slope<" in opgen.show(op, x, target="cpu")) == is_whole
    functions = {"erfc": np.vectorize(math.erfc), "exp": np.exp, "sqrt": np.sqrt, "pi": np.pi}
    with np.errstate(invalid="ignore"):
        wanted = eval(formula, functions | {"x": x})
    for backend in ("numpy", "cpu")[: 1 + is_whole]:
        np.testing.assert_allclose(op(x, backend=backend), wanted, 1e-13)
