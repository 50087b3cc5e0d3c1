"""A kernel's key must determine its source, or a warm cache hands out another kernel."""

import itertools
import os
import subprocess
import sys

import numpy as np
import pytest

from opgen import ops
from opgen.runtime.op import op_of

# Rows this long are summed in chunks. The kernel that adds the chunks up calls none of the op's
# functions, so its variant is the same in the forward and the backward.
LONG_ROWS = (2, 300007)


def variants_of_a_call(target):
    function = op_of(ops.softmax)[0].forward
    signatures, arrays, _ = function.bind([np.empty(LONG_ROWS, np.float32), -1])
    strides = {node: array.strides for node, array in arrays.items()}
    plan = function.prepare(signatures)[0].plan(target, strides, [None])
    return [launch.variant for launch in plan.launches]


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_kernels_with_one_key_have_one_source(target):
    functions = []
    for op in (op_of(ops.softmax)[0], op_of(ops.layer_norm)[0]):
        functions += [op.forward, op.backward]
    functions.append(functions[-1].only([True, False, False]))
    sources = {}
    for function, variant in itertools.product(functions, variants_of_a_call(target)):
        source = function.code.source(variant, target)
        assert sources.setdefault(tuple(function.code.key(variant, target)), source) == source


SCRIPT = """
import numpy as np
from opgen import ops
x, dy = np.random.default_rng(0).standard_normal((2, *{shape}), np.float32)
found, expected = ({call} for backend in ("cpu", "numpy"))
np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5)
"""


def test_a_gradient_runs_on_the_cache_that_another_process_left(tmp_path):
    environment = os.environ | {"OPGEN_CACHE_DIR": str(tmp_path)}
    for call in (
        "ops.layer_norm(x, backend=backend)",
        "ops.layer_norm_grad(x, None, None, dy, backend=backend)[0]",
    ):
        script = SCRIPT.format(shape=LONG_ROWS, call=call)
        subprocess.run([sys.executable, "-c", script], env=environment, check=True)
