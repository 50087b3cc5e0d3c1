"""Transformed functions are copied, pickled and freed as plain ones are."""

import copy
import functools
import gc
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

import opgen

X = np.array([-1.0, 2.0])
fuse = functools.partial(opgen.fuse, backend="numpy")


@fuse
def doubled(x):
    return x * 2


@opgen.vmap
@opgen.grad
@fuse
def slope(x):
    return x * x


class Layer:
    def __init__(self, weight):
        self.weight = weight

    def __call__(self, x):
        return x * self.weight

    @fuse
    def decorated(self, x):
        return x * self.weight


def through_pickle(value):
    return pickle.loads(pickle.dumps(value))


def test_decorated_functions_pickle():
    for each in (doubled, slope, Layer.decorated):
        assert through_pickle(each) is each
    np.testing.assert_array_equal(through_pickle(opgen.grad(doubled))(X), [2, 2])
    np.testing.assert_array_equal(through_pickle(Layer(3.0).decorated)(X), 3 * X)


@pytest.mark.parametrize("saver", ["pickle", pytest.param("cloudpickle", marks=pytest.mark.peers)])
def test_a_decorated_function_of_a_script_pickles(saver):
    pytest.importorskip(saver)
    script = f"""import opgen, pickle, {saver}
@opgen.fuse
def f(x):
    return x * 2
data = {saver}.dumps(f)
{"del f" * (saver == "cloudpickle")}
print(pickle.loads(data)(4.0, backend="numpy"))"""
    root = Path(opgen.__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True) == "8.0\n"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_copy_has_its_own_weights(duplicate, frozen):
    layer = Layer(np.full(2, 2.0))
    layer.fused = opgen.vmap(fuse(layer.__call__, frozen=frozen))
    layer.fused(X[None])
    other = duplicate(layer)
    other.weight += 3
    np.testing.assert_array_equal(
        [layer.fused(X[None])[0], other.fused(X[None])[0]], [2 * X, 5 * X]
    )


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


KINDS = {
    "closure": lambda w: lambda x: x * w,
    "method": lambda w: Layer(w).__call__,
    "object": Layer,
    "partial": lambda w: functools.partial(lambda x, w: x * w, w=w),
    "fused": lambda w: fuse(lambda x: x * w),
}
CALLS = {
    "vjp": lambda f: opgen.vjp(f, X, backend="numpy")[1](X),
    "jvp": lambda f: opgen.jvp(f, (X,), (X,), backend="numpy"),
    "frozen vjp": lambda f: opgen.vjp(f, X, backend="numpy", frozen=True),
    "grad": lambda f: [g(X) for g in [opgen.grad(f, backend="numpy")] * 3],
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("kind", KINDS)
def test_what_a_function_closes_over_is_freed_with_it(kind, call, no_collector):
    w = np.ones(2)
    f, alive = KINDS[kind](w), weakref.ref(w)
    for _ in range(3):
        CALLS[call](f)
    del f, w
    assert alive() is None


def test_a_function_in_a_cycle_is_collected():
    layer = Layer(np.ones(2))
    layer.f, alive = (lambda x, layer=layer: layer(x)), weakref.ref(layer)
    opgen.vjp(layer.f, X, backend="numpy")
    del layer
    gc.collect()
    assert alive() is None


def test_vjp_keeps_its_trace_through_a_collection():
    calls = []

    def f(x):
        calls.append(1)
        return x * 2

    for _ in range(2):
        opgen.vjp(f, X, backend="numpy")
        gc.collect()
    assert len(calls) == 1


def test_a_decorated_method_keeps_a_trace_for_each_instance_and_no_instance_alive():
    traces = []

    class Layer:
        def __init__(self, gain):
            self.gain, self.weight = gain, np.ones(2)

        @opgen.fuse
        def apply(self, x):
            traces.append(1)
            return x * self.weight * self.gain

    layers, x = [Layer(2.0), Layer(3.0)], np.ones(2)
    assert [layer.apply(x)[0] for layer in layers * 3] == [2, 3] * 3
    assert len(traces) == 2
    layers[0].gain, layers[1].weight = 0.5, np.full(2, 4.0)
    assert [layer.apply(x)[0] for layer in layers] == [0.5, 12]
    weight = weakref.ref(layers[0].weight)
    layers.clear()
    gc.collect()
    assert weight() is None
