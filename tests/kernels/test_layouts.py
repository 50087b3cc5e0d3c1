"""Strides, unusual arrays and `out=`."""

import numpy as np
import pytest
from layouts import relaid

import opgen
from opgen import ops

MIXED = opgen.loads("""
inputs: {x: {}, y: {}, n: {dtype: int}}
outputs: [z, mask, coarse]
forward: |
  mask = uniform() >= 0.5
  coarse = uniform(axes=0)
  z = where(mask, x * y, n + index(x, -1)) + coarse
""")


@pytest.mark.sweep
@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(8, 60))]
)
def test_results_do_not_depend_on_the_layout(seed, backend):
    rng = np.random.default_rng(seed)
    shape = [(1031,), (13, 20), (3, 5, 7), (2, 12, 4, 5), (150, 1100), (2100, 36)][seed % 6]
    x = rng.integers(-9, 9, shape).astype("f")
    y = rng.integers(-9, 9, [size if rng.random() < 0.7 else 1 for size in shape]).astype("e")
    n = rng.integers(0, 9, shape[-1:]).astype(np.int16)
    expected = MIXED(x, y, n, seed=seed, backend="numpy")
    found = MIXED(*(relaid(each, rng) for each in (x, y, n)), seed=seed, backend=backend)
    for got, wanted in zip(found, expected):
        np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.parametrize("shape", [(2, 24, 6, 6), (2, 1100, 3, 5), (2, 3, 75, 77)])
def test_channels_last_stays_channels_last_with_the_same_mask(shape, backend):
    x = np.ones(np.take(shape, [0, 2, 3, 1]), "f").transpose(0, 3, 1, 2)
    for op in (ops.dropout, ops.dropout2d):
        y, mask = op(x, seed=1, backend=backend)
        np.testing.assert_array_equal(mask, op(x.copy("C"), seed=1, backend="numpy")[1])
        np.testing.assert_array_equal(y, np.broadcast_to(2 * mask, shape))
        assert backend == "numpy" or y.strides == x.strides


@pytest.mark.parametrize("width", [2, 3])
def test_many_very_short_rows(width):
    """The CPU's vectors then run across the rows."""
    rng, rows = np.random.default_rng(0), 17001
    x, table = rng.standard_normal((2, rows, width), "f")
    row, ids = x[0].copy(), rng.integers(rows, size=rows)
    expected = x + row + table
    ops.bias_dropout_add(x, row, table, p=0.0, out=x, backend="cpu")
    np.testing.assert_array_equal(x, expected)
    np.testing.assert_array_equal(ops.embedding(ids, table, backend="cpu"), table[ids])


def test_unaligned_swapped_and_read_only_arrays(backend):
    values = np.linspace(-2, 2, 37, dtype="f")
    unaligned = np.ndarray(37, "f", np.zeros(37 * 4 + 1, np.uint8), 1)
    unaligned[:] = values
    field = np.zeros(37, [("tag", "u1"), ("value", "f")])
    field["value"] = values
    for x in (
        unaligned,
        field["value"],
        values.astype(">f"),
        np.broadcast_to(values, 37),
        values.tolist(),
    ):
        np.testing.assert_allclose(ops.relu(x, backend=backend), np.maximum(values, 0), rtol=0)
    for out in (unaligned, values.astype(">f")):
        assert ops.relu(values, out=out, backend=backend) is out
        np.testing.assert_array_equal(out, np.maximum(values, 0))


def test_a_small_view_with_a_huge_stride(backend):
    room = np.zeros(2**32 + 64, np.float16)  # untouched pages take no memory
    x = np.lib.stride_tricks.as_strided(room, (3, 20), (2**32, 2))
    x[...] = np.arange(60).reshape(3, 20) - 30
    np.testing.assert_array_equal(ops.relu(x, backend=backend), np.maximum(x, 0))
    np.testing.assert_array_equal(
        ops.rms_norm(x, backend=backend), ops.rms_norm(x.copy(), backend=backend)
    )


@pytest.mark.exhaustive
def test_more_than_two_billion_elements():
    import ml_dtypes

    x = np.broadcast_to(np.arange(1, 257).astype(ml_dtypes.bfloat16), (2**23 + 16, 256))
    y = ops.rms_norm(x, backend="cpu")
    expected = np.arange(1, 257) / np.sqrt(np.mean(np.arange(1, 257) ** 2))
    np.testing.assert_allclose(y[[0, 2**23, -1]].astype("d"), [expected] * 3, rtol=2**-8)


OVERLAPS = {
    "same": lambda room: (room[:8], room[:8]),
    "shifted": lambda room: (room[:8], room[1:]),
    "reversed": lambda room: (room[:8], room[:8][::-1]),
    "transposed": lambda room: (room[:8, :8], room[:8, :8].T),
    "broadcast": lambda room: (np.broadcast_to(room[0], (8, 40)), room[:8]),
}


@pytest.mark.parametrize("pair", OVERLAPS.values(), ids=OVERLAPS)
@pytest.mark.parametrize("op", [ops.elu, ops.softmax], ids=["elu", "softmax"])
def test_out_may_overlap_an_input(op, pair, backend):
    x, out = pair(np.random.default_rng(0).standard_normal((9, 40), np.float32))
    expected = op(x.copy(), backend="numpy")
    assert op(x, out=out, backend=backend) is out
    np.testing.assert_allclose(out, expected, rtol=1e-5)


def test_outputs_may_take_each_others_inputs(backend):
    swap = opgen.loads("inputs: [a, b]\noutputs: [c, d, e]\nforward: c, d, e = b, a, sum(a * b, 0)")
    a, b = np.ones((300, 300)), np.full((300, 300), 2.0)
    *_, total = swap(a, b, out=(a, b, None), backend=backend)
    assert (a == 2).all() and (b == 1).all() and (total == 600).all()


def test_rope_in_place_reads_both_halves_first(backend):
    x, angle = np.arange(24.0).reshape(3, 8), np.arange(4.0)
    expected = ops.rope(x, np.cos(angle), np.sin(angle), backend="numpy")
    ops.rope(x, np.cos(angle), np.sin(angle), out=x, backend=backend)
    np.testing.assert_allclose(x, expected, rtol=1e-14)


@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        (np.ones(4), ValueError, "shape"),
        (np.ones(3, "f"), TypeError, "dtype float64"),
        ([0.0] * 3, TypeError, "array"),
        (np.broadcast_to(np.ones(3), 3), ValueError, "read-only"),
        (np.lib.stride_tricks.as_strided(np.ones(1), (3,), (0,)), ValueError, "overlaps itself"),
        ((np.ones(3), np.ones(3)), ValueError, "one for each output"),
    ],
)
def test_a_bad_out_is_refused(out, error, message, backend):
    with pytest.raises(error, match=f"elu: .*{message}"):
        ops.elu(np.ones(3), out=out, backend=backend)


def test_two_outs_may_not_overlap():
    x, room = np.ones(4), np.ones(6)
    with pytest.raises(ValueError, match="overlap"):
        ops.swiglu_grad(x, x, x, out=(room[:4], room[2:]))


@pytest.mark.parametrize(
    "x", [np.ones(2, complex), np.array([None]), np.ma.ones(2), "text", None, np.ones(2, "M8[s]")]
)
def test_arrays_of_other_things_are_refused(x):
    with pytest.raises(TypeError, match="elu: `x`"):
        ops.elu(x)


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "float64"])
def test_operands_that_disagree_on_the_layout(dtype, backend):
    rng = np.random.default_rng(0)
    gate = rng.integers(-99, 99, (2, 301, 531)).astype("d")
    up = rng.integers(-99, 99, (2, 531, 301)).astype(dtype).transpose(0, 2, 1)
    product = opgen.fuse(lambda a, b: a * b, backend=backend)
    np.testing.assert_array_equal(product(gate, up), gate * up)


@pytest.mark.parametrize("length", [300, 2048, 2049])
def test_weights_that_rows_share_may_start_anywhere(length):
    """The CPU copies such a weight to a cache line's start, and again for each group of rows."""
    op = opgen.fuse(lambda x, w: (x - x.max(-1, keepdims=True)) * w)
    rng = np.random.default_rng(0)
    x = rng.standard_normal((3, 40, length), "f")
    for start in 0, 1, 4:
        w = rng.standard_normal((3, 1, length + 9), "f")[..., start : start + length]
        np.testing.assert_array_equal(op(x, w), (x - x.max(-1, keepdims=True)) * w)
