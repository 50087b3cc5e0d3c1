"""Rows of each length at which CUDA kernels change, against float64."""

import numpy as np
import pytest
import row_ops

import opgen
from opgen import ops

EDGES = [8, 63, 64, 260, 1023, 1025, 3072, 3080, 4096, 8191, 12296, 24576, 32767, 32768, 32776]
QUICK = [64, 1025, 3080, 32768]
CALLS = {
    "layer_norm_grad": (ops.layer_norm_grad, "xwwx"),
    "gated norm": (row_ops.GATED_NORM, "xxx"),
    "three norms": (row_ops.THREE_NORMS, "xxx"),
    "softmax_grad": (ops.softmax_grad, "xx"),
    "own norm": (row_ops.NORM, "xw"),
}
TOLERANCES = {"e": 1e-3, "f": 2e-6, "d": 1e-14}


def results(f, *args, **options):
    found = f(*args, **options)
    return found if isinstance(found, tuple) else (found,)


def arrays(kinds, shape, dtype):
    rng = np.random.default_rng(shape)
    return [rng.standard_normal(shape if k == "x" else shape[-1]).astype(dtype) for k in kinds]


def assert_right(f, args, backend, **options):
    exact = results(f, *(each.astype("d") for each in args), **options, backend="numpy")
    for got, expected in zip(results(f, *args, **options, backend=backend), exact):
        tolerance = TOLERANCES[got.dtype.char] * np.abs(expected).max()
        np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance)


def shifted(array):
    """A copy that starts one element past a multiple of 16 bytes."""
    memory = np.empty(array.size + 16, array.dtype)
    first = (-memory.ctypes.data % 16) // array.itemsize + 1
    copy = memory[first : first + array.size].reshape(array.shape)
    copy[...] = array
    return copy


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("name", list(CALLS)[:3])
@pytest.mark.parametrize(
    "length", [pytest.param(n, marks=[pytest.mark.exhaustive] * (n not in QUICK)) for n in EDGES]
)
def test_half_rows(name, length, backend):
    f, kinds = CALLS[name]
    assert_right(f, arrays(kinds, (9, length), "e"), backend)


@pytest.mark.sweep
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(("dtype", "length"), [("f", 16384), ("f", 32768), ("d", 9001)])
def test_wider_rows(name, dtype, length, backend):
    f, kinds = CALLS[name]
    assert_right(f, arrays(kinds, (3, length), dtype), backend)


@pytest.mark.parametrize(
    "shape",
    [
        (2111, 72),
        (1001, 520),
        pytest.param((700, 4096), marks=pytest.mark.exhaustive),
        pytest.param((1101, 16384), marks=pytest.mark.exhaustive),
        pytest.param((3, 777, 1027), marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_partial_sums_of_rows_that_do_not_divide_evenly(shape, backend):
    args = arrays("xwwx", shape, "e")
    assert "dweight_sum_partial_held" in opgen.show(ops.layer_norm_grad, *args)
    # With no eps, a row that does not exist would add NaN.
    assert_right(ops.layer_norm_grad, args, backend, eps=0.0)


@pytest.mark.parametrize("length", [512, 2051])
def test_the_bits_do_not_depend_on_where_the_arrays_lie(length, backend):
    args = arrays("xx", (11, length), "f")
    expected = ops.softmax_grad(*args, backend=backend)
    assert ops.softmax_grad(*map(shifted, args), backend=backend).tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    "length", [4096, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in (32768, 40000))]
)
def test_each_output_may_be_any_of_the_inputs(length, backend):
    given = arrays("xxx", (2, length), "f")
    expected = row_ops.GATED_NORM(*given, backend=backend)
    for first, second in (0, 1), (1, 2), (2, 0):
        args = [each.copy() for each in given]
        row_ops.GATED_NORM(*args, out=(args[first], args[second]), backend=backend)
        np.testing.assert_array_equal((args[first], args[second]), expected)


@pytest.mark.parametrize("length", [1032, 5003])
def test_pointwise_rows_with_work_of_their_own(length, backend):
    op = row_ops.formula("[x, s]", "rate = exp(s); y = x * rate + index(x, -1)", "y, rate")
    x, s = arrays("x", (9, length), "f")[0], np.linspace(-1, 1, 9, dtype="f")[:, None]
    assert_right(op, (x, s), backend)
    half = x.astype("e")[None]
    for f in ops.dropout1d, lambda x, **options: ops.dropout(x[..., 1:], **options):
        for got, expected in zip(
            f(half, seed=1, backend=backend), f(half, seed=1, backend="numpy")
        ):
            np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("shape", [(200, 264), (3000, 40)], ids=str)
def test_many_reductions_of_several_types_down_columns(shape, backend):
    op = row_ops.formula(
        "[x]",
        "at = index(x, 0); centre = mean(x, 0); n = size(x, 0);"
        "top = min(where(x == max(x, 0), at, n), 0); bottom = min(where(x == min(x, 0), at, n), 0);"
        "above = sum(x > 0, 0); last = max(where(x > 1, at, -1), 0)",
        "centre, top, bottom, above, last",
    )
    (x,) = arrays("x", shape, "e")
    centre, top, bottom, above, _ = (each[0] for each in op(x, backend=backend))
    np.testing.assert_allclose(centre, x.mean(0, "d"), atol=1e-4)
    np.testing.assert_array_equal([top, bottom, above], [x.argmax(0), x.argmin(0), (x > 0).sum(0)])


@pytest.mark.parametrize(("shape", "dtype"), [((2048, 8), "e"), ((2000, 3), "f")], ids=str)
def test_long_columns_that_fit_in_one_pack(shape, dtype, backend):
    assert_right(ops.softmax_grad, arrays("xx", shape, dtype), backend, axis=0)


def test_names_that_the_kernel_uses_itself(backend):
    op = opgen.loads("""
    inputs: [Loops, teams, s]
    outputs: [b]
    attrs: {uint4: {type: float, default: 2.0}}
    forward: b = Loops * sum(teams, -1) + teams * sum(s, -1) + s * uint4 * sum(Loops, -1)
    """)
    x = np.ones((1, 16384), "f")
    assert (op(x, x, x, backend=backend) == 4 * 16384).all()
