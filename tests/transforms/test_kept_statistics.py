"""A pullback that reads the forward's row statistics gives the gradient that `grad` computes."""

import ml_dtypes
import numpy as np
import pytest

import opgen
from opgen import ops
from opgen.runtime.keeper import Keeper

SLOW = pytest.mark.exhaustive
HEAD = "inputs: [x]\noutputs: [y]\nforward: |\n  "
WRITTEN = opgen.loads(
    f"{HEAD}size = sqrt(sum(x**2, -1))\n  y = x / size\n"
    "backward: dx = (dy - y * sum(dy * y, -1)) / size"
)
WEIGHT, TARGET = np.linspace(0.5, 2, 200, dtype=np.float16), np.arange(16) * 9
TARGET[5] = -100
# Each with the shapes of what is kept for 16 rows of 200.
ROW = (16, 1)
FUNCTIONS = {
    "softmax": (ops.softmax, [ROW] * 2),
    "layer_norm": (lambda x: ops.layer_norm(x, WEIGHT), [ROW] * 3),
    "cross_entropy": (lambda x: ops.cross_entropy(x, TARGET), [ROW, ROW, (1, 1)]),
    "columns": (lambda x: ops.log_softmax(x, 0), [(1, 200)] * 2),
    "written backward": (WRITTEN, [ROW]),
    "a count": (lambda x: x / np.maximum((x > 0).sum(1, keepdims=True), 1), [ROW]),
    "draws": (lambda x: ops.rms_norm(ops.dropout(x, seed=3)[0]), [ROW]),
    "a maximum that is searched for": (lambda x: np.sin(x).max(1), []),
    "a sum that is not read": (lambda x: np.sin(x).sum(1), []),
}


@pytest.fixture
def kept(monkeypatch):
    """The statistics of the forward calls so far."""
    found, call = [], Keeper.call

    def spy(self, *args):
        results = call(self, *args)
        found.extend(results[len(self.plain.graph.outputs) :])
        return results

    monkeypatch.setattr(Keeper, "call", spy)
    return found


def normal(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def check(f, x, backend):
    """Against the gradient that computes everything again, in x's type and in float64."""
    y, pull = opgen.vjp(f, x, backend=backend)
    dy = normal(y.shape, 1).astype(y.dtype)
    plain = opgen.grad(lambda x, dy: f(x) * dy)
    exact = opgen.fuse(plain, backend="numpy")(x.astype(np.float64), dy.astype(np.float64))
    (found,), usual = pull(dy), opgen.fuse(plain, backend=backend)(x, dy)
    assert (found.dtype, y.tobytes()) == (x.dtype, opgen.fuse(f, backend=backend)(x).tobytes())
    np.testing.assert_array_equal(np.isnan(found), np.isnan(usual))
    ours, theirs = (np.nanmax(abs(each.astype(np.float64) - exact)) for each in (found, usual))
    assert ours <= 2 * theirs + 1e-15 * np.nanmax(abs(exact))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_what_is_kept(name, dtype, kept):
    f, shapes = FUNCTIONS[name]
    check(f, normal((16, 200)).astype(dtype), "numpy")
    assert [each.shape for each in kept] == shapes
    assert all(each.dtype.itemsize >= max(4, np.dtype(dtype).itemsize) for each in kept)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["softmax", "layer_norm", "cross_entropy"])
def test_hard_rows(name, backend, kept):
    x = normal((16, 200)).astype(np.float32)
    x[1] += 1e6
    x[2, 1::2], x[3], x[4, 7], x[5], x[6] = -np.inf, -np.inf, np.nan, np.nan, 1234
    check(FUNCTIONS[name][0], x, backend)
    assert kept


@SLOW
@pytest.mark.sweep
@pytest.mark.parametrize("shape", [(3, 50257), (2, 1 << 17), (3000, 9), (5, 40, 33)], ids=str)
@pytest.mark.parametrize("f", [ops.softmax, ops.layer_norm])
def test_rows_that_are_cut_up_or_strided(f, shape, backend, kept):
    x = (normal(shape[::-1] if len(shape) == 3 else shape) + 300).astype(np.float32)
    check(f, x.T if len(shape) == 3 else x, backend)
    assert kept


@pytest.mark.parametrize("shape", [(4, 100), (2000, 4), (2000, 1), (2000, 0), (0, 2000)], ids=str)
def test_nothing_is_kept_for_small_arrays_or_short_rows(shape, kept):
    x = normal(shape)
    (found,) = opgen.vjp(ops.rms_norm, x, backend="numpy")[1](x)
    np.testing.assert_allclose(found, ops.rms_norm_grad(x, None, x, backend="numpy")[0], atol=1e-12)
    assert not kept


def test_a_wider_cotangent_is_not_held_to_narrow_statistics():
    x, dy = normal((16, 200)).astype(np.float32), normal((16, 200), 1)
    (found,) = opgen.vjp(ops.softmax, x, backend="numpy")[1](dy)
    np.testing.assert_array_equal(found, ops.softmax_grad(x, dy, backend="numpy"))


def test_each_pullback_has_its_own_statistics():
    inputs, dy = [normal((16, 200)) * scale for scale in (1, 5)], normal((16, 200), 1)
    pulls = [opgen.vjp(ops.softmax, x, backend="numpy")[1] for x in inputs]
    for x, pull in 2 * list(zip(inputs, pulls)):
        np.testing.assert_allclose(pull(dy)[0], ops.softmax_grad(x, dy, backend="numpy"))
