"""One element of each row of something that no kernel can compute at a looked-up position."""

import numpy as np
import pytest

import opgen
from opgen import ops

SOURCES = {
    "draws": lambda x: ops.dropout(x, p=0.3, seed=1)[0],
    "scan": lambda x: np.cumsum(x, -1),
    "merged": lambda x: (2 * x).reshape(len(x), -1),
}


@pytest.mark.parametrize("name", SOURCES)
def test_cross_entropy_stores_no_logits(name):
    x = np.empty((512, 32, 100) if name == "merged" else (512, 3200), "f")
    loss = opgen.fuse(lambda x, target: ops.cross_entropy(SOURCES[name](x), target))
    assert "traffic: 1.00 x" in opgen.show(loss, x, np.zeros(512, int), target="cuda")


@pytest.mark.parametrize("backend", ["cpu", "cuda-sim"])
def test_each_element_is_found_as_it_is(backend):
    op = opgen.loads(
        "inputs: {x: {}, i: {dtype: int}}\noutputs: [y]\n"
        "forward: y = gather(x * (1 + uniform() // 2), i, -1, fill=0)"
    )
    x = np.tile(np.resize(np.float32([-0.0, np.nan, -np.inf, np.inf, -3]), 37), (9, 1))
    at = np.array([0, 1, 2, 3, 34, 36, 37, -1, 2**32 + 4])[:, None]
    found = op(x, at, seed=1, backend=backend)[:, 0]
    np.testing.assert_array_equal(found, [0, np.nan, -np.inf, np.inf, -3, np.nan, 0, 0, 0])
    assert np.signbit(found[0])
