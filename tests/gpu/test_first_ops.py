"""Whether anything works: a few ops and their gradients, on host arrays, with no other library."""

import gpu_references as references
import numpy as np
import pytest
from gpu_references import assert_close, normal, wide

from opgen import ops

pytestmark = pytest.mark.gpu

X, DY = normal((4, 6, 5, 7, 9)), normal((4, 6, 5, 7, 9), seed=1)


def test_sigmoid():
    expected, gradients = references.sigmoid(*wide(X))
    y = ops.sigmoid(X, backend="cuda")
    assert_close(y, expected)
    assert_close(ops.sigmoid_grad(y, DY, backend="cuda"), *gradients(DY))


def test_elu():
    expected, gradients = references.elu(*wide(X), 0.5)
    assert_close(ops.elu(X, 0.5, backend="cuda"), expected)
    assert_close(ops.elu_grad(X, DY, 0.5, backend="cuda"), *gradients(DY))


@pytest.mark.parametrize("name", ["dropout", "dropout3d"])
def test_dropout(name):
    op = getattr(ops, name)
    y, mask = op(X, 0.25, seed=7, backend="cuda")
    np.testing.assert_array_equal(mask, op(X, 0.25, seed=7, backend="numpy")[1], strict=True)
    assert_close(y, mask * (1 / 0.75) * X)
    assert_close(op.grad(mask, DY, 0.25, backend="cuda"), mask * (1 / 0.75) * DY)


def test_a_reduction_in_bfloat16():
    x, dy = normal((37, 1000), "bfloat16"), normal((37, 1000), "bfloat16", 1)
    expected, gradients = references.softmax(*wide(x))
    assert_close(ops.softmax(x, backend="cuda"), expected, "bfloat16")
    assert_close(ops.softmax_grad(x, dy, backend="cuda"), *gradients(*wide(dy)), "bfloat16")
