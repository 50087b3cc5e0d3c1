"""What a function reaches besides its arguments may change between calls."""

import collections
import dataclasses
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


def through_a_getter(get):
    return lambda x: x * get("gain")


def stored(step):
    net = types.SimpleNamespace(step=step)
    return lambda x: net.step(x)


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
    "computed name": lambda layer, end="in": lambda x: x * getattr(layer, f"ga{end}"),
    "stored method": lambda layer: stored(layer.forward),
    "stored transform": lambda layer: stored(opgen.vmap(lambda x: x * layer.gain)),
    "bound dict method": lambda layer: through_a_getter(vars(layer).get),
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
        shifted = route in ("super", "iteration", "list subclass", "stored method")
        np.testing.assert_array_equal(fused(X), X * gain + shifted)


def test_names_that_appear_or_are_replaced_are_seen():
    @dataclasses.dataclass
    class Config:
        rate: float = 1.0

        def step(self, x, shift=0.0):
            return x + shift

    config, order = Config(), {"a": 1.0, "b": 2.0}
    config.total = np.sum

    def f(x):
        x = config.step(x) * next(iter(order.values()))
        return config.total(x * config.extra if hasattr(config, "extra") else x)

    def fields(x):
        return x * sum(dataclasses.asdict(config).values())

    fused = {each: opgen.fuse(each, backend="numpy") for each in (f, fields)}
    changes = [
        lambda: None,
        lambda: setattr(config, "total", np.mean),
        lambda: setattr(config, "extra", 3.0),
        lambda: setattr(config, "rate", 7.0),
        lambda: setattr(Config.step, "__defaults__", (1.5,)),
        lambda: setattr(Config, "step", lambda self, x: x * x),
        lambda: setattr(config, "step", lambda x: -x),
        lambda: order.update(a=order.pop("a")),
    ]
    for change in changes:
        change()
        for plain, traced in fused.items():
            np.testing.assert_allclose(traced(X), plain(X))


@pytest.mark.parametrize(
    "use",
    [
        lambda x, w: ops.elu(x * w, w[0], backend="numpy"),
        lambda x, w: x * w * math.sqrt(w[0]),
        lambda x, w: x * w * [w[1], w[0]],
        lambda x, w: x * w * round(w.sum()),
        lambda x, w: x * w * np.count_nonzero(w > 1),
    ],
    ids=["attribute", "math", "list", "round", "count"],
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


def test_numbers_that_became_arguments_are_rewritten_as_literals_are():
    def make(alpha):
        return opgen.fuse(lambda x: alpha * np.exp(x) - alpha, backend="numpy")

    for alpha in (1.3, 1.7, 2.9):
        np.testing.assert_allclose(make(alpha)(np.float32([-1e-8])), -1e-8 * alpha, rtol=1e-6)


def test_sizes_compare_with_a_number_that_has_changed():
    fused = opgen.fuse(lambda x: x if x.shape[0] > limit else -x, backend="numpy")
    for limit in (0.7, 5.3, 1.1, 9):
        np.testing.assert_array_equal(fused(X), X if limit < 2 else -X)
