"""A printed gradient of lookups, slices, scans and ranks can be pasted back as `backward`."""

import numpy as np
import pytest

import opgen
from tests.language.indexing_cases import CASES, case, is_int
from tests.tools.test_check_verdicts import opdef

ROWS = (6, 8)
EXAMPLES = CASES | {
    "a shift that adds axes": case("sin(shift(x, arange(3)[:, None, None], 0))", x=ROWS),
    "ids of two axes": case("where(t[i] > 0, log(t)[i], 0)", t=(6, 4, 3), i=((2, 5), -6, 6)),
    "one id": case("sin(t[i])", t=ROWS, i=((), -6, 6)),
    "masked slices": case(
        "where(x[1:] > 0, log(x)[1:], 0) + where(x[::-1][1:] > 0, sqrt(x)[:0:-1][::-1], 0)", x=ROWS
    ),
    "masked groups": case("where(x > 0, flatten(unflatten(sqrt(x), 1, (2, -1)), -2), 0)", x=ROWS),
}
WITH_ATTRIBUTES = {
    "cuts": "a, b, c = split(x, [n, -2], axis); y = sum(a * a, axis) * sum(b * b, axis) * c",
    "groups": "y = sin(unflatten(x, axis, (n, -1)))",
    "merged axes": "y = sin(flatten(x[..., None] * arange(n), axis - (axis < 0)))",
    "steps": "y = sin(x[1:n + 3:n, ::-n])",
    "scans": "y = recur(tanh(x), cummax(shift(x, n, axis), axis), axis, reverse=axis < 0)",
    "ranks": "y = sin(gather(x, argtopk(x, n, axis), axis))",
}


def assert_same_when_pasted(forward, keys, arguments, **attrs):
    derived = opgen.loads(opdef(forward, **keys))
    printed = opgen.show(derived, target="grad")
    written = opgen.loads(opdef(forward, "; ".join(printed.splitlines()), **keys))
    y = derived(*arguments, **attrs, backend="numpy")
    dy = np.random.default_rng(1).uniform(1, 2, y.shape)
    got, expected = (op.grad(*arguments, dy, **attrs, backend="numpy") for op in (written, derived))
    for pair in zip(got, expected) if isinstance(got, tuple) else [(got, expected)]:
        np.testing.assert_allclose(*pair, 1e-12, 1e-12, err_msg=printed, strict=True)


def parts(example):
    *lines, last = example.formula.split("; ")
    kinds = (
        f"{n}: {{dtype: {'int' if is_int(s) else 'float'}}}" for n, s in example.shapes.items()
    )
    return "; ".join([*lines, f"y = {last}"]), {"inputs": f"{{{', '.join(kinds)}}}"}


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_printed_gradient_gives_the_same_values(name):
    assert_same_when_pasted(*parts(EXAMPLES[name]), EXAMPLES[name].arguments())


@pytest.mark.parametrize("name", WITH_ATTRIBUTES)
def test_it_holds_for_any_attributes(name):
    keys = {"attrs": "{n: {type: int}, axis: {type: axis}}"}
    x = np.random.default_rng(0).uniform(-1, 1, (6, 12))
    for n, axis in ((2, 0), (3, -1), (1, 1), (2, -2)):
        assert_same_when_pasted(WITH_ATTRIBUTES[name], keys, [x], n=n, axis=axis)


@pytest.mark.parametrize(
    ("formula", "text"),
    [
        ("gather(x, i, -1)", "dx = scatter(broadcast_like(0, x), i, dy, -1, add=True)\n"),
        ("recur(1, x, 0)", "dx = recur(1, dy, 0, reverse=True)\n"),
        ("x[..., ::-1]", "dx = dy[..., ::-1]\n"),
        ("sin(x[..., 1:])", "cos(x[..., 1:])"),
        ("sin(x[i])", "cos(x[i])"),
        ("sin(x[:, i])", "cos(x[:, i])"),
        ("sin(gather(x, argmax(x, -1), -1))", "argmax(x, -1)"),
    ],
)
def test_it_reads_as_a_person_would_write_it(formula, text):
    assert text in opgen.show(case(formula, x=ROWS, i=((2,), 0, 6)).op(), target="grad")
