"""Shifts, views of bits and float8 conversions under `fuse`, against the plain functions."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import opgen
from opgen import ops

pytestmark = pytest.mark.filterwarnings("error::opgen.TraceWarning")
E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
VALUES = np.float32([0, -0.0, 0.3, -1.0625, 17, 448, 464, 465, -3e3, 61439, 61440, -np.inf, np.nan])
INTS = np.array([0, 1, -1, 100, -128, 2**31 + 5, -(2**63), 2**63 - 1])[:, None]
COUNTS = np.array([0, 1, 7, 8, 31, 33, 63, 64, 100, -1])
CODES = np.arange(256, dtype=np.uint8)


def fuse(f):
    return opgen.fuse(f, backend="numpy")


def assert_as_plain(f, *args):
    with np.errstate(all="ignore"):
        for found, expected in zip(fuse(f)(*args), f(*args), strict=True):
            assert found.dtype == expected.dtype
            wide = np.float64 if found.dtype.kind in "fV" else found.dtype
            np.testing.assert_array_equal(found.astype(wide), expected.astype(wide))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_numpys_shifts_and_xor(dtype):
    def f(a, n):
        b = a.copy()
        b <<= 3
        b ^= a
        found = [a << n, a >> n, a ^ n, 1 << n, 100 >> n, (a << 5) >> 2, b, np.right_shift(a, 2)]
        return [*(each.astype(dtype) for each in found), (a > 0) ^ (n > 7), (a >> 1) > 2**62]

    assert_as_plain(f, INTS.astype(dtype), COUNTS.astype(dtype))


def test_a_shifted_size_does_not_wrap():
    assert_as_plain(
        lambda x: [x * (x.size << 2) + (x.size >> 1), x / (1 << 70 - x.size)], VALUES[:4]
    )


def test_numpys_conversions_overflow():
    def f(x):
        back = [x.astype(each).astype(np.float32) for each in (E4M3, E5M2)]
        clipped = np.clip(x, -57344, 57344).astype(E5M2).astype(np.float32)
        return [
            *back,
            clipped,
            x.astype(E4M3),
            x.astype(E5M2).view(np.uint8),
            x.astype(E4M3) >= 1e3,
        ]

    assert_as_plain(f, VALUES)
    assert_as_plain(lambda x: [np.clip(x, -57344, 57344).astype(E5M2)], VALUES)


def test_a_step_before_a_conversion_is_rounded_as_in_numpy():
    x = np.linspace(1, 30, 3000).astype(np.float16)
    assert_as_plain(lambda x: [(x / np.float16(0.3)).astype(E4M3)], x)


def test_a_result_that_could_be_an_infinite_float8_warns():
    with pytest.warns(opgen.TraceWarning, match="saturates at 57344"):
        assert fuse(lambda x: x.astype(E5M2))(np.float32([1e6])).astype(float) == 57344


def test_the_gradient_passes_through_a_conversion():
    gradient = opgen.grad(lambda x: (x.astype(E5M2).astype(np.float32) * 3).sum(), backend="numpy")
    np.testing.assert_array_equal(gradient(VALUES), np.full(VALUES.shape, 3))


def test_views_of_bits():
    def f(x, codes):
        floats = [codes.view(each).astype(np.float32) for each in (E4M3, E5M2)]
        cut = (x.view(np.int32) >> 20 << 20).view(np.float32)
        return [*floats, cut, x.view(np.uint32), codes.view(np.int8), (x * 3).view(np.int32)]

    assert_as_plain(f, VALUES, CODES)
    with pytest.raises(TypeError, match="its own width"):
        fuse(lambda x: x.view(np.uint8))(VALUES)


def test_what_is_computed_from_a_float8_has_the_languages_type():
    q, w = np.array([448, 2], E4M3), np.full(2, 2, np.float16)
    found = fuse(lambda q, w: (q * 2, q.sum(), q.T, q * w, ops.relu(q) * w))(q, w)
    assert [each.dtype for each in found] == [np.float32, np.float32, E4M3, np.float16, np.float32]
    assert [each.astype(float).sum() for each in found] == [900, 450, 450, 900, 900]


def assert_as_pytorch(f, *args):
    import torch

    for at, (found, expected) in enumerate(zip(fuse(f)(*args), f(*args), strict=True)):
        assert found.dtype == expected.dtype
        if found.is_floating_point():
            found, expected = found.double(), expected.double()
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True, msg=str(at))


@pytest.mark.peers
def test_pytorchs_shifts_and_xor():
    torch = pytest.importorskip("torch")

    def f(a, n):
        b = a.clone()
        b >>= 1
        b <<= 3
        b ^= a
        named = torch.bitwise_left_shift(a, n), a.bitwise_right_shift(n), torch.bitwise_xor(a, 5)
        return [a << n, a >> n, a ^ n, 1 << n, 300 >> n, a >> 257, b, (a > 0) ^ (n > 7), *named]

    types = torch.int8, torch.uint8, torch.int32, torch.int64
    for first, second in [*zip(types, types), *itertools.pairwise(types)]:
        assert_as_pytorch(f, torch.tensor(INTS).to(first), torch.tensor(COUNTS).to(second))


@pytest.mark.peers
def test_pytorchs_conversions_and_views():
    torch = pytest.importorskip("torch")
    e4m3, e5m2 = torch.float8_e4m3fn, torch.float8_e5m2

    def f(x, codes):
        back = [x.to(e4m3).float(), x.to(e5m2).float(), codes.view(e5m2).float(), x.to(e5m2) == 1e9]
        scaled = (x.bfloat16() / 0.3).clamp(-448, 448).to(e4m3)
        return [*back, x.to(e4m3), scaled, codes.view(e4m3), x.view(torch.int32) >> 23]

    assert_as_pytorch(f, torch.tensor(VALUES), torch.tensor(CODES))
    assert_as_pytorch(lambda x: [x.clamp(-5e4, 5e4).to(e5m2)], torch.tensor(VALUES))
    assert_as_pytorch(lambda q: [q.bfloat16() * 2, q.clone()], torch.tensor(CODES).view(e4m3))
    with pytest.warns(opgen.TraceWarning, match="saturates at 57344"):
        fuse(lambda x: x.to(e5m2))(torch.tensor(VALUES))


def test_a_result_in_the_float8_of_an_input_is_rounded_before_it_is_read():
    def written(cache, slots, values):
        return ops.kv_cache_write(cache, slots, values).astype(np.float32)

    cache, values = np.zeros((2, 2), E4M3), np.array([[0.3, 1e4]], np.float32)
    found = fuse(written)(cache, np.array([1]), values)
    assert found.tolist() == [[0, 0], [0.3125, 448]]
