"""A call means under `fuse` what it means without it."""

import numpy as np
import pytest

import opgen
from opgen import ops

X = np.random.default_rng(3).standard_normal((2, 3, 10)).astype("f")


def assert_agrees(f, *calls):
    fused = opgen.fuse(f)
    for args in calls:
        opgen.manual_seed(1)
        expected = f(*args)
        opgen.manual_seed(1)
        np.testing.assert_allclose(fused(*args), expected, rtol=1e-5, atol=1e-6, strict=True)


SETTINGS = {
    "list of axes": (lambda x, axis: ops.dropout_nd(x, 0.5, axis)[0], [[1], [2], [0, 2]]),
    "axis": (ops.softmax, np.array([0, 2, 0])),
    "axis of a method": (lambda x, axis: x.sum(axis), np.array([0, 2, 0])),
    "flag": (lambda x, training: ops.dropout(x, 0.5, training)[0], np.array([True, False, True])),
    "branch": (lambda x, keep: x if keep else -x, np.array([True, False, True])),
    "seed": (lambda x, seed: ops.dropout(x, seed=seed)[0], np.array([3, 4, 3])),
    "pieces": (lambda x, count: np.split(x, count, -1)[1], [2, 5, 10]),
}


@pytest.mark.parametrize(("f", "values"), SETTINGS.values(), ids=SETTINGS)
def test_settings_that_change_between_calls(f, values):
    assert_agrees(f, *[(X, value) for value in values])


CASES = {
    "a gradient op on a mask drawn here": lambda x: ops.dropout_grad(ops.dropout(x)[1], x),
    "an op on numbers alone": lambda x: x + ops.relu(2.0),
    "moveaxis by keyword": lambda x: np.moveaxis(x, destination=0, source=2),
    "moveaxis of two": lambda x: np.moveaxis(x, (0, 2), (1, 0)),
    "transpose by keyword": lambda x: np.transpose(x.copy(), axes=(1, 0, 2)),
}


@pytest.mark.parametrize("f", CASES.values(), ids=CASES)
def test_fused_equals_eager(f):
    assert_agrees(f, (X,))


def test_an_op_reads_all_of_uint64():
    assert_agrees(ops.relu, (np.array([7, 2**63 + 2**20], np.uint64),))


def test_a_variance_with_no_degrees_of_freedom_is_infinite():
    assert np.isposinf(opgen.fuse(lambda x: x.var(0, ddof=3), backend="numpy")(X)).all()


def test_a_step_count_does_not_change_the_source():
    def update(x, step):
        return ops.adamw(x, x, x, x * x, step)[0] / step

    assert_agrees(update, *[(X, step) for step in (5, 6, 7)])
    fused = opgen.fuse(update)
    assert len({opgen.show(fused, X, step) for step in range(5, 12)}) <= 2


@pytest.mark.parametrize(
    ("f", "error", "advice"),
    [
        (lambda x: ops.relu([x, x]), TypeError, "np.concatenate"),
        (lambda x: x.sum(dtype="f8"), TypeError, "astype"),
        (lambda x: x[..., ...], IndexError, "single"),
    ],
)
def test_refusals(f, error, advice):
    with pytest.raises(error, match=advice):
        opgen.fuse(f)(X)
