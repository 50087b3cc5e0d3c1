"""Lookups, scatters, slices, regrouping, scans and ranks on Dask arrays."""

import numpy as np
import pytest

import opgen
from opgen import ops
from opgen.plan import chunking
from tests.language.indexing_cases import CASES, HIGHEST, LOWEST, case, gather, scatter

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
Callback = pytest.importorskip("dask.callbacks").Callback
pytestmark = pytest.mark.peers

MORE = {
    "rows put": case(
        "scatter(b, (arange(size(v, 0)) * 2)[:, None], v, 0, unique=True)", b=(11, 6), v=(7, 6)
    ),
    "positions beside their axis": case("gather(x, i, 0) * x", x=(6, 6), i=((6, 6), 0, 6)),
    "a square of positions": case("scatter(b, i[:, None], i * b[0], 0)", b=(5, 7), i=((7,), 0, 5)),
    "a lookup of a mask": case("where((x > 0)[i], 1.0, 2.0) * x[i]", x=(9, 4), i=((8,), 0, 9)),
    "a mask that is set": case(
        "x * scatter(x > 0, i, True, 0, unique=True)", x=(9,), i=((4,), -1, 10)
    ),
    "counts": case("x * scatter(j, i, 2, 0, add=True)", x=(9,), j=((9,), 0, 5), i=((20,), 0, 9)),
    "a lookup in a scatter": case(
        "scatter(b, i[:, None], v, 0)[i] * v", b=(7, 4), i=((9,), 0, 7), v=(9, 4)
    ),
    "the largest of ties": case("argmax(i, 0) + argmin(i) * 1.0", i=((9, 8), 0, 3)),
    "a range down rows": case("x * arange(size(x, 0))[:, None]", x=(7, 4)),
}


@pytest.fixture(autouse=True)
def one_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


def chunked(arrays, seed):
    """Each axis in two or three chunks, often with one of length 1."""
    rng = np.random.default_rng(seed)

    def cut(size):
        edges = {0, size, *rng.choice([1, size // 2, size - 1], 1 + (size > 12))} if size else {0}
        return tuple(np.diff(sorted(edges)).tolist()) or (0,)

    return [da.from_array(each, tuple(map(cut, each.shape))) for each in arrays]


def compare(example, seed, backend="numpy"):
    op, arrays = example.op(), example.arguments()
    expected = example.expected(*arrays)
    floats = tuple(at for at, each in enumerate(arrays) if each.dtype.kind == "f")
    dy = np.cos(np.arange(expected.size)).reshape(expected.shape)
    *lazy, lazy_dy = chunked([*arrays, dy], seed)
    found, wanted = [op(*lazy, backend=backend)], [expected]
    if floats:
        slopes = opgen.grad(lambda *given: (op(*given[:-1]) * given[-1]).sum(), floats)
        found += slopes(*lazy, lazy_dy, backend=backend)
        wanted += slopes(*arrays, dy, backend="numpy")
    for computed, whole in zip(dask.compute(*found, optimize_graph=False), wanted, strict=True):
        np.testing.assert_allclose(computed, whole, rtol=1e-11, atol=1e-12, strict=True)


@pytest.fixture
def small_blocks(monkeypatch):
    """No axis is made whole because it would fit in a block."""
    monkeypatch.setattr(chunking, "SMALL_BLOCK", 1)


@pytest.mark.parametrize("name", [*CASES, *MORE])
def test_equals_the_whole_call(name, monkeypatch):
    compare((CASES | MORE)[name], seed=0)
    monkeypatch.setattr(chunking, "SMALL_BLOCK", 1)
    compare((CASES | MORE)[name], seed=1)


def test_kernels_serve_each_chunk_its_own_positions(small_blocks):
    table, values = np.arange(40.0).reshape(10, 4), np.arange(32.0).reshape(8, 4)
    i = np.array([[LOWEST], [9], [-1], [5], [HIGHEST], [4], [10], [5]])
    op = case("scatter(t, i, gather(t, i, 0, fill=7) * v, 0)", t=(), i=((), 0, 1), v=()).op()
    y = op(*(da.from_array(each, (2, 4)) for each in (table, i, values)), backend="cpu")
    assert y.chunks == ((2,) * 5, (4,))
    np.testing.assert_array_equal(y, scatter(table, i, gather(table, i, 0, 7) * values, 0))


def largest_block(*arrays):
    """Of all that is computed on the way to them."""
    sizes = {}
    with Callback(posttask=lambda key, block, *_: sizes.update({key: getattr(block, "size", 0)})):
        results = dask.compute(*arrays, optimize_graph=False)
    return max(size for key, size in sizes.items() if type(key) is tuple), results


def test_an_embedding_and_its_gradient_need_one_chunk_of_ids_at_a_time(small_blocks):
    rng = np.random.default_rng(0)
    ids, table, dy = rng.integers(0, 6, 40), rng.normal(size=(6, 3)), rng.normal(size=(40, 3))
    lazy = da.from_array(ids, 8), table
    y = ops.embedding(*lazy, backend="numpy")
    dtable = ops.embedding_grad(*lazy, da.from_array(dy, (8, 3)), backend="numpy")
    assert y.chunks == ((8,) * 5, (3,))
    largest, found = largest_block(y, dtable)
    assert largest == 8 * 3
    np.testing.assert_array_equal(found[0], table[ids])
    np.testing.assert_allclose(found[1], np.eye(6)[ids].T @ dy, rtol=1e-12)


@pytest.mark.parametrize(
    ("formula", "chunks"),
    [
        ("recur(1, x, 1)", ((2, 2), (6,))),
        ("shift(x, 1, 0)", ((4,), (3, 3))),
        ("x[:, 1:]", ((2, 2), (5,))),
        ("x[:, None]", ((2, 2), (1,), (3, 3))),
        ("unflatten(x, 1, (3, 2))", ((2, 2), (3,), (2,))),
        ("argtopk(x, 2, 0)", ((2,), (3, 3))),
        ("x * arange(size(x, 1))", ((2, 2), (3, 3))),
    ],
)
def test_the_other_axes_keep_their_chunks(formula, chunks):
    assert case(formula, x=()).op()(da.ones((4, 6), chunks=(2, 3))).chunks == chunks


def test_the_first_nan_is_the_largest_across_chunks(small_blocks):
    x = np.array([1, 7, 2, 7, np.nan, 3, np.nan])
    op = case("argmax(x, 0)", x=()).op()
    found = [op(da.from_array(each, 2), backend="numpy").compute() for each in (x, x[:4], x[2:4])]
    np.testing.assert_array_equal(found, [[4], [1], [1]])
