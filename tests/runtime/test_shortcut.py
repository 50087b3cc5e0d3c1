"""A public function whose frame is skipped must bind its arguments as Python would.

Calls go through `partial`, since Python 3.11 runs the frame for a caller that is written in Python.
"""

import cProfile
import inspect
import itertools
import pstats
import traceback
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opgen
from opgen.runtime.native import loader

pytestmark = pytest.mark.skipif(not loader._extension_recipe(), reason="needs Python.h")

X = np.arange(4.0)
# `half` is keyword-only, and comes before a positional attribute.
TEXT = """
name: affine
inputs: [x]
outputs: [y]
attrs:
  gain: {type: float, default: 2}
  half: {type: float, sets: gain = 2 * half}
  shift: {type: float, default: 10}
require: [shift >= 0]
forward: y = gain * x + shift
"""
PLAIN = "inputs: [x]\noutputs: [y]\nattrs: {gain: {type: float, default: 2}}\nforward: y = gain * x"


def warm(text=TEXT):
    op = opgen.loads(text)
    op(X, 1.0, backend="cpu")
    return op.function


def test_the_frame_is_skipped():
    def frames(f):
        with pytest.raises(ValueError, match="shift >= 0") as raised:
            partial(f, X, 1.0, shift=-1.0)()
        return [each.name for each in traceback.extract_tb(raised.tb)]

    assert "affine" in frames(opgen.loads(TEXT).function)
    assert "affine" not in frames(warm())


def test_every_way_to_give_the_arguments():
    f, out = warm(), np.empty(4)
    built = "".join(["sh", "ift"])  # and so not interned
    cases = [
        ((X,), {}, 2, 10),
        ((X, 3.0), {}, 3, 10),
        ((X, 3.0, 5.0), {}, 3, 5),
        ((X,), {"shift": 5.0}, 2, 5),
        ((X, 3.0), {built: 7.0}, 3, 7),
        ((), {"shift": 5.0, "gain": 4.0, "x": X}, 4, 5),
        ((X,), {"half": 3.0}, 6, 10),
        ((X, inspect.signature(f).parameters["gain"].default), {"half": 4.0}, 8, 10),
        ((X, 3.0), {"backend": "numpy"}, 3, 10),
    ]
    for _, (args, keywords, gain, shift) in itertools.product(range(2), cases):
        assert_array_equal(partial(f, *args, **keywords)(), gain * X + shift)
        assert partial(f, *args, **keywords, out=out)() is out
        assert_array_equal(out, gain * X + shift)


@pytest.mark.parametrize(
    ("args", "keywords", "message"),
    [
        ((), {"gain": 1.0}, "missing 1 required positional argument: 'x'"),
        ((X, 1.0, 1.0, None), {}, "takes from 1 to 3 positional arguments"),
        ((X, 1.0), {"gain": 1.0}, "multiple values for argument 'gain'"),
        ((X, 1.0), {"seed": 1}, "unexpected keyword argument 'seed'"),
        ((X, 1.0), {"".join(["sh", "aft"]): 1.0}, "unexpected keyword argument 'shaft'"),
    ],
)
def test_arguments_that_do_not_fit_get_pythons_own_error(args, keywords, message):
    with pytest.raises(TypeError, match=message):
        partial(warm(), *args, **keywords)()


def test_a_function_that_is_altered_is_obeyed():
    f, g, h, out = warm(PLAIN), warm(PLAIN), warm(PLAIN), np.empty(4)
    f.__defaults__ = (5.0,)
    assert_array_equal(partial(f, X)(), 5 * X)
    g.__kwdefaults__ = {"out": out, "backend": None}
    assert partial(g, X)() is out
    h.__code__ = (lambda x, gain: "other").__code__
    assert partial(h, X)() == "other"


def test_a_profiler_sees_the_op():
    f = warm()
    with cProfile.Profile() as profile:
        partial(f, X, 1.0, backend="cpu")()
    assert "affine" in pstats.Stats(profile).get_stats_profile().func_profiles
