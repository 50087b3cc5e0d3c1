"""NumPy code that indexes, reshapes and scans means under `fuse` what it means without it."""

import numpy as np
import pytest

import opgen

pytestmark = pytest.mark.filterwarnings("error::opgen.TraceWarning")

TABLE = np.arange(60.0).reshape(20, 3)


def fuse(f):
    return opgen.fuse(f, backend="numpy")


def arguments(shape, dtype="float64"):
    """An array, and positions that fit each of its axes from either end."""
    rng = np.random.default_rng(sum(shape))
    x = rng.uniform(-1.5, 1.5, shape)
    x = {"bool": x > 0, "int8": x * 80, "uint64": (x + 1.5) * 6e18}.get(dtype, x).astype(dtype)
    return x, rng.integers(-min(shape), min(shape), (2, 5))


def assert_same(found, expected, dtypes=True):
    if isinstance(expected, list | tuple):
        assert type(found) is type(expected)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair, dtypes)
        return
    assert found.shape == expected.shape
    assert found.dtype == expected.dtype or not dtypes
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(found, expected, rtol=2e-5, atol=2e-6)
    else:
        assert found.tolist() == expected.tolist()


def assigned(x, i):
    y = x.copy()
    y[0], y[1:, ::-2, -1] = x[1], 1
    y[..., :2] += x[..., 2:4]
    y[[2, 0], :, [1, -1]] = x[:2, :, 0]
    y[y > 1] = 0
    y[i[0, 0], i[0, 1]] = x[None, 0, 0]
    return y


def interleaved(x, i):
    y, z = np.empty_like(x), np.full_like(x, 3, shape=(2, x.shape[-1]))
    y[..., ::2], y[..., 1::2] = x[..., 1::2], x[..., ::2]
    z[0, : x.shape[-1] // 2] = x[0, 0, 1::2]
    return y, z


def accumulated(x, i):
    y, z = np.zeros_like(x), x.copy()
    np.add.at(y, i, x[0])
    np.add.at(y, (i[0], i[1], 2), x[0, 0, 0])
    np.add.at(y, (i[0, 0], slice(1, None), 2), x[0, 0, 0])
    np.put_along_axis(z, x.argmax(1, keepdims=True), 1, 1)
    return y, z


# These give their array's own dtype.
MOVES = {
    "ints": lambda x, i: (x[1], x[-1, 2], x[0, -2, 1], x[..., np.int8(2)], x[x.shape[0] - 1]),
    "slices": lambda x, i: (x[1:], x[:, ::-1], x[:99, 3:0:-2, -5::3], x[2:1], x[()], x[-(2**70) :]),
    "halves": lambda x, i: (x[..., : x.shape[-1] // 2], x[None, ..., x.shape[-1] // 2 :, None]),
    "an array": lambda x, i: (x[i], x[:, i], x[..., i, None], x[1:, i[0], ::2], x[i[0, 0]]),
    "an array and ints": lambda x, i: (x[1, :, i], x[:, i, 1], x[None, 1, ..., i], x[:, 0, ..., i]),
    "lists": lambda x, i: (x[[2, -1, 0]], x[:, [[1], [0]]], x[[]], x[range(2), (0, 1)]),
    "several arrays": lambda x, i: (x[i, i[0]], x[i[0], :, i], x[:, i, -1 - i], x[i, i[::-1], i]),
    "take": lambda x, i: (np.take(x, i), x.take(i, 1), np.take(x, [1, -1], axis=-1), x.take(7)),
    "modes": lambda x, i: (np.take(x, i * 9, 1, mode="wrap"), x.take(i * 9, mode="clip")),
    "take_along_axis": lambda x, i: (
        np.take_along_axis(x, i[:1, None], -1),
        np.take_along_axis(x, x.argmax(0, keepdims=True), axis=0),
        np.take_along_axis(x, i[0], None),
    ),
    "roll": lambda x, i: (np.roll(x, 5), np.roll(x, -9, 1), np.roll(x, (1, 0, 2), (0, 1, 0))),
    "flip": lambda x, i: (np.flip(x), np.flip(x, (0, -1)), np.flipud(x), np.fliplr(x)),
    "pad": lambda x, i: (np.pad(x, 1), np.pad(x, ((0, 0), (2, 0), (1, 3)), constant_values=(1, 2))),
    "paddings": lambda x, i: [
        np.pad(x[:1], (2, 9), mode) for mode in ("edge", "wrap", "reflect", "symmetric")
    ],
    "splits": lambda x, i: (np.split(x, [1, -1, 50], 1), np.array_split(x, 4, -1), np.split(x, 1)),
    "merges": lambda x, i: (x.ravel(), x.T.flatten(), x.reshape(-1, x.shape[-1]), x.reshape(-1, 2)),
    "divisions": lambda x, i: (
        x.reshape(*x.shape[:2], 2, -1),
        x.reshape(x.shape[0], 1, -1, 2, 1),
        np.reshape(x, x.shape[::-1]),
        x[:1, :1, :1].reshape(()),
        x[:0].reshape(5, 0, 7),
        x[:, :0].reshape(-1, x.shape[-1]),
    ),
    "repeats": lambda x, i: (np.repeat(x, 2), x.repeat(3, 1), np.repeat(x[:3], [2, 0, 1], 0)),
    "tiles": lambda x, i: (np.tile(x, 2), np.tile(x, (2, 1, 3, 0)), np.tile(x[0, 0, 0], 2)),
    "broadcasts": lambda x, i: np.broadcast_to(x[:, :1], (2, *x.shape)),
    "rows": lambda x, i: ([*x], np.unstack(x, axis=1)),
    "assignments": assigned,
    "new arrays": interleaved,
    "sums in place": accumulated,
}
COMPUTED = {
    "cumsum": lambda x, i: (np.cumsum(x), x.cumsum(1), np.add.accumulate(x), x.cumsum(0, "int16")),
    "cumprod": lambda x, i: (np.cumprod(x, -1), np.multiply.accumulate(x, 1)),
    "cumulative": lambda x, i: (
        np.cumulative_sum(x, axis=1, include_initial=True),
        np.cumulative_prod(x[0, 0], include_initial=True),
    ),
    "extremes": lambda x, i: (np.maximum.accumulate(x, -1), np.minimum.accumulate(x, axis=1)),
    "truths so far": lambda x, i: (np.logical_or.accumulate(x), np.logical_and.accumulate(x, 2)),
    "diff": lambda x, i: (np.diff(x), np.diff(x, 2, 0, x[:1]), np.diff(x, append=x[0, 0, 0])),
    "stacks": lambda x, i: (np.stack([x, x[::-1]], -2), np.hstack([x, x]), np.vstack([*x[0]])),
    "positions": lambda x, i: (x.argmax(), np.argmin(x, 1), x.argmax(axis=-1, keepdims=True)),
    "truths": lambda x, i: (x.any(), np.all(x, 0), (x > 1).any((0, 2), keepdims=True)),
}
CODE = MOVES | COMPUTED


@pytest.mark.parametrize("name", CODE)
def test_code_keeps_its_meaning_for_other_sizes_and_types(name):
    f, fused = CODE[name], fuse(CODE[name])
    for shape in [(3, 4, 6), (4, 7, 4)]:
        assert_same(fused(*arguments(shape)), f(*arguments(shape)))
    for dtype in ("float32", "int8", "uint64", "bool"):
        given = arguments((3, 4, 6), dtype)
        if name in MOVES or dtype != "uint64":  # A computed one is returned as an int64.
            assert_same(fused(*given), f(*given), name in MOVES or dtype == "float32")


@pytest.mark.parametrize("name", [*MOVES, "cumprod", "cumulative", "extremes", "diff", "stacks"])
def test_gradients_match_differences(name):
    def loss(x, i):
        pending, total = [CODE[name](x, i)], 0
        while pending:
            each = pending.pop()
            if isinstance(each, list | tuple):
                pending += each
            else:
                total = total + np.sin(each + len(pending)).sum()
        return total

    x, i = arguments((3, 4, 6))
    step = 1e-6 * np.random.default_rng(0).normal(size=x.shape)
    found = np.vdot(opgen.grad(loss, backend="numpy")(x, i), step)
    assert found == pytest.approx((loss(x + step, i) - loss(x - step, i)) / 2, rel=1e-5)


def test_on_every_back_end(backend):
    def f(x, i):
        y = np.pad(x, ((0, 0), (1, 0), (0, 0)), "edge")[i, i[0]].reshape(-1, 3)
        y[::2] += np.roll(y, 1, 0)[1::2]
        return y.cumprod(-1)

    given = arguments((3, 4, 6))
    assert_same(opgen.fuse(f, backend=backend)(*given), f(*given))


def test_logaddexp_accumulates_without_overflow():
    x = np.array([[-np.inf, -np.inf, -2000, -2001, 900, 3], [1, np.inf, 2, np.nan, 0, 0]])
    with np.errstate(invalid="ignore"):
        assert_same(fuse(lambda x: np.logaddexp.accumulate(x, 1))(x), np.logaddexp.accumulate(x, 1))


def test_ints_keep_their_own_type_through_a_move():
    def f(x, i):
        return (x + x)[i] * 3, np.roll(x * x, 1) // 2, np.pad(x + x, 1, constant_values=100) * 2

    given = arguments((3, 4, 6), "int8")
    assert_same(fuse(f)(*given), f(*given), dtypes=False)


def test_a_decision_sees_the_roundings_before_a_move():
    def f(x, i):
        y = (x + 1) - 1
        return y[i] > 0, np.roll(y, 1) > 0, y[::-1].any(), y.argmax(), np.maximum.accumulate(y) > 0

    x, i = np.array([1e-4, 2e-4, 0], np.float16), np.array([1, 0])
    assert_same(fuse(f)(x, i), f(x, i))


def test_one_trace_serves_every_size():
    traces = []

    def f(x, i):
        traces.append(1)
        batch, time, width = x.shape
        heads = np.roll(x, 1, 1).reshape(batch, time, 4, width // 4)[:, ::-1, 0, 1:]
        return np.pad(heads, 1).cumsum(1)[i].reshape(-1), x.reshape(batch * time, width)

    fused = fuse(f)
    for shape in [(3, 4, 12), (1, 1, 4), (5, 2, 8)]:
        assert_same(fused(*arguments(shape)), f(*arguments(shape)))
    assert len(traces) == 1 + 3


def test_a_reshape_follows_sizes_that_group_differently():
    for f in (lambda x: x.reshape(4, -1), lambda x: x.reshape(-1, 6), lambda x: x.reshape(2, 2, 6)):
        fused = fuse(f)
        for shape in [(4, 1, 6), (2, 2, 6), (1, 24, 1), (3, 2, 4), (4, 3, 2)]:
            x, _ = arguments(shape)
            assert_same(fused(x), f(x))


def test_an_array_that_is_closed_over_may_be_indexed():
    def f(x, i):
        return TABLE[i] * x[0, 0, :3] + np.take(TABLE, i + 1, 0), np.take_along_axis(
            TABLE, i.T[:, :1], 0
        )

    fused = fuse(f)
    for shape in [(3, 4, 6), (4, 7, 4)]:
        assert_same(fused(*arguments(shape)), f(*arguments(shape)))


def test_sizes_in_an_array_that_is_closed_over_are_followed():
    cuts, x = np.array([1, 3]), np.arange(6.0)
    fused = fuse(lambda x: np.split(x, cuts))
    for _ in range(2):
        assert_same(fused(x), np.split(x, cuts))
        cuts += 1


@pytest.mark.parametrize("f", [lambda x: x[3], lambda x: x[[0, -4]], lambda x: x.take([3])])
def test_a_literal_index_is_checked_in_every_call(f):
    fused = fuse(f)
    with pytest.raises(IndexError):
        fused(np.ones(3))
    fused(np.ones(4))
    with pytest.raises(IndexError):
        fused(np.ones(3))


def test_a_traced_index_out_of_range_finds_nothing_and_changes_nothing():
    def f(x, i):
        y = x.copy()
        y[0, i] = 9
        return x[0, i], x.astype(int)[i, 1], x[i, i], y

    x, i = np.array([[1.0, 2], [3, 4]]), np.array([2, -3, -(2**63), 2**63 - 1, -1])
    nan = [np.nan] * 4
    expected = [*nan, 2], [0, 0, 0, 0, 4], [*nan, 4], [[1, 9], [3, 4]]
    assert_same(fuse(f)(x, i), tuple(map(np.array, expected)), dtypes=False)


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (lambda x: x[x > 0], TypeError, "mask"),
        (lambda x: x[x], IndexError, "valid indices"),
        (lambda x: x[0, 0, 0], IndexError, "too many"),
        (lambda x: x[::0], ValueError, "zero"),
        (lambda x: x.reshape(4, -1), ValueError, "cannot reshape"),
        (lambda x: x.reshape(-1, order="F"), TypeError, "order"),
        (lambda x: np.pad(x, 1, "mean"), TypeError, "mode"),
        (lambda x: np.pad(x, 1, "reflect", reflect_type="odd"), TypeError, "reflect_type"),
        (lambda x: np.pad(x, -1), ValueError, "width"),
        (lambda x: np.repeat(x, x.argmax(1), 0), TypeError, "not known"),
        (lambda x: np.cumsum(x, out=np.ones(6)), TypeError, "written"),
        (lambda x: x.copy().__setitem__(0, x), ValueError, "broadcast"),
    ],
)
def test_refusals(f, error, message):
    with pytest.raises(error, match=message):
        fuse(f)(np.ones((2, 3)))


def test_an_assignment_warns_where_it_is_lost():
    def through_a_view(x):
        y = x * 2
        y.reshape(-1)[0] = 1
        return y

    for f, message in [(through_a_view, "another view"), (lambda x: x.__setitem__(0, 1), "caller")]:
        with pytest.warns(opgen.TraceWarning, match=message):
            fuse(lambda x, f=f: (f(x), x))(np.ones((2, 3)))
