"""The headers that NVRTC gets in place of the toolkit's."""

import ctypes
import re
import sys

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from small_kernels import kernel_text

from opgen.resources import TEMPLATES
from opgen.runtime.compiler import find_compiler
from opgen.runtime.cuda.nvcc import Nvcc
from opgen.runtime.cuda.nvrtc import find_nvrtc

needs_wheels = pytest.mark.skipif(sys.platform != "linux", reason="NVIDIA's wheels need Linux")

ON_THE_HOST = """
#include <fenv.h>
#include <string.h>
#define __CUDA_ARCH__ 750
#define __device__
#define __forceinline__ inline
unsigned __float_as_uint(float x) { unsigned u; memcpy(&u, &x, 4); return u; }
float __uint_as_float(unsigned u) { float x; memcpy(&x, &u, 4); return x; }
float __double2float_rz(volatile double x) {
  fesetround(FE_TOWARDZERO);
  volatile float result = x;
  fesetround(FE_TONEAREST);
  return result;
}
HEADER
#define EACH(name, From, To, value) \\
  extern "C" void name(From* x, To* y, long n) { for (long i = 0; i < n; ++i) y[i] = value; }
EACH(from_float, float, __nv_bfloat16, __float2bfloat16_rn(x[i]))
EACH(from_double, double, __nv_bfloat16, __double2bfloat16(x[i]))
EACH(from_pair, float, __nv_bfloat162, __floats2bfloat162_rn(x[2 * i], x[2 * i + 1]))
EACH(to_float, __nv_bfloat16, float, __bfloat162float(x[i]))
"""
EVERY = np.arange(1 << 16, dtype=np.uint16)
INFINITY, SIGN, NAN = 0x7F80, 0x8000, 0x7FFF


def convert(name, x, dtype, width=1):
    header = (TEMPLATES / "cuda" / "nvrtc" / "cuda_bf16.h").read_text()
    text = ON_THE_HOST.replace("HEADER", header)
    flags = ["-std=c++17", "-O1", "-w", f"-I{TEMPLATES / 'cuda' / 'nvrtc'}"]
    library = ctypes.CDLL(str(find_compiler().library([text], lambda: text, flags)))
    y = np.empty(x.size, dtype)
    library[name](x.ctypes, y.ctypes, ctypes.c_long(x.size // width))
    return y


def test_software_rounding_of_floats_to_bfloat16():
    tails = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    x = (EVERY.astype(np.uint32)[:, None] << 16 | tails).view(np.float32).ravel()
    with np.errstate(all="ignore"):
        expected = np.where(np.isnan(x), NAN, x.astype(ml_dtypes.bfloat16).view(np.uint16))
    assert_array_equal(convert("from_float", x, np.uint16), expected)
    assert_array_equal(convert("from_pair", x, np.uint16, width=2), expected)
    widened = EVERY.view(ml_dtypes.bfloat16).astype(np.float32)
    assert_array_equal(convert("to_float", EVERY, np.float32), widened)


def test_software_rounds_a_double_to_bfloat16_once():
    """Each tie between neighbours, and the doubles on either side, which a float cannot tell."""
    below = EVERY[:INFINITY]
    low = below.view(ml_dtypes.bfloat16).astype(np.float64)
    tie = (low + np.append(low[1:], 2.0**128)) / 2
    cases = [
        (low, below),
        (np.nextafter(low, np.inf), below),
        (np.nextafter(tie, 0), below),
        (tie, below + below % 2),
        (np.nextafter(tie, np.inf), below + 1),
        ([2.0**128, 1e300, np.inf], [INFINITY] * 3),
    ]
    x, expected = map(np.concatenate, zip(*cases))
    assert_array_equal(convert("from_double", x, np.uint16), expected)
    assert_array_equal(convert("from_double", -x, np.uint16), expected | SIGN)
    nans = np.array([0x7FF0000000000001, 0x7FF8 << 48, 2**64 - 1], np.uint64).view(np.float64)
    assert_array_equal(convert("from_double", nans, np.uint16), NAN)


CONVERSIONS = [  # the first architecture with instructions for it, the types, and the call
    (75, "__half", "float", "__half2float(p.x[0])"),
    (75, "float", "__half", "__float2half_rn(p.x[0])"),
    (75, "double", "__half", "__double2half(p.x[0])"),
    (75, "float", "__half2", "__floats2half2_rn(p.x[0], p.x[1])"),
    (80, "float", "__nv_bfloat16", "__float2bfloat16_rn(p.x[0])"),
    (80, "float", "__nv_bfloat162", "__floats2bfloat162_rn(p.x[0], p.x[1])"),
    (90, "double", "__nv_bfloat16", "__double2bfloat16(p.x[0])"),
]


def conversions_in(ptx):
    """For each kernel, its conversions and packings, with operands named by where they are from."""
    kernels = []
    for body in ptx.split(".entry")[1:]:
        names, steps = {}, []
        for operation, result, operands in re.findall(r"([\w.]+)\s+([%\w]+), ([^;]+);", body):
            if operation.startswith("ld.global"):
                names[result] = "x" + "".join(re.findall(r"\+\d+", operands))
            elif re.match(r"cvt\.(rn|f32)|mov\.b32", operation):
                sources = [names[each] for each in re.findall(r"[%\w]+", operands)]
                names[result] = f"{operation}({', '.join(sources)})"
                steps.append(names[result])
        kernels.append(sorted(steps))
    return kernels


@needs_wheels
@pytest.mark.parametrize("arch", [75, 80, 90])
def test_hardware_conversions_are_those_of_nvidias_headers(arch):
    cases = [case[1:] for case in CONVERSIONS if case[0] <= arch]
    text = "#include <cuda_fp16.h>\n#include <cuda_bf16.h>\n"
    for at, (source, target, call) in enumerate(cases):
        text += f"struct P{at} {{ {source}* x; {target}* y; }};\n"
        text += f'extern "C" __global__ void k{at}(P{at} p) {{ p.y[0] = {call}; }}\n'
    expected = conversions_in(Nvcc().ptx(text, f"sm_{arch}"))
    assert len(expected) == len(cases) and all(expected)
    assert conversions_in(find_nvrtc().ptx(text, f"sm_{arch}")) == expected


@needs_wheels
@pytest.mark.parametrize(
    ("call", "value"), [("__builtin_huge_val()", np.inf), ('__builtin_nan("")', np.nan)]
)
def test_the_constants(call, value):
    text = kernel_text(f"constexpr double c = {call}; p.y[0] = c;", target="double")
    bits = int(np.float64(value).view(np.uint64))
    assert re.search(f"{bits};|0d{bits:X};", find_nvrtc().ptx(text, "sm_80"))
