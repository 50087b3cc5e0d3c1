"""No index, whatever its value, reads or writes outside an array."""

import os
import subprocess
import sys

import pytest
import sanitizers

pytestmark = pytest.mark.exhaustive
# With an axis taken to be one longer. The cache must not hand out the sound kernels.
FAULT = """
import re
from opgen.codegen.code import Code
Code.key = lambda *_, key=Code.key: [*key(*_), "unchecked"]
Code.source = lambda *_, source=Code.source: re.sub(r"< (?=\\w+\\(size\\))", "<= ", source(*_))
import numpy, opgen, stray_indices
stray_indices.main(%r, "float32", "int64")
op = opgen.loads("inputs: {x: {}, i: {dtype: int}}\\noutputs: [y]\\nforward: y = gather(x, i, 0)")
op(numpy.ones((5, 64), "f"), [[5], [0]], backend=%r)
"""


def sanitized(*arguments):
    environment = sanitizers.environment() or pytest.skip("the compiler has no ASan and UBSan")
    command, here = [sys.executable, *arguments], os.path.dirname(__file__)
    return subprocess.run(command, env=environment, cwd=here, capture_output=True, text=True)


@pytest.mark.parametrize(
    "arguments",
    ["cuda-sim float32 int64 64", "cuda-sim float32 uint64 37", "cpu float32 int64 64 37"],
)
def test_lookups_shifts_and_scatters_are_clean_under_the_sanitizers(arguments):
    done = sanitized("stray_indices.py", *arguments.split())
    assert done.returncode == 0 and "runtime error" not in done.stderr, done.stderr


@pytest.mark.parametrize("backend", ["cpu", "cuda-sim"])
def test_the_sanitizers_catch_a_lookup_one_past_the_end(backend):
    assert "heap-buffer-overflow" in sanitized("-c", FAULT % (backend, backend)).stderr
