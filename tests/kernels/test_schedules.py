"""Reductions and broadcast gradients over shapes that reach each form of kernel."""

import numpy as np
import pytest
from layouts import relaid

import opgen
from opgen import ops

AFFINE = opgen.loads("inputs: [x, a, b, c]\noutputs: [y]\nforward: y = x * a + b * x * x + c")
TOTALS = opgen.loads("""
inputs: [x]
outputs: [total, top, count]
attrs: {axis: {type: axes}}
forward: |
  total = sum(x, axis, keepdims=False)
  top = max(x, axis, keepdims=False)
  count = sum(x > 0.5, axis, keepdims=False)
""")
SUM = opgen.loads(
    "inputs: [x]\noutputs: [y]\nattrs: {axis: {type: axes}}\nforward: y = sum(x, axis)"
)

# (shape, axis): short, odd, long and very long rows; columns; several axes; sizes of one.
ROWS = [
    ((5, 1), -1),
    ((37, 33), -1),
    ((9001, 7), -1),
    ((3, 3584), -1),
    ((70, 1030), -1),
    ((5, 20001), -1),
    ((2, 300007), -1),
    ((33, 70), 0),
    ((9000, 19), 0),
    ((40000, 3), 0),
    ((3, 130, 1100), 1),
    ((6, 5, 41), (0, 2)),
    ((300, 2, 290), (0, 2)),
    ((4, 9, 3, 17), (1, 2)),
    ((7, 11), (0, 1)),
]
EACH_FORM = [
    ((37, 33), -1),
    ((3, 3584), -1),
    ((2, 300007), -1),
    ((33, 70), 0),
    ((6, 5, 41), (0, 2)),
]


def layer_norm_reference(x, w, dy, axis):
    axes = tuple(each % x.ndim for each in np.atleast_1d(axis))
    others = tuple(each for each in range(x.ndim) if each not in axes)
    x, dy, laid = x.astype("d"), dy.astype("d"), np.expand_dims(w, others).astype("d")

    def mean(v):
        return v.mean(axes, keepdims=True)

    rstd = (mean((x - mean(x)) ** 2) + 1e-5) ** -0.5
    normal, g = (x - mean(x)) * rstd, dy * laid
    dx = rstd * (g - mean(g) - normal * mean(g * normal))
    return normal * laid + laid, dx, (dy * normal).sum(others), dy.sum(others)


def assert_close(got, expected, tolerance=2e-5):
    assert got.shape == expected.shape
    scale = np.abs(expected).max(initial=1)
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * scale)


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("scattered", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [pytest.param(*row, marks=[pytest.mark.exhaustive] * (row not in EACH_FORM)) for row in ROWS],
    ids=str,
)
def test_a_chain_of_reductions_with_weight_gradients(shape, axis, scattered, backend):
    rng = np.random.default_rng(len(shape) + shape[0])
    x, dy = rng.standard_normal((2, *shape), np.float32)
    w = rng.standard_normal([shape[each] for each in np.atleast_1d(axis)], np.float32)
    if scattered:
        x, dy, w = (relaid(each, rng) for each in (x, dy, w))
    y = ops.layer_norm(x, w, w, axis=axis, backend=backend)
    found = y, *ops.layer_norm_grad(x, w, w, dy, axis=axis, backend=backend)
    for got, expected in zip(found, layer_norm_reference(x, w, dy, axis)):
        assert_close(got, expected)


@pytest.mark.parametrize(("shape", "axis"), ROWS, ids=str)
def test_sums_extremes_and_counts(shape, axis, backend):
    x = np.random.default_rng(0).random(shape, np.float32)
    total, top, count = TOTALS(x, axis, backend=backend)
    assert_close(total, x.sum(axis, np.float64), 1e-6)
    np.testing.assert_array_equal(top, x.max(axis), strict=True)
    np.testing.assert_array_equal(count, (x > 0.5).sum(axis), strict=True)


def sum_to(full, shape):
    padded = (1,) * (full.ndim - len(shape)) + shape
    return full.sum(tuple(at for at, size in enumerate(padded) if size == 1)).reshape(shape)


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(6, 80))]
)
def test_gradients_of_any_mix_of_broadcast_inputs(seed, backend):
    rng = np.random.default_rng(seed)
    shape = [(300, 260), (5, 7, 9), (20, 33, 130), (3, 4, 5, 70), (70000, 2), (2, 70000)][seed % 6]
    shapes = [shape] + [
        tuple(size if rng.random() < 0.5 else 1 for size in shape)[rng.integers(2) :] for _ in "abc"
    ]
    x, a, b, c, dy = (rng.standard_normal(each, np.float32) for each in (*shapes, shape))
    if seed % 2:
        x, dy = relaid(x, rng), relaid(dy, rng)
    wide, g = x.astype("d"), dy.astype("d")
    expected = g * (a + 2 * b * wide), g * wide, g * wide * wide, g
    for got, full, own in zip(AFFINE.grad(x, a, b, c, dy, backend=backend), expected, shapes):
        assert_close(got, sum_to(full, own), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((2**24,), 0), ((2**23, 2), 0), ((2**12, 2**12), 0), ((2**18, 64), 0), ((8, 2**21), 1)],
    ids=str,
)
def test_long_float32_sums_stay_accurate(shape, axis, backend):
    x = np.random.default_rng(0).random(shape, np.float32)
    expected = x.sum(axis, np.float64, keepdims=True)
    np.testing.assert_allclose(SUM(x, axis, backend=backend), expected, rtol=1e-6)


def test_the_bits_do_not_depend_on_the_number_of_threads():
    rng = np.random.default_rng(0)
    x, dy = rng.standard_normal((2, 1500, 700), np.float32)

    def results(threads):
        opgen.set_num_threads(threads)
        found = *ops.layer_norm_grad(x, x[0], x[1], dy), ops.mse_loss(x, dy), ops.softmax(x.ravel())
        return [each.tobytes() for each in (*found, *ops.bias_gelu_grad(x, x[0], dy))]

    from opgen.runtime.native.threads import get_num_threads

    before = get_num_threads()
    try:
        assert results(1) == results(2) == results(7)
    finally:
        opgen.set_num_threads(before)


@pytest.mark.parametrize("row", [(2,), (31,), (129,), (340,), (512,), (513,), (3, 19)], ids=str)
def test_a_short_row_has_the_same_bits_alone_and_among_others(row):
    """The CPU takes short rows through each pass in bands, and the last band is not full."""
    axis = tuple(range(1, 1 + len(row)))
    padded = np.random.default_rng(0).standard_normal((2, 21, *row[:-1], row[-1] + 1), np.float32)
    x, dy = padded[..., :-1]

    def results(x, dy):
        options = {"axis": axis, "backend": "cpu"}
        return ops.softmax(x, **options), ops.softmax_grad(x, dy, **options)

    together = results(x, dy)
    e = np.exp(x.astype("d"))
    assert_close(together[0], e / e.sum(axis, keepdims=True), 1e-6)
    for at in range(len(x)):
        for alone, whole in zip(results(x[at : at + 1], dy[at : at + 1]), together):
            np.testing.assert_array_equal(alone[0], whole[at])


def test_empty_arrays(backend):
    assert ops.softmax(np.ones((3, 0), "f"), backend=backend).shape == (3, 0)
    empty, w = np.ones((0, 4), "f"), np.ones(4, "f")
    dx, dw, db = ops.layer_norm_grad(empty, w, None, empty, backend=backend)
    assert dx.shape == (0, 4) and db is None
    np.testing.assert_array_equal(dw, np.zeros(4, "f"), strict=True)
    assert np.isnan(ops.mse_loss(empty, empty, backend=backend))


def plan_of(function, *args, target):
    from opgen.runtime.op import op_of

    op, direction = op_of(function)
    function = getattr(op, direction)
    signatures, arrays, _ = function.bind(args)
    strides = {node: array.strides for node, array in arrays.items()}
    return function.prepare(signatures)[0].plan(
        target, strides, [None] * len(function.graph.outputs)
    )


X, ROW = np.empty((16384, 1024), "f"), np.empty(1024, "f")
LABELS, ONE = np.empty(16384, np.int64), np.empty((), "f")
LOSS = -100, "mean", 0.1, 1
PLANS = {
    "softmax": (ops.softmax, (X, -1), 1),
    "softmax over columns": (ops.softmax, (X.reshape(64, 256, 1024), 1), 1),
    "layer_norm": (ops.layer_norm, (X, ROW, ROW, 1e-5, -1), 1),
    "layer_norm_grad": (ops.layer_norm_grad, (X, ROW, ROW, X, 1e-5, -1), 2),
    "cross_entropy": (ops.cross_entropy, (X, LABELS, None, *LOSS), 2),
    "cross_entropy_grad": (ops.cross_entropy_grad, (X, LABELS, None, ONE, *LOSS), 2),
    "mse_loss": (ops.mse_loss, (X, X, "mean"), 2),
    "bias_gelu_grad": (ops.bias_gelu_grad, (X, ROW, X), 2),
    "scalar gradient": (ops.bias_gelu_grad, (X, ONE, X), 2),
    "rope": (ops.rope, (X, ROW[:512], ROW[:512], False), 1),
    "glu_grad": (ops.glu_grad, (X, X[:, :512], -1), 1),
    "dropout1d": (ops.dropout1d, (X.reshape(64, 256, 1024), 0.5, True, None), 1),
}


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize(("op", "args", "launches"), PLANS.values(), ids=PLANS)
def test_few_kernels_small_temporaries_and_many_tasks(op, args, launches, target):
    plan = plan_of(op, *args, target=target)
    assert len(plan.launches) == launches
    assert sum(np.prod(each.shape) for each in plan.temporaries) <= X.size // 8
    assert max(each.tasks for each in plan.launches) >= 16


@pytest.mark.parametrize(("target", "reads"), [("cpu", 3), ("cuda", 2)])
def test_one_long_row_is_shared_out(target, reads):
    plan = plan_of(ops.softmax, X.ravel()[: 10**6], -1, target=target)
    assert sum(each.tasks >= 50 for each in plan.launches) == reads


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_a_sum_that_nothing_waits_for_joins_the_pass_that_has_its_terms(target):
    x, weight = np.empty((4096, 1024), "f"), np.empty(1024, "f")
    plan = plan_of(ops.layer_norm_grad, x, weight, weight, x, 1e-5, -1, target=target)
    assert [len(each.totals) for each in plan.launches[0].variant.body.passes] == [1, 1, 3, 0]


@pytest.mark.parametrize(
    ("shape", "axis", "keeps"),
    [((256, 1024), -1, False), ((256, 1024), 0, True), ((4096, 4096), 0, False)],
    ids=["rows", "short columns", "long columns"],
)
def test_cpu_buffers_normalised_values_only_for_columns_that_fit_the_cache(shape, axis, keeps):
    x, weight = np.empty(shape, "f"), np.empty(shape[axis], "f")
    plan = plan_of(ops.layer_norm, x, weight, weight, 1e-5, axis, target="cpu")
    assert any(each.scratch for each in plan.launches) == keeps
