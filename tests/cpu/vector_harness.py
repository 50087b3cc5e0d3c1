"""Compiles small loops over the vector headers, for several targets, and calls them."""

import ctypes
import functools
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

HEADERS = Path(__file__).resolve().parents[2] / "templates" / "cpu"
FLAGS = [
    *("-std=c++17", "-O2", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
    *("-fPIC", "-shared", "-Wall", "-Wextra", "-Werror"),
]
IS_X86 = platform.machine() in ("x86_64", "AMD64")
NATIVE = "-march=native" if IS_X86 else "-mcpu=native"

# "portable" hides the x86 builtins, and so runs the code that other processors get.
TARGETS = {
    "native": ["g++", NATIVE],
    "clang": ["clang++", NATIVE],
    "sse2": ["g++", "-march=x86-64"],
    "portable": ["g++", "-march=x86-64", "-U__SSE2__"],
    "portable-wide": ["clang++", "-march=x86-64", "-U__SSE2__", "-DOPGEN_VECTOR_BYTES=64"],
    "avx512": ["g++", "-march=skylake-avx512"],
    "avx512-clang": ["clang++", "-march=skylake-avx512"],
}
RUNNABLE = [
    "native",
    "clang",
    "sse2",
    pytest.param("portable", marks=pytest.mark.exhaustive),
    pytest.param("portable-wide", marks=pytest.mark.exhaustive),
]
COMPILE_ONLY = [
    pytest.param("avx512", marks=pytest.mark.exhaustive),
    pytest.param("avx512-clang", marks=pytest.mark.exhaustive),
]
REALS = {32: np.float32, 64: np.float64}

PRELUDE = """
#include "math.h"
#include "philox.h"
#include "storage.h"
#define EXPORT extern "C" void
namespace opgen {
extern "C" int lanes() { return LANES; }
"""


def compile_library(source, target, bits, path):
    compiler, *options = TARGETS[target]
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    if not IS_X86 and NATIVE not in options:
        pytest.skip("needs an x86 compiler")
    command = [compiler, *FLAGS, *options, f"-DOPGEN_REAL_BITS={bits}", "-iquote", str(HEADERS)]
    result = subprocess.run(
        [*command, "-x", "c++", "-", "-o", str(path)],
        input=PRELUDE + source + "}\n",
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (0, "")


class Library:
    """Exported functions take pointers and 64-bit integers, and return nothing."""

    def __init__(self, source, target, bits):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "library.so"
            compile_library(source, target, bits, path)
            self.handle = ctypes.CDLL(str(path))
        self.real = REALS[bits]
        self.lanes = self.handle.lanes()

    def call(self, name, *arguments):
        words = [a.ctypes.data if isinstance(a, np.ndarray) else int(a) for a in arguments]
        self.handle[name](*map(ctypes.c_uint64, words))

    def map(self, name, dtype, *inputs):
        """Runs a function made by `loop`."""
        size = len(inputs[0])
        padded = [np.resize(x, size + -size % self.lanes) for x in inputs]
        out = np.empty(len(padded[0]), dtype)
        self.call(name, len(out), out, *padded)
        return out[:size]


library = functools.cache(Library)


def loop(name, expression, out, *inputs):
    """C++ that stores `expression` of a, b, c; each input is a (value type, element type) pair."""
    named = list(zip("abc", inputs))
    parameters = "".join(f", const {element}* {n}s" for n, (_, element) in named)
    loads = "".join(f"{value} {n} = load<{value}>({n}s + i); " for n, (value, _) in named)
    return (
        f"EXPORT {name}(i64 size, {out}* out{parameters}) {{\n"
        f"  for (i64 i = 0; i < size; i += LANES) {{ {loads}store(out + i, {expression}); }}\n}}\n"
    )


def combinations(values, repeat=2):
    return [grid.ravel() for grid in np.meshgrid(*[values] * repeat)]


def random_bits(rng, dtype, size):
    """Every bit pattern is as likely as any other, so floats cover all binades."""
    return np.frombuffer(rng.bytes(size * np.dtype(dtype).itemsize), dtype).copy()


def special_values(real):
    info = np.finfo(real)
    sizes = [0, info.smallest_subnormal, info.tiny, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 1e4, 1e30]
    sizes += [1 / info.eps - 0.5, 1 / info.eps + 1, info.max, np.inf, np.nan]
    return np.concatenate([np.array(sizes, real), -np.array(sizes, real)])


def assert_identical(actual, expected):
    """Equal, down to the sign of zero. Any NaN matches any other."""
    assert actual.dtype == expected.dtype
    if actual.dtype.kind not in "biu":
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        number = ~np.isnan(expected)
        np.testing.assert_array_equal(np.signbit(actual[number]), np.signbit(expected[number]))
    np.testing.assert_array_equal(actual, expected)
