"""What the pool of freed outputs holds past its cap, as the system reports it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from opgen.runtime.native import loader

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not loader._extension_recipe(), reason="needs Linux and Python.h"
)

# Sizes are in MB. The default cap is cut to 8, so that small arrays pass it.
START = """
import os, re, time, numpy, opgen
from opgen.runtime.native import loader
loader._DEFAULT_POOL_MB = 8
extension = loader.extension()
def status(field):
    return int(re.findall(field + r": *(\\d+)", open("/proc/self/smaps_rollup").read())[0]) >> 10
def result(megabytes):
    size = megabytes << 20
    return extension.empty(((size,), numpy.dtype("u1"), (1,), size))
def loop(*sizes):
    for _ in range(3):
        for each in [result(size) for size in sizes]:
            each.fill(1)
        del each
def held():
    return status("Anonymous") - start
result(1), status("Anonymous"), opgen.release_memory()
start = status("Anonymous")
"""


def run(script, cap=""):
    subprocess.run(
        [sys.executable, "-c", START + script],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"OPGEN_POOL_MB": cap},
        timeout=120,
        check=True,
    )


@pytest.mark.parametrize("cap", [0, 16])
def test_a_cap_that_is_set_is_never_passed(cap):
    run(f"loop(40, 40); assert abs(held() - {cap}) <= 2, held()", str(cap))


def test_the_part_that_fits_is_kept():
    script = """
result(40).fill(7)
assert abs(held() - 8) <= 2, held()
again = result(40)
assert (again[4096 : 7 << 20] == 7).all() and not again[9 << 20 :].any()
"""
    run(script)


def test_a_loop_keeps_its_pages_until_fresh_ones_are_needed():
    script = """
loop(40, 40)
assert held() >= 78 and status("LazyFree") >= 70, held()
loop(*[1] * 7, 40, 40)
assert status("LazyFree") <= 80, "what fits under the cap is not offered"
if not os.fork():
    os._exit(extension.pooled_bytes() > 0)
assert os.wait()[1] == 0
other = result(100)
assert held() <= 12, held()
loop(40)
opgen.release_memory()
assert held() <= 4, held()
"""
    run(script)


def test_what_is_unused_goes_back_while_smaller_calls_go_on():
    script = """
loop(1, 40)
deadline = time.monotonic() + 60
while held() > 10:
    assert time.monotonic() < deadline
    result(1), time.sleep(0.05)
"""
    run(script)
