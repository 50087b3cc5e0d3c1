"""Shifts, float formats and tables on each kind of vector, against their NumPy functions.

tests/language/test_language_bits.py holds those functions to independent references.
"""

import numpy as np
import pytest
import vector_harness as harness
from vector_harness import assert_identical, combinations, loop, random_bits

from opgen.ir import dtypes, formats, numpy_math

# The language's tests have compiled all this for the machine's own vectors.
pytestmark = [pytest.mark.exhaustive, pytest.mark.parametrize("bits", [32, 64])]
NAMES = [name for name in formats.NAMES if name != "float64"]
FLOAT8 = {"float8_e4m3fn": "Float8E4M3", "float8_e5m2": "Float8E5M2"}
TABLES = {f"real_{size}": [at / 7 for at in range(size)] for size in (3, 16, 64, 100)}
TABLES["real_3"] = [1e300, -1e-300, 1e-44]
TABLES |= {"narrow": [*range(-9, 11)], "wide": [2**40, -1, -(2**62)]}
REAL, INT = ("Real", "Scalar"), ("Int", "i64")


def source():
    parts = ['}\n#include "table.h"\nnamespace opgen {\n']
    for name in NAMES:
        parts.append(loop(f"to_{name}", f"to_bits(a, DType::{name})", "i64", REAL))
        parts.append(loop(f"from_{name}", f"from_bits(a, DType::{name})", "Scalar", INT))
    for name, element in FLOAT8.items():
        parts.append(loop(f"store_{name}", "a", element, REAL))
        parts.append(loop(f"load_{name}", "a", "Scalar", ("Real", element)))
        parts.append(loop(f"cast_{name}", f"cast(a, DType::{name})", "Scalar", REAL))
    for name in ("left_shift", "right_shift"):
        parts.append(loop(f"{name}s", f"{name}(a, b)", "i64", INT, INT))
    for name, entries in TABLES.items():
        (value, out), entry = (REAL, "double") if name.startswith("real") else (INT, "i64")
        table = f"Table<{entry}, {len(entries)}>{{{str(entries)[1:-1]}}}"
        parts.append(loop(name, f"lookup<{value}>(a, [] {{ return {table}; }})", out, INT))
    return "".join(parts)


@pytest.mark.parametrize("target", [each for each in harness.RUNNABLE if each != "native"])
@np.errstate(all="ignore")
def test_on_other_vectors(target, bits):
    library, rng = harness.library(source(), target, bits), np.random.default_rng(0)
    real, codes = library.real, np.arange(2**16) | random_bits(rng, np.int64, 2**16) << 16
    halves = numpy_math.from_bits(codes, "bfloat16", real)  # they include every tie of a float8
    x = np.concatenate([halves, np.nextafter(halves, real(0)), np.nextafter(halves, 2 * halves)])
    for name in NAMES:
        assert_identical(library.map(f"to_{name}", np.int64, x), formats.to_bits(x, name))
        found = library.map(f"from_{name}", real, codes)
        assert_identical(found, formats.from_bits(codes, name, real))
    for name in FLOAT8:
        stored = library.map(f"store_{name}", dtypes.to_numpy(name), x)
        assert_identical(stored, numpy_math.stored(x, name))
        assert_identical(library.map(f"load_{name}", real, stored), stored.astype(real))
        assert_identical(library.map(f"cast_{name}", real, x), stored.astype(real))
    ints = np.array([*range(128), *range(-128, 0), 2**32, -(2**32), *codes[:50]])
    a, n = combinations(ints)
    assert_identical(library.map("left_shifts", np.int64, a, n), a << n)
    assert_identical(library.map("right_shifts", np.int64, a, n), a >> n)
    for name, entries in TABLES.items():
        expected = numpy_math.lookup(ints, entries, real)
        assert_identical(library.map(name, expected.dtype, ints), expected)


@pytest.mark.parametrize("target", harness.COMPILE_ONLY)
def test_it_compiles_for_avx512(target, bits, tmp_path):
    harness.compile_library(source(), target, bits, tmp_path / "library.so")
