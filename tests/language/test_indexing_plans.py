"""What lookups, scans and scatters are fused with, and what a write in place touches."""

import ctypes
import inspect
import mmap
import sys

import numpy as np
import pytest
from indexing_cases import CASES, case
from language_support import function_of, op, same

from opgen.plan.call import Call


def plan(found, target="cpu"):
    arrays, function = found.arguments(), function_of(found.op())
    call = Call("op", function.program, [(each.shape, each.dtype.name) for each in arrays])
    strides = {node: each.strides for node, each in zip(function.graph.inputs, arrays)}
    return call.plan(target, strides, [None])


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "name",
    [
        *("rows of a table", "indices of indices", "a target's loss", "a norm of rows"),
        *("a bag of rows", "differences", "a shift of a shift", "a convolution", "groups"),
        *("a norm of merged axes", "a recurrence", "a normalised scan", "the largest of rows"),
    ],
)
def test_it_is_one_kernel(name, target):
    cases = CASES | {"the largest of rows": case("gather(x, argmax(x, -1), -1)", x=(5, 44))}
    found = plan(cases[name], target)
    assert len(found.launches) == 1 and not found.temporaries


def test_a_chain_of_shifts_takes_work_in_proportion():
    def statements(count):
        lines = [f"v{n + 1} = tanh(v{n} + shift(v{n}, i + {n}, 0))" for n in range(count)]
        found = plan(case("; ".join([*lines, f"v{count}"]), v0=(4096,), i=((1,), 0, 9)))
        return sum(len(each.variant.body.passes[0].calls) for each in found.launches)

    assert statements(24) < 2.5 * statements(12)


@pytest.mark.parametrize("backend", ["cpu", "cuda-sim"])
@pytest.mark.parametrize(
    ("flags", "expected"),
    [("unique=True", 2), pytest.param("add=True, unique=True", 3, marks=pytest.mark.exhaustive)],
)
def test_a_write_in_place_touches_only_its_slots(flags, expected, backend):
    """Any other row is on a page that cannot be read."""
    write = op(f"y = scatter(b, i, v, 0, {flags})", "{b: {}, i: {dtype: int}, v: {}}")
    page, protect = mmap.PAGESIZE, ctypes.CDLL(None).mprotect
    cache = np.frombuffer(mmap.mmap(-1, 8 * page), np.float32).reshape(8, -1)
    slots, values = np.array([[5], [-1], [8], [2]]), np.full((4, page // 4), 2, np.float32)
    for row in (0, 1, 3, 4, 6, 7):
        assert protect(ctypes.c_void_p(cache[row].ctypes.data), ctypes.c_size_t(page), 0) == 0
    for _ in range(2):  # The dispatcher takes the second call.
        cache[2] = cache[5] = 1
        write(cache, slots, values, out=cache, backend=backend)
        same(cache[[2, 5]], np.full((2, page // 4), expected))
    other, out = np.ones(cache.shape, np.float32), np.zeros(cache.shape, np.float32)
    write(other, slots, values, out=out, backend=backend)
    same(out[:, 0], [1, 1, expected, 1, 1, expected, 1, 1])


def test_out_may_be_what_is_looked_up_in(backend):
    x = np.arange(200.0)
    op("y = x[::-1] + shift(x, 1, 0)")(x, out=x, backend=backend)
    same(x, [199] + [198] * 199)


def test_a_chain_of_gathers_along_two_axes_is_cut_into_kernels():
    steps = ["v = gather(gather(v, i, 0), i, 1)"] * 8
    found = case("; ".join(["v = x", *steps, "v"]), x=(8, 8), i=((8, 8), 0, 8))
    assert 2 < len(plan(found).launches) <= 4


@pytest.mark.parametrize("step", ["scatter(v, i, x, 0)", "scatter(x, i, v, 0, add=True)"])
def test_a_chain_of_scatters_is_planned_without_recursion(step):
    found = case("; ".join(["v = x", *[f"v = {step}"] * 40, "v"]), x=(8,), i=((8,), 0, 8))
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + 100)
    try:
        assert len(plan(found).launches) > 40
    finally:
        sys.setrecursionlimit(limit)
