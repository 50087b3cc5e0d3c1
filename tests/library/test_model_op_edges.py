"""Masks, padding, bad indices and bad shapes, in the ops that look up, scan, regroup and rank."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opgen import ops

inf, nan = np.inf, np.nan
NUMPY = {"backend": "numpy"}


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def test_logcumsumexp_of_masks_and_of_a_wide_range(backend):
    x = normal(7, 70)
    x[0, :35] = x[1, 3::2] = x[2] = -inf
    x[3] = np.linspace(-3000, 3000, 70)
    x[4] = np.linspace(1e30, -1e30, 70)
    x[5] = np.append(0, np.full(69, -40))  # log(1 + tiny)
    x[6] += 1e4
    dy, exact = normal(70), np.logaddexp.accumulate(x.astype(float), -1)
    assert_allclose(ops.logcumsumexp(x, backend=backend), exact, 1e-5, 1e-6)
    assert_allclose(ops.logcumsumexp(x, backend=backend)[5], exact[5], 1e-5)
    with np.errstate(all="ignore"):
        shares = np.triu(np.exp(x[:, :, None] - exact[:, None, :]))
    slopes = np.where(x == -inf, 0, shares @ dy)
    actual = ops.logcumsumexp_grad(x, np.tile(dy, (7, 1)), backend=backend)
    assert_allclose(actual, slopes, 1e-5, 1e-5, equal_nan=False)


def test_logcumsumexp_carries_infinity_and_nan_onwards(backend):
    x = np.float32([[1, inf, 2, inf, -inf], [1, nan, 2, inf, -inf], [nan, 1, 1, 1, 1]])
    expected = [[1, inf, inf, inf, inf], [1, nan, nan, nan, nan], [nan] * 5]
    assert_array_equal(ops.logcumsumexp(x, backend=backend), expected)


def test_ids_and_positions_outside_the_table_give_nan():
    table, ids = normal(4, 6), np.array([3, -1, 4, 2**62, 3])
    rows = ops.embedding(ids, table, **NUMPY)
    assert_array_equal(rows[::4], table[[3, 3]])
    assert np.isnan(rows[1:4]).all()
    assert_array_equal(ops.embedding_grad(ids, table, 1.0, **NUMPY)[:, 0], [0, 0, 0, 2])
    turned = ops.rope_cached(normal(5, 2, 12), table, table, ids, **NUMPY)
    assert np.isnan(turned[1:4]).all() and np.isfinite(turned[::4]).all()


def test_the_gradient_of_an_embedding_of_one_id_in_a_batch_of_one(backend):
    table, dy = normal(4, 3), normal(1, 1, 3)
    expected = np.zeros_like(table)
    expected[2] = dy[0, 0]
    assert_array_equal(ops.embedding_grad([[2]], table, dy, backend=backend), expected)


def test_an_embedding_of_no_ids():
    table, ids = normal(4, 6), np.zeros((2, 0), int)
    assert ops.embedding(ids, table, **NUMPY).shape == (2, 0, 6)
    assert_array_equal(ops.embedding_grad(ids, table, 1.0, **NUMPY), 0 * table, strict=True)


@pytest.mark.parametrize("renormalize", [True, False])
def test_a_router_with_ties_and_masked_experts(renormalize):
    logits = np.float32([[-inf, 2, -inf, 2, -inf], [500, 500, 500, 500, -500]])
    keys = NUMPY | {"k": 3, "renormalize": renormalize}
    weights, experts = ops.topk_softmax(logits, **keys)
    assert_array_equal(experts, [[1, 3, 0], [0, 1, 2]])
    assert_allclose(weights, [[0.5, 0.5, 0], [1 / (3 if renormalize else 4)] * 3], 1e-6)
    slopes = ops.topk_softmax_grad(logits, weights, experts, np.float32([1, 0, 5]), **keys)
    assert_allclose(slopes[0], [0, 0.25, 0, -0.25, 0], 1e-6)


def test_a_cache_is_written_in_place(backend):
    paged, values = normal(3, 4, 2, 20), normal(5, 2, 20)
    expected, cache = paged.copy(), paged.reshape(12, 2, 20)
    expected[2, 3], expected[0, 0] = values[0], values[3]
    slots = np.array([11, -1, 12, 0, -1])
    assert ops.kv_cache_write(cache, slots, values, out=cache, backend=backend) is cache
    assert_array_equal(paged, expected)


def test_group_norm_of_a_large_offset_and_of_nothing():
    x = normal(2, 4, 50) + np.float32(1e5)
    groups = x.reshape(2, 2, 100).astype(float)
    centred = groups - groups.mean(-1, keepdims=True)
    expected = centred / np.sqrt(groups.var(-1, keepdims=True) + 1e-5)
    assert_allclose(ops.group_norm(x, num_groups=2, **NUMPY), expected.reshape(x.shape), 0, 1e-5)
    for empty in (x[:0], x[..., :0]):
        assert ops.group_norm(empty, num_groups=2, **NUMPY).shape == empty.shape
        _, *sums = ops.group_norm_grad(empty, normal(4), normal(4), empty, num_groups=2, **NUMPY)
        assert_array_equal(sums, np.zeros((2, 4)))


IDS = np.zeros(3, int)
REFUSED = [
    ("embedding", [IDS, normal(4)], {}, "one row for each id"),
    ("embedding", [IDS, normal(4, 2)], {"padding_idx": 4}, "padding_idx"),
    ("causal_conv1d", [normal(2, 3, 9), normal(3, 1, 4)], {}, "channels, width"),
    ("causal_conv1d", [normal(2, 1, 9), normal(3, 4)], {}, "one row for each channel"),
    ("causal_conv1d", [normal(2, 3, 9), normal(3, 4)], {"activation": "relu"}, "silu"),
    ("rope_cached", [normal(3, 2, 8), normal(5, 2), normal(5, 2), IDS], {}, "each pair"),
    ("rope_cached", [normal(3, 2, 8), normal(5, 4), normal(5, 4), IDS], {"head_axis": 2}, "head_"),
    ("group_norm", [normal(2, 6, 3)], {"num_groups": 4}, "equally many"),
    ("group_norm", [normal(2, 6, 3)], {"num_groups": 0}, "num_groups >= 1"),
    ("silu_and_mul", [normal(2, 7)], {}, "7"),
    ("topk_softmax", [normal(2, 3)], {"k": 4}, "at least k experts"),
    ("kv_cache_write", [normal(4, 3, 2, 8), IDS, normal(3, 2, 8)], {}, "axes of slots"),
    ("kv_cache_write", [normal(9, 2, 8), IDS, normal(3, 1, 8)], {}, "fills one slot"),
    ("kv_cache_write", [normal(9, 1, 8), IDS, normal(3, 8, 1)], {}, "that of one slot"),
    ("rope_cached", [normal(1, 3, 8), normal(5, 4), normal(5, 4), IDS], {}, "no axis of heads"),
    ("quantize_int8", [normal(2, 100)], {}, "whole groups"),
]


@pytest.mark.parametrize(("name", "arrays", "attrs", "message"), REFUSED)
def test_shapes_that_do_not_fit_are_refused(name, arrays, attrs, message):
    with pytest.raises(ValueError, match=message):
        getattr(ops, name)(*arrays, **attrs, **NUMPY)
