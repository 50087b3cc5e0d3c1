"""Saturated logits and masked classes, where 0 meets inf and the limit is finite.

The references are the textbook formulas in mpmath, where a large number stands for inf.
"""

import functools
import itertools

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opgen
from opgen import ops

inf, nan = np.inf, np.nan
# Their sigmoids are subnormal at 90 to 103 in float32, and at 710 to 744 in float64.
LOGITS = [sign * x for sign in (1, -1) for x in (0.5, 30, 90, 100, 103, 200, 720, 744, 3e38, inf)]
NONE = {"reduction": "none"}


def softplus(x):
    return max(x, 0) + mp.log1p(mp.exp(-abs(x)))


def entropy(x, t, weight=1, pos_weight=1):
    return weight * (pos_weight * t * softplus(-x) + (1 - t) * softplus(x))


def focal(x, t, alpha, gamma):
    miss = t * mp.sigmoid(-x) + (1 - t) * mp.sigmoid(x)
    return (alpha * t + (1 - alpha) * (1 - t)) * entropy(x, t) * miss**gamma


def exact(formula, points, order, **attrs):
    """Its derivative of that order in the first argument."""
    found = []
    with mp.workdps(100):
        for point in points.tolist():
            x, *rest = (mp.mpf(np.clip(each, -1e60, 1e60)) for each in point)
            h = mp.mpf(2) ** -30
            low, middle, high = (formula(x + step, *rest, **attrs) for step in (-h, 0, h))
            found.append([middle, (high - low) / (2 * h), (high - 2 * middle + low) / h**2][order])
    found = np.array(found, float)
    return np.where(abs(found) > 1e50, found * inf, found)


def check(op, formula, grids, dtype, backend, keys=NONE, **attrs):
    points = np.array(list(itertools.product(*grids)), dtype)
    arrays, keys = points.T.copy(), keys | attrs | {"backend": backend}
    found = op(*arrays, **keys), op.grad(*arrays, 1.0, **keys)[0]
    for order, actual in enumerate(found):
        with np.errstate(all="ignore"):
            expected = exact(formula, points, order, **attrs).astype(dtype)
        assert not np.isnan(actual).any()
        assert_allclose(actual, expected, 100 * np.finfo(dtype).eps, np.finfo(dtype).tiny)


def test_focal_loss(backend):
    for gamma in (0.125, 2):
        check(
            ops.sigmoid_focal_loss, focal, (LOGITS, [0, 1]), "f4", backend, alpha=0.25, gamma=gamma
        )


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    ("alpha", "gamma"), [(1, 0), (0.5, 2**-7), (0, 0.5), (0.5, 1), (0, 1.5), (1, 3)]
)
def test_focal_loss_at_other_powers(alpha, gamma, dtype):
    grids = LOGITS, [0, 0.25, 1]
    check(ops.sigmoid_focal_loss, focal, grids, dtype, "numpy", alpha=alpha, gamma=gamma)


def test_focal_loss_has_a_second_derivative_and_one_for_its_targets():
    x = np.float32([2, 90, 100, 103, 200])
    keys = {"alpha": 0.25, "gamma": 0.125, "backend": "numpy"}
    assert np.isfinite(ops.sigmoid_focal_loss_grad(x, np.ones_like(x), 1.0, **keys)[1]).all()
    slope = opgen.grad(lambda x: ops.sigmoid_focal_loss(x, 1.0, **keys).sum())
    with np.errstate(invalid="ignore"):
        expected = exact(focal, np.stack([x, x * 0 + 1], 1), 2, alpha=0.25, gamma=0.125)
    assert_allclose(opgen.grad(lambda x: slope(x).sum())(x), expected, 1e-5, 1e-38)


def test_a_constant_power_of_0_has_a_tangent():
    x = np.float32([-2, 200])
    loss = functools.partial(ops.sigmoid_focal_loss, targets=0.0, alpha=-1, gamma=0.0)
    assert_allclose(opgen.jvp(loss, (x,), (x,), backend="numpy")[1], x / (1 + np.exp(-x)), 1e-6)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_is_straight_where_a_cube_overflows(approximate):
    slope = opgen.grad(lambda x: ops.gelu(x, approximate, backend="numpy").sum())
    assert not opgen.grad(lambda x: slope(x).sum())(np.float32([-inf, -1e20, 1e20, inf])).any()


def test_binary_cross_entropy(backend):
    grids = LOGITS, [0, 0.25, 1], [0, 0.5], [0, 2]
    check(ops.binary_cross_entropy_with_logits, entropy, grids, "f4", backend)


def test_prelu_and_leaky_relu_of_slope_0(backend):
    x, keys = np.float32([[-inf, -inf, nan, inf]]), {"backend": backend}
    assert_array_equal(ops.prelu(x, np.float32([0, 1, 0, 0]), **keys), [[0, -inf, nan, inf]])
    assert_array_equal(ops.leaky_relu(x, 0.0, **keys), [[0, 0, nan, inf]])


@pytest.mark.parametrize("log_target", [False, True])
def test_kl_div_of_masked_classes(backend, log_target):
    x, p = np.float32([-inf, -1, -inf, nan, -2]), np.float32([0, 0, 0.5, 0, 0.5])
    with np.errstate(divide="ignore"):
        target = np.log(p) if log_target else p
    keys = NONE | {"log_target": log_target, "backend": backend}
    assert_allclose(ops.kl_div(x, target, **keys), [0, 0, inf, nan, 1 - np.log(2) / 2], 1e-6)
    dx, dtarget = ops.kl_div_grad(x, target, 1.0, **keys)
    assert_allclose(dx, -p, 1e-6)
    assert np.isfinite(dtarget[:2]).all()


@pytest.mark.parametrize("classes", [6, pytest.param(70000, marks=pytest.mark.exhaustive)])
def test_cross_entropy_of_masked_classes_of_weight_0(backend, classes):
    rng, kept = np.random.default_rng(0), np.arange(classes) >= classes // 2
    logits = np.where(kept, rng.standard_normal((2, classes)), -inf).astype("f4")
    weight = (kept * rng.uniform(1, 2, classes)).astype("f4")
    # The reference has only the classes that are kept. The first row's target is not among them.
    x, w = logits[:, kept].astype(float), weight[kept].astype(float)
    log_p = x - np.log(np.exp(x).sum(1, keepdims=True))
    shares = np.tile(0.25 * w / classes, (2, 1))
    shares[1, -1] += 0.75 * w[-1]
    gradient = np.zeros(logits.shape)
    gradient[:, kept] = np.exp(log_p) * shares.sum(1, keepdims=True) - shares
    arguments = logits, np.array([0, classes - 1]), weight
    keys = NONE | {"label_smoothing": 0.25, "backend": backend}
    assert_allclose(ops.cross_entropy(*arguments, **keys), -(shares * log_p).sum(1), 1e-5)
    assert_allclose(ops.cross_entropy_grad(*arguments, 1.0, **keys), gradient, 1e-4, 1e-9)


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
def test_the_norm_of_zeros(name):
    x, op = np.zeros(4, "f4"), getattr(ops, name)
    dy, absent = np.float32([1, -1, 2, -2]), [None] * (1 + (name == "layer_norm"))
    assert not op(x, eps=1e-30, backend="numpy").any()
    assert_allclose(op.grad(x, *absent, dy, eps=1e-30, backend="numpy")[0], dy * 1e15, 1e-6)
