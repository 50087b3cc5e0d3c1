"""What the real NVRTC makes of the ops, held to the properties of nvcc's machine code."""

import itertools
import sys

import ml_dtypes
import numpy as np
import pytest
import test_machine_code as shared

import opgen
from opgen.runtime.cuda.nvrtc import find_nvrtc

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVIDIA's wheels need Linux")

ARCHS = ["sm_75", "sm_80", "sm_90"]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
EACH_ONCE = [*zip(FLOATS, itertools.cycle(ARCHS))]
SAMPLE = ["gelu", "dropout", "layer_norm", "cross_entropy"]
CASTS = """
inputs: {x: {dtype: float}, n: {dtype: int}, keep: {dtype: bool}}
outputs: {y: {dtype: x}, m: {dtype: int32}, positive: {dtype: bool}, low: {dtype: bfloat16}}
forward: |
  y = where(keep, cast(x, bfloat16) + cast(x, float16), x * n)
  m = cast(x, int32) + n
  positive = x > 0
  low = x
"""
BITS = """
inputs: {x: {}, q: {}, i: {dtype: int}}
outputs: {a: {dtype: float8_e4m3fn}, b: {dtype: float8_e5m2}, y: {}, n: {}}
forward: |
  a = x * q
  b = x * [0.5, -inf, nan, 1e300, -1e-300, 1e-44, 3.4028235e38][i >> 4]
  y = cast(x, float8_e5m2) * from_bits(i, float8_e8m0fnu) + from_bits(i, float16)
  n = bitwise_xor(to_bits(x, float4_e2m1fn) << i, to_bits(x, bfloat16)) + [7, -3][i]
"""


def compile_cubin(source, arch):
    return find_nvrtc().cubin([source], lambda: source, arch)


@pytest.fixture(autouse=True)
def with_nvrtc(monkeypatch):
    monkeypatch.setattr(shared, "find_nvcc", find_nvrtc)
    monkeypatch.setattr(shared, "compile_cubin", compile_cubin)


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize(
    ("dtype", "arch"),
    [
        pytest.param(*pair, marks=[pytest.mark.exhaustive] * (pair not in EACH_ONCE))
        for pair in itertools.product(FLOATS, ARCHS)
    ],
)
def test_a_sample_of_ops(dtype, arch, tmp_path):
    shared.check(SAMPLE, dtype, arch, tmp_path)


@pytest.mark.parametrize("arch", ARCHS)
def test_ints_bools_and_casts(arch, tmp_path):
    op, n, keep = opgen.loads(CASTS), np.ones(4096, np.int32), np.ones(4096, bool)
    dtypes = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
    sources = [opgen.show(op, np.ones(4096, dtype), n, keep) for dtype in dtypes]
    usage, code = shared.machine_code(sources, arch, tmp_path)
    assert usage.count("STACK:0 SHARED:0 LOCAL:0") == len(dtypes)
    assert all("LDG.E.128" in each and "STG.E.128" in each for each in code.values())


@pytest.mark.parametrize("arch", [pytest.param("sm_75", marks=pytest.mark.exhaustive), "sm_89"])
@pytest.mark.parametrize("compiler", ["nvrtc", pytest.param("nvcc", marks=pytest.mark.exhaustive)])
def test_float8_bits_and_tables(compiler, arch, tmp_path, monkeypatch):
    if compiler == "nvcc":
        monkeypatch.undo()
    op, q, i = opgen.loads(BITS), np.ones(4096, ml_dtypes.float8_e4m3fn), np.ones(4096, np.uint8)
    sources = [opgen.show(op, np.ones(4096, dtype), q, i) for dtype in (np.float32, np.float64)]
    usage, code = shared.machine_code(sources, arch, tmp_path)
    assert usage.count("STACK:0 SHARED:0 LOCAL:0") == len(sources)
    for name in ("E4M3", "E5M2"):  # from sm_89 on, one instruction rounds two floats
        assert (f"F2FP.SATFINITE.{name}" in code[0]) == (arch == "sm_89")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("dtype", "arch"), [("float32", "sm_90"), ("bfloat16", "sm_75"), ("float16", "sm_80")]
)
def test_every_op(dtype, arch, tmp_path):
    shared.check(shared.NAMES, dtype, arch, tmp_path)
