"""Rows too long to stay on chip, whose dependent sums CUDA merges from moments of their chunks."""

import inspect

import numpy as np
import pytest
from row_ops import MASKED, MORE_READS, ONE_READ, formula

import opgen
from opgen import ops

LENGTH = 33_001
OPS = ONE_READ | MORE_READS
LOWEST = np.finfo("f").min


def traffic(f, *args, **kwargs):
    return float(opgen.show(f, *args, **kwargs).splitlines()[1].split()[2])


def arguments(op, x, rng):
    """A mask leaves out whole chunks, and values that would spoil any sum."""
    second = list(inspect.signature(op).parameters)[1]
    if second == "mask":
        mask = (rng.random(x.shape) < 0.7) & (np.arange(x.shape[-1]) % 20_000 > 9_000)
        return np.where(mask, x, rng.choice(np.float32([1e30, np.nan, -np.inf]), x.shape)), mask
    return (x, rng.standard_normal(x.shape, np.float32)) if second == "v" else (x,)


def ordinary_rows(rng):
    noise, ramp = rng.standard_normal((7, LENGTH)), np.linspace(-30, 30, LENGTH)
    rows = [noise[0], 8 * noise[1], noise[2] + ramp, noise[3] - ramp, noise[4] - 1000]
    return np.float32([*rows, 1e4 + noise[5], noise[6] + 40 * (np.arange(LENGTH) == 30_000)])


def hard_rows(rng):
    x = rng.standard_normal((10, LENGTH), np.float32)
    x[0, :20_000] = -np.inf
    x[1, 9_000:] = LOWEST
    x[2] = -np.inf
    x[3, 17_000] = np.inf
    x[4, 17_000] = np.nan
    x[5] = 4
    x[6] *= 1e-25
    x[7] = 0
    x[8, :15_000], x[8, 15_000:] = -np.inf, x[8, 15_000:] - 1000
    x[9, 100], x[9, 17_000] = np.inf, -np.inf
    return x


def widened(args):
    return [each.astype("d") if each.dtype.kind == "f" else each for each in args]


@pytest.mark.parametrize("name", ONE_READ)
def test_dependent_sums_read_the_row_once(name):
    rng = np.random.default_rng(0)
    assert traffic(OPS[name], *arguments(OPS[name], np.ones((4, 100_003), "e"), rng)) < 1.05


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("axis", [-1, pytest.param(0, marks=pytest.mark.exhaustive)])
def test_they_are_as_accurate_as_the_formula_in_float32(name, axis, backend):
    rng, op = np.random.default_rng(1), OPS[name]
    args = arguments(op, ordinary_rows(rng), rng)
    with np.errstate(all="ignore"):
        exact, plain = op(*widened(args), backend="numpy"), op(*args, backend="numpy")
    laid = [each if axis else each.T.copy() for each in args]
    got = op(*laid, axis=axis, backend=backend).reshape(exact.shape)
    # Where rounding a mean or a product hurts the formula itself, that is the measure.
    allowed = 1e-6 * np.abs(exact) + 4 * np.abs(plain - exact)
    assert (np.abs(got - exact) <= np.maximum(allowed, 1e-6)).all(), np.c_[got, plain, exact]


@pytest.mark.parametrize("name", OPS)
def test_infinities_nan_and_constant_rows(name, backend):
    rng, op = np.random.default_rng(2), OPS[name]
    args = arguments(op, hard := hard_rows(rng), rng)
    with np.errstate(all="ignore"):
        expected, exact = op(*args, backend="numpy"), op(*widened(args), backend="numpy")
    got = op(*args, backend=backend)
    # Where the formula overflows on finite numbers, moments may overflow otherwise, or not at all.
    overflowed = ~np.isfinite(expected) & np.isfinite(hard).all(-1, keepdims=True)
    np.testing.assert_allclose(got[~overflowed], expected[~overflowed], rtol=1e-4)
    survived = overflowed & np.isfinite(got)
    np.testing.assert_allclose(got[survived], exact[survived], rtol=1e-4)


def test_a_constant_row_has_no_variance(backend):
    assert OPS["variance"](np.full((1, LENGTH), 2**30, "f"), backend=backend) == 0


def test_a_fully_masked_row_sums_to_zero(backend):
    x = np.full((2, LENGTH), np.nan, "f")
    assert OPS["masked sum"](x, np.zeros(x.shape, bool), backend=backend).tolist() == [[0], [0]]


def test_a_nan_outside_a_mask_still_reaches_a_product(backend):
    op = opgen.loads("""
    inputs: [x, v]
    outputs: [y]
    forward: y = sum(where(x > 0, x - mean(x, -1), 0) * v, -1)
    """)
    x, v = np.tile(np.float32([1, -1]), (2, LENGTH)), np.ones((2, 2 * LENGTH), "f")
    v[1, 1] = np.nan
    np.testing.assert_array_equal(op(x, v, backend=backend), [[LENGTH], [np.nan]])


def test_a_norm_scaled_by_its_maximum_does_not_overflow(backend):
    x = np.float32([[1e30], [1e-30]]) * np.ones(LENGTH, "f")
    np.testing.assert_allclose(OPS["scaled norm"](x, backend=backend), x[:, :1], rtol=1e-6)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("weighted", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_cross_entropy_and_its_gradient(smoothing, weighted, backend):
    rng = np.random.default_rng(3)
    x = np.concatenate([ordinary_rows(rng), hard_rows(rng)[[0, 2, 3, 4, 5, 7, 8]]])
    target = np.full(len(x), 30_000)
    target[1], target[7] = -100, 5
    weight = rng.random(LENGTH, np.float32) if weighted else None
    options = {"reduction": "none", "label_smoothing": smoothing}
    for f, rest in (ops.cross_entropy, ()), (ops.cross_entropy_grad, (np.ones(len(x), "f"),)):
        with np.errstate(all="ignore"):
            exact = f(x.astype("d"), target, weight, *rest, **options, backend="numpy")
        got = f(x, target, weight, *rest, **options, backend=backend)
        np.testing.assert_allclose(got, exact, rtol=1e-5, atol=2e-7)


def test_layer_norm_where_the_spread_is_below_the_mean_s_rounding(backend):
    rng = np.random.default_rng(4)
    noise, dy = rng.standard_normal((2, 4, LENGTH), np.float32)
    x = np.float32([[0], [1e4], [1e7], [-3e9]]) + np.float32([[1], [1e-2], [1], [0]]) * noise
    w = rng.standard_normal(LENGTH, np.float32)
    for f, args in (ops.layer_norm, (x, w, w)), (ops.layer_norm_grad, (x, w, w, dy)):
        found = f(*args, backend=backend), f(*widened(args), backend="numpy")
        for got, exact in zip(*(each if isinstance(each, tuple) else (each,) for each in found)):
            scale = np.abs(exact).max(-1, keepdims=True)
            np.testing.assert_allclose(got / scale, exact / scale, rtol=0, atol=1e-6)


HALF = np.arange(LENGTH) < LENGTH // 2
NOISE = np.random.default_rng(5).standard_normal((2, 1, LENGTH))
TRAPS = {  # each is right in float32 as it is written
    "masked logits": (OPS["entropy of logits"], np.where(HALF, NOISE[0], LOWEST)),
    "masked twice": (
        formula("[x, v]", "y = sum(softmax(v, axis) * (x - logsumexp(x, axis)), axis)"),
        *np.where(HALF, NOISE, LOWEST),
    ),
    "tiny shares": (OPS["shares"], 1e-30 * NOISE[0], 1e-16 * NOISE[1]),
    "huge shares": (OPS["shares"], 1e30 * NOISE[0], 1e9 * NOISE[1]),
    "huge terms": (OPS["variance by terms"], 1e18 * NOISE[0]),
    "huge values": (
        formula("[x, v]", "y = sum(v / sum(abs(x), axis), axis)"),
        NOISE[0],
        1e37 * abs(NOISE[1]),
    ),
    "at one end": (OPS["between"], np.where(HALF, -1e9, NOISE[0])),
    "lifted": (
        formula("[x, v]", "y = sum(exp(x - max(x, axis) + 60) * v, axis)"),
        -110.0 * (NOISE[0] > 0),
        NOISE[0] > 0,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TRAPS)
def test_no_merge_leaves_the_range_or_cancels(name, backend):
    op, *args = TRAPS[name]
    args = [each.astype("f") for each in args]
    exact = op(*widened(args), backend="numpy")
    np.testing.assert_allclose(op(*args, backend=backend), exact, rtol=2e-6)


def test_a_likelihood_of_0_stays_infinite(backend):
    op = formula(MASKED, "y = sum(where(mask, x - logsumexp(x, axis), 0), axis)")
    x = np.where(np.arange(LENGTH) % 3, NOISE[0], -np.inf).astype("f")
    assert op(x, NOISE[1] > 0, backend=backend) == -np.inf


def test_a_difference_of_like_terms_is_not_summed_apart():
    op = formula("[x, v]", "y = mean((x - mean(x, axis) - (v - mean(v, axis))) * x, axis)")
    x = np.ones((4, LENGTH), "f")
    assert traffic(op, x, x) > 1.9


def test_a_sum_over_all_rows_is_merged_too(backend):
    op = formula("[x, v]", "y = -sum(abs(v) * log_softmax(x, axis))")
    args = arguments(op, ordinary_rows(rng := np.random.default_rng(6)), rng)
    assert traffic(op, *args) < 1.05
    exact = op(*widened(args), backend="numpy")
    np.testing.assert_allclose(op(*args, backend=backend), exact, rtol=1e-6)
