"""Compiles small loops over the vector headers, for several targets, and calls them.

OPGEN_TEST_VECTORS=avx2,neon-clang runs the tests on those TARGETS instead, and `all` on every one.
"""

import atexit
import ctypes
import functools
import os
import platform
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import other_machines
import pytest
from numpy._core._multiarray_umath import __cpu_features__ as CPU_FEATURES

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
    "sse2-clang": ["clang++", "-march=x86-64"],
    "avx2": ["g++", "-march=x86-64-v3"],
    "avx2-clang": ["clang++", "-march=x86-64-v3"],
    "avx512": ["g++", "-march=x86-64-v4"],
    "avx512-clang": ["clang++", "-march=x86-64-v4"],
    "portable": ["g++", "-march=x86-64", "-U__SSE2__"],
    "portable-wide": ["clang++", "-march=x86-64", "-U__SSE2__", "-DOPGEN_VECTOR_BYTES=64"],
    "neon": ["aarch64-linux-gnu-g++"],
    "neon-clang": ["clang++", "--target=aarch64-linux-gnu"],
    "sse2-zig": ["zig", "cc", "-march=x86_64"],
    "avx2-zig": ["zig", "cc", "-march=x86_64_v3"],
    "avx512-zig": ["zig", "cc", "-march=x86_64_v4"],
    "neon-zig": ["zig", "cc", "--target=aarch64-linux-gnu"],
}
NEEDED_FEATURES = {"avx2": "AVX2", "avx512": "AVX512_SKX"}


def _exhaustive(*targets):
    return [pytest.param(target, marks=pytest.mark.exhaustive) for target in targets]


RUNNABLE = ["native", "clang", "sse2", *_exhaustive("avx2", "portable", "portable-wide")]
RUNNABLE += _exhaustive("neon", "neon-clang")
COMPILE_ONLY = _exhaustive("avx512", "avx512-clang", "avx2-zig", "avx512-zig")
if chosen := os.environ.get("OPGEN_TEST_VECTORS"):
    RUNNABLE = list(TARGETS) if chosen == "all" else chosen.split(",")
REALS = {32: np.float32, 64: np.float64}

PRELUDE = """
#include "math.h"
#include "philox.h"
#include "storage.h"
#define EXPORT extern "C" void
namespace opgen {
EXPORT lanes(i64* out) { *out = LANES; }
"""


def compiler_for(target):
    compiler, *options = TARGETS[target]
    if compiler == "zig":
        compiler = other_machines.zig()
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    if not IS_X86 and any("x86" in option for option in options):
        pytest.skip("needs an x86 compiler")
    return [compiler, *options]


def compile_library(source, target, bits, path):
    command = [*compiler_for(target), *FLAGS, f"-DOPGEN_REAL_BITS={bits}", "-iquote", str(HEADERS)]
    result = subprocess.run(
        [*command, "-x", "c++", "-", "-o", str(path)],
        input=PRELUDE + source + "}\n",
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (0, "")


def _word(argument):
    return argument.ctypes.data if isinstance(argument, np.ndarray) else int(argument) % 2**64


class Loaded:
    """A library in this process."""

    def __init__(self, path):
        self.handle = ctypes.CDLL(str(path))

    def call(self, name, *arguments):
        self.handle[name](*(ctypes.c_uint64(_word(argument)) for argument in arguments))


class Emulated:
    """An aarch64 library, in call_server.c under qemu. A view is sent with all of its base."""

    def __init__(self, path):
        server = path.with_name("server")
        source = Path(__file__).with_name("call_server.c")
        subprocess.run([other_machines.aarch64_cc(), source, "-o", server, "-ldl"], check=True)
        command = [*other_machines.on_aarch64(), server, path]
        self.server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        atexit.register(self.server.communicate)

    def call(self, name, *arguments):
        send, sent = self.server.stdin.write, []
        send(struct.pack("64sQ", name.encode(), len(arguments)))
        for argument in arguments:
            if not isinstance(argument, np.ndarray):
                send(struct.pack("4Q", _word(argument), False, 0, 0))
                continue
            base = argument.base if isinstance(argument.base, np.ndarray) else argument
            sent.append(base.reshape(-1).view(np.uint8))
            send(struct.pack("4Q", _word(argument), True, _word(base), base.nbytes))
            send(sent[-1])
        self.server.stdin.flush()
        for memory in sent:
            assert self.server.stdout.readinto(memory) == len(memory), f"{name} crashed"


class Library:
    """Exported functions take pointers and 64-bit integers, and return nothing."""

    def __init__(self, source, target, bits):
        if not CPU_FEATURES.get(NEEDED_FEATURES.get(target.split("-")[0]), True):
            pytest.skip(f"needs a processor with {target}")
        with tempfile.TemporaryDirectory() as folder:
            path, lanes = Path(folder) / "library.so", np.zeros(1, np.int64)
            compile_library(source, target, bits, path)
            self.call = (Emulated if target.startswith("neon") else Loaded)(path).call
            self.call("lanes", lanes)
        self.real, self.lanes = REALS[bits], lanes.item()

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
