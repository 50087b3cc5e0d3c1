"""A tracer behaves as the NumPy array or the number that it stands for, or opgen warns."""

import copy
import math
import numbers
import warnings
from collections import OrderedDict

import numpy as np
import pytest

import opgen
from opgen import ops

pytestmark = pytest.mark.filterwarnings("error::opgen.TraceWarning")
X = np.arange(6, dtype="f").reshape(2, 3)


def fuse(f):
    return opgen.fuse(f, backend="numpy")


def described(value):
    kinds = np.ndarray, np.generic, np.float32, float, int, list, numbers.Real
    facts = [isinstance(value, kind) for kind in kinds]
    return str([*facts, np.isscalar(value)])


def test_type_tests_answer_as_in_the_plain_call():
    def f(x, value):
        derived = x * 2, x.sum(), x.shape[0], x.size / 2, ops.relu(x)
        return x, described(value), *map(described, derived)

    fused = fuse(f)
    for value in (X, 0.5, np.float32(2), np.array(2, "f"), [1.0, 2.0], np.float64(1)):
        assert fused(X, value)[1:] == f(X, value)[1:]


def test_a_number_has_no_attributes_of_an_array():
    fused = fuse(lambda x, s: x * (2 if hasattr(s, "shape") else s))
    assert [fused(X, s)[0, 1] for s in (0.5, np.float32(0.5))] == [0.5, 2]


def test_a_number_still_takes_an_arrays_methods():
    np.testing.assert_allclose(fuse(lambda x, s: x * np.sqrt(s).astype("f"))(X, 4.0), X * 2)


def test_type_tests_inside_the_other_transforms():
    def f(x, s):
        return x * x * (s if isinstance(x, np.ndarray) and np.isscalar(s) else 0)

    np.testing.assert_array_equal(
        opgen.vmap(opgen.grad(f), (0, None), backend="numpy")(X, 2.0), 4 * X
    )


def test_an_ordered_dict_stays_one():
    found = fuse(lambda d: OrderedDict(a=d["a"] * isinstance(d, OrderedDict)))(OrderedDict(a=X))
    assert type(found) is OrderedDict
    np.testing.assert_array_equal(found["a"], X)


class Settings(dict):
    __getattr__ = dict.get


def test_a_dict_keeps_its_class():
    fused = fuse(lambda x, settings: x * getattr(settings, "gain", 1))
    assert [fused(X, kind(gain=3.0))[0, 1] for kind in (dict, Settings)] == [1, 3]


def test_an_object_among_the_keys_is_watched():
    class Gain:
        value = 2.0

    fused, gain = fuse(lambda arrays: [x * key.value for key, x in arrays.items()]), Gain()
    for gain.value in (2.0, 2.0, 5.0):
        assert fused({gain: X})[0][0, 1] == gain.value


def test_one_array_given_twice_warns_where_that_is_tested():
    fused = fuse(lambda q, k: q if q is k else q + k)
    for _ in range(3):
        np.testing.assert_array_equal(fused(X, X.copy()), 2 * X)
    with pytest.warns(opgen.TraceWarning, match="one array"):
        fused(X, X)


def aliased(x):
    y = x * 2
    same, other, total = y, copy.copy(y), y.sum()
    before = total
    y += 1
    y *= y
    total += 1
    return same, other, before, total


def keeps_its_type(x):
    y, n = x.astype(np.float16), x.astype(np.uint8)
    y += x
    n -= 3
    return y, n


def test_a_scratch_array_may_be_used_again():
    scratch = np.zeros(3, "f")

    def f(x):
        scratch[:] = 1
        y = x * scratch
        scratch[:] = 5
        y = y + scratch
        scratch[:] = 0
        return y

    fused = fuse(f)
    for _ in range(2):
        np.testing.assert_array_equal(fused(X), X + 5)


@pytest.mark.parametrize("f", [aliased, keeps_its_type])
def test_updates_of_the_functions_own_arrays(f):
    for found, expected in zip(fuse(f)(X), f(X), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


def descends(w):
    w -= 0.5 * w
    return w


def through_a_view(w):
    view = w.T
    view *= 2
    return w + 1


def under_a_view(w):
    y = w + 1
    view = np.split(y, 3, 1)[0]
    y += 1
    return view


def by_another_branch(w):
    return w * (math.sqrt(w.sum()) if isinstance(w, np.ndarray) else 1)


def by_its_exact_type(w):
    return w * (2 if type(w) is np.ndarray else 1)


TRANSFORMS = {
    "fuse": fuse,
    "grad": lambda f: opgen.grad(f, backend="numpy"),
    "vmap": lambda f: opgen.vmap(f, backend="numpy"),
    "vjp": lambda f: lambda x: opgen.vjp(f, x, backend="numpy"),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize(
    ("f", "line"),
    [
        (descends, 1),
        (through_a_view, 2),
        (under_a_view, 3),
        (by_another_branch, 1),
        (by_its_exact_type, 1),
    ],
)
def test_one_warning_at_the_users_line(f, line, transform):
    transformed, x = transform(f), np.ones((2, 3, 3))
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        transformed(x), transformed(x), transformed(x.astype("f"))
    found = [(each.category, each.filename, each.lineno) for each in given]
    assert found == [(opgen.TraceWarning, __file__, f.__code__.co_firstlineno + line)]
    np.testing.assert_array_equal(x, 1)


@pytest.mark.parametrize("transform", [fuse, opgen.grad])
def test_a_changed_container_warns(transform):
    def step(parameters):
        parameters["w"] = parameters["w"] * 0.5
        return parameters["w"]

    with pytest.warns(opgen.TraceWarning, match="a list or a dict") as given:
        transform(step)({"w": X})
    assert [each.filename for each in given] == [__file__]


def test_a_warning_that_raises_does_so_on_every_call():
    fused = fuse(descends)
    for _ in range(2):
        with pytest.raises(opgen.TraceWarning):
            fused(X)
