"""Each op that indexes, regroups, scans or ranks, under the transforms and their compositions."""

import itertools

import numpy as np
import pytest

import opgen
from tests.language.indexing_cases import CASES

each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
STEP = 1e-6


@pytest.fixture(autouse=True)
def on_numpy(monkeypatch):
    monkeypatch.setenv("OPGEN_BACKEND", "numpy")


def floats(arguments):
    return tuple(at for at, each in enumerate(arguments) if each.dtype.kind == "f")


def directions(arguments, seed):
    rng, varying = np.random.default_rng(seed), floats(arguments)
    return tuple(
        rng.normal(size=a.shape) if at in varying else None for at, a in enumerate(arguments)
    )


def difference(f, arguments, towards):
    def moved(step):
        return f(*(a if t is None else a + step * t for a, t in zip(arguments, towards)))

    return (moved(STEP) - moved(-STEP)) / (2 * STEP)


def loss_of(f):
    return lambda *given: np.sin(f(*given)).sum()


def slope(f, arguments, towards):
    """The derivative of a scalar function in one direction, from its gradient."""
    varying = floats(arguments)

    def derivative(*given):
        gradients = opgen.grad(f, varying)(*given)
        return sum((g * towards[at]).sum() for at, g in zip(varying, gradients))

    return derivative


@each_case
def test_tangents(case):
    op, arguments = case.op(), case.arguments()
    towards = directions(arguments, 1)
    y, tangent = opgen.jvp(op, tuple(arguments), towards)
    np.testing.assert_allclose(y, case.expected(*arguments), atol=1e-12)
    np.testing.assert_allclose(tangent, difference(case.expected, arguments, towards), atol=1e-6)


@pytest.mark.exhaustive
@pytest.mark.sweep
@each_case
def test_each_order_follows_from_the_one_before(case):
    op, arguments = case.op(), case.arguments()
    f, plain = loss_of(op), loss_of(case.expected)
    for order in (1, 2, 3):
        towards = directions(arguments, order)
        expected = pytest.approx(difference(plain, arguments, towards), rel=1e-5, abs=1e-5)
        assert opgen.jvp(f, tuple(arguments), towards)[1] == expected
        f = slope(f, arguments, towards)
        plain = opgen.fuse(f, frozen=True)
        assert plain(*arguments) == expected


@pytest.mark.exhaustive
@pytest.mark.sweep
@each_case
def test_batches(case):
    op, samples = case.op(), [case.arguments(seed=seed) for seed in range(2)]
    varying, loss = floats(samples[0]), loss_of(op)
    for axes in itertools.product((0, -1, None), repeat=len(samples[0])):
        if set(axes) == {None} or {0, -1} <= set(axes):
            continue
        rows = [
            [b if at is None else a for a, b, at in zip(row, samples[0], axes)] for row in samples
        ]
        batch = [c[0] if at is None else np.stack(c, at) for c, at in zip(zip(*rows), axes)]
        expected = [case.expected(*row) for row in rows]
        np.testing.assert_allclose(opgen.vmap(op, axes)(*batch), expected, atol=1e-12)
        if -1 in axes:
            continue
        gradient = opgen.grad(loss, varying)
        looped = [np.stack(each) for each in zip(*(gradient(*row) for row in rows))]
        inside = opgen.vmap(gradient, axes)(*batch)
        outside = opgen.grad(opgen.vmap(loss, axes), varying)(*batch)
        for at, wanted, first, second in zip(varying, looped, inside, outside):
            np.testing.assert_allclose(first, wanted, atol=1e-9)
            np.testing.assert_allclose(
                second, wanted.sum(0) if axes[at] is None else wanted, atol=1e-9
            )


@each_case
def test_nested_batches(case):
    """The outer batch is of the first argument, and the inner one of the last."""
    op, samples = case.op(), [case.arguments(seed=seed) for seed in range(6)]
    count = len(samples[0])
    outer, inner = (0, *[None] * (count - 1)), (*[None] * (count - 1), 0)
    if count == 1:
        grid = [[samples[3 * i + j] for j in range(3)] for i in range(2)]
        batch = [np.array([[each[0] for each in row] for row in grid])]
    else:
        middle = samples[0][1:-1]
        grid = [[[a[0], *middle, b[-1]] for b in samples[2:5]] for a in samples[:2]]
        batch = [
            np.stack([a[0] for a in samples[:2]]),
            *middle,
            np.stack([b[-1] for b in samples[2:5]]),
        ]
    expected = [[case.expected(*each) for each in row] for row in grid]
    np.testing.assert_allclose(
        opgen.vmap(opgen.vmap(op, inner), outer)(*batch), expected, atol=1e-12
    )
