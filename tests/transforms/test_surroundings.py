"""What a function reaches besides its arguments may change between calls."""

import collections
import math
import sys
import types

import numpy as np
import pytest

import opgen
from opgen import ops

X = np.array([-1.0, 2.0])


class Scale:
    gain = 2.0

    def forward(self, x):
        return x * self.gain

    @opgen.fuse
    def fused(self, x):
        return x * self.gain


class Shifted(Scale):
    def forward(self, x):
        return super().forward(x) + 1


class Layers:
    def __init__(self, *layers):
        self._layers = layers

    def __iter__(self):
        return iter(self._layers)


class Stack(list):
    def __call__(self, x):
        return self[0].forward(x)


class Settings(dict):
    __getattr__ = dict.__getitem__


def through_iteration(layer):
    layers = Layers(layer)
    return lambda x: sum(each.forward(x) for each in layers)


def through_an_import(layer):
    def f(x):
        import settings_under_test

        return x * settings_under_test.layer.gain

    return f


def through_a_function_attribute(layer):
    def f(x):
        return x * f.layer.gain

    f.layer = layer
    return f


def through(container, key):
    return lambda x: x * container[key].gain


ROUTES = {
    "super": lambda layer: layer.forward,
    "fused method": lambda layer: lambda x: layer.fused(x),
    "iteration": through_iteration,
    "import": through_an_import,
    "function attribute": through_a_function_attribute,
    "list subclass": lambda layer: Stack([layer]),
    "dict subclass": lambda layer: through(Settings(a=layer), "a"),
    "deque": lambda layer: through(collections.deque([layer]), 0),
    "UserDict": lambda layer: through(collections.UserDict(a=layer), "a"),
    "getattr": lambda layer, name="gain": lambda x: x * getattr(layer, name),
    "vars": lambda layer: lambda x: x * sum(vars(layer).values()),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_changed_attribute_is_seen(route, monkeypatch):
    layer, module = Shifted(), types.ModuleType("settings_under_test")
    module.layer = layer
    monkeypatch.setitem(sys.modules, module.__name__, module)
    fused = opgen.fuse(ROUTES[route](layer), backend="numpy")
    for gain in (2.0, 5.5, -7.25):
        layer.gain = gain
        np.testing.assert_array_equal(
            fused(X), X * gain + (route in ("super", "iteration", "list subclass"))
        )


@pytest.mark.parametrize(
    "use",
    [
        lambda x, w: ops.elu(x * w, w[0], backend="numpy"),
        lambda x, w: x * w * math.sqrt(w[0]),
        lambda x, w: x * w * [w[1], w[0]],
    ],
    ids=["attribute", "math", "list"],
)
def test_elements_of_an_array_that_is_also_an_input_follow_it(use):
    w = np.ones(2)
    fused = opgen.fuse(lambda x: use(x, w), backend="numpy")
    for step in range(3):
        w += step
        np.testing.assert_allclose(fused(X), use(X, w))


def test_a_closure_made_for_each_step_does_not_change_the_source():
    def step(rate):
        return opgen.grad(lambda x: x * x * rate, backend="numpy")

    rates = (0.37, 0.41, 0.43)
    for rate in rates:
        np.testing.assert_allclose(step(rate)(X), 2 * X * rate)
    assert len({opgen.show(step(rate), X) for rate in rates[1:]}) == 1


def test_sizes_compare_with_a_number_that_has_changed():
    fused = opgen.fuse(lambda x: x if x.shape[0] > limit else -x, backend="numpy")
    for limit in (0.7, 5.3, 1.1, 9):
        np.testing.assert_array_equal(fused(X), X if limit < 2 else -X)
