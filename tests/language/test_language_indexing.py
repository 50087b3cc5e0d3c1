"""Lookups, slices, regrouping, scans and ranks mean what NumPy or a plain loop gives."""

import numpy as np
import pytest
from indexing_cases import CASES, HIGHEST, LOWEST, case, recur, scatter
from language_support import as_tuple, close, op, opdef, random, same, table
from random_indexing import random_arguments, random_case

import opgen

# Between them, these use every kind of statement that a kernel has.
QUICK = ("rows with a fill", "a convolution", "elements added", "both directions", "a router")
INT = "{dtype: int}"


def swept(names, quick):
    slow = [pytest.mark.exhaustive, pytest.mark.sweep]
    return [pytest.param(name, marks=[] if name in quick else slow) for name in names]


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_are_those_of_a_loop(name):
    found = CASES[name]
    function, arrays = found.op(), found.arguments()
    y = function(*arrays, backend="numpy")
    close(y, found.expected(*arrays), atol=1e-12)
    dy = random(*y.shape)
    floats = [at for at, array in enumerate(arrays) if array.dtype.kind == "f"]
    for at, gradient in zip(floats, as_tuple(function.grad(*arrays, dy, backend="numpy"))):
        step = 1e-7 * random(*gradient.shape, seed=1)
        ends = [
            found.expected(*arrays[:at], arrays[at] + s, *arrays[at + 1 :]) for s in (step, -step)
        ]
        close(np.sum(gradient * step), np.sum((ends[0] - ends[1]) * dy) / 2, 1e-5, 1e-12)


def agree(function, arrays, backend):
    wide = [each.astype(np.float64) if each.dtype.kind == "f" else each for each in arrays]
    y = function(*wide, backend="numpy")
    dy = np.rint(2 * random(*y.shape))
    wanted = y, *as_tuple(function.grad(*wide, dy, backend="numpy"))
    gradients = function.grad(*arrays, dy.astype(np.float32), backend=backend)
    for actual, expected in zip((function(*arrays, backend=backend), *as_tuple(gradients)), wanted):
        close(actual, expected, 1e-5, 1e-5 * np.max(abs(expected), initial=1))


@pytest.mark.parametrize("name", swept(CASES, QUICK))
def test_kernels_agree(name, backend):
    agree(CASES[name].op(), CASES[name].arguments(np.float32), backend)


@pytest.mark.parametrize("seed", swept(range(18), ()))
def test_kernels_agree_on_random_formulas(seed, backend):
    found = random_case(seed)
    agree(found.op(), random_arguments(found, seed), backend)


def test_random_formulas_are_those_of_a_loop():
    for seed in range(60):
        found = random_case(seed, 3)
        arrays = random_arguments(found, seed, np.float64)
        close(found.op()(*arrays, backend="numpy"), found.expected(*arrays), label=found.formula)


def test_no_index_finds_an_element_that_is_not_there(backend):
    formulas = ["gather(x, i, 0)", "x[i]", "gather(n, i, 0)", "gather(x, i, 0, fill=-x[1])"]
    function = table(formulas, f"{{x: {{}}, n: {INT}, i: {INT}}}")
    x, nan = np.array([1, 2, 3], np.float32), np.nan
    i = np.array([0, 2, 3, -1, -3, -4, 2**32, 2**32 + 1, HIGHEST, LOWEST])
    plain, wrapped, ints, filled = function(x, [4, 5, 6], i, backend=backend)
    same(plain, [1, 3] + [nan] * 8)
    same(wrapped, [1, 3, nan, 3, 1] + [nan] * 5)
    same(ints, [4, 6] + [0] * 8)
    same(filled, [1, 3] + [-2] * 8)


def test_a_large_uint64_is_no_negative_index():
    function = table(["x[i]", "shift(x, i[1], 0)"], f"{{x: {{}}, i: {INT}}}")
    found, shifted = function([1.0, 2.0], np.array([1, 2**64 - 1], np.uint64), backend="numpy")
    same(found, [2, np.nan])
    same(shifted, [0, 0])


def test_an_empty_axis_has_only_the_fill(backend):
    function = op("y = gather(x, i, 0, fill=7)", f"{{x: {{}}, i: {INT}}}")
    same(function(np.empty((0, 3)), [[0], [-1]], backend=backend), np.full((2, 3), 7))


def test_attributes_give_bounds_distances_and_directions(backend):
    attrs = "{a: {type: int, default: null}, by: {type: int}, back: {type: bool}}"
    function = op("y = recur(1, shift(x[a:], by, 0), 0, back)", attrs=attrs)
    x = np.arange(1.0, 7)
    for a, by, back, expected in [
        (None, 4, False, [0, 0, 0, 0, 1, 3]),
        (None, -4, False, [5, 11, 11, 11, 11, 11]),
        (None, LOWEST, False, [0] * 6),
        (-3, 1, False, [0, 4, 9]),
        (-3, 0, True, [15, 11, 6]),
    ]:
        same(function(x, a=a, by=by, back=back, backend=backend), expected)


@pytest.mark.parametrize("axis", swept([-1, 0], [-1]))
def test_a_recurrence_meets_no_overflow_that_a_loop_would_not(axis, backend):
    a, b = np.full((3, 300), 1e30, np.float32), np.zeros((3, 300), np.float32)
    a[1, 0], a[1, 1:], b[:2, -1], b[1, 0] = np.nan, 1, 5, 2
    a[2], b[2, 100] = 1e-30, np.inf
    with np.errstate(all="ignore"):
        expected = recur(a, b, -1)
    a, b, expected = (each if axis else each.T.copy() for each in (a, b, expected))
    same(op(f"y = recur(a, b, {axis})", "[a, b]")(a, b, backend=backend), expected)


def test_a_long_running_sum_keeps_its_accuracy(backend):
    x = np.random.default_rng(0).random(200_003, np.float32)
    close(op("y = recur(1, x, 0)")(x, backend=backend), np.cumsum(x, dtype=np.float64), 4e-7)


def test_the_maximum_of_a_scan_equals_one_of_its_elements():
    function = op("h = recur(a, b, -2)\ny = where(h == max(h, -2), w, 0)", "[a, b, w]")
    a, b = (np.float32(1 + scale * random(20, 300, 1)) for scale in (0.01, 0.5))
    y = function(a, b, np.ones((20, 300, 64), np.float32), backend="cpu")
    same(y.sum(1), np.ones((20, 64)))


def test_a_masked_tail_of_a_scan_contributes_exactly_zero():
    function = op("y = where(x > 0, recur(log(x), log(x), 0), 0)")
    dx = function.grad([2.0, 3.0, 0.0, -1.0], 1.0, backend="numpy")
    close(dx, [(1 + np.log(3)) / 2, (1 + np.log(2)) / 3, 0, 0])


def test_the_latest_of_equal_maxima_gets_the_gradient():
    same(
        op("y = cummax(x, 0)").grad([1.0, 3, 3, 2, np.nan, 5], 1.0, backend="numpy"),
        [1, 1, 2, 0, 2, 0],
    )


def test_nan_wins_and_ties_go_to_the_lowest_position(backend):
    function = table(["argtopk(x, 6, -1)", "argmax(x, -1)", "argmin(x, -1)"])
    x = np.full((3, 40), -np.inf, np.float32)
    x[0, [30, 9, 3, 20, 21]] = np.nan, np.nan, np.inf, -0.0, 0.0
    x[1, [39, 17]] = 1
    top, largest, smallest = function(x, backend=backend)
    same(top, [[9, 30, 3, 20, 21, 0], [17, 39, 0, 1, 2, 3], [0, 1, 2, 3, 4, 5]])
    same(np.hstack([largest, smallest]), [[9, 9], [17, 0], [0, 0]])


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_ints_rank_by_their_values(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    n = np.array([low, 5, high, high - 1], dtype)
    function = table(["argtopk(n, 4, 0)", "argmax(n)", "cummax(n, 0) == n"], f"{{n: {INT}}}")
    top, largest, leads = function(n, backend="numpy")
    assert (top.tolist(), largest, leads.tolist()) == ([2, 3, 1, 0], 2, [True, True, True, False])


@pytest.mark.parametrize("add", swept([True, False], [True]))
def test_a_half_type_is_rounded_once_however_often_a_slot_is_hit(add, backend):
    function = op(f"y = scatter(b, i, v, 0, add={add})", f"{{b: {{}}, i: {INT}, v: {{}}}}")
    base, v = np.full((3, 8), 2048, np.float16), np.ones((5000, 8), np.float16)
    i = np.arange(5000)[:, None] % 3 - 1
    expected = scatter(base.astype(float), i, v, 0, add).astype(np.float16)
    same(function(base, i, v, backend=backend), expected)
    assert function(base, i, v, out=base, backend=backend) is base
    same(base, expected)


def test_repeats_add_in_their_own_order_on_many_threads():
    function = case("scatter(b, i, v, 0)", b=(7, 900), i=((999, 1), 0, 7), v=(999, 900))
    arrays = function.arguments(np.float32)
    expected = np.zeros((7, 900), np.float32)
    np.add.at(expected, arrays[1][:, 0], arrays[2])
    same(function.op()(*arrays, backend="cpu"), expected)


@pytest.mark.parametrize(
    ("formula", "cause"),
    [
        ("gather(x, x, 0)", "an index must be an int, not a float"),
        ("x[x > 0]", "not a bool"),
        ("x[argmax(x), argmin(x)]", "at most one array"),
        ("x[..., 0, ...]", "at most one `...`"),
        ("x[[0, 1]]", "a list cannot be an index"),
        ("x[: argmax(x)]", "must not depend on an array's values"),
        ("x[: size(x) / 2]", "must be an int, not a float"),
        ("unflatten(x, 0, (1, 2, 3))", "makes two axes"),
        ("split(x, [1], 0, interleaved=True)[0]", "only equal pieces"),
    ],
)
def test_a_bad_formula_is_refused(formula, cause):
    with pytest.raises(opgen.OpdefError) as caught:
        op(f"y = {formula}")
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("formula", "cause"),
    [
        *(
            (each, "names 3 axes")
            for each in ("x[:, :, :]", "x[0, ..., 0, 0]", "x[:, :, argmax(x)]")
        ),
        ("x[:, :, ..., argmax(x)]", "names 3 axes"),
        ("x[::0]", "step of a slice is 0"),
        ("split(x, [41], 1)[0]", "has no cut at 41"),
        ("unflatten(x, 1, (-1, 7))", r"does not unflatten to \(-1, 7\)"),
        ("unflatten(x, 1, (-1, -1))", "does not unflatten"),
        ("flatten(x, -1)", "no axis after it"),
        ("gather(x, arange(3), 0)", "do not broadcast beside axis 0"),
        ("scatter(x, arange(3), x, -1)", "do not broadcast"),
        ("shift(x, arange(40), -1)", "must have size 1 along axis -1"),
        *((f"argtopk(x, {k}, {axis})", f"k = {k} must") for k, axis in ((0, 1), (33, 1), (3, 0))),
        ("argmax(x[:, :0], -1)", "an empty axis"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(formula, cause):
    with pytest.raises(ValueError, match=cause):
        op(f"y = {formula}")(np.ones((2, 40)))


def test_an_op_or_an_input_with_one_of_the_names_keeps_its_meaning(build_package, backend):
    package = build_package(
        {
            "gather": opdef("y = 2 * x"),
            "user": opdef("y = gather(shift(shift, 1, 0)) + recur + lane", "[shift, recur, lane]"),
        }
    )
    same(package.user([1.0, 2.0], [10.0, 20.0], [0.5, 0.5], backend=backend), [10.5, 22.5])
