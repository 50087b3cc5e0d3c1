"""The random stream, against a Philox written here in Python ints."""

import math

import numpy as np
import pytest
from language_support import close, op, same, table

import opgen

SEED = 0xFEDCBA9876543210


def philox(counter, key):
    for _ in range(10):
        high0, low0 = divmod(counter[0] * 0xD2511F53, 2**32)
        high1, low1 = divmod(counter[2] * 0xCD9E8D57, 2**32)
        counter = high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0
        key = (key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32
    return counter


def draw(k, *shape, seed=SEED):
    key = seed % 2**32, seed >> 32
    words = [philox((i // 4, 0, k, 0), key)[i % 4] for i in range(math.prod(shape))]
    return (np.reshape(words, shape) >> 8) * 2.0**-24


def test_the_reference_meets_a_known_answer_of_random123():
    result = philox((0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344), (0xA4093822, 0x299F31D0))
    assert result == (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1)


def test_draws_are_numbered_in_the_order_of_the_text(backend):
    forward = """
        unused = uniform()
        a = uniform() if first else uniform()
        if not first:
            skipped = normal()
        b = uniform() - 2 * uniform(axes=(2, 0))
        c = normal()
        e = uniform(axes=-2)
        f = uniform(axes=())
    """
    function = op(forward, "[x, w]", "[a, b, c, e, f]", attrs="{first: {type: bool}}")
    shape = (2, 3, 7)
    for first in (True, False):
        a, b, c, e, f = function(
            np.ones((3, 7)), np.ones((2, 1, 1)), first, seed=SEED, backend=backend
        )
        same(a, draw(1 if first else 2, *shape))
        same(b, draw(5, *shape) - 2 * draw(6, 2, 1, 7))
        radius = np.sqrt(-2 * np.log(1 - draw(7, *shape)))
        close(c, radius * np.cos(2 * np.pi * draw(8, *shape)), 1e-12, 1e-14)
        same(e, draw(9, 1, 3, 1))
        same(f, draw(10, 1, 1, 1))


def test_a_called_op_draws_in_place_over_its_own_inputs(backend):
    formulas = ["uniform()", "dropout(w)[1]", "dropout(x * uniform())[1]", "uniform()"]
    a, b, c, e = table(formulas, "[x, w]")(np.ones((3, 9)), np.ones(9), seed=SEED, backend=backend)
    same([a, c, e], [draw(0, 3, 9), draw(3, 3, 9) >= 0.5, draw(4, 3, 9)])
    same(b, draw(1, 9) >= 0.5)


def test_an_input_with_along_counts_as_it_is_laid(backend):
    function = op("y = uniform()", "{x: {}, w: {along: 0}}")
    same(function(np.ones((2, 5)), np.ones(2), seed=SEED, backend=backend), draw(0, 2, 5))


def test_a_draw_needs_inputs_that_broadcast():
    function = op("y = uniform() * sum(x) * sum(w)", "[x, w]")
    with pytest.raises(ValueError, match="do not broadcast"):
        function(np.ones(2), np.ones(3))


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_comparing_a_draw_with_an_attribute_is_exact(backend, dtype):
    tests = [text for s in ["<", "<=", ">", ">=", "==", "!="] for text in (f"u {s} p", f"p {s} u")]
    forward = "u = uniform()\n" + "\n".join(f"y{at} = {text}" for at, text in enumerate(tests))
    outputs = str([f"y{at}" for at in range(len(tests))])
    function, u = op(forward, outputs=outputs, attrs="{p: {type: float}}"), draw(0, 5)
    for p in (u[2], np.nextafter(u[2], 0), np.nextafter(u[2], 1), 0, 1, -np.inf, np.nan):
        results = function(np.ones(5, dtype), p, seed=SEED, backend=backend)
        same(results, [eval(text, {"u": u, "p": p}) for text in tests], f"p = {p}")


@pytest.mark.parametrize(
    "chosen",
    ["uniform() if on else uniform()", "uniform() if on else 1", "where(x > 0, uniform(), 0)"],
)
def test_a_draw_that_comes_through_a_choice_is_compared_exactly(backend, chosen):
    function = op(f"y = ({chosen}) >= p", attrs="{p: {type: float}, on: {type: bool}}")
    u = draw(0, 5)
    p = np.nextafter(u[2], 1)
    same(function(np.ones(5, np.float32), p, True, seed=SEED, backend=backend), u >= p)


def test_a_draw_may_take_the_shape_of_any_value(backend):
    function = table(["uniform(like=w)", "uniform(axes=0, like=sum(x, 1) + w)"], "[x, w]")
    first, second = function(np.ones((3, 9)), np.ones(9), seed=SEED, backend=backend)
    same(first, draw(0, 9))
    same(second, draw(1, 3, 1))


def test_a_backward_redraws_the_forwards_names_and_numbers_its_own_from_zero(backend):
    forward = "first = uniform()\nsecond = uniform()\ny = x * second"
    function, x = op(forward, backward="dx = dy * second + uniform()"), np.ones(9)
    same(function.grad(x, 2 * x, seed=SEED, backend=backend), 2 * draw(1, 9) + draw(0, 9))
    with pytest.raises(TypeError, match=r"op_grad draws .* `seed=`"):
        function.grad(x, x, backend=backend)


def test_a_derived_gradient_redraws_inside_called_ops(backend):
    function, x = op("y = dropout(x * uniform())[0]"), np.ones(9)
    expected = 2 * draw(0, 9) * (draw(1, 9) >= 0.5)
    same(function.grad(x, x, seed=SEED, backend=backend), expected)


def test_calls_without_a_seed_follow_the_pinned_sequence(backend):
    function, x = op("y = uniform()"), np.ones(6)
    opgen.manual_seed(0)
    for seed in (0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4):  # SplitMix64 from 0
        same(function(x, backend=backend), draw(0, 6, seed=seed))
    for seed in (0, 2**64 - 1):
        same(function(x, seed=seed, backend=backend), draw(0, 6, seed=seed))


@pytest.mark.parametrize(
    ("seed", "error"), [(-1, ValueError), (2**64, ValueError), (1.0, TypeError), (True, TypeError)]
)
def test_a_seed_is_an_int_of_64_bits(seed, error):
    with pytest.raises(error, match="op: `seed`"):
        op("y = uniform()")(1.0, seed=seed)
