"""Lookups, shifts and scatters with indices far outside their arrays, for the sanitizers to watch.

    python tests/cuda/sanitizers.py python tests/cuda/stray_indices.py cpu float32 int64 64

Its arguments are a back end, the types of the values and of the indices, and the lengths of rows.
"""

import sys

import numpy as np
from numpy.testing import assert_array_equal

import opgen
from opgen.runtime import host

ROWS = 5
STRAYS = [-1, -7, 2**31, 2**32, 2**32 + 1, -(2**32), 2**61 + 1, 2**62, 2**63 - 1, -(2**63)]
STRAYS += [2**63 - 3, 2 - 2**63, 2**31 - 1, -(2**31), 3 - 2**31]
READS = opgen.loads("""
inputs: {x: {}, row: {dtype: int}, each: {dtype: int}}
outputs: [rows, elements, slid, twice, moved]
forward: |
  rows = gather(x, row, 0, fill=0)
  elements = gather(x, each, 1, fill=0)
  slid = shift(x, row, 1)
  twice = shift(slid, row, 1)
  moved = shift(x, each[:1], 0)
""")
WRITES = opgen.loads("""
inputs: {x: {}, row: {dtype: int}, each: {dtype: int}}
outputs: [rows, elements, put_rows, put_elements]
forward: |
  rows = scatter(x, row, x, 0, add=True)
  elements = scatter(x, each, x, 1, add=True)
  put_rows = scatter(x, row, 9, 0, unique=True)
  put_elements = scatter(x, each, 9, 1, unique=True)
""")


def by_loops(x, row, each):
    """In Python's own ints, which do not wrap around."""
    reads, writes = np.zeros((5, *x.shape), x.dtype), np.stack([x] * 4)
    row, each, (height, width) = row.tolist(), each.tolist(), x.shape
    for r, c in np.ndindex(x.shape):
        (i,), j = row[r], each[r][c]
        sources = [(i, c), (r, j), (r, c - i), (r, c - 2 * i), (r - each[0][c], c)]
        for found, (down, along) in zip(reads, sources):
            if 0 <= down < height and 0 <= along < width:
                found[r, c] = x[down, along]
        if 0 <= i < height:
            writes[0, i, c] += x[r, c]
            writes[2, i, c] = 9
        if 0 <= j < width:
            writes[1, r, j] += x[r, c]
            writes[3, r, j] = 9
    return reads, writes


def main(backend, dtype, index_type, *lengths):
    host.FLAGS = (*host.FLAGS, "-Og", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
    rng = np.random.default_rng(0)
    for length in map(int, lengths):
        near = [0, 1, 3, ROWS - 1, ROWS, length - 1, length, 1 - length, -length, length + 3]
        indices = np.array([*STRAYS, *near]).astype(index_type)
        x = rng.integers(1, 4, (ROWS, length)).astype(dtype)
        for row in np.concatenate([indices, rng.permutation(indices)]).reshape(-1, ROWS, 1):
            arrays = x, row.copy(), rng.choice(indices, x.shape)
            for op, expected in zip((READS, WRITES), by_loops(*arrays)):
                assert_array_equal(op(*arrays, backend=backend), expected)


if __name__ == "__main__":
    main(*sys.argv[1:])
