"""The ops that quantize by group, and NF4, against plain loops."""

from statistics import NormalDist

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opgen import ops

FORMATS = {"quantize_int8": (np.int8, 127), "quantize_fp8": (ml_dtypes.float8_e4m3fn, 448)}
COMPARED = {*FORMATS, "dequantize_nf4"}
RNG = np.random.default_rng(0)


def quantized(x, group_size, dtype, largest):
    q, scales = [], []
    for group in x.astype(np.float32).reshape(-1, group_size):
        scales.append(max(abs(group).max(), np.float32(1e-10)) / np.float32(largest))
        q.append(np.rint(group / scales[-1]) if dtype is np.int8 else group / scales[-1])
    shape = (*x.shape[:-1], x.shape[-1] // group_size)
    return np.array(q).astype(dtype).reshape(x.shape), np.float32(scales).reshape(shape)


def assert_quantizes(name, x, group_size, backend):
    actual = getattr(ops, name)(x, group_size, backend=backend)
    for found, wanted in zip(actual, quantized(x, group_size, *FORMATS[name]), strict=True):
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        assert_array_equal(found.astype(float), wanted.astype(float))


@pytest.mark.parametrize("name", FORMATS)
def test_groups_of_zeros_ties_and_extremes(name, backend):
    x = RNG.standard_normal((3, 256), np.float32)
    x[0, :128] = 0
    x[1] *= np.repeat(np.float32([1e-30, 5e37]), 128)
    x[2, :128] = np.append(np.arange(127) - 63.5, -FORMATS[name][1])  # a scale of 1
    assert_quantizes(name, x, 128, backend)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_any_rank_and_group_size(name, dtype):
    for shape, group_size in [((12,), 12), ((2, 3, 15), 5), ((4, 3), 1), ((0, 8), 4), ((2, 0), 4)]:
        assert_quantizes(name, RNG.standard_normal(shape).astype(dtype), group_size, "numpy")


@pytest.mark.parametrize("name", FORMATS)
def test_nan_and_infinity_show_in_their_own_groups_scale(name):
    x = np.float32([1, np.nan, 2, -np.inf, 3, -3])
    q, scale = getattr(ops, name)(x, 2, backend="numpy")
    assert_allclose(scale, [np.nan, np.inf, 3 / FORMATS[name][1]], 1e-7)
    assert_allclose(q[4:].astype(float) * scale[2], [3, -3], 1e-6)


def nf4_levels():
    """Evenly spaced quantiles of the normal distribution, 7 below 0 and 8 above, scaled to 1."""
    below, above = (
        [NormalDist().inv_cdf(p) for p in np.linspace(0.5, 0.9677083, n + 1)[1:]] for n in (7, 8)
    )
    return np.array([*(-level for level in below[::-1]), 0, *above]) / above[-1]


def test_nf4_of_every_byte(backend):
    packed = RNG.permutation(256).astype(np.uint8).reshape(4, 64)
    absmax, dy = RNG.uniform(0.5, 2, (4, 2)).astype("f4"), RNG.random((4, 128), np.float32)
    levels = nf4_levels()[[divmod(byte, 16) for byte in packed.ravel().tolist()]].reshape(4, 2, 64)
    expected = (levels * absmax[..., None]).reshape(4, 128)
    assert_allclose(ops.dequantize_nf4(packed, absmax, backend=backend), expected, 2e-6)
    slopes = ops.dequantize_nf4_grad(packed, absmax, dy, backend=backend)
    assert_allclose(slopes, (levels * dy.reshape(4, 2, 64)).sum(-1), 1e-5, 1e-5)


def test_nf4_of_signed_bytes_small_blocks_and_nothing():
    packed, absmax = np.uint8([0xF0, 0x7F, 0x07]), np.float16([2, 3, 4])
    for stored in (packed, packed.view(np.int8)):
        actual = ops.dequantize_nf4(stored, absmax, 2, backend="numpy")
        assert_array_equal(actual, np.float16([2, -2, 0, 3, -4, 0]), strict=True)
    assert ops.dequantize_nf4(packed[:0], absmax[:0], backend="numpy").shape == (0,)
    with pytest.raises(ValueError, match="one entry for each block"):
        ops.dequantize_nf4(packed, absmax[:1], 2, backend="numpy")
