"""Lookups, scans, scatters and rankings on device arrays: alone, in lists and in place."""

import numpy as np
import pytest
from gpu_libraries import WRITABLE, among
from gpu_references import assert_close, normal, wide
from numpy.testing import assert_array_equal

from opgen import ops

pytestmark = pytest.mark.gpu


def test_embeddings_and_their_gradients(library):
    table, rng = normal((50, 256)), np.random.default_rng(0)
    ids = [rng.integers(50, size=count, dtype=np.int32) for count in (300, 300, 200)]
    dys = [normal((len(each), 256), seed=1) for each in ids]
    on_device = [*map(library.put, ids)], library.put(table)
    rows = ops.embedding.each(*on_device)
    gradients = ops.embedding_grad.each(*on_device, [*map(library.put, dys)])
    for own, dy, y, gradient in zip(ids, dys, rows, gradients, strict=True):
        expected = np.zeros_like(table)
        np.add.at(expected, own, dy)
        assert_array_equal(library.get(y), table[own])
        assert_array_equal(library.get(gradient), expected)


def test_scans_and_routers(library):
    hosts = [normal((rows, 1024), seed=rows) for rows in (3, 5)]
    xs = [*map(library.put, hosts)]
    sums, (_, experts) = ops.cumsum.each(xs), ops.topk_softmax.each(xs, k=4)
    for x, total, chosen in zip(hosts, sums, experts, strict=True):
        assert_close(library.get(total), np.cumsum(*wide(x), -1))
        assert_array_equal(library.get(chosen), np.argsort(-x)[:, :4])


@among(WRITABLE)
def test_a_cache_is_written_in_place(library):
    host, values, slots = normal((9, 2, 64)), normal((4, 2, 64), seed=1), np.int32([7, -1, 0, 9])
    cache, *others = map(library.put, (host, slots, values))
    assert ops.kv_cache_write(cache, *others, out=cache) is cache
    host[[7, 0]] = values[[0, 2]]
    assert_array_equal(library.get(cache), host)
