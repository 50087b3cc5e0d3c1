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


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x * 2 if x.shape[-1] in {2, 4} else x,
        lambda x: x * {2: 5, 3: 7}.get(x.shape[-1], 0),
        lambda x: x * {"2": 5, "3": 7}[f"{x.shape[-1]}"] * len(str(5 * x.size)),
        lambda x: x * round(x.shape[-1] / 2),
        lambda x: sum(divmod(x, 0.3)) + np.std(a=x),
    ],
)
def test_python_may_use_sizes_as_numbers(f):
    fused = opgen.fuse(f, backend="numpy")
    for size in (2, 3, 2):
        np.testing.assert_allclose(fused(np.arange(1.0, size + 1)), f(np.arange(1.0, size + 1)))


def test_arithmetic_on_numpy_scalars_may_give_an_attribute():
    def f(x, keep, n):
        return ops.softmax(ops.dropout(x, 1 - keep, seed=n + 1)[0], axis=n - 1)

    fused, x = opgen.fuse(f), np.arange(12.0).reshape(3, 4)
    for keep, n in zip(np.linspace(0.3, 0.9, 4), np.array([1, 2, 1, 1])):
        np.testing.assert_allclose(fused(x, keep, n), f(x, keep, n))


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: np.var(x, correction=1), "np.var cannot be traced like this; got an unexpected"),
        (lambda x: x.max(initial=0), "np.max cannot be traced like this; it got an unexpected"),
        (lambda x: np.linalg.norm(x), "np.linalg.norm cannot be traced"),
        (lambda x: np.nextafter(x, 1), "np.nextafter cannot be traced"),
    ],
)
def test_an_unsupported_call_is_named_with_the_users_line(f, message):
    with pytest.raises(TypeError, match=f"test_eager_agreement.py:[0-9]+: .*{message}"):
        opgen.fuse(f)(np.ones(3))


def test_a_numpy_scalar_is_traced_with_its_own_value():
    text = "y = sum(x, -1, keepdims=False) if p > 0 else x"
    op = opgen.loads(f"inputs: [x]\noutputs: [y]\nattrs: {{p: {{type: float}}}}\nforward: {text}")
    fused = opgen.fuse(lambda x, p: op(x, p) * op(x, p).ndim, backend="numpy")
    np.testing.assert_array_equal(fused(np.ones((2, 3)), np.float64(1)), [3, 3])


def test_two_back_ends_cannot_both_be_named():
    x = np.ones(2)
    with pytest.raises(ValueError, match="both 'numpy' and 'cuda'"):
        opgen.fuse(lambda x: ops.relu(x, backend="numpy") + ops.relu(x, backend="cuda"))(x)
    with pytest.raises(ValueError, match="both 'numpy' and 'cuda'"):
        opgen.fuse(ops.relu, backend="numpy")(x, backend="cuda")
