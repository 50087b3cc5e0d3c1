"""A repeated call is answered in C. It must do what the first one did, and notice every change."""

import itertools

import numpy as np
import pytest

import opgen
from opgen import ops

PAIR = opgen.loads("inputs: [a, b]\noutputs: [s, d]\nforward: |\n  s = a + b\n  d = a - 2 * b")


def elu(x, alpha):
    return np.where(x > 0, x, alpha * np.expm1(x))


@pytest.mark.parametrize("wrap", [lambda f: f, opgen.fuse], ids=["op", "fused"])
def test_an_attribute_given_as_an_array_is_read_on_each_call(wrap):
    f, x = wrap(lambda x, alpha: ops.elu(x, alpha)), np.linspace(-2, 2, 5)
    for alpha in (0.5, 2.0, -3.0):
        np.testing.assert_allclose(f(x, np.array(alpha)), elu(x, alpha))


def test_axes_given_as_an_array_are_read_on_each_call():
    x = np.arange(6.0).reshape(2, 3)
    for axis in (0, 1, 0):
        expected = np.exp(x) / np.exp(x).sum(axis, keepdims=True)
        np.testing.assert_allclose(ops.softmax(x, np.array([axis])), expected)


@pytest.mark.parametrize("step", [1, -1, 2])
def test_out_overlaps_the_inputs_in_another_way_on_each_call(step):
    """All four arrays are windows of one length, so that only their addresses tell calls apart."""
    starts, length = (0, 1, 100, 200, 300), 40
    for _, (a, b, s, d) in itertools.product(range(2), itertools.product(starts, repeat=4)):
        memory = np.arange(400.0)
        expected = memory.copy()

        def window(array, start):
            return array[start : start + length * abs(step)][::step]

        arguments = window(memory, a), window(memory, b)
        out = window(memory, s), window(memory, d)
        if np.shares_memory(*out):
            with pytest.raises(ValueError, match="overlap"):
                PAIR(*arguments, out=out)
        else:
            first, second = (each.copy() for each in arguments)
            window(expected, s)[:], window(expected, d)[:] = first + second, first - 2 * second
            found = PAIR(*arguments, out=out)
            assert found[0] is out[0] and found[1] is out[1]
        np.testing.assert_array_equal(memory, expected)


def test_out_is_checked_on_each_call():
    x, y = np.linspace(-2, 2, 5), np.empty(5)
    for _ in range(2):
        assert ops.elu(x, out=y) is y
        assert PAIR(x, x, out=(None, y))[1] is y
    with pytest.raises(TypeError, match="tuple"):
        PAIR(x, x, out=y)
    y.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        ops.elu(x, out=y)
    for _ in range(2):
        swapped = np.empty(5, ">f8")
        assert ops.elu(x, out=swapped) is swapped
        np.testing.assert_allclose(swapped, elu(x, 1))


def test_each_pullback_redraws_the_masks_of_its_own_call():
    def twice(x):
        return ops.dropout(ops.dropout(x, 0.3)[0], 0.3)[0]

    x = np.ones(500, np.float32)
    calls = [opgen.vjp(twice, x) for _ in range(3)]
    assert len({y.tobytes() for y, _ in calls}) == 3
    for y, pullback in calls * 2:
        np.testing.assert_allclose(pullback(x)[0], y, rtol=1e-6)


def test_a_tuple_is_no_seed():
    x = np.ones(4)
    for _ in range(2):
        ops.dropout(x, seed=1)
    with pytest.raises(TypeError, match="seed"):
        ops.dropout(x, seed=(1,))
