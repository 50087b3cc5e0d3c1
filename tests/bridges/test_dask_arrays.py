"""Ops on Dask arrays, against the `numpy` back end on the whole arrays."""

import ml_dtypes
import numpy as np
import pytest

import opgen
from opgen import ops
from opgen.plan import chunking

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
pytestmark = pytest.mark.peers

X, DY = np.random.default_rng(0).normal(size=(2, 7, 10))
ROW, COLUMN, TARGET = X[0] + 2, DY[:, :1].copy(), np.array([3, 0, 9, -100, 5, 5, 1])
CUBE = np.random.default_rng(1).normal(size=(4, 5, 6))


@pytest.fixture(autouse=True)
def one_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.fixture(params=["rechunked", "combined"])
def strategy(request, monkeypatch):
    """Rows too long for a block are combined across chunks."""
    if request.param == "combined":
        monkeypatch.setattr(chunking, "SMALL_BLOCK", 1)
    return request.param


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def chunked(arguments):
    """No two of them are cut alike."""
    return [
        da.from_array(value, 2 + at % 2) if isinstance(value, np.ndarray) else value
        for at, value in enumerate(arguments)
    ]


def assert_same(found, expected):
    for lazy, computed, wanted in zip(
        as_tuple(found), dask.compute(*as_tuple(found)), as_tuple(expected), strict=True
    ):
        if wanted is None:
            assert lazy is None
            continue
        assert isinstance(lazy, da.Array)
        assert (lazy.shape, lazy.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(computed, wanted, rtol=1e-11, atol=1e-13, strict=True)


def formula(text, inputs="x"):
    return opgen.loads(f"{{name: f, inputs: [{inputs}], outputs: [y], forward: '{text}'}}")


CASES = {
    "gelu": (ops.gelu, [X], {}),
    "broadcast": (ops.bias_gelu, [COLUMN, ROW], {}),
    "broadcast gradients": (ops.bias_gelu_grad, [COLUMN, ROW, DY], {}),
    "number": (ops.mse_loss, [X, 0.5], {}),
    "softmax": (ops.softmax, [X], {"axis": 0}),
    "absent gradient": (ops.layer_norm_grad, [X, ROW, None, DY], {}),
    "no cotangent": (ops.gelu_grad, [X, None], {}),
    "along": (ops.prelu_grad, [CUBE, CUBE[0, :, 0], CUBE], {}),
    "cross_entropy": (ops.cross_entropy, [X, TARGET, ROW], {"label_smoothing": 0.1}),
    "cross_entropy_grad": (ops.cross_entropy_grad, [X, TARGET, None, np.array(2.0)], {}),
    "split": (ops.glu_grad, [X, DY[:, :5]], {}),
    "rope": (ops.rope, [X, DY[:, :5], DY[:, 5:]], {"interleaved": True}),
    "redraw": (ops.dropout_add_layer_norm_grad, [X, DY, ROW, ROW, DY], {"seed": 5}),
    "channel mask": (ops.dropout1d, [CUBE], {"seed": 5}),
    "position": (
        formula("y = index(x, 0) * size(x, 1) + index(x, 1) + normal()"),
        [X],
        {"seed": 1},
    ),
    "extremes": (formula("y = max(x, 0) - min(x) + sum(x > 0, 0)"), [X], {}),
    "outer product": (formula("y = expand_dims(x, 1) * x"), [ROW], {}),
    "scalar": (ops.gelu, [np.array(0.5)], {}),
    "empty": (ops.bias_gelu_grad, [X[:0], ROW, X[:0]], {}),
    "integers": (ops.relu, [TARGET], {}),
}


@pytest.mark.parametrize("name", CASES)
def test_equals_the_whole_call(name, strategy):
    op, arguments, keywords = CASES[name]
    expected = op(*arguments, **keywords, backend="numpy")
    assert_same(op(*chunked(arguments), **keywords, backend="numpy"), expected)


@pytest.mark.parametrize("name", ["broadcast gradients", "cross_entropy_grad", "position"])
def test_compiled_kernels(name, strategy):
    op, arguments, keywords = CASES[name]
    assert_same(op(*chunked(arguments), **keywords), op(*arguments, **keywords, backend="numpy"))


@pytest.mark.parametrize(
    "chunks", [-1, (1, 5, 1), (3, 2, 5), ((1, 0, 3), (4, 1), (3, 3)), (4, 5, 1)], ids=str
)
def test_masks_do_not_depend_on_chunks(chunks, backend):
    x = CUBE.astype(np.float32)
    y, mask = dask.compute(*ops.dropout(da.from_array(x, chunks), seed=9, backend=backend))
    expected = ops.dropout(x, seed=9, backend="numpy")
    np.testing.assert_array_equal(mask, expected[1], strict=True)
    np.testing.assert_array_equal(y, expected[0], strict=True)


def test_a_seed_is_drawn_once_for_each_call():
    x = da.from_array(X, 3)
    opgen.manual_seed(3)
    first, second = ops.dropout(x)[1], ops.dropout(x)[1]
    opgen.manual_seed(3)
    expected = ops.dropout(X)[1], ops.dropout(X)[1]
    for _ in range(2):
        np.testing.assert_array_equal(dask.compute(first, second), expected)
    with pytest.raises(TypeError, match="same `seed=`"):
        ops.dropout_add_layer_norm_grad(x, x, None, None, x)


def test_calls_are_lazy_and_named_by_what_they_compute():
    def explode(block):
        raise AssertionError("computed too early")

    x = da.from_array(X, 3).map_blocks(explode, meta=X[:0, :0])
    calls = [lambda: ops.elu(x), lambda: ops.elu(x, 0.5), lambda: ops.celu(x)]
    names = [[call().name for call in calls] for _ in range(2)]
    assert names[0] == names[1] and len(set(names[0])) == 3
    assert ops.elu(x).chunks == x.chunks
    with pytest.raises(AssertionError, match="too early"):
        ops.elu(x).compute()


def test_the_order_of_parameters_tells_calls_apart():
    a, b = da.from_array(X, 3), da.from_array(DY, 3)
    first, second = formula("y = p - q", "p, q")(a, b), formula("y = p - q", "q, p")(a, b)
    assert_same((first, second), (X - DY, DY - X))


def test_numpy_arrays_beside_dask_arrays():
    assert_same(ops.bias_gelu(X, da.from_array(ROW, 3)), ops.bias_gelu(X, ROW, backend="numpy"))


def test_rechunking_keeps_blocks_as_small_as_they_were():
    x = da.zeros((1 << 16, 1 << 12), chunks=(1 << 14, 1 << 8))
    assert ops.softmax(x).chunksize == (1 << 10, 1 << 12)


def test_long_reductions_are_not_gathered():
    logits, weight = da.zeros((1 << 26, 8), chunks=(1 << 20, 8)), np.ones(8)
    target = da.zeros(1 << 26, dtype=int, chunks=1 << 20)
    assert ops.cross_entropy_grad(logits, target, None, 1.0).chunks == logits.chunks
    assert ops.rms_norm_grad(logits, weight, logits)[0].chunks == logits.chunks
    assert ops.softmax(logits, axis=0).chunks == logits.chunks


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_types_are_combined_in_float32(dtype):
    # Each chunk's sum is 2049 or -2048, and neither half type can hold the first.
    dy = da.from_array(np.array([2048, 1, -2048, 0] * 3, dtype), 2)
    _, db = formula("y = x + b", "x, b").grad(dy, np.zeros((), dtype), dy)
    assert db.dtype == db.compute().dtype == dtype and db.compute() == 3


def test_nan_survives_combining():
    assert np.isnan(formula("y = max(x)")(da.from_array(np.array([1, 2, np.nan, 3]), 1)).compute())


def test_transformed_functions(strategy):
    def loss(x, w):
        return ops.mse_loss(ops.dropout(ops.rms_norm(ops.dropout(x)[0], w))[0], 1.0)

    for function in (opgen.fuse(loss, backend="numpy"), opgen.grad(loss, (0, 1), backend="numpy")):
        opgen.manual_seed(1)
        found = function(*chunked([X, ROW]))
        opgen.manual_seed(1)
        assert_same(found, function(X, ROW))
    mapped = opgen.vmap(lambda x: ops.dropout(ops.softmax(x), seed=2)[0], 1, backend="numpy")
    assert_same(mapped(da.from_array(X, 2)), mapped(X))


def test_bad_arguments_fail_before_computing():
    x = da.from_array(X, 3)
    with pytest.raises(ValueError, match="do not broadcast"):
        ops.bias_gelu(x, x[0, :3])
    with pytest.raises(ValueError, match="0 <= p <= 1"):
        ops.dropout(x, 2.0)
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        ops.relu(x[x[:, 0] > 0])
    with pytest.raises(TypeError, match="real numbers"):
        ops.relu(x.astype(complex))
    with pytest.raises(TypeError, match="MaskedArray"):
        ops.relu(da.ma.masked_less(x, 0))
    with pytest.raises(TypeError, match="no `out=`"):
        ops.relu(x, out=np.empty_like(X))
    with pytest.raises(TypeError, match="make it an input"):
        ops.elu(x, x.mean())
    with pytest.raises(ValueError, match="`backend` must be"):
        ops.relu(x, backend="gpu")


def test_a_block_that_belies_its_metadata_is_an_error():
    x = da.from_array(X, 5).map_blocks(lambda block: block[:1], meta=X[:0, :0])
    with pytest.raises(ValueError, match="declares a chunk"):
        ops.dropout(x)[0].compute()
