"""Scans, scatters, shifts and rankings at the sizes where a GPU's threads share them out anew."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from test_cuda_rows import shifted

import opgen

SLOW = pytest.mark.exhaustive, pytest.mark.sweep


def cases(quick, *others):
    return [quick, *(pytest.param(*each, marks=SLOW) for each in others)]


def op(inputs, **results):
    body = "".join(f"  {name} = {formula}\n" for name, formula in results.items())
    return opgen.loads(f"inputs: {inputs}\noutputs: [{', '.join(results)}]\nforward: |\n{body}")


def by_steps(a, b, axis, reverse=False):
    a, h = (np.moveaxis(each, axis, 0)[:: -1 if reverse else 1] for each in (a, b.copy()))
    with np.errstate(all="ignore"):
        for t in range(1, len(h)):
            h[t] += a[t] * h[t - 1]
    return np.moveaxis(h[:: -1 if reverse else 1], 0, axis)


SCANS = cases(
    ((3, 9001), -1, True, "f"),  # skewed, in a loop, with several warps
    ((70, 24), -1, False, "e"),  # several rows in a warp
    ((2, 2048), -1, False, "d"),
    ((701, 13), 0, True, "f"),  # many threads down each column
    ((5, 131072), 0, False, "e"),  # one thread
)


@pytest.mark.parametrize(("shape", "axis", "reverse", "dtype"), SCANS, ids=str)
def test_scans(shape, axis, reverse, dtype, backend):
    scans = op(
        "[a, b]",
        h=f"recur(a, b, {axis}, {reverse})",
        earlier=f"shift(h, {-1 if reverse else 1}, {axis})",
        total=f"recur(1, b, {axis}, {reverse})",
    )
    a, b = np.random.default_rng(0).uniform(-1, 1, (2, *shape)).astype(dtype)
    h, earlier, total = found = scans(a, b, backend=backend)
    for got, factors in (h, a), (total, np.ones(shape)):
        expected = by_steps(factors.astype("d"), b.astype("d"), axis, reverse)
        most = 4 * np.finfo(dtype).eps * np.abs(expected).max() * (30 if dtype == "d" else 1)
        assert_allclose(got, expected, rtol=0, atol=most)
    first = np.moveaxis(later := np.roll(h, -1 if reverse else 1, axis), axis, 0)
    first[-1 if reverse else 0] = 0
    assert_array_equal(earlier, later)
    assert_array_equal(scans(shifted(a), shifted(b), backend=backend), found)


@pytest.mark.parametrize(("shape", "axis", "reverse", "dtype"), SCANS[:1] + SCANS[3:4], ids=str)
def test_products_of_factors_that_the_steps_never_meet(shape, axis, reverse, dtype, backend):
    length = shape[axis]
    a, b = np.ones((7, length), dtype), np.zeros((7, length), dtype)
    a[0], b[0, -9] = 2.0**100, 2.0**-120  # overflow
    a[1], b[1], b[1, 0] = 2, -1, 1  # cancellation
    a[2], b[2, 0] = np.resize([2.0**90] * 2 + [2.0**-90] * 2, length), 1  # underflow
    a[3, 0], a[4, 0], b[3:5, :9] = np.inf, np.nan, 1  # the first factor has no part
    a[5], b[5, length // 2] = 2.0**-100, np.inf
    a[6], b[6] = np.random.default_rng(0).uniform(-1, 1, (2, length))
    a, b = (np.moveaxis(x[:, :: -1 if reverse else 1], 1, axis).copy() for x in (a, b))
    scan = op("[a, b]", h=f"recur(a, b, {axis}, {reverse})")
    h = scan(a, b, backend=backend)
    assert_allclose(h, by_steps(a, b, axis, reverse), rtol=0, atol=1e-5)
    # The last row has the same bits beside others that need no second try.
    calm = [np.broadcast_to(x.take([6], ~axis), x.shape).copy() for x in (a, b)]
    assert_array_equal(scan(*calm, backend=backend).take(6, ~axis), h.take(6, ~axis))


@pytest.mark.parametrize(
    ("slots", "index", "sent", "axis"),
    cases(
        ((40, 260), (300, 1), (300, 260), 0),  # a warp for each run of packs
        ((50,), (3000,), (3000,), 0),  # many owners for one row
        ((90, 7), (90, 5), (90, 5), 1),  # several rows in a warp
        ((3, 32768), (4, 32768), (4, 32768), 0),  # a thread for each column
    ),
    ids=str,
)
def test_a_scatter_adds_in_the_order_of_its_indices(slots, index, sent, axis, backend):
    rng = np.random.default_rng(0)
    base, v = (rng.standard_normal(shape, "f") for shape in (slots, sent))
    i = (rng.random(index) ** 3 * (slots[axis] + 2)).astype(int) - 1
    # The `numpy` back end makes all its sums in float64.
    places, expected = list(np.indices(sent)), base.astype("d" if backend == "numpy" else "f")
    places[axis] = np.broadcast_to(i, sent)
    inside = (places[axis] >= 0) & (places[axis] < slots[axis])
    np.add.at(expected, tuple(each[inside] for each in places), v[inside])
    add = op("{b: {}, i: {dtype: int}, v: {}}", y=f"scatter(b, i, v, {axis}, add=True)")
    assert_array_equal(add(base, i, v, backend=backend), expected.astype("f"))


@pytest.mark.parametrize(
    ("shape", "k", "dtype"),
    cases(((2, 9001), 32, "e"), ((37, 11), 11, "f"), ((300, 128), 1, "d")),
    ids=str,
)
def test_the_largest_among_many_ties(shape, k, dtype, backend):
    x = np.random.default_rng(0).integers(-shape[1] // 4, 3, shape).astype(dtype)
    x[0] = np.arange(shape[1]) // 8  # Each batch replaces all that was found.
    found = op("[x]", y=f"argtopk(x, {k}, -1)")(x, backend=backend)
    assert_array_equal(found, np.argsort(-x, kind="stable")[:, :k])


@pytest.mark.parametrize(("length", "dtype"), cases((1024, "e"), (1029, "e"), (40, "d"), (48, "b")))
def test_each_distance_of_a_shift(length, dtype, backend):
    by = np.array([*range(-17, 18), 1 - length, length - 1])[:, None]
    x = np.random.default_rng(0).integers(1, 100, (len(by), length)).astype(dtype)
    shift = op(
        f"{{x: {{dtype: {'int' if dtype == 'b' else 'float'}}}, n: {{dtype: int}}}}",
        y="shift(x, n, -1)",
    )
    padded = np.pad(x, [(0, 0), (length, length)])
    expected = np.take_along_axis(padded, length + np.arange(length) - by, -1)
    assert_array_equal(shift(x, by, backend=backend), expected)


def test_rows_of_a_table_that_start_between_two_packs(backend):
    """Only the stride that the index moves by is misaligned."""
    table = np.arange(9 * 65, dtype="f").reshape(9, 65)[:, :64]
    ids, rows = np.array([8, 1, 2, 3]), table[:4] + 0.5
    assert_array_equal(opgen.ops.embedding(ids, table, backend=backend), table[ids])
    opgen.ops.kv_cache_write(table, ids, rows, out=table, backend=backend)
    assert_array_equal(table[ids], rows)


@pytest.mark.exhaustive
def test_a_window_of_49_taps_fits_a_kernel_s_parameters(backend):
    taps = "shift(shift(x, arange(7)[:, None, None, None], -2), arange(7)[:, None, None], -1)"
    total = f"sum(sum({taps} * w[..., None, None], 1, keepdims=False), 0, keepdims=False)"
    x, w = (np.random.default_rng(0).integers(9, size=n).astype("f") for n in [(9, 16), (7, 7)])
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, (6, 0)), (7, 7))
    expected = np.tensordot(windows, w[::-1, ::-1])
    assert_array_equal(op("[x, w]", y=total)(x, w, backend=backend), expected)
