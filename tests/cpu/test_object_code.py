"""What whole kernels compile to for other processors, as in the build of an exported library."""

import functools
import re
import subprocess

import ml_dtypes
import numpy as np
import pytest
from vector_harness import compiler_for

import opgen
from opgen import ops
from opgen.runtime.host import FLAGS

pytestmark = pytest.mark.exhaustive

X = np.ones((64, 512), np.float32)
IDS = np.zeros(64, np.int64)


def mixed(x, other, keep):
    y = np.sqrt(x) + np.floor(x) * np.exp(other) + np.rint(np.maximum(x, other))
    return ops.dropout(np.where(~(x > 1) & keep, y, 0), seed=1)[0]


# Between them, these include every header.
CALLS = {
    "half": (opgen.fuse(mixed), X.astype(np.float16), X.astype(np.float16), X > 0),
    "double": (opgen.fuse(mixed), X.astype(float), X.astype(float), X > 0),
    "transposed": (opgen.fuse(lambda a, b: np.sin(a) + b), X, np.asfortranarray(X)),
    "lookup": (ops.embedding, IDS, X.astype(ml_dtypes.bfloat16)),
    "table": (ops.dequantize_nf4, X.astype(np.uint8), X[:, :16]),
    "top": (opgen.fuse(lambda x: ops.topk_softmax(x, 2)[1]), X),
}


@functools.cache
def text(call):
    return opgen.show(*CALLS[call], target="cpu")


def compiled(call, target, folder):
    source, flags = folder / "kernel.cpp", [flag for flag in FLAGS if "native" not in flag]
    source.write_text(text(call))
    command = [*compiler_for(target), *flags, "-Wall", "-Wextra", "-Dopgen=renamed", "-c", source]
    done = subprocess.run([*command, "-o", folder / "kernel.o"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return folder / "kernel.o"


def output(*command):
    return subprocess.check_output(command, text=True)


@pytest.mark.parametrize("target", ["sse2", "avx512-clang"])
@pytest.mark.parametrize("call", CALLS)
def test_copies_for_several_processors_can_share_a_program(call, target, tmp_path):
    """The linker would merge a function outside the namespace with its copy for other vectors."""
    kernel = compiled(call, target, tmp_path)
    shared = output("nm", "-j", "--extern-only", "--defined-only", kernel).split()
    entries = re.findall(r'extern "C" void (\w+)', text(call))
    assert {name for name in shared if "7renamed" not in name} == set(entries)
    assert set(output("nm", "-ju", kernel).split()) <= {"sinf", "memcpy", "memset"}
    assert ".init_array" not in output("readelf", "--sections", "--wide", kernel)


@pytest.mark.parametrize("target", ["neon", "neon-clang"])
@pytest.mark.parametrize(("call", "lanes"), [("half", "4s"), ("double", "2d")])
def test_neon_works_on_whole_vectors(call, lanes, target, tmp_path):
    code = output("aarch64-linux-gnu-objdump", "-d", compiled(call, target, tmp_path))
    on_vectors = set(re.findall(rf"\t(\w+)\tv\d+\.{lanes},", code))
    assert on_vectors >= {"fmla", "fsqrt", "frintm", "frintn"}
    assert re.search(r"\tumull\tv", code)
    assert not re.findall(r"\t(?:fmadd|fsqrt|frint\w|fcmpe?)\t[sd]\d+|\tfcvt\t.*\bh\d+", code)
