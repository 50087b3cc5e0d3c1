"""transpose.h, for each width of element."""

import numpy as np
import pytest
from vector_harness import COMPILE_ONLY, RUNNABLE, compile_library, library, random_bits

WIDTHS = (8, 16, 32, 64)
SOURCE = '}\n#include "transpose.h"\nnamespace opgen {\n' + "".join(
    f"EXPORT turn{bits}(char* to, const u{bits}* from, i64 stride, i64 run, i64 rows, i64* step) "
    f"{{ transpose(to, from, stride, run, rows); *step = pitch<u{bits}>(run); }}\n"
    for bits in WIDTHS
)


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("bits", WIDTHS)
def test_a_tile_is_transposed_and_nothing_else_is_written(target, bits):
    lib, dtype, step = library(SOURCE, target, 32), f"uint{bits}", np.zeros(1, np.int64)
    source = random_bits(np.random.default_rng(bits), dtype, 80 * 50).reshape(80, 50)
    for run, rows in [(1, 1), (64, 32), (79, 49), (33, 15), (15, 33)]:
        found = np.zeros(50 * 256, dtype)
        lib.call(f"turn{bits}", found, source, 50, run, rows, step)
        expected = np.zeros_like(found)
        expected[: rows * step[0]].reshape(rows, -1)[:, :run] = source[:run, :rows].T
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("other", COMPILE_ONLY)
def test_compiles_for_other_processors(other, tmp_path):
    compile_library(SOURCE, other, 32, tmp_path / "transpose.so")
