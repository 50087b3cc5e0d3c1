"""Lookups, scatters, slices, regrouping, scans and ranks on Dask arrays."""

import numpy as np
import pytest

import opgen
from opgen.plan import chunking
from tests.language.indexing_cases import CASES, case

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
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


@pytest.mark.parametrize("name", [*CASES, *MORE])
@pytest.mark.parametrize("limit", [1, 1 << 20])
@pytest.mark.parametrize("seed", [0, 1])
def test_equals_the_whole_call(name, limit, seed, monkeypatch):
    monkeypatch.setattr(chunking, "SMALL_BLOCK", limit)
    compare((CASES | MORE)[name], seed)
