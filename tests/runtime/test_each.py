"""`op.each` on NumPy arrays, against plain calls."""

import pickle
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opgen
from opgen import ops

SHAPES = [(3, 5), (), (0, 4), (70, 1100), (1,), (3, 5)]
AXPY = opgen.loads("""
name: axpy
inputs: [x, y]
outputs: [z, total]
attrs: {a: {type: float, default: 2}, n: {type: int, default: 1}}
require: [n > 0]
forward: |
  z = a * x + n * y
  total = sum(x)
""")


def arrays(shapes=SHAPES, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.standard_normal(shape, np.float32) for shape in shapes]


def assert_same(found, expected):
    assert type(found) is list
    for one, other in zip(found, expected, strict=True):
        assert_array_equal(one, other, strict=True)


def test_items_have_the_bits_of_plain_calls(backend):
    xs, ys = arrays(), arrays(seed=1)
    xs[0], ys[5] = xs[0].astype(np.float64), ys[5].T.copy().T
    for a, n in [(0.5, 1), (0.25, 2), (np.array(3.0), 4.0)]:
        found = AXPY.each(xs, tuple(ys), a, n=n, backend=backend)
        expected = [AXPY(x, y, a, n, backend=backend) for x, y in zip(xs, ys)]
        for column, wanted in zip(found, zip(*expected), strict=True):
            assert_same(column, wanted)


def test_shared_values_absent_inputs_and_gradients(backend):
    xs, (weight,) = arrays([(2, 8), (5, 8)]), arrays([8])
    for weights in (weight, 0.5, None, [weight, None], [2.0, 3.0]):
        each = weights if type(weights) is list else [weights] * 2
        expected = [ops.rms_norm(x, w, backend=backend) for x, w in zip(xs, each)]
        assert_same(ops.rms_norm.each(xs, weights, backend=backend), expected)
    dx, dweight = ops.rms_norm.grad.each(xs, weight, xs, backend=backend)
    expected = [ops.rms_norm_grad(x, weight, x, backend=backend) for x in xs]
    assert_same([*dx, *dweight], [row[at] for at in (0, 1) for row in expected])


def test_in_place_with_some_results_allocated(backend):
    xs, ys = arrays(), arrays(seed=1)
    for _ in range(2):
        expected = [2 * x + y for x, y in zip(xs, ys)]
        zs, totals = AXPY.each(xs, ys, out=([*xs[:-1], None], None), backend=backend)
        assert_same(zs, expected)
        assert [z is x for z, x in zip(zs, xs)] == [True] * 5 + [False] and len(totals) == 6


def spoiled(xs):
    """Lists for `out=` whose last item is at fault, each with its error."""
    frozen = xs[2].copy()
    frozen.flags.writeable = False
    for last, error, message in [
        (np.zeros(7, np.float32), ValueError, r"must have shape.*\(item 2 of relu.each\)"),
        (np.zeros(8), TypeError, "must have dtype.*item 2"),
        (frozen, ValueError, "read-only"),
        ("text", TypeError, "must be an array"),
        (xs[0], ValueError, "`out` of item [02] overlaps item [02]"),
        (xs[1][::-1], ValueError, "overlaps item"),
    ]:
        yield [xs[0], xs[1], last], error, message
    yield [xs[0], None, xs[1]], ValueError, "`out` of item 2 overlaps item 1"
    yield [xs[2], None, None], ValueError, "`out` of item 0 overlaps item 2"
    yield xs[0], ValueError, "overlaps item"
    yield tuple(xs[:2]), ValueError, "`x` has 3, `out` for y has 2"


def test_nothing_is_written_unless_every_item_is_valid(backend):
    xs = arrays([8] * 3)
    for _ in range(2):  # without routes, and with them
        for out, error, message in spoiled(xs):
            with pytest.raises(error, match=message):
                ops.relu.each(xs, out=out, backend=backend)
            assert_same(xs, arrays([8] * 3))
    with pytest.raises(ValueError, match="item 2"):
        AXPY.each(xs, [1.0, 1.0, np.ones(3)], out=(xs, None), backend=backend)
    with pytest.raises(ValueError, match="n > 0"):
        AXPY.each(xs, xs, n=0, out=(xs, None), backend=backend)
    assert_same(xs, arrays([8] * 3))


def test_items_that_need_python(backend):
    """Interleaved views, an `out` that overlaps its own input, and an array that is converted."""
    table, line, swapped = arrays([(6, 3), 9, 4])
    expected = [np.maximum(x, 0) for x in (*table.T, line[:-1], swapped)]
    xs = [*table.T, line[:-1], swapped.astype(">f4")]
    found = ops.relu.each(xs, out=[*table.T, line[1:], swapped], backend=backend)
    assert_same(found, expected)
    assert_same(list(table.T), expected[:3])


def test_items_draw_as_plain_calls_do(backend):
    xs = arrays([200, 200, 0, 300])
    for seed in (None, None, 7):
        opgen.manual_seed(1)
        expected = [ops.dropout(x, seed=seed, backend=backend)[1] for x in [*xs, xs[0]]]
        opgen.manual_seed(1)
        with pytest.raises(TypeError):
            ops.dropout.each([xs[0], "text"], out=([xs[0].copy(), None], None), backend=backend)
        _, masks = ops.dropout.each(xs, seed=seed, backend=backend)
        assert_same([*masks, ops.dropout(xs[0], seed=seed, backend=backend)[1]], expected)


def test_python_does_no_work_for_each_item():
    def functions_run(count):
        xs, seen = arrays([(4, 3), 9] * count), []
        AXPY.each(xs, xs, 0.5, out=(xs, None), backend="cpu")
        sys.setprofile(lambda frame, event, _: seen.append(frame.f_code.co_name))
        AXPY.each(xs, xs, 0.25, 3, out=(xs, None), backend="cpu")
        sys.setprofile(None)
        return seen

    assert functions_run(1) == functions_run(50)


def test_more_shapes_than_a_dispatcher_has_routes():
    xs = arrays(range(600))
    assert_same(ops.relu.each(xs, backend="cpu"), [np.maximum(x, 0) for x in xs])


def test_lists_that_are_empty_or_missing():
    assert ops.relu.each([]) == [] and AXPY.each([], 1.0, out=([], None)) == ([], [])
    with pytest.raises(TypeError, match="takes a list of arrays"):
        ops.relu.each(np.ones(3))
    with pytest.raises(TypeError, match="`a` must be a number"):
        AXPY.each(arrays([1, 1]), 1.0, a=[1.0, 2.0])


def test_it_is_traced_and_pickled():
    xs = arrays([3, 4])
    expected = [np.maximum(x, 0) for x in xs]
    traces = []

    def both(a, b):
        traces.append(1)
        return ops.relu.each([a, b])

    fused = opgen.fuse(both, backend="numpy")
    for _ in range(4):
        assert_same(fused(*xs), expected)
    assert len(traces) == 1
    assert_same(pickle.loads(pickle.dumps(ops.relu.each))(xs), expected)
    assert len(pickle.loads(pickle.dumps(AXPY.each))(xs, xs, backend="numpy")) == 2
