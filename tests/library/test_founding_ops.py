"""Sigmoid, elu and the dropouts, against what MindSpore's and Paddle's operators promise."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opgen
from opgen import ops, resources
from opgen.codegen.code import Code


def normal(shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def test_sigmoid_and_its_gradient_from_the_output(backend):
    x = normal((2, 3, 3, 4))
    assert_allclose(ops.sigmoid(x, backend=backend), 1 / (1 + np.exp(-x.astype(float))), 1e-5)
    dx = ops.sigmoid_grad(np.float32([-1, 1, 2]), np.float32([-11, 2, 4]), backend=backend)
    assert dx.tolist() == [22, 0, -8]
    assert "takes the output" in ops.sigmoid.__doc__


def test_elu_compiles_nothing_for_a_new_shape_and_alpha(backend, monkeypatch):
    elu, kernels, cache_key = opgen.load(resources.OPDEFS / "elu.yaml"), set(), Code.key

    def spy(*args):
        kernels.add(tuple(key := cache_key(*args)))
        return key

    monkeypatch.setattr(Code, "key", spy)
    cases = [((3, 4, 5), 0.5), ((3, 7, 8, 3), 2), ((3, 7, 8, 3), -0.5), ((3, 4, 5), -2)]
    for shape, alpha in cases:
        x, dy = normal(shape), normal(shape, seed=1)
        y, dx = elu(x, alpha, backend=backend), elu.grad(x, dy, alpha, backend=backend)
        x = x.astype(float)
        assert_allclose(y, np.where(x > 0, x, alpha * (np.exp(x) - 1)), 1e-6)
        assert_allclose(dx, np.where(x > 0, dy, dy * alpha * np.exp(x)), 1e-6)
    assert len(kernels) == (0 if backend == "numpy" else 2)


def test_dropout_keeps_where_the_stream_reaches_p(backend):
    # Random123's answer for a zero counter and key: 0.399, 0.881, 0.736, 0.605.
    x = np.float32([1, 2, 3, 4])
    for p, kept in ((0.5, [0, 1, 1, 1]), (0x9B00DB / 2**24, [0, 1, 1, 1]), (0.75, [0, 1, 0, 0])):
        y, mask = ops.dropout(x, p, seed=0, backend=backend)
        assert (mask.dtype, mask.tolist()) == (bool, kept)
        assert_allclose(y, x * kept / (1 - p), 1e-6)


def test_dropout_at_its_extremes(backend):
    half = normal(4096, np.float16)
    y, mask = ops.dropout(half, keep_prob=1.0, backend=backend)
    assert y.tobytes() == half.tobytes() and mask.all()
    x = np.float32([1, np.inf, np.nan, -np.inf] * 16)
    y, mask = ops.dropout(x, 1, backend=backend)
    assert_array_equal([y, mask, ops.dropout_grad(mask, x, 1, backend=backend)], 0)
    y, mask = ops.dropout(x, seed=1, backend=backend)
    assert_array_equal(y, np.where(mask, 2 * x, 0))
    assert not mask.reshape(-1, 4).all(0).any()


DROPOUTS = {"dropout": 1, "dropout1d": 3, "dropout2d": 4, "dropout3d": 5, "dropout_nd": 2}


@pytest.mark.parametrize("name", DROPOUTS)
@pytest.mark.parametrize("p", [-10, 1.5, np.nan])
def test_the_probability_is_checked(backend, name, p):
    for keyword in ("p", "keep_prob"):
        with pytest.raises(ValueError, match=f"{name} requires 0 <= p <= 1"):
            getattr(ops, name)(np.ones((2,) * DROPOUTS[name]), **{keyword: p}, backend=backend)


@pytest.mark.parametrize("name", ["dropout1d", "dropout2d", "dropout3d"])
def test_channel_dropout_equals_numpys_division_bit_for_bit(backend, name):
    rank, function = DROPOUTS[name], getattr(ops, name)
    x = normal((3, 4, 3, 3, 3)[:rank], np.float16)
    y, mask = function(x, keep_prob=0.7, seed=3, backend=backend)
    assert mask.shape == (3, 4) + (1,) * (rank - 2) and 0 < mask.sum() < 12
    assert y.tobytes() == np.where(mask, x / 0.7, 0).tobytes()
    assert function.grad(mask, x, keep_prob=0.7, backend=backend).tobytes() == y.tobytes()
    y, ones = function(x, training=False, backend="numpy")
    assert (y == x).all() and ones.shape == mask.shape and ones.all()
    for wrong in (x[0], x[None]):
        with pytest.raises(ValueError, match=rf"ndim\(x\) == {rank}.*dropout[123]d.*dropout_nd"):
            function(wrong, backend=backend)


def test_dropout_nd_varies_along_its_axes_only(backend):
    x, dy = normal((4, 32, 16), float), normal((4, 32, 16), float, seed=1)
    y, mask = ops.dropout_nd(x, 0, [1], backend=backend)
    assert_array_equal(y, x)
    assert_array_equal(mask, np.ones((1, 32, 1), np.uint8), strict=True)
    (above, mask), (below, _) = (
        ops.dropout_nd(x + step, 0.3, [1], seed=2, backend=backend) for step in (1e-5, -1e-5)
    )
    assert 0 < mask.sum() < 32
    for given in (mask, mask.astype(bool)):
        dx = ops.dropout_nd_grad(given, dy, 0.3, [1], backend=backend)
        assert_allclose(dx, dy * (above - below) / 2e-5, 1e-8)


@pytest.mark.parametrize("name", ["dropout", "dropout_nd"])
@pytest.mark.parametrize(
    ("mode", "training", "scale"),
    [
        ("upscale_in_train", True, 4),
        ("upscale_in_train", False, 1),
        *((mode, True, 1) for mode in ("downscale_in_infer", "downgrade_in_infer")),
        *((mode, False, 0.25) for mode in ("downscale_in_infer", "downgrade_in_infer")),
    ],
)
def test_the_modes(backend, name, mode, training, scale):
    function, x = getattr(ops, name), normal(64)
    keys = {"p": 0.75, "training": training, "mode": mode, "backend": backend}
    y, mask = function(x, seed=4, **keys)
    assert mask.shape == x.shape and mask.any() and mask.all() != training
    assert_array_equal([y, function.grad(mask.astype(np.uint8), x, **keys)], [x * mask * scale] * 2)
