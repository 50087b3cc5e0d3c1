"""Ops on two worker processes that have never seen them."""

import os
from unittest import mock

import numpy as np
import pytest

import opgen
from opgen import ops

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")
pytestmark = pytest.mark.peers

MEMORY_LIMIT = 384 << 20  # of each worker
LOOPBACK = "127.0.0.1"

SNAKE = """
name: snake
inputs: [x, a]
outputs: [y]
forward: |
  y = elu(x) + sin(a * x) ** 2
"""


@pytest.fixture(scope="module")
def client():
    with (
        mock.patch.dict(os.environ),  # Dask sets OMP_NUM_THREADS, which later tests would inherit
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=True,
            memory_limit=MEMORY_LIMIT,
            host=LOOPBACK,
            # Without a dashboard the scheduler still serves HTTP, by default on port 8787.
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": f"{LOOPBACK}:0"},
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def test_a_loaded_op_and_its_gradient(client):
    snake = opgen.loads(SNAKE)
    x, a = np.random.default_rng(0).normal(size=(9, 6)), np.linspace(1, 2, 6)
    lazy = da.from_array(x, (4, 4))
    y, (dx, dweight) = dask.compute(snake(lazy, a), snake.grad(lazy, a, 1.0))
    np.testing.assert_allclose(y, np.where(x > 0, x, np.expm1(x)) + np.sin(a * x) ** 2)
    np.testing.assert_allclose(dx, np.where(x > 0, 1, np.exp(x)) + a * np.sin(2 * a * x))
    np.testing.assert_allclose(dweight, (x * np.sin(2 * a * x)).sum(0))
    np.testing.assert_allclose(client.submit(snake, x, a, backend="numpy").result(), y)


def test_a_deep_fused_function(client):
    def deep(x):
        for _ in range(1200):
            x = np.sin(x)
        return x

    x = np.linspace(0, 1, 8)
    found = opgen.fuse(deep, backend="numpy")(da.from_array(x, 4)).compute()
    np.testing.assert_allclose(found, deep(x))


def test_an_array_four_times_the_workers_memory(client):
    columns = 1024
    rows = 4 * 2 * MEMORY_LIMIT // (4 * columns)
    x = da.ones((rows, columns), dtype=np.float32, chunks=(2048, columns)).map_blocks(np.copy)
    assert x.nbytes == 4 * 2 * MEMORY_LIMIT
    workers = client.scheduler_info()["workers"].keys()

    y, mask = ops.dropout(x, seed=7)
    _, dbias = ops.bias_gelu_grad(y, np.full(columns, 50, np.float32), y)  # gelu' is 1 there
    kept, dbias, corner = dask.compute(mask.sum(0), dbias, mask[-1, -8:])

    np.testing.assert_array_equal(dbias, 2 * kept)
    assert abs(kept.sum() / x.size - 0.5) < 5 * (0.25 / x.size) ** 0.5
    coarse = da.ones(x.shape, dtype=np.float32, chunks=(rows - 1, columns - 8))
    np.testing.assert_array_equal(corner, ops.dropout(coarse, seed=7)[1][-1, -8:].compute())
    assert client.scheduler_info()["workers"].keys() == workers  # none was killed for its memory
