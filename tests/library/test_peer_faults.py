"""Faults that users have met in similar libraries, and the right result for each."""

import multiprocessing

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opgen
from opgen import ops

inf, nan = np.inf, np.nan
FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]

POINTS = [  # op, attributes, x, value, gradient
    ("elu", {}, 100, 100, 1),
    ("elu", {}, -1e-8, -1e-8, 1),
    ("elu", {}, -40, -1, 4.248354e-18),
    ("elu", {"alpha": -2}, [-1, 1], [1.2642411, 1], [-0.7357589, 1]),
    ("selu", {}, -1e-8, -1.7580993e-8, 1.7580993),
    ("softplus", {"beta": 5}, 20, 20, 1),
    ("softplus", {}, 0, np.log(2), 0.5),
    ("log_sigmoid", {}, 0, -np.log(2), 0.5),
    ("gelu", {"approximate": "tanh"}, [-14, 14], [0, 14], [0, 1]),
    ("gelu", {}, -6, -5.919526e-9, -3.5468709e-8),
    *((name, {}, [-inf, inf], [0, inf], [0, 1]) for name in ("mish", "silu", "gelu", "hardswish")),
    ("hardswish", {}, [-3, 3], [0, 3], [0, 1]),
    ("tanh", {}, 10, 1, 8.2446145e-9),
]


@pytest.mark.parametrize(("name", "attrs", "x", "y", "dx"), POINTS, ids=str)
def test_overflow_cancellation_and_kinks(backend, name, attrs, x, y, dx):
    function, x = getattr(ops, name), np.array(x, np.float32, ndmin=1)
    assert_allclose(function(x, **attrs, backend=backend), y, 5e-6)
    assert_allclose(function.grad(x, np.ones_like(x), **attrs, backend=backend), dx, 5e-6)


ACTIVATIONS = str.split("""
    relu relu6 leaky_relu elu selu celu gelu silu mish softplus softsign softshrink hardshrink
    hardtanh hardsigmoid hardswish tanh tanhshrink sigmoid log_sigmoid logit
""")


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_nan_propagates(backend, name):
    assert np.isnan(getattr(ops, name)(np.float32([nan] * 3), backend=backend)).all()


def test_the_sigmoid_function_keeps_both_tails_of_its_gradient(backend):
    function = opgen.loads("{inputs: x, outputs: y, forward: y = sigmoid(x)}")
    assert_allclose(function.grad(np.float32([20, -20]), 1.0, backend=backend), 2.0611536e-9, 1e-6)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("size", [2**16, pytest.param(2**26, marks=pytest.mark.exhaustive)])
def test_dropout_at_p_0_drops_nothing(backend, dtype, size):
    y, mask = ops.dropout(np.ones(size, dtype), 0, seed=1, backend=backend)
    assert mask.all() and (y == 1).all()


def test_a_mask_is_independent_of_neighbours_layout_and_allocation(backend):
    x = np.ones((64, 256), np.float32)
    y, mask = ops.dropout(x.T.copy().T, seed=5, backend=backend)
    assert_array_equal(mask, ops.dropout(x, seed=np.uint64(5), backend=backend)[1])
    assert_array_equal(ops.dropout_grad(mask, x, backend=backend), y)
    for shift in (1, 2, 3, 4, 256):
        assert abs(np.mean(mask.ravel() == np.roll(mask, shift).ravel()) - 0.5) < 0.02


def test_ops_that_store_no_mask_redraw_the_same_one(backend):
    x, keys = np.ones((64, 8), np.float32), {"seed": 9, "backend": backend}
    y = ops.drop_path(x, **keys)
    assert np.unique(y, axis=0).tolist() == [[0] * 8, [2] * 8]
    assert_array_equal(ops.drop_path_grad(x, x, **keys), y)
    y = ops.bias_dropout_add(x, 0.0, 0.0, **keys)
    assert_array_equal(ops.bias_dropout_add_grad(x, 0.0, 0.0, x, **keys)[0], y)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_children_draw_different_masks():
    context = multiprocessing.get_context("fork")
    queue = context.SimpleQueue()

    def draw():
        queue.put(ops.dropout(np.ones(128), backend="numpy")[1].tobytes())

    for _ in range(2):
        child = context.Process(target=draw)
        child.start()
        child.join()
        assert child.exitcode == 0
    draw()
    assert len({queue.get() for _ in range(3)}) == 3


def test_a_cotangent_need_not_be_dense(backend):
    x = np.linspace(-2, 2, 12, dtype=np.float32).reshape(3, 4)
    for dy in (np.broadcast_to(np.float32(2), x.shape), np.hstack([x, x])[:, :4]):
        assert_allclose(ops.elu_grad(x, dy, backend=backend), dy * np.exp(np.minimum(x, 0)), 1e-6)


@pytest.mark.parametrize("shape", [(0,), (3, 0), ()])
def test_empty_and_0d_arrays_keep_their_shape(backend, shape):
    x = np.ones(shape, np.float32)
    results = [ops.elu(x, backend=backend), ops.elu_grad(x, x, backend=backend)]
    assert {each.shape for each in (*results, *ops.dropout(x, backend=backend))} == {shape}


def test_half_precision_sums_do_not_stall(backend):
    total = opgen.loads("{inputs: x, outputs: y, forward: y = sum(x)}")
    assert total(np.ones(20000, np.float16), backend=backend) == 20000
    assert (ops.softmax(np.zeros(512, ml_dtypes.bfloat16), backend=backend) == 1 / 512).all()


def test_rows_that_hold_minus_infinity(backend):
    y = ops.softmax(np.float32([[-inf, -inf], [-inf, 3]]), backend=backend)
    assert_array_equal(y, [[nan, nan], [0, 1]])


def test_norms_of_a_large_mean_and_of_an_awkward_width(backend):
    assert not ops.layer_norm(np.full(256, 1234, np.float32), backend=backend).any()
    y = ops.layer_norm(40000 + np.float32([0, 1, 2, 3]), backend=backend)
    assert_allclose(y, [-1.3416, -0.4472, 0.4472, 1.3416], 1e-4)
    x = np.random.default_rng(0).standard_normal((2, 3584), np.float32)
    expected = x / np.sqrt(np.mean(x.astype(float) ** 2, -1, keepdims=True) + 1e-6)
    assert_allclose(ops.rms_norm(x, backend=backend), expected, 1e-6)


def test_cross_entropy_with_ignored_and_unknown_targets(backend):
    logits, weight = np.zeros((2, 2), np.float32), np.ones(2, np.float32)
    keys = {"label_smoothing": 0.2, "backend": backend}
    for target, loss, gradient in [
        ([0, -100], np.log(2), [[-0.4, 0.4], [0, 0]]),
        ([-100, -100], nan, [[0, 0], [0, 0]]),
    ]:
        assert_allclose(ops.cross_entropy(logits, target, weight, **keys), loss, 1e-6)
        assert_allclose(ops.cross_entropy_grad(logits, target, weight, 1.0, **keys), gradient, 1e-6)
    assert np.isnan(ops.cross_entropy(logits, [0, 2], weight, **keys))
    assert not logits.any()


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("rope", [(1, 2), (1, 3), (1, 3)]),
        ("rope", [(1, 2), (1, 1), (1, 3)]),
        ("add_rms_norm", [(2,), (2, 2), (2,)]),
        ("dropout_add_layer_norm", [(2,), (2, 2), (2,)]),
    ],
)
def test_shapes_that_broadcast_only_by_accident_are_refused(name, shapes):
    with pytest.raises(ValueError, match=f"{name} requires"):
        getattr(ops, name)(*map(np.ones, shapes))


@pytest.mark.parametrize(("rows", "targets"), [(4, 1), (1, 4)])
def test_cross_entropy_takes_one_target_for_each_row(rows, targets):
    with pytest.raises(ValueError, match="one target for each row"):
        ops.cross_entropy(np.zeros((rows, 3)), [0] * targets)


def test_a_clamped_half_logit_has_no_gradient(backend):
    """In float16, 1 - eps rounds to 1."""
    x = np.float16([0, 1])
    np.testing.assert_array_equal(ops.logit_grad(x, np.ones_like(x), 1e-6, backend=backend), 0)
