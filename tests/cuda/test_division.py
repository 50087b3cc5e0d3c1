"""`divide` and `divide_by_total` of opgen.cuh: their results, and their machine code."""

import numpy as np
import pytest
from small_kernels import kernel_text, launch

import opgen
from benchmarks import sass
from opgen import resources
from opgen.runtime.cuda.nvrtc import find_nvrtc

HEADER = (resources.TEMPLATES / "cuda" / "opgen.cuh").read_text()
BOTH = kernel_text(
    """for (long long at = i; at < p.n; at += 128) {
    p.y[at] = opgen::divide(p.x[at], p.x[p.n + at]);
    p.y[p.n + at] = opgen::divide_by_total(p.x[at], p.x[p.n + at]);
  }""",
    helpers=HEADER,
)
PACKS = """
extern "C" __global__ void {name}(float4* x, const float* d) {{
  const float divisor = d[blockIdx.x];
#pragma unroll
  for (int s = 0; s < {packs}; ++s) {{
    const float4 v = x[threadIdx.x + 128 * s];
    x[threadIdx.x + 128 * s] = {{opgen::{f}(v.x, divisor), opgen::{f}(v.y, divisor),
                                opgen::{f}(v.z, divisor), opgen::{f}(v.w, divisor)}};
  }}
}}
"""
COUNT = 1 << 20
MAX = np.finfo(np.float32).max


def floats(bits):
    return np.asarray(bits).astype(np.uint32).view(np.float32)


def any_floats(random):
    """Every exponent and sign, with mantissas that often start or end in a run of one bit."""
    plain, shift = random.integers(1 << 23, size=COUNT), random.integers(24, size=COUNT)
    kinds = [plain, plain >> shift, 0x7FFFFF - (plain >> shift), (plain << shift) & 0x7FFFFF]
    mantissas = np.choose(random.integers(4, size=COUNT), kinds)
    return floats(random.integers(512, size=COUNT) << 23 | mantissas)


def near(x, random):
    return floats(x.astype(np.float32).view(np.uint32) + random.integers(-2, 3, size=x.size))


def every_exponent(random):
    values = floats(np.arange(512)[:, None] << 23 | [0, 1, 0x400000, 0x7FFFFF]).ravel()
    return np.repeat(values, values.size), np.tile(values, values.size)


def unrelated(random):
    return any_floats(random), any_floats(random)


def subnormal_ties(random):
    d = any_floats(random)
    whole = random.integers(1 << 24, size=COUNT) >> random.integers(25, size=COUNT)
    return near((whole + 0.5) * 2.0**-149 * d, random), d


def overflow(random):
    d = any_floats(random)
    return near(d.astype(np.float64) * 2.0**128, random), d


def midpoints(random):
    """Quotients as near to the middle of two floats as any can be: odd * d = x +- 1."""
    d = random.integers(1 << 23, 1 << 24, size=COUNT).astype(np.uint64) | 1
    d[:4096] = (1 << 24) - 1 - 2 * np.arange(4096)
    inverse = d.copy()
    for _ in range(4):
        inverse *= 2 - d * inverse
    odd = np.where(random.random(COUNT) < 0.5, inverse, -inverse) % (1 << 25)
    scale = 2.0 ** random.integers(-149, 104, size=COUNT)
    x = odd * d * scale * 2.0 ** random.integers(-175, 104, size=COUNT)
    return x.astype(np.float32), (d * scale).astype(np.float32)


@pytest.mark.parametrize("pairs", [every_exponent, unrelated, subnormal_ties, overflow, midpoints])
def test_the_quotients_are_those_of_ieee_division(pairs):
    with np.errstate(all="ignore"):
        x, d = operands = np.stack(pairs(np.random.default_rng(0)))
        expected = x / d
    exact, by_total = results = np.empty_like(operands)
    launch(BOTH, 1, (128, 1), [operands.ctypes.data, results.ctypes.data, x.size])

    def steps(found):
        apart = found.view(np.uint32).astype(np.int64) - expected.view(np.uint32)
        return np.where(np.isnan(found) & np.isnan(expected), 0, apart)

    assert not steps(exact).any()
    tiny = (abs(expected) < 2.0**-100) & (x != 0) & np.isfinite(d)
    off = steps(by_total)
    assert ((off == 0) | (tiny & (abs(off) == 1)) | ((abs(expected) == MAX) & (off == 1))).all()


@pytest.mark.parametrize("compiler", [sass.Nvcc, find_nvrtc])
@pytest.mark.parametrize(("f", "instructions"), [("divide", 10), ("divide_by_total", 5)])
def test_a_thread_prepares_a_divisor_once(f, instructions, compiler):
    source = HEADER + "".join(PACKS.format(name=f"of_{4 * n}", packs=n, f=f) for n in (4, 8))
    try:
        kernels = sass.read_cubin(compiler().cubin([source], lambda: source, sass.ARCH))
    except opgen.BackendUnavailable as problem:
        pytest.skip(str(problem))
    few, many = kernels["of_16"].counts(), kernels["of_32"].counts()
    assert (few.divisions, many.divisions, many.branches) == (1, 1, few.branches)
    accesses, slack = 8, 4
    assert many.instructions - few.instructions <= 16 * instructions + accesses + slack
