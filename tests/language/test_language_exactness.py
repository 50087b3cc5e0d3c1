"""Comparisons and integer arithmetic in formulas have NumPy's values."""

import itertools

import numpy as np
import pytest
from language_support import op, opdef, table
from ml_dtypes import bfloat16

import opgen
from opgen import ops

SYMBOLS = ["<", "<=", ">", ">=", "==", "!="]
UNSIGNED = [0, 1, 5, 10, 2**32, 2**63 - 1, 2**63, 2**63 + 7, 2**63 + 2**39 + 2**20, 2**64 - 1]


def pairs(first, first_dtype, second, second_dtype):
    left, right = zip(*itertools.product(first, second))
    return np.array(left, first_dtype), np.array(right, second_dtype)


def assert_numpys(formulas, backend, inputs, attrs="{}", **arguments):
    results = table(formulas, inputs, attrs=attrs)(**arguments, backend=backend)
    for text, result in zip(formulas, results):
        with np.errstate(all="ignore"):
            expected = eval(text, {"np": np, **arguments})
        np.testing.assert_array_equal(result, expected.astype(result.dtype), text)
    return results


@pytest.mark.parametrize(
    "dtype",
    [np.float16, *(pytest.param(d, marks=pytest.mark.exhaustive) for d in (bfloat16, np.float32))],
)
def test_a_number_is_rounded_to_the_type_of_the_array_beside_it(backend, dtype):
    formulas = [f"x {symbol} {number}" for symbol in SYMBOLS for number in ("0.1", "p", "t")]
    formulas += ["0.1 == x", "np.abs(x) <= 3 * p", "-x == -p", "x == 2049", "np.equal(x, p)"]
    formulas += ["np.max(x) == 2049", "np.floor(x) == 0", "np.abs(x) % p == 0", "wide + 1"]
    x = np.array([0.1, -0.3, 0.09, 0.11, 2049], dtype)
    wide = np.zeros(5, np.float64 if dtype is np.float32 else dtype)  # decides the compute type
    attrs = "{p: {type: float}}"
    assert_numpys(formulas, backend, "[x, wide, t]", attrs, x=x, wide=wide, t=0.1, p=0.1)


def test_a_computed_value_is_compared_at_the_precision_that_it_has():
    function = table(["x * x > 1e-9", "x * 1e6 < 1e5", "maximum(x, 0.1) == 0.1"])
    assert all(function(np.float16(3e-3) ** 1.5, backend="numpy"))


def test_an_inlined_op_compares_what_a_plain_call_would_have_stored():
    x = np.float16([0.5, 0.1, -0.7, 0.05])
    expected = ops.hardshrink(ops.hardtanh(x, -0.1, 0.1, backend="numpy"), 0.1, backend="numpy")
    inlined = op("y = hardshrink(hardtanh(x, -0.1, 0.1), 0.1)")
    np.testing.assert_array_equal(inlined(x, backend="numpy"), expected)


def test_ints_are_compared_with_floats_in_float64(backend):
    n, x = pairs([0, 3, 2**24, 2**24 + 1, 2**53 + 1], "int64", [3, 2**24, 2**53, np.nan], "float32")
    formulas = [f"n {symbol} x" for symbol in SYMBOLS] + ["x < n", "np.floor(n / 2) % 2"]
    assert_numpys(formulas, backend, "{x: {}, n: {dtype: int}}", x=x, n=n)


def test_ints_are_compared_with_numbers_in_float64(backend):
    formulas = [*(f"n {symbol} p" for symbol in SYMBOLS), "p < n", "x"]
    n = np.array([-3, 0, 3, 2**24, 2**24 + 1, 2**53 + 1])
    for p in (3.0, 3 + 1e-9, -1e-60, np.nan, np.inf, 2.0**24, 2.0**53, 0.5):
        inputs, attrs = "{x: {}, n: {dtype: int}}", "{p: {type: float}}"
        assert_numpys(formulas, backend, inputs, attrs, x=np.float32([1]), n=n, p=p)


def test_small_ints_leave_a_kernel_in_float32():
    function = op(
        "y = where((index(x, 0) < 0.3 * size(x)) & (n > x), x, 0)", "{x: {}, n: {dtype: int}}"
    )
    x = np.ones(4, np.float32)
    assert "using Real = float" in opgen.show(function, x, np.ones(4, np.int16))
    assert "using Real = double" in opgen.show(function, x, np.ones(4, np.int32))


def test_integer_powers_are_exact(backend):
    formulas = ["(n**2 % 10) * x", "np.square(n) // 7 % 1000", "(n**3 - 1) % 11", "n**2 == n * n"]
    formulas += ["(n % 7 + 0x4000000000000000) * 2 < 0", "n * n % 2**8"]
    formulas += ["np.rint(n) % 10", "np.sum(n**2) % 1000", "n**0 + n**5 % 3", "n**2 > 16785408"]
    n, x = np.array([4097, -5, 0, 2**24 + 1, 3 * 10**9 + 1]), np.ones(5, np.float32)
    results = assert_numpys(formulas, backend, "{x: {}, n: {dtype: int}}", x=x, n=n)
    assert {each.dtype.name for each in results} == {"float32", "bool"}


def test_a_power_with_any_exponent_decides_in_float64():
    function = op(
        "y = rint(n**k) % 10 * x\nz = n**k", "{x: {}, n: {dtype: int}, k: {dtype: int}}", "[y, z]"
    )
    y, z = function(np.float32(1), [4097, 2], [2, -1], backend="numpy")
    assert (y[0], z[1]) == (4097**2 % 10, 0.5)


def test_a_uint64_keeps_its_value(backend):
    a, b = pairs(UNSIGNED, "uint64", UNSIGNED, "uint64")
    n = np.resize(np.array([-1, 5, 2**63 - 1, -(2**63) + 7, 0, 7, 1]), a.shape)
    formulas = [f"a {symbol} {other}" for symbol in SYMBOLS for other in ("5", "b", "n")]
    formulas += ["n < a", "-1 == a", "a > 9223372036854775807", "a // b", "a % b", "a % 10"]
    formulas += ["np.minimum(a, b)", "np.maximum(a, 5) > 7", "np.clip(a, 3, b)", "np.sign(a)"]
    formulas += ["np.abs(a) > 5", "np.max(a)", "np.min(a)", "a * x", "(a | 1) > 5", "a // 1 > 5"]
    inputs = "{x: {}, a: {dtype: int}, b: {dtype: int}, n: {dtype: int}}"
    assert_numpys(formulas, backend, inputs, x=np.float32(1), a=a, b=b, n=n)


def test_a_printed_gradient_keeps_its_meaning():
    keys = {"inputs": "{x: {}, n: {dtype: int}}", "attrs": "{p: {type: float}}"}
    forward = "y = where((n > 5) & (n != p) & (x != p), x * (n % 10), 0)"
    derived = op(forward, **keys)
    written = opgen.loads(opdef(forward, backward=opgen.show(derived, target="grad"), **keys))
    x, n = np.float16([1, 1, 0.1, 1]), np.array([2**63 + 7, 3, 8, 8], np.uint64)
    for function in (derived, written):
        expected = np.where((n > 5) & (x != 0.1), n % 10, 0)
        np.testing.assert_array_equal(function.grad(x, n, 1.0, 0.1, backend="numpy"), expected)
