"""The rounding of a short formula is carried into an exp, and a tail is scaled until it is used."""

import math

import numpy as np
import pytest

import opgen
from benchmarks.activations import ulps

FUNCTIONS = {
    **{name: getattr(np, name) for name in ("exp", "expm1", "maximum", "minimum", "where", "tanh")},
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "erfc": np.vectorize(math.erfc),
}
FORMULAS = [
    "exp(-0.37 * x**2)",
    "exp(x / a - 0.1)",
    "expm1(a * x)",
    "exp(-900 / x)",
    "sigmoid(minimum(x * w, 0.7) - a) * w",
    "erfc(x / 3)",
    "w * (sigmoid(1.702 * x) if a > 0 else x)",
    "tanh(softplus(maximum(x + w, -200)))",
    "sigmoid(w) * x + sigmoid(w) / sigmoid(w) * x",
]
SPECIAL = [0.0, -0.0, 1e-45, 1e10, -1e10, 3e38, -3e38, np.inf, -np.inf, np.nan]


def op_of(formulas):
    names = [f"y{at}" for at in range(len(formulas))]
    forward = "".join(f"\n  {name} = {text}" for name, text in zip(names, formulas))
    head = f"inputs: [x, w]\noutputs: {names}\nattrs: {{a: {{type: float}}}}\nbackward: none"
    return opgen.loads(f"{head}\nforward: |{forward}")


def test_values_are_within_4_ulp_and_special_ones_are_ieee_s(backend):
    x = np.float32([*np.linspace(-110, 110, 4000), *SPECIAL])
    w = np.random.default_rng(0).uniform(1, 30, x.size).astype(np.float32)
    for text, found in zip(FORMULAS, op_of(FORMULAS)(x, w, 0.9, backend=backend)):
        with np.errstate(all="ignore"):
            exact = eval(text, FUNCTIONS | {"x": np.float64(x), "w": np.float64(w), "a": 0.9})
            rounded = exact.astype(np.float32)
        finite = np.isfinite(rounded)
        assert ulps(found, exact)[finite].max() <= 4, text
        np.testing.assert_array_equal(found[~finite], rounded[~finite], text)
        assert (np.signbit(found) == np.signbit(exact))[exact == 0].all(), text


def test_a_tail_that_is_used_on_both_sides_of_a_sum_is_not_kept_rounded(backend):
    op = op_of(["x * sigmoid(a * x + w) / sum(sqrt(sigmoid(a * x + w)), -1)", "x"])
    x = np.float32([[*np.linspace(-105, -60, 500), 9]])
    w = np.full_like(x, 0.1)
    gate = FUNCTIONS["sigmoid"](0.9 * np.float64(x) + np.float64(w))
    errors = ulps(op(x, w, 0.9, backend=backend)[0], x * gate / np.sqrt(gate).sum())
    assert errors[x * gate < -(2.0**-120)].max() <= 4


def test_a_tail_keeps_the_shape_of_a_broadcast_inside_it(backend):
    op = op_of(
        [
            "sum(erfc(broadcast_like(w, x) / sqrt(2)), -1)",
            "mean(exp(broadcast_like(3 * w, x)), -1)",
            "sum(sigmoid(broadcast_like(a, x)) * w, -1)",
        ]
    )
    found = op(np.ones((1, 4), np.float32), np.float32([[2]]), 0.9, backend=backend)
    wanted = [4 * math.erfc(math.sqrt(2)), math.exp(6), 8 / (1 + math.exp(-0.9))]
    np.testing.assert_allclose(np.ravel(found), wanted, rtol=1e-6)


def test_an_argument_whose_terms_cancel_keeps_the_sign_of_what_is_left(backend):
    x = np.arange(1, 99, dtype=np.float32)
    op = op_of(["expm1(x / a - x * (1 / 0.9))", "sigmoid(-(a * x - w))"])
    w, a = np.float32(0.9) * x, 0.9 + 1e-8
    small, gate = op(x, w, a, backend=backend)
    np.testing.assert_allclose(small, np.float64(x) * (1 / a - 1 / 0.9), rtol=1e-4)
    assert ulps(gate, FUNCTIONS["sigmoid"](w - a * np.float64(x))).max() <= 4


def test_a_backward_finds_the_tail_that_its_forward_saved_as_a_maximum(backend):
    op = opgen.loads("inputs: [x]\noutputs: [y]\nsaves: [x, y]\nforward: y = max(sigmoid(x), -1)")
    x = np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32)
    y = op(x, backend=backend)
    wanted = np.where(x == x.max(-1, keepdims=True), y * (1 - y), 0)
    np.testing.assert_allclose(op.grad(x, y, np.ones_like(y), backend=backend), wanted, rtol=1e-4)


def test_a_pullback_subtracts_the_maximum_of_the_very_values_that_it_computes(backend):
    op = opgen.loads("inputs: [x]\noutputs: [y]\nforward: y = logsumexp(exp(3 * x), -1)")
    x = np.random.default_rng(0).uniform(4, 9, (1024, 64)).astype(np.float32)
    y, pullback = opgen.vjp(op, x, backend=backend)
    (found,) = pullback(np.ones_like(y))
    wanted = np.where(x == x.max(-1, keepdims=True), 3 * np.exp(3 * np.float64(x)), 0)
    np.testing.assert_allclose(found, wanted, rtol=1e-5)


@pytest.mark.parametrize("text", ["exp(x - max(x, -1))", "exp(x - w)", "sigmoid(3 * sin(x))"])
def test_a_softmax_or_a_computed_argument_pays_nothing(text):
    x = np.ones((2, 3), np.float32)
    source = opgen.show(op_of([text, "x"]), x, x, 1.0, target="numpy")
    assert "wide" not in source
    assert "wide" in opgen.show(op_of(["exp(3 * x)", "x"]), x, x, 1.0, target="numpy")
