"""The counter of bytes, on kernels whose traffic is known."""

import sys

import numpy as np
import pytest
import small_kernels
from byte_counter import Arena, Moved, device, measure, moved
from numpy.testing import assert_allclose, assert_array_equal
from scenarios import add
from small_kernels import BLOCK_SUM, kernel_text

import opgen
from opgen import ops

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the counter needs Linux")

X = np.random.default_rng(0).standard_normal(4100).astype(np.float32)
N = 256
FOURS = "reinterpret_cast<uint4*>(p.x)[i]"


def counted(text):
    """What a thread for each of N elements moves in x and y, which have room for 16 N bytes."""
    arena = Arena({"x": X[: 4 * N], "y": X[: 4 * N]})
    words = [*(each.ctypes.data for each in arena.copies.values()), N]
    _, counts = arena.count(lambda: small_kernels.launch(text, 2, (N // 2, 1), words, device()))
    return [tuple(count / N for count in each) for each in counts.values()]


@pytest.mark.parametrize(
    ("body", "x", "y"),
    [
        ("p.y[i] = p.x[i] * p.x[i];", (8, 0, 4), (0, 4, 0)),
        ("float a = p.x[i]; __syncthreads(); p.y[i] = a + p.x[i];", (8, 0, 4), (0, 4, 0)),
        ("for (int k = 0; k < 3; ++k) p.y[i] += p.x[i / 2];", (12, 0, 2), (12, 12, 4)),
        ("float unused = p.x[i]; p.y[i] = 0; p.y[i] = 1;", (4, 0, 4), (0, 8, 0)),
        (f"const uint4 four = {FOURS}; p.y[i] = four.x;", (16, 0, 16), (0, 4, 0)),
        (f"{FOURS} = make_uint4(1, 2, 3, 4);", (0, 16, 0), (0, 0, 0)),
        (f"reinterpret_cast<uint4*>(p.y)[i] = {FOURS};", (16, 0, 16), (0, 16, 0)),
        ("__builtin_memcpy(p.y + 4 * i, p.x + 4 * i, 16);", (16, 0, 16), (0, 16, 0)),
        ("p.y[i] = __half2float(reinterpret_cast<__half*>(p.x)[i]);", (2, 0, 2), (0, 4, 0)),
        ("reinterpret_cast<__half*>(p.y)[i] = __float2half(1);", (0, 0, 0), (0, 2, 0)),
        (f"p.y[i] = first({FOURS});", (16, 0, 16), (0, 4, 0)),
        (f"p.y[i] = [&] {{ return {FOURS}; }}().x;", (16, 0, 16), (0, 4, 0)),
    ],
)
def test_every_access_in_the_source_counts(body, x, y):
    helpers = "__device__ unsigned first(const uint4 four) { return four.x; }"
    assert counted(kernel_text(body, helpers=helpers)) == [x, y]


def test_shared_memory_does_not_count():
    assert counted(BLOCK_SUM) == [(4, 0, 4), (0, 4, 0)]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("part", [np.s_[:4096], np.s_[1:], np.s_[::-3]])
def test_elu_moves_each_byte_once(dtype, part):
    x = X.astype(dtype)[part]
    y, _, launches = measure(lambda: ops.elu(x))
    assert launches == [{"x": Moved(x.nbytes, 0, x.nbytes), "y": Moved(0, x.nbytes, 0)}]
    assert_allclose(y, ops.elu(x, backend="numpy"), 2e-3)


def test_arrays_that_share_memory_are_counted_apart():
    x = X.copy()
    once = Moved(x.nbytes // 2, 0, x.nbytes // 2)
    (launch,) = moved(lambda: add(x[::2], x[::2], out=x[::2]))
    assert launch == {"a": once, "b": once, "y": Moved(0, once.read, 0)}
    assert_array_equal(x[::2], 2 * X[::2])
    assert_array_equal(x[1::2], X[1::2])


def test_a_temporary_is_written_by_one_launch_and_read_by_the_next():
    total = opgen.loads("name: total\ninputs: [x]\noutputs: [y]\nforward: y = sum(x, -1)")
    x = np.ones(1 << 20, np.float32)
    y, (plan,), (first, second) = measure(lambda: total(x))
    (partial,) = plan.temporaries
    size = 4 * np.prod(partial.shape)
    assert y == x.size
    assert first == {"x": (x.nbytes, 0, x.nbytes), "y": (0, 0, 0), partial.name: (0, size, 0)}
    assert second == {"x": (0, 0, 0), "y": (0, 4, 0), partial.name: (size, 0, size)}


def test_an_empty_call_has_no_launch():
    assert moved(lambda: ops.elu(X[:0])) == []


def test_another_back_end_is_not_taken_for_no_traffic():
    for backend in ("cpu", "numpy"):
        with pytest.raises(AssertionError, match="cuda-sim"):
            moved(lambda backend=backend: ops.elu(X, backend=backend))
