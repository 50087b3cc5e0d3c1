"""Which calls the C dispatcher answers alone, and that it answers them as Python would."""

import gc
import os
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opgen
from opgen.runtime import seeds
from opgen.runtime.native import loader
from opgen.runtime.op import op_of

pytestmark = pytest.mark.skipif(not loader._extension_recipe(), reason="needs Python.h")

X = np.linspace(-2, 2, 6)
PACKAGE = os.path.dirname(opgen.__file__)


def fresh(name):
    """A built-in op that has not been called yet."""
    return opgen.load(opgen.resources.OPDEFS / f"{name}.yaml")


def define(attrs, forward, more=""):
    return opgen.loads(f"inputs: [x]\noutputs: [y]\nattrs: {{{attrs}}}\n{more}\nforward: {forward}")


def answer(f, *args, **keywords):
    """The result of a call, and whether it got there without binding or checking in Python."""
    seen = set()

    def note(frame, event, _):
        seen.add(os.path.relpath(frame.f_code.co_filename, PACKAGE).partition(os.sep)[0])

    sys.setprofile(note)
    try:
        result = f(*args, **keywords)
    finally:
        sys.setprofile(None)
    return result, "runtime" not in seen


@pytest.fixture(autouse=True)
def default_backend(monkeypatch):
    monkeypatch.delenv("OPGEN_BACKEND", raising=False)


def test_new_floats_and_ints_give_the_bits_of_a_first_call():
    adamw, arrays = fresh("adamw"), np.random.default_rng(0).random((4, 6))
    for step in range(1, 200):
        attributes = step, 0.1 / step, 0.9, 1 - 1 / (step + 1)
        found, direct = answer(adamw, *arrays, *attributes)
        assert direct is (step > 1)
        assert_array_equal(found, adamw(*arrays.tolist(), *attributes))  # Lists go through Python.
        assert_array_equal(found, adamw(*arrays, *attributes, backend="numpy"))


@pytest.mark.parametrize("kind", [float, int, np.float64, np.float32, np.int64])
def test_each_kind_of_number_may_change(kind):
    leaky_relu = fresh("leaky_relu")
    for turn, slope in enumerate((3, -5, 2**40, 0)):
        y, direct = answer(leaky_relu, X, kind(slope))
        assert direct is (turn > 0)
        assert_array_equal(y, np.where(X > 0, X, slope * X))


def test_so_may_numbers_given_for_inputs_and_the_floats_of_a_fused_function():
    op = opgen.loads("inputs: {x: , s: , n: {dtype: int}}\noutputs: [y]\nforward: y = x * s + n")
    fused = opgen.fuse(lambda x, s, n: op(x, 2 * s - s, n))
    for turn, scale in enumerate((0.5, -0.0, 3.0)):
        for f, n in ((op, turn), (fused, 7)):
            y, direct = answer(f, X, scale, n)
            assert direct is (turn > 0)
            assert_array_equal(y, X * scale + n)
    assert_array_equal(fused(X, 1.0, 8), X + 8)


def test_a_require_that_fails_raises_as_on_a_first_call():
    messages = []
    for warm in (False, True):
        adamw, out = fresh("adamw"), np.zeros((3, 6))
        if warm:
            adamw(X, X, X, X**2, 1, out=tuple(out.copy()))
        for step, beta in ((0, 0.9), (1, 1.0), (1, np.nan), (2**63, 0.9), (1.5, 0.9), (True, 0.9)):
            with pytest.raises((ValueError, TypeError)) as raised:
                adamw(X, X, X, X**2, step, beta1=beta, out=tuple(out))
            messages.append(repr(raised.value))
        assert not out.any()
    assert messages[:6] == messages[6:]
    assert messages[0] == "ValueError('adamw requires step >= 1, but got step = 0')"


def test_a_number_that_chooses_a_branch_has_a_route_for_each():
    op = define("a: {type: float}", "y = exp(x) if a > 1 else x * a")
    for turn, a in enumerate((2.0, 0.5, 3.0, -1.0, 1.0, 1.5, np.nan)):
        y, direct = answer(op, X, a)
        assert direct is (turn > 1)
        assert_allclose(y, np.exp(X) if a > 1 else X * a, rtol=1e-15)


def test_so_has_an_int_that_names_an_axis():
    op, x = define("n: {type: int}", "y = sum(x, n - 1) * n"), np.arange(9.0).reshape(3, 3)
    for turn, n in enumerate((1, 2, 0, 2, 1, 0)):
        y, direct = answer(op, x, n)
        assert direct is (turn > 2)
        assert_array_equal(y, x.sum(n - 1, keepdims=True) * n)
    with pytest.raises(ValueError, match="axis 2 is out of range"):
        op(x, 3)


def test_a_branch_that_lacks_a_value_raises_only_when_it_is_taken():
    attrs = "a: {type: float}, b: {type: float, default: null}"
    op = define(attrs, "y = x * (a if a > 0 else b if a > -5 else size(x, 3))")
    for a in (1.0, 2.0) * 2:
        assert_array_equal(op(X, a), a * X)
        with pytest.raises(TypeError, match="None"):
            op(X, -a)
        assert_array_equal(op(X, -a, 7.0), 7 * X)
        assert_array_equal(op(X, a, 7.0), a * X)
        with pytest.raises(ValueError, match="axis 3 is out of range"):
            op(X, -9.0, 7.0)


def test_bools_enums_and_axes_that_only_give_a_number_are_told_apart():
    attrs = "b: {type: bool}, e: {type: enum, choices: [p, q]}, k: {type: axis}"
    op, x = define(attrs, "\"y = x * (b + 2 * (e == 'q') + 4 * size(x, k))\""), np.ones((2, 3))
    for b, e, k in [(b, e, k) for b in (True, False, 1, 0) for e in "pq" for k in (0, 1)] * 2:
        assert op(x, b, e, k)[0, 0] == b + 2 * (e == "q") + 4 * x.shape[k]
    with pytest.raises(TypeError, match="True or False"):
        op(x, 2, "p", 0)


def test_a_new_probability_is_compared_with_the_draws_exactly():
    dropout, x = fresh("dropout"), np.ones(64, np.float32)
    draws = opgen.loads("inputs: [x]\noutputs: [u]\nforward: u = uniform()")(x, seed=3)
    dropout(x, 0.5, seed=3)
    for u in map(float, draws):
        for p in (np.nextafter(u, 0), u, np.nextafter(u, 1)):
            (_, mask), direct = answer(dropout, x, p, seed=3)
            assert direct and mask.tolist() == [Fraction(float(each)) >= p for each in draws]


def test_arrays_that_differ_in_anything_but_their_data_have_their_own_routes():
    relu, x = fresh("relu"), np.float32([[1, -2], [3, 4]])
    arrays = [x, x.T, x[:1], x.ravel(), x[::-1], x.view(np.int32), x.astype(np.float16)]
    arrays += [x.astype(ml_dtypes.bfloat16), np.array(2.0)]
    for repeated in (False, True):
        for array in arrays:
            y, direct = answer(relu, array)
            assert direct is repeated
            assert_array_equal(y, np.maximum(array, 0))


def test_what_python_must_convert_is_converted_on_each_call():
    relu, x = fresh("relu"), np.float32([1, -2, 3])
    unaligned = np.zeros(13, np.uint8)[1:].view(np.float32)
    relu(x)
    for scale in (1, 2, 3):
        unaligned[:] = scale * x
        for given in (unaligned, unaligned.astype(">f4"), [scale, -1, 3 * scale]):
            assert relu(given).tolist() == [scale, 0, 3 * scale]
        assert relu(np.float64(scale)) == scale


def test_the_back_end_and_its_setting_are_in_the_key(monkeypatch):
    relu = fresh("relu")
    relu(X), relu(X, backend="cpu")
    monkeypatch.setenv("OPGEN_BACKEND", "numpy")
    for _ in range(2):
        assert [answer(relu, X, backend=name)[1] for name in (None, "numpy", "cpu")] == [0, 0, 1]


def test_seeds_follow_one_sequence_on_either_path():
    twice = opgen.fuse(lambda x: opgen.ops.dropout(x)[0] + 4 * opgen.ops.dropout(x)[0])
    dropout, x = fresh("dropout"), np.ones(200)
    opgen.manual_seed(1)
    masks = [dropout(x, seed=seeds.next_seed(), backend="numpy")[0] for _ in range(8)]
    opgen.manual_seed(1)
    for at in (0, 4):
        assert_array_equal(dropout(x)[0], masks[at])
        dropout(x, training=False)
        assert_array_equal(twice(x), masks[at + 2] + 4 * masks[at + 3])
    for seed in (0, 2**64 - 1):
        (y, _), direct = answer(dropout, x, seed=seed)
        assert direct and np.array_equal(y, dropout(x, seed=seed, backend="numpy")[0])
    for seed in (-1, 2**64, True, 1.0):
        with pytest.raises((TypeError, ValueError), match="seed"):
            dropout(x, seed=seed)


def test_a_call_leaks_nothing_and_an_op_is_collected():
    softmax, x, out = fresh("softmax"), np.ones((2, 300007), np.float32), np.empty(6)
    watched = x, x.dtype, out
    for turn in range(3):
        softmax(x), softmax(X, out=out)
        if turn == 0:
            before = list(map(sys.getrefcount, watched))
    assert list(map(sys.getrefcount, watched)) == before
    alive = weakref.ref(op_of(softmax)[0].forward)
    del softmax
    gc.collect()
    assert alive() is None


def test_the_table_is_capped_and_keeps_what_is_used_while_other_threads_run():
    relu, large = fresh("relu"), np.linspace(-1, 1, 1 << 20)
    sizes, stop = range(7, 800), []

    def keep_running():
        while not stop:
            assert np.array_equal(relu(large), np.maximum(large, 0))

    relu(X)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(keep_running)
        try:
            for size in sizes:
                relu(np.ones(size))
                assert answer(relu, X)[1]
        finally:
            stop.append(True)
        running.result()
    assert answer(relu, np.ones(sizes[-1]))[1] and not answer(relu, np.ones(sizes[0]))[1]
