"""Optional inputs, `along`, attributes, branches, reductions and shape functions."""

import inspect

import numpy as np
import pytest
from language_support import close, finite_differences, floats, op, random, same, table

inf = np.inf


def test_optional_and_defaulted_inputs(backend):
    function = op(
        "y = gain * (x if w is None else x * w)", "{x: {}, w: {default: null}, gain: {default: 2}}"
    )
    x, w, dy = floats(1, 2), floats(3, 4), floats(1, 10)
    same(function(x, backend=backend), [2, 4])
    same(function(x, w, backend=backend), [6, 16])
    dx, dw, dgain = function.grad(x, None, 2, dy, backend=backend)
    assert (dx.tolist(), dw, dgain.tolist()) == ([2, 20], None, 21)


@pytest.mark.parametrize("forward", ["y = x * w", "y = w", "y = x + sum(w)", "y = x * eps"])
def test_computing_with_an_absent_value_names_it(backend, forward):
    function = op(forward, "{x: {}, w: {default: null}}", attrs="{eps: {type: float, default: ~}}")
    with pytest.raises(TypeError, match=r"op: `(w|eps)` is None"):
        function(floats(1), backend=backend)


def test_inputs_without_a_gradient_are_left_out(backend):
    inputs = "{a: {grad: false}, n: {dtype: int}, x: {}, m: {dtype: bool}}"
    function = op("y = where(m, a * n * x, 0)", inputs)
    same(
        function.grad(floats(2, 2), [3, 3], floats(5, 5), [True, False], 1, backend=backend), [6, 0]
    )


@pytest.mark.parametrize(
    ("axis", "shape", "laid"),
    [
        (1, (3,), lambda w: w[:, None]),
        (-3, (2,), lambda w: w[:, None, None]),
        ((0, 2), (2, 4), lambda w: w[:, None, :]),
        ((2, 0), (4, 2), lambda w: w.T[:, None, :]),
        (1, (1,), lambda w: w),
    ],
)
def test_along_lays_an_input_on_axes_in_the_order_given(backend, axis, shape, laid):
    function = op("y = x * w", "{x: {}, w: {along: axis}}", attrs="{axis: {type: axes}}")
    x, w, dy = random(2, 3, 4), random(*shape), random(2, 3, 4, seed=1)
    close(function(x, w, axis, backend=backend), x * laid(w))
    expected = finite_differences(lambda x, w: (x * laid(w) * dy).sum(), [x, w])
    for actual, wanted in zip(function.grad(x, w, dy, axis, backend=backend), expected):
        close(actual, wanted, 1e-6, 1e-8)


def test_along_refuses_a_size_that_does_not_fit():
    function = op("y = x * w", "{x: {}, w: {along: 1}}")
    with pytest.raises(ValueError, match=r"op: shape \(4,\) does not lie along axis 1"):
        function(np.ones((2, 3, 4)), np.ones(4))


def test_the_signature_has_inputs_then_attributes():
    attrs = "{a: {type: int}, p: {type: float, default: 0.5}, q: {type: float, sets: p = 1 - q}}"
    function = op("y = x * w * uniform()", "{x: {}, w: {default: 1}}", attrs=attrs)
    for each, positional in (
        (function, ["x", "w", "p"]),
        (function.grad, ["x", "w", "dy", "a", "p"]),
    ):
        parameters = inspect.signature(each).parameters
        assert [p.name for p in parameters.values() if p.kind != p.KEYWORD_ONLY] == positional
        assert list(parameters)[-4:] == ["q", "out", "backend", "seed"]
    assert inspect.signature(function.grad).parameters["w"].default is inspect.Parameter.empty


def test_sets_is_a_second_spelling(backend):
    attrs = "{p: {type: float, default: 0.25}, keep: {type: float, sets: p = 1 - keep}}"
    function = op("y = x * p", attrs=attrs, require="[0 <= p <= 1]")
    x = floats(8)
    for given, expected in (({}, 2), ({"p": 0.5}, 4), ({"keep": 0.125}, 7), ({"keep": None}, 2)):
        same(function(x, **given, backend=backend), [expected])
        same(function.grad(x, x, **given, backend=backend), [expected])
    with pytest.raises(TypeError, match="`p` or `keep`, not both"):
        function(x, p=0.25, keep=0.5, backend=backend)
    with pytest.raises(ValueError, match=r"0 <= p <= 1, but got p = -1.0, keep = 2.0"):
        function(x, keep=2, backend=backend)


def test_sets_of_a_required_attribute_an_axis_and_an_enum():
    attrs = """
      axis: {type: axis}
      dim: {type: axis, sets: axis = dim}
      how: {type: enum, choices: [sum, mean], default: sum}
      average: {type: bool, sets: 'how = "mean" if average else "sum"'}"""
    function = op("y = sum(x, axis) if how == 'sum' else mean(x, axis)", attrs=attrs)
    x = np.ones((2, 3))
    same(function(x, 0, backend="numpy"), [[2, 2, 2]])
    same(function(x, dim=1, average=True, backend="numpy"), [[1], [1]])
    with pytest.raises(TypeError, match="a value for `axis`"):
        function(x)


def test_require_quotes_the_condition_the_values_and_the_hint():
    require = """
      - 0 <= p <= 1
      - ndim(x) == 2, "pass a matrix"
      - |
        w is None or size(w, 0) == size(x, 1)
        p != 0.75"""
    function = op(
        "y = x", "{x: {}, w: {default: null}}", attrs="{p: {type: float}}", require=require
    )
    x = np.ones((2, 3))
    same(function(x, p=1, backend="numpy"), x)
    for call, message in [
        (lambda: function(x, p=np.nan), "op requires 0 <= p <= 1, but got p = nan"),
        (lambda: function(x, p=0.75), "p != 0.75"),
        (lambda: function(x[0], p=0), r"ndim\(x\) = 1.*; pass a matrix"),
        (lambda: function(x, x, p=0), r"size\(w, 0\) = 2, size\(x, 1\) = 3"),
        (lambda: function.grad(x, None, x, p=2), "op_grad requires 0 <= p <= 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


BRANCHES = """
    t = x
    if mode == "a":
        t = t * 2
    elif mode in ("b", "c") and not flag:
        t += 10
        if k > 1 or eps is None:
            t, s = -t, t
            t = t + 3 * s
    else:
        pass
    y = t
    y = y + (eps or 0.5) if mode != "c" else y * k
"""


@pytest.mark.parametrize(
    "values",
    [("a", False, 0, None), ("b", False, 2, 3.0), ("c", False, 1, 0.0), ("b", True, 1, 0.0)],
)
def test_branches_mean_what_they_mean_in_python(backend, values):
    attrs = """{mode: {type: enum, choices: [a, b, c]}, flag: {type: bool}, k: {type: int},
      eps: {type: float, default: null}}"""
    names = dict(zip(("mode", "flag", "k", "eps"), values), x=floats(1, 2))
    exec(inspect.cleandoc(BRANCHES), names)
    same(op(BRANCHES, attrs=attrs)(floats(1, 2), *values, backend=backend), names["y"])


def test_axes_on_a_branch_not_taken_need_not_fit(backend):
    function = op("y = sum(x, 2) if ndim(x) > 2 and size(x, 2) > 1 else x * 2")
    same(function(floats(1, 2), backend=backend), [2, 4])
    same(function.grad(floats(1, 2), floats(1, 3), backend=backend), [2, 6])


@pytest.mark.parametrize("axis", [-1, (0, 2), None])
def test_reductions_keep_their_axes(backend, axis):
    names = ["sum", "mean", "max", "min"]
    formulas = [*(f"{name}(x, axis)" for name in names), "logsumexp(x, axis)", "np.sum(x, axis)"]
    function = table([*formulas, "sum(x > 0, axis)"], attrs="{axis: {type: axes}}")
    x = random(2, 3, 4)
    expected = [getattr(np, name)(x, axis, keepdims=True) for name in names]
    expected += [np.log(np.exp(x).sum(axis, keepdims=True)), x.sum(axis)]
    expected += [(x > 0).sum(axis, keepdims=True)]
    for actual, wanted in zip(function(x, axis, backend=backend), expected, strict=True):
        close(actual, wanted)


def test_reductions_without_an_axis_and_over_an_empty_one(backend):
    function = table(["sum(x)", "mean(x)", "max(x)", "min(x)", "logsumexp(x)"])
    same(function(np.ones((3, 0)), backend=backend), [0, np.nan, -inf, inf, -inf])
    close(function(np.ones((3, 2)), backend=backend), [6, 1, 1, 1, 1 + np.log(6)])


SHAPES = {
    "index(x, 0) * 10 + index(x, -1) + ndim(x) * size(x, 1) + size(x)": (
        lambda x: np.arange(2)[:, None] * 10 + np.arange(6) + 24
    ),
    "expand_dims(x, 1) * expand_dims(x, (0,))": lambda x: x[:, None] * x,
    "split(x, 3, 1)[-1]": lambda x: x[:, 4:],
    "split(x, 2, -1, interleaved=True)[1]": lambda x: x[:, 1::2],
    "concat([x, sum(x * x, 0)], 0)": lambda x: np.vstack([x, (x * x).sum(0)]),
    "concat([x, -x], 1, interleaved=True)": lambda x: np.stack([x, -x], -1).reshape(2, 12),
    "max(x, 1, keepdims=False)": lambda x: x.max(1),
    "broadcast_like(min(x, 0), x)": lambda x: np.broadcast_to(x.min(0), x.shape),
    "sum_like(x * x, mean(x, 1))": lambda x: (x * x).sum(1, keepdims=True),
}


def test_shape_functions_and_their_gradients(backend):
    function, x = table(list(SHAPES)), random(2, 6)
    results = function(x, backend=backend)
    for (text, reference), result in zip(SHAPES.items(), results):
        close(result, reference(x), label=text)
    weights = [random(*result.shape, seed=3) for result in results[1:]]
    references = list(SHAPES.values())[1:]
    (expected,) = finite_differences(
        lambda x: sum((f(x) * w).sum() for f, w in zip(references, weights)), [x]
    )
    close(function.grad(x, *weights, backend=backend), expected, 1e-6, 1e-8)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        ("y = sum(x, 2)", r"axis 2 is out of range for shape \(2, 3\)"),
        ("y = sum(x, (1, -1))", "names an axis twice"),
        ("y = split(x, 2, 1)[0]", "does not split into 2 equal pieces"),
        ("y = concat([x, sum(x, 0)], 1)", "do not join"),
        ("y = x + np.sum(x, 1)", "do not broadcast"),
    ],
)
def test_a_shape_that_does_not_fit_is_a_value_error(backend, forward, message):
    with pytest.raises(ValueError, match=rf"op: .*{message}.*x has shape \(2, 3\)"):
        op(forward)(np.ones((2, 3)), backend=backend)
