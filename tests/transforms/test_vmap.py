import numpy as np
import pytest

import opgen
from opgen import ops

rng = np.random.default_rng(2)


def looped(f, args, in_axes, out_axis=0):
    size = next(arg.shape[axis] for arg, axis in zip(args, in_axes) if axis is not None)
    samples = [
        f(*(arg if axis is None else arg.take(at, axis) for arg, axis in zip(args, in_axes)))
        for at in range(size)
    ]
    return np.stack(samples, out_axis)


def test_vmap_of_a_pointwise_op_is_the_plain_call(backend):
    x = rng.standard_normal((2, 3, 4, 5)).astype("f")
    for f in (lambda x, alpha: ops.elu(x, alpha), opgen.fuse(lambda x, alpha: ops.elu(x, alpha))):
        mapped = opgen.vmap(f, in_axes=(0, None), out_axes=0, backend=backend)
        np.testing.assert_array_equal(
            mapped(x, -1.3), ops.elu(x, -1.3, backend=backend), strict=True
        )


CASES = {
    "positive axis": (lambda x: ops.softmax(x, 0), [(3, 4, 5)], [1], 2),
    "all axes": (lambda x, y: ops.mse_loss(x, y), [(3, 4), (3, 5, 4)], [None, 1], 0),
    "along": (ops.prelu, [(2, 3, 4), (5, 3)], [None, 0], -1),
    "along two": (
        lambda x, w: ops.layer_norm(x, w, axis=(0, 2)),
        [(5, 2, 3, 4), (2, 4, 5)],
        [0, -1],
        1,
    ),
    "ranks differ": (ops.bias_gelu, [(2, 3), (3, 5)], [None, 1], 0),
    "split": (lambda x: ops.glu(x, 0), [(4, 3, 5)], [2], 0),
    "concat": (lambda x, c: ops.rope(x, c, c, True), [(3, 4), (5, 3, 2)], [None, 0], 0),
    "constant": (lambda x, y: y * 2, [(5,), (3,)], [0, None], 1),
    "scalars": (lambda x, y: x * y, [(5,), (2, 3)], [0, None], 0),
}


@pytest.mark.parametrize(("f", "shapes", "in_axes", "out_axis"), CASES.values(), ids=CASES)
def test_vmap_and_its_gradients_equal_the_loop(f, shapes, in_axes, out_axis, backend):
    args = [rng.standard_normal(shape) for shape in shapes]
    mapped = opgen.vmap(f, tuple(in_axes), out_axis, backend=backend)

    def eager(*args):
        return opgen.fuse(f, backend="numpy")(*args)

    np.testing.assert_allclose(mapped(*args), looped(eager, args, in_axes, out_axis), atol=1e-13)
    last = len(args) - 1
    gradient = opgen.grad(lambda *a: np.sin(f(*a)), last)
    per_sample = looped(lambda *a: gradient(*a, backend="numpy"), args, in_axes)
    got = opgen.vmap(gradient, tuple(in_axes), backend=backend)(*args)
    np.testing.assert_allclose(got, per_sample, atol=1e-12)
    axis = in_axes[last]
    whole = per_sample.sum(0) if axis is None else np.moveaxis(per_sample, 0, axis)
    got = opgen.grad(lambda *a: np.sin(mapped(*a)), last)(*args)
    np.testing.assert_allclose(got, whole, atol=1e-12)


def test_nested_maps_with_integer_targets(backend):
    logits, target = rng.standard_normal((2, 3, 4, 5)), rng.integers(0, 5, (4, 3))
    mapped = opgen.vmap(opgen.vmap(ops.cross_entropy, (0, 1)), (0, None), backend=backend)
    expected = [[ops.cross_entropy(logits[i, j], target[:, j]) for j in range(3)] for i in range(2)]
    np.testing.assert_allclose(mapped(logits, target), expected, rtol=1e-13)


def test_requirements_see_the_rank_of_a_sample():
    y, mask = opgen.vmap(ops.dropout1d)(np.ones((7, 2, 3, 4)))
    assert (y.shape, mask.shape) == ((7, 2, 3, 4), (7, 2, 3, 1))
    with pytest.raises(ValueError, match=r"ndim\(x\) == 3"):
        opgen.vmap(ops.dropout1d)(np.ones((2, 3, 4)))


def test_draws_cover_the_batch_and_then_the_sample(backend):
    x = np.ones((4, 5, 6))
    _, whole = ops.dropout(x, seed=9)
    draw = opgen.vmap(opgen.vmap(lambda x: ops.dropout(x, seed=9)[1]), backend=backend)
    np.testing.assert_array_equal(draw(x), whole)
    same = opgen.vmap(lambda x: ops.dropout(x, seed=9)[1], randomness="same", backend=backend)(x)
    np.testing.assert_array_equal(same, np.broadcast_to(whole[0], x.shape))


def test_an_unmapped_input_gets_a_mask_for_each_sample():
    shared = np.ones((1, 64))
    ops.dropout(shared)  # a call that the fast path knows must be traced all the same
    for y in (
        opgen.vmap(lambda _, x: ops.dropout(x)[0], (0, None))(np.ones(3), shared),
        opgen.vmap(lambda _: ops.dropout(shared)[0])(np.ones(3)),
    ):
        assert y.shape == (3, 1, 64) and len(np.unique(y, axis=0)) == 3


def test_the_gradient_of_a_mapped_dropout_uses_its_masks():
    def f(x, w):
        return opgen.vmap(
            lambda x: ops.bias_dropout_add(x * 0, w, 0.0, seed=4) + ops.dropout(w, seed=5)[0]
        )(x)

    x, w = np.ones((6, 20)), np.ones(20)
    np.testing.assert_array_equal(opgen.grad(f, 1)(x, w), f(x, w).sum(0))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: opgen.vmap(np.add)(np.ones(2), np.ones(3)), ValueError, "different sizes"),
        (lambda: opgen.vmap(np.sin, 2)(np.ones((2, 3))), ValueError, "axis 2"),
        (lambda: opgen.vmap(np.sin, None)(np.ones(2)), ValueError, "maps no argument"),
        (lambda: opgen.vmap(np.sin, (0, 0))(np.ones(2)), ValueError, "in_axes"),
        (lambda: opgen.vmap(np.sin, 0, None)(np.ones(2)), ValueError, "out_axes"),
        (lambda: opgen.vmap(ops.elu)(np.ones(2), np.ones(2)), TypeError, "make it an input"),
        (lambda: opgen.vmap(np.sin, randomness="error"), ValueError, "randomness"),
    ],
)
def test_bad_maps(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_arrays_given_by_keyword_are_mapped_as_in_jax():
    x, target = rng.standard_normal((2, 3, 3))
    losses = opgen.vmap(ops.mse_loss, backend="numpy")(x, target=target, reduction="sum")
    np.testing.assert_allclose(losses, ((x - target) ** 2).sum(1))
    same = opgen.vmap(ops.softmax, backend="numpy")(x, axis=[0])
    np.testing.assert_allclose(same, np.exp(x) / np.exp(x).sum(1, keepdims=True))


@pytest.mark.parametrize("wrap", [lambda f: f, opgen.fuse], ids=["bare", "fused"])
def test_of_keyword_arrays_only_a_list_of_ints_is_unmapped(wrap):
    mapped = opgen.vmap(lambda x, w: x * w, backend="numpy")
    for w, rows in [([1, 2], False), (np.array([1, 2]), True), ([1.0, 2.0], True), ([1, 2], False)]:
        found = wrap(lambda x, w=w: mapped(x, w=w))(np.ones((2, 2)))
        np.testing.assert_array_equal(found, [[1, 1], [2, 2]] if rows else [[1, 2], [1, 2]])


def test_an_out_axis_beyond_the_result_is_named():
    with pytest.raises(ValueError, match="out_axes has 2, for a result of 2 axes"):
        opgen.vmap(ops.relu, 0, 2)(np.ones((2, 3)))
