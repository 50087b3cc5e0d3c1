"""Ints, bools, rounding, promotion, and what a call accepts."""

import itertools

import numpy as np
import pytest
from language_support import close, floats, op, same, table
from ml_dtypes import bfloat16

inf, nan = np.inf, np.nan
LOWEST, HIGHEST = -(2**63), 2**63 - 1


def test_ints_are_int64_with_numpys_rules(backend):
    values = [LOWEST, -7, -1, 0, 1, 2, 2**53 + 1, HIGHEST]
    a, b = (np.array(side) for side in zip(*itertools.product(values, values)))
    formulas = [f"a {symbol} b" for symbol in ["+", "-", "*", "//", "%", "&", "|", "<", "==", ">="]]
    formulas += ["-a", "~a", "np.abs(a)", "np.sign(a)", "np.minimum(a, b)", "np.maximum(a, b)"]
    formulas += ["np.clip(a, -3, b)", "np.where(a, b, 5)", "a + -1 // 2", "a + 7 % -2"]
    function = table(formulas, "{a: {dtype: int}, b: {dtype: int}}")
    for text, result in zip(formulas, function(a, b, backend=backend)):
        with np.errstate(all="ignore"):
            expected = eval(text, {"np": np, "a": a, "b": b})
        assert result.dtype == expected.dtype, text
        same(result, expected, text)
    assert not hasattr(function, "grad")


MIXED = {
    "n": ("int64", [100, -3]),
    "n * n": ("int64", [10000, 9]),
    "n // 0 + n % 0": ("int64", [0, 0]),
    "n / 8": ("float32", [12.5, -0.375]),
    "n ** 2": ("float32", [10000, 9]),
    "n + x": ("float32", [100.5, -1]),
    "n * 2.0": ("float32", [200, -6]),
    "floor(n)": ("int64", [100, -3]),
    "x ** 3": ("float32", [0.125, 8]),
    "x * (1 / 4.0)": ("float32", [0.125, 0.5]),
    "m": ("bool", [True, False]),
    "~m": ("bool", [False, True]),
    "m + m": ("int64", [2, 0]),
    "-m": ("int64", [-1, 0]),
    "m - True": ("int64", [0, -1]),
    "m * x": ("float32", [0.5, 0]),
    "m & (n < 0)": ("bool", [False, False]),
    "n in (100, 7)": ("bool", [True, False]),
    "where(m, 1, 2)": ("int64", [1, 2]),
    "where(m, 1, 2.5)": ("float32", [1, 2.5]),
    "cast(n * 2, int8)": ("int64", [-56, -6]),
    "cast(x * 200, uint8)": ("int64", [100, 255]),
    "cast(n, bool)": ("bool", [True, True]),
}


def test_kinds_mix_as_documented(backend):
    function = table(list(MIXED), "{x: {}, n: {dtype: int}, m: {dtype: bool}}")
    results = function(floats(0.5, 2), np.int8([100, -3]), np.uint8([7, 0]), backend=backend)
    for (text, (dtype, expected)), result in zip(MIXED.items(), results):
        assert result.dtype == dtype, text
        same(result, expected, text)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_float_stored_as_an_int_saturates(backend, dtype):
    names = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    outputs = ", ".join(f"as_{name}: {{dtype: {name}}}" for name in names)
    function = op("\n".join(f"as_{name} = x" for name in names), outputs=f"{{{outputs}}}")
    x = np.array([-1e30, -(2.0**31), -129, -1.9, -0.9, 0.9, 127.5, 256, 2.0**31, 2.0**40], dtype)
    x = np.append(x, np.array([2.0**63, 1e30, inf, -inf, nan], dtype))
    for name, result in zip(names, function(x, backend=backend)):
        low, high = np.iinfo(name).min, min(np.iinfo(name).max, HIGHEST)  # ints are int64
        expected = [0 if v != v else int(min(max(v, low), high)) for v in x.tolist()]
        assert (result.dtype, result.tolist()) == (name, expected)


def test_cast_rounds_and_carries_on(backend):
    formulas = ["cast(x, float16) * 3", "cast(x, bfloat16) * 3", "cast(x, h.dtype) * 3"]
    function = table([*formulas, "cast(p, h.dtype) + 0 * x"], "[x, h]", attrs="{p: {type: float}}")
    x = floats(0.7, 1 + 2**-11, 1e-7, 7e4, nan)
    results = function(x, np.float16(0), 0.7, backend=backend)
    for result, dtype in zip(results, (np.float16, bfloat16, np.float16)):
        with np.errstate(over="ignore"):
            same(result, x.astype(dtype).astype(np.float32) * 3)
    assert results[3][0] == np.float16(0.7)


@pytest.mark.parametrize(
    ("first", "second", "promoted"),
    [
        (np.float16([3]), np.float16([2]), np.float16),
        (np.float16([3]), np.array([2], bfloat16), np.float32),
        (np.array([3], bfloat16), 2.0, bfloat16),
        (np.float16([3]), np.float64(2), np.float64),
        (np.float32([3]), [2.0], np.float64),
        (np.float32([3]), np.int8([2]), np.float64),
        (3, 2, np.float64),
    ],
)
def test_outputs_are_promoted_and_gradients_keep_their_inputs_dtype(
    backend, first, second, promoted
):
    function = op("y = a * b\nz = a + b", "[a, b]", "{y: {}, z: {dtype: a}}")
    y, z = function(first, second, backend=backend)
    assert (y.dtype, z.dtype) == (promoted, getattr(first, "dtype", promoted))
    assert (y.item(), z.item()) == (6, 5)
    da, db = function.grad(first, second, np.ones_like(y), np.ones_like(z), backend=backend)
    assert (da.item(), db.item(), da.shape, db.shape) == (3, 4, np.shape(first), np.shape(second))
    assert da.dtype == z.dtype


def test_halves_are_computed_in_float32_and_rounded_once(backend):
    function = table(["(x + 2048) - 2048", "x * 60000 * 4 / 60000"])
    same(function(np.float16([0.5, 1.25]), backend=backend), [[0.5, 1.25], [2, 5]])


def test_a_declared_float64_output_widens_the_computation(backend):
    y = op("y = x / 3", outputs="{y: {dtype: float64}}")(floats(1), backend=backend)
    same(y, [1 / 3])


def test_attribute_expressions_are_float64_and_follow_ieee(backend):
    formulas = ["x * ((p + 1) - 1)", "x / 1 + 1 / (p - p)", "x + sqrt(-p)", "x + (k // 0 + k % 3)"]
    function = table([*formulas, "k + 1"], attrs="{p: {type: float}, k: {type: int}}")
    small, infinite, undefined, counted, large = function(floats(1), 1e-10, 2**60, backend=backend)
    close(small, [1e-10], 1e-6)
    same([infinite, undefined, counted], [[inf], [nan], [2]])
    assert large.tolist() == 2**60 + 1


def test_each_output_has_the_shape_of_what_it_is_computed_from(backend):
    formulas = ["a", "b * 0", "a + b - b", "where(True, a, b)", "b ** 0", "2.5", "size(b, 0)"]
    results = table(formulas, "[a, b]")(np.ones(3), np.ones((2, 1)), backend=backend)
    assert [each.shape for each in results] == [(3,), (2, 1), (2, 3), (2, 3), (2, 1), (), ()]


def test_outputs_are_never_the_inputs_or_each_other(backend):
    x = floats(1, 2)
    arrays = [x, *table(["x", "x", "x * 1"])(x, backend=backend)]
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations(arrays, 2))


TYPED = {
    "inputs": "{x: {}, n: {dtype: int, default: 1}}",
    "attrs": """{p: {type: float, default: 1}, k: {type: int, default: 0},
      on: {type: bool, default: no}, mode: {type: enum, choices: [a, b], default: a},
      axis: {type: axis, default: 0}}""",
}


@pytest.mark.parametrize(
    ("argument", "error"),
    [
        ({"x": np.ones(2, complex)}, TypeError),
        ({"x": np.ones(2, object)}, TypeError),
        ({"x": np.ma.ones(2)}, TypeError),
        ({"x": None}, TypeError),
        ({"x": "1"}, TypeError),
        ({"n": 1.5}, TypeError),
        ({"n": np.ones(2)}, TypeError),
        ({"n": np.ones(3, int)}, ValueError),
        ({"p": np.ones(2)}, TypeError),
        ({"p": None}, TypeError),
        ({"k": 1.5}, TypeError),
        ({"k": 2**63}, ValueError),
        ({"on": "yes"}, TypeError),
        ({"mode": "c"}, ValueError),
        ({"axis": (0,)}, TypeError),
        ({"axis": 1}, ValueError),
        ({"seed": 1}, TypeError),
        ({"backend": "gpu"}, ValueError),
    ],
    ids=str,
)
def test_a_wrong_argument_is_named_with_its_op(argument, error):
    function = op("y = sum(x * n * p + k + on + (mode == 'a'), axis)", name="typed", **TYPED)
    with pytest.raises(error, match=rf"typed.*\b{next(iter(argument))}\b"):
        function(**{"x": np.ones(2), "backend": "numpy", **argument})
