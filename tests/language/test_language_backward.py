"""Written backwards, `saves` and cotangents."""

import inspect

import numpy as np
import pytest
from language_support import close, floats, op, random, same

import opgen


def test_a_written_backward_replaces_the_derived_one_and_reads_forward_names(backend):
    function = op("t = x + 1\nt = t * 2\ndx = 7\ny = t", backward="dx = dy * t")
    same(function.grad(floats(1, 2), floats(1, 10), backend=backend), [4, 60])


@pytest.mark.parametrize(
    "written",
    ["dy * x + 2 * b", "-(-2 * b - dy * x)", "dy * x\ndb += 2 * b", "2 * b\ndb = dy * x + db"],
)
def test_each_top_level_term_is_unbroadcast_on_its_own(backend, written):
    backward = f"dx = dy * b\ndb = {written}"
    x, b, dy = random(4, 3), random(3), random(4, 3, seed=1)
    dx, db = op("y = x * b", "[x, b]", backward=backward).grad(x, b, dy, backend=backend)
    close(dx, dy * b)
    close(db, (dy * x).sum(0) + 2 * b)


def test_a_gradient_smaller_than_its_input_is_broadcast(backend):
    function = op("y = sum(x) + w", "{x: {}, w: {along: 0}}", backward="dx = sum(dy)\ndw = dy")
    dx, dw = function.grad(np.ones((2, 3)), np.ones(2), [[1.0], [2.0]], backend=backend)
    same(dx, np.full((2, 3), 3))
    same(dw, [1, 2])


OPTIONAL = {"inputs": "{x: {}, w: {default: null}}", "attrs": "{twice: {type: bool}}"}
NESTED = """
    dx = dy
    if twice:
        if w is not None:
            dw = 2 * dy
    elif w is not None:
        dw = dy
"""


@pytest.mark.parametrize(
    "backward", [NESTED, "dx = dy\ndw = None if w is None else dy * (2 if twice else 1)"]
)
def test_an_optional_inputs_gradient_is_needed_only_where_it_is_present(backend, backward):
    function, x = op("y = x", backward=backward, **OPTIONAL), floats(3)
    same(function.grad(x, x, x, True, backend=backend)[1], [6])
    same(function.grad(x, x, x, False, backend=backend)[1], [3])
    assert function.grad(x, None, x, True, backend=backend)[1] is None


def test_an_optional_inputs_gradient_is_never_silently_zero():
    with pytest.raises(opgen.OpdefError, match="`dw` is not assigned on every branch"):
        op("y = x", backward="dx = dy\nif twice:\n    dw = dy", **OPTIONAL)


@pytest.mark.parametrize("backward", [None, "dx = dp * exp(x) + dq * 2"])
def test_a_cotangent_of_none_is_zero_even_beside_inf(backend, backward):
    function = op("p = exp(x)\nm = x > 0\nq = 2 * x", outputs="[p, m, q]", backward=backward)
    x = floats(0, 1000)
    assert list(inspect.signature(function.grad).parameters)[:3] == ["x", "dp", "dq"]
    same(function.grad(x, None, floats(1, 3), backend=backend), [2, 6])
    same(function.grad(x, None, None, backend=backend), [0, 0])


def test_a_cotangent_may_broadcast_to_its_output_but_not_beyond(backend):
    function, x, b = op("y = x + b", "[x, b]"), np.ones((4, 3)), np.ones(3)
    same(function.grad(x, b, 1.0, backend=backend)[1], [4, 4, 4])
    with pytest.raises(ValueError, match=r"op_grad requires dy fits the output y.*\(2, 4, 3\)"):
        function.grad(x, b, np.ones((2, 4, 3)), backend=backend)


@pytest.mark.parametrize("backward", [None, "dx = dy * y"])
def test_saving_the_output_alone(backend, backward):
    function = op("y = exp(x)", saves="[y]", backward=backward)
    dx = function.grad(y=floats(-2, 3), dy=np.float16([5, 7]), backend=backend)
    assert dx.dtype == np.float16
    same(dx, [-10, 21])
    same(function.grad(floats(-2, 3), None, backend=backend), [0, 0])


def test_saves_gives_the_order_of_the_arguments_and_may_be_empty(backend):
    function = op("y = a / b", "[a, b]", saves="[y, b, a]")
    same(function.grad(floats(10), floats(2), floats(1), floats(1), backend=backend), [[0.5], [-5]])
    same(op("y = 3 * x", saves="[]").grad(floats(1, 2), backend=backend), [3, 6])


def test_a_saved_mask_makes_the_seed_needless(backend):
    function = op("m = uniform() < 0.5\ny = where(m, x, 0)", outputs="[y, m]", saves="[m]")
    same(function.grad([True, False], floats(2, 3), backend=backend), [2, 0])


def test_backward_none_leaves_no_gradient():
    assert not hasattr(
        opgen.loads("{inputs: x, outputs: y, forward: y = x, backward: none}"), "grad"
    )
