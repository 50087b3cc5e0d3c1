"""What the kernels of half types cost on sm_90, read from nvcc's machine code."""

import ml_dtypes
import numpy as np
import pytest
import row_ops

from benchmarks import sass
from opgen import ops

SLOW = pytest.mark.exhaustive
ROWS = 4096
HALVES = [ml_dtypes.bfloat16, pytest.param(np.float16, marks=SLOW)]
CALLS = {
    "rms_norm": (ops.rms_norm, "xw"),
    "softmax": (ops.softmax, "x"),
    "layer_norm": (ops.layer_norm, "xww"),
    "layer_norm_grad": (ops.layer_norm_grad, "xwwx"),
    "elu": (ops.elu, "x"),
    "dropout": (ops.dropout, "x"),
    "own norm": (row_ops.NORM, "xw"),
    "own softmax": (row_ops.SOFTMAX, "x"),
    "elu_grad": (ops.elu_grad, "xx"),
    "dropout_grad": (ops.dropout_grad, "mx"),
    "softmax_grad": (ops.softmax_grad, "xx"),
    "rms_norm_grad": (ops.rms_norm_grad, "xwx"),
    "add_rms_norm": (ops.add_rms_norm, "xxw"),
    "add_rms_norm_grad": (ops.add_rms_norm_grad, "xxwxx"),
    "dropout_add_layer_norm": (ops.dropout_add_layer_norm, "xxww"),
    "cross_entropy": (ops.cross_entropy, "xt"),
    "three norms": (row_ops.THREE_NORMS, "xxx"),
}
MOST = {  # instructions for each element, in rows of 4,096
    **{"rms_norm": 14, "softmax": 22, "layer_norm": 26, "layer_norm_grad": 55},
    **{"elu": 32, "dropout": 40, "own norm": 26, "own softmax": 24},
}
ROW_OPS = [name for name in CALLS if not name.startswith(("elu", "dropout_grad"))]


def cost(name, length, dtype=ml_dtypes.bfloat16):
    f, kinds = CALLS[name]
    shape = ROWS, length
    made = {"x": (shape, dtype), "m": (shape, bool), "w": (length, dtype), "t": (ROWS, np.int64)}
    return sass.cost(f, *(np.empty(*made[kind]) for kind in kinds))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", MOST)
def test_instructions_for_each_element(name, dtype):
    found = cost(name, 4096, dtype)
    assert 5 < found.instructions_per_element(ROWS * 4096) <= MOST[name]
    assert not any(kernel.spills for kernel in found.kernels)


@pytest.mark.parametrize("name", ["elu", "elu_grad", "dropout", "dropout_grad", "own softmax"])
def test_no_element_has_a_division_or_a_branch_of_its_own(name):
    found = cost(name, 4096)
    (kernel,), threads = found.kernels, found.launches[0].variant.threads
    counts = kernel.counts()
    assert counts.divisions <= 1 and counts.checked_divisions == 0
    assert counts.branches <= 3 * threads.steps < threads.steps * threads.pack


def test_a_row_s_divisions_and_roots_are_made_once_by_each_thread():
    code = cost("layer_norm", 4096).kernels[0].path.executed()
    assert sass.count(code).checked_divisions == 3
    assert sum(each.opcode == "MUFU.RSQ" for each in code) == 1


def test_a_weight_s_own_kernel_is_given_each_row_s_statistics():
    _, columns = cost("layer_norm_grad", 32768).kernels
    assert not any(each.name == "MUFU" for each in columns.path.executed())


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "length"),
    [
        ("layer_norm", 32768),
        ("cross_entropy", 50257),
        *(
            pytest.param(name, length, marks=SLOW)
            for name in ROW_OPS
            for length in (768, 8192, 16384, 32000, 32767, 131072)
        ),
    ],
)
def test_nothing_spills(name, length):
    assert [kernel.spills for kernel in cost(name, length).kernels if kernel.spills] == []
