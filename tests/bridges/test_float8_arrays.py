"""Other libraries' float8 arrays, as inputs and as results."""

import ml_dtypes
import numpy as np
import pytest

import opgen

pytestmark = pytest.mark.peers
REQUANTIZE = """
inputs: [q, scale]
outputs: {y: {}, r: {dtype: float8_e5m2}}
forward: |
  y = q * scale
  r = y - max(y, -1)
"""
Q = np.arange(120, dtype=np.uint8).reshape(6, 20).view(ml_dtypes.float8_e4m3fn)
Y = Q.astype(np.float32) * 512
R = np.maximum(Y - Y.max(-1, keepdims=True), -57344).astype(ml_dtypes.float8_e5m2)


def test_tensors_eagerly_under_autograd_and_compiled():
    torch = pytest.importorskip("torch")
    op, scale = opgen.loads(REQUANTIZE), torch.full((1,), 512.0)
    q = torch.from_numpy(Q.view(np.uint8)).view(torch.float8_e4m3fn)
    compiled = torch.compile(lambda q, scale: op(q, scale), fullgraph=True, backend="aot_eager")
    for call in (op, op, compiled, lambda *args: op(*args, backend="numpy")):
        y, r = call(q, scale)
        assert (y.dtype, r.dtype) == (torch.float32, torch.float8_e5m2)
        np.testing.assert_array_equal(y, Y)
        np.testing.assert_array_equal(r.view(torch.uint8), R.view(np.uint8))
    for call in (op, compiled):
        given = q.clone().requires_grad_(), scale.clone().requires_grad_()
        dq, dscale = torch.autograd.grad(call(*given)[0].sum(), given)
        assert dq.dtype == q.dtype and (dq.float() == 448).all()
        assert dscale.item() == pytest.approx(Y.sum() / 512)


def test_dask_arrays():
    array = pytest.importorskip("dask.array")
    y, r = opgen.loads(REQUANTIZE)(array.from_array(Q, (4, 7)), 512.0, backend="numpy")
    assert (y.dtype, r.dtype) == (Y.dtype, R.dtype)
    np.testing.assert_array_equal(y.compute(), Y)
    np.testing.assert_array_equal(r.compute().view(np.uint8), R.view(np.uint8))
