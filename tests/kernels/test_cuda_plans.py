"""The traffic and the launches of CUDA plans, at the sizes of today's models."""

import re

import ml_dtypes
import numpy as np
import pytest
import row_ops

import opgen
from opgen import ops

HALF = ml_dtypes.bfloat16
FORWARD = {
    "softmax": (ops.softmax, "x"),
    "log_softmax": (ops.log_softmax, "x"),
    "softmax_grad": (ops.softmax_grad, "xx"),
    "rms_norm": (ops.rms_norm, "xw"),
    "layer_norm": (ops.layer_norm, "xww"),
    "add_rms_norm": (ops.add_rms_norm, "xxw"),
    "dropout_add_layer_norm": (ops.dropout_add_layer_norm, "xxww"),
    "own softmax": (row_ops.SOFTMAX, "x"),
    "own norm": (row_ops.NORM, "xw"),
    "gated norm": (row_ops.GATED_NORM, "xxx"),
}
BACKWARD = {
    "rms_norm": (ops.rms_norm_grad, "xwx"),
    "layer_norm": (ops.layer_norm_grad, "xwwx"),
    "add_rms_norm": (ops.add_rms_norm_grad, "xxwxx"),
    "own norm": (row_ops.NORM.grad, "xwx"),
    "bias_gelu": (ops.bias_gelu_grad, "xwx"),
}
LOSSES = {"cross_entropy": (ops.cross_entropy, "xt"), "logsumexp": (row_ops.LOGSUMEXP, "x")}


def head(f, kinds, rows, length, dtype=HALF, **options):
    """The traffic, and each launch's blocks and threads, as `show` reports them."""
    arrays = {"x": ((rows, length), dtype), "w": (length, dtype), "t": (rows, np.int64)}
    text = opgen.show(f, *(np.empty(*arrays[kind]) for kind in kinds), **options)
    first, second = text.splitlines()[:2]
    launches = re.findall(
        r"^//   \d+\. \w+, (\d+) block\(s\) of (\d+) x (\d+) threads$", text, re.M
    )
    assert f": {len(launches)} launch" in first
    traffic = float(re.fullmatch(r"// traffic: (\d+\.\d\d) x the minimum", second)[1])
    return traffic, [(int(blocks), int(x) * int(y)) for blocks, x, y in launches]


@pytest.mark.parametrize("name", FORWARD)
@pytest.mark.parametrize("rows", [1, 4, 2048])
def test_a_row_that_fits_on_chip_is_read_once_in_one_launch(name, rows):
    lengths = [(HALF, n) for n in (768, 4097, 12288, 32767, 32768)] + [("f", 16384)]
    for dtype, length in lengths:
        traffic, launches = head(*FORWARD[name], rows, length, dtype)
        assert (traffic, len(launches)) == (1, 1), length
        assert launches[0][0] >= rows // 4


def test_shared_memory_holds_what_registers_cannot():
    assert head(row_ops.THREE_NORMS, "xxx", 512, 32768)[0] == 1


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("rows", [1, 32, 128, 1024])
def test_a_loss_reads_any_number_of_classes_once(name, rows):
    for classes in 32000, 32769, 50257, 128256, 151937, 262144:
        assert head(*LOSSES[name], rows, classes)[0] <= 1.02, classes


def test_label_smoothing_and_class_weights_add_no_read():
    assert head(ops.cross_entropy, "xtw", 1024, 50257, label_smoothing=0.1)[0] <= 1.02


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "layer_norm", "own norm"])
@pytest.mark.parametrize("rows", [4, 512])
def test_a_longer_row_is_read_once_for_its_statistics_and_once_for_its_result(name, rows):
    traffic, launches = head(*FORWARD[name], rows, 131072)
    assert traffic <= 1.51 and len(launches) <= 3
    assert launches[0][0] >= 128


@pytest.mark.parametrize("name", BACKWARD)
@pytest.mark.parametrize("rows", [2048, 16384])
def test_a_weight_s_gradient(name, rows):
    for length in 768, 4096, 5120, 8191, 8192, 12288, 16384, 32768:
        traffic, launches = head(*BACKWARD[name], rows, length)
        assert traffic <= (1.2 if length <= 8192 else 1.7), length
        assert len(launches) <= 4 and launches[0][0] >= 132, length


@pytest.mark.parametrize("rows", [4, 256, 1024])
def test_fewer_rows_of_a_backward_never_cost_more_than_a_second_read(rows):
    for length in 4096, 12288, 32768:
        traffic, launches = head(*BACKWARD["layer_norm"], rows, length)
        assert traffic <= 1.7
        assert launches[0][0] >= min(rows, 132)


def test_a_thousand_rows_of_a_backward_give_every_processor_a_full_block():
    assert head(*BACKWARD["layer_norm"], 1024, 4096)[1][0] == (132, 512)


def test_short_columns_stay_on_chip_and_long_ones_are_read_twice():
    assert head(ops.softmax, "x", 256, 65536, axis=0)[0] == 1
    assert head(ops.softmax, "x", 16384, 4096, axis=0)[0] <= 1.55


def test_traffic_counts_a_broadcast_argument_once_and_leaves_out_an_unread_one():
    x = np.empty((512, 1024), "f")
    stretched = np.broadcast_to(x[0], x.shape)
    op = row_ops.formula("[a, b]", "y = a + b")
    for text in (
        opgen.show(op, x, stretched),
        opgen.show(op.grad, x, x, x),
        opgen.show(op, x[:0], x[0]),
    ):
        assert text.splitlines()[1] == "// traffic: 1.00 x the minimum"


def test_a_loop_too_long_for_an_int_gets_wide_indices_though_its_strides_are_0():
    op = row_ops.formula("[x]", "y = sum(x, axis)")
    text = opgen.show(op, np.broadcast_to(np.float32(1), 2**32 + 4096))
    assert re.search(r"^using Index = (.*);", text, re.M)[1] == "long long"
