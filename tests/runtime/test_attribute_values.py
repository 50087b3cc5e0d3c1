"""What may stand for an attribute's number."""

import numpy as np
import pytest

import opgen
from opgen import ops

X = np.arange(6.0).reshape(2, 3)
OP = opgen.loads("""
inputs: x
outputs: y
attrs: {n: {type: int}, gain: {type: float}, axis: {type: axis}, on: {type: bool}}
forward: y = sum(x, axis) * gain + n if on else x
""")


def expected(n, gain, axis):
    return (X.sum(axis, keepdims=True) * gain + n).tolist()


@pytest.mark.parametrize("kind", [float, np.float32, np.array, lambda v: np.array(v, np.float16)])
def test_whole_floats_and_0_d_arrays(kind):
    for n, axis in [(3, 0), (3, 0), (4, 0), (4, 1)]:  # no route may keep an earlier value
        assert OP(X, kind(n), kind(0.5), 0, True).tolist() == expected(n, 0.5, 0)
        assert OP(X, n, 0.5, kind(axis), np.array(True)).tolist() == expected(n, 0.5, axis)
    assert ops.softmax(X, (kind(0), 1)).sum() == pytest.approx(1)
    for wrong in (2.5, np.nan, np.inf):
        with pytest.raises(TypeError, match="`n` must be an integer"):
            OP(X, kind(wrong), 0.5, 0, True)


def test_a_traced_float_is_never_taken_for_another_int():
    try:
        found = opgen.fuse(lambda x, n: OP(x, n, 0.5, 0, True), backend="numpy")(X, 3.0)
    except TypeError as problem:
        assert "`n`" in str(problem)
    else:
        assert found.tolist() == expected(3, 0.5, 0)


@pytest.mark.peers
def test_0_d_tensors():
    import torch

    n, gain, on = torch.tensor(3.0), torch.tensor(0.5, dtype=torch.bfloat16), torch.tensor(True)
    for x in (X, torch.from_numpy(X)):
        for _ in range(2):
            y = OP(x, n.add_(1), gain, torch.tensor(1), on)
            assert type(y) is type(x) and y.tolist() == expected(int(n), 0.5, 1)
    with pytest.raises(TypeError, match="`alpha` is an attribute, which has no gradient"):
        ops.elu(x, torch.ones((), requires_grad=True))
    for call in (ops.elu, torch.vmap(ops.elu)):
        with pytest.raises(TypeError, match="`alpha` must be a number"):
            call(x, torch.ones(2))
