"""Arguments in the order of `torch.nn.functional` keep their result, and give a warning."""

import warnings

import numpy as np
import pytest

import opgen
from opgen import ops

X = np.random.default_rng(0).standard_normal((2, 8)).astype(np.float32)
NORMAL = X / np.sqrt(np.mean(np.float64(X) ** 2, -1, keepdims=True) + 1e-6)


def warned(call, pattern="is taken as `weight`, and not as a shape"):
    with pytest.warns(UserWarning, match=pattern) as caught:
        result = call()
    assert [(each.filename, each.lineno) for each in caught] == [
        (__file__, call.__code__.co_firstlineno)
    ]
    return result


@pytest.mark.parametrize("shape", [(8,), [8], 8, np.int64(8), (np.int32(8),)], ids=repr)
def test_a_shape_warns_on_every_call(shape):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for weight in (3, 3, 8.0, (8.0,), np.array([8]), [3]):  # some of these leave routes
            ops.rms_norm(X, weight)
    for _ in range(3):
        np.testing.assert_allclose(warned(lambda: ops.rms_norm(X, shape)), 8 * NORMAL, 1e-5)


def test_other_ops_and_several_axes():
    keys = {"backend": "numpy"}
    own = opgen.loads(
        "{inputs: {x: {}, weight: {default: null, along: -1}}, outputs: y, forward: y = x}"
    )
    warned(lambda: own(X, (8,), **keys))
    warned(lambda: ops.layer_norm(X.tolist(), (8,), np.ones(8), **keys))
    warned(lambda: ops.layer_norm(X.T, (8, 2), **keys))
    warned(lambda: ops.add_rms_norm(X, X, X.shape[-1:], **keys))
    with pytest.warns(UserWarning, match="not as a shape"), pytest.raises(ValueError):
        ops.layer_norm(X, (2, 8))


def test_a_flag_in_the_place_of_a_weight():
    loss = ops.binary_cross_entropy_with_logits
    found = warned(lambda: loss(X, 1.0, None, False, backend="numpy"), "`pos_weight`.*a flag")
    assert found == 0


@pytest.mark.filterwarnings("error")
def test_real_weights_do_not_warn():
    keys = {"backend": "numpy"}
    ops.layer_norm(X, list(range(8)), [8], **keys)
    ops.layer_norm(X[:, :1], 1, **keys)
    ops.layer_norm(X, [[1] * 8] * 2, axis=(0, 1), **keys)
    ops.prelu(X, 8, **keys)
    ops.cross_entropy(X[:1, :2], [0], [1, 2], **keys)


@pytest.mark.peers
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_tensors_and_dask_arrays_warn_once():
    import dask.array
    import torch

    x, operator = torch.from_numpy(X).requires_grad_(), opgen.to_torch(ops.rms_norm)
    for function in (
        ops.rms_norm,
        ops.rms_norm,
        operator,
        lambda *a: torch.vmap(ops.rms_norm, (0, None))(*a),
    ):
        with pytest.warns(UserWarning, match="not as a shape") as caught:
            y = function(x, x.shape[-1:])
            y.sum().backward()
        assert [each.filename for each in caught] == [__file__]
        np.testing.assert_allclose(y.detach(), 8 * NORMAL, 1e-5)
    warned(lambda: ops.rms_norm(dask.array.from_array(X), (8,)))
    compiled = torch.compile(
        lambda x: operator(x, x.shape[-1:]), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    with pytest.warns(UserWarning, match="not as a shape"):
        np.testing.assert_allclose(compiled(x).detach(), 8 * NORMAL, 1e-5)
