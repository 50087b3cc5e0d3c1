"""99.9% of each activation's values and gradients are within 4 ULP, over the benchmark's sweep."""

import math

import numpy as np
import pytest

import opgen
from benchmarks import activations
from benchmarks.activations import ACTIVATIONS, Activation, flat, percentile, ulps

X = activations.sweep(4000)
MODERATE = X[abs(X) < 1e9]  # beyond which a cube overflows, in a formula with no guard
GELU, TANH_GELU = Activation("gelu", {}), Activation("gelu", {"approximate": "tanh"})
MISH, SILU = Activation("mish", {}), Activation("silu", {})
SPELLINGS = {
    "0.5 * x * (1 + erf(x / sqrt(2)))": GELU,
    "x * 0.5 * erfc(-x / sqrt(2))": GELU,
    "x * (0.5 + 0.5 * erf(x * 0.7071067811865476))": GELU,
    "0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)))": TANH_GELU,
    "x * (0.5 + 0.5 * tanh(0.7978845608028654 * x * (1 + 0.044715 * x * x)))": TANH_GELU,
    "x / (1 + exp(-1.5957691216 * (x + 0.044715 * x * x * x)))": TANH_GELU,
    "x * tanh(softplus(x))": MISH,
    "x / (1 + exp(-x))": SILU,
}
HARDEST = ("gelu", "bias_gelu", "mish", "softplus", "swiglu")
PIECEWISE = ("hard", "relu", "leaky_relu", "prelu", "softshrink")  # the same on all back ends


def assert_accurate(value, gradient, exact, most=4):
    errors = ulps(value, exact.value), ulps(gradient, exact.gradient, exact.terms)
    assert max(map(percentile, errors)) <= most
    assert max(each.max() for each in errors) <= 2 * most


def cases():
    for each in ACTIVATIONS:
        yield each, "numpy", []
        yield each, "cpu", [pytest.mark.exhaustive] * (each.op not in HARDEST)
        if not each.op.startswith(PIECEWISE):
            yield each, "cuda-sim", [pytest.mark.exhaustive] * (each != GELU)


@pytest.mark.parametrize(
    ("activation", "backend"),
    [pytest.param(*case, marks=marks) for *case, marks in cases()],
    ids=str,
)
def test_a_built_in_activation(activation, backend):
    arrays = activations.arguments(activation.op, X)
    assert_accurate(*activations.run_opgen(activation, arrays, backend))


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["numpy", "cpu"])
@pytest.mark.parametrize("activation", [a for a in ACTIVATIONS if a.op in HARDEST], ids=str)
def test_float64(activation, backend):
    x = activations.sweep(500, np.float64)
    x = x[(x > -37) | (x < -39)] if backend == "numpy" else x  # its erfc has only float64's range
    assert_accurate(
        *activations.run_opgen(activation, activations.arguments(activation.op, x), backend)
    )


@pytest.mark.parametrize(
    "backend",
    ["numpy", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("cpu", "cuda-sim"))],
)
def test_a_formula_of_one_s_own_with_a_derived_gradient(backend):
    xs, ys = ([f"{letter}{at}" for at in range(len(SPELLINGS))] for letter in "xy")
    lines = "".join(f"\n  x = {x}\n  {y} = {text}" for x, y, text in zip(xs, ys, SPELLINGS))
    op = opgen.loads(f"inputs: {xs}\noutputs: {ys}\nforward: |{lines}")
    arrays, ones = [MODERATE] * len(xs), [np.ones_like(MODERATE)] * len(ys)
    results = op(*arrays, backend=backend), op.grad(*arrays, *ones, backend=backend)
    for activation, value, gradient in zip(SPELLINGS.values(), *results):
        assert_accurate(value, gradient, activations.exact(activation, [MODERATE]))


def test_a_fused_function():
    def gelu(x):
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))

    value, pullback = opgen.vjp(opgen.fuse(gelu), MODERATE)
    gradient = flat(pullback(np.ones_like(value)))
    assert_accurate(value, gradient, activations.exact(TANH_GELU, [MODERATE]))


def test_the_references_slopes_are_those_of_their_values():
    x = np.linspace(0.03, 0.93, 7) * np.array([[-8], [1], [8]])
    for name, curve in activations.CURVES.items():
        at = x[1] if name == "logit" else x.ravel()
        attrs = next(each.attrs for each in ACTIVATIONS[::-1] if each.op == name)
        above, below = (curve(at + step, **attrs)[0] for step in (1e-6, -1e-6))
        np.testing.assert_allclose((above - below) / 2e-6, sum(curve(at, **attrs)[1]), 1e-6, 1e-8)
