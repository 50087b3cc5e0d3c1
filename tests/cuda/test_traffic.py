"""The traffic that `show` reports, against the bytes that the simulator really moves."""

import byte_counter
import numpy as np
import pytest

import opgen
from opgen import ops

SLOW = pytest.mark.exhaustive
DEVIATION = opgen.loads("inputs: [x]\noutputs: [y]\nforward: y = mean(abs(x - mean(x, -1)), -1)")
CASES = [  # the op, its arguments, their shape and dtype, and the traffic that reasoning gives
    pytest.param(ops.elu, "x", (64, 1001), "e", 1.0, id="pointwise"),
    pytest.param(ops.layer_norm, "xww", (8, 32768), "e", 1.0, id="held"),
    pytest.param(ops.softmax, "x", (4, 50257), "e", 1.5, id="chunks of odd rows"),
    pytest.param(ops.cross_entropy, "xt", (4, 50257), "e", 1.0, id="moments"),
    pytest.param(ops.layer_norm_grad, "xwwx", (2112, 1024), "e", 7 / 6, id="partial sums"),
    pytest.param(ops.rms_norm_grad, "xwx", (32, 4096), "e", 5 / 3, id="a column kernel"),
    pytest.param(DEVIATION, "x", (128, 33000), "e", 2.0, id="looped", marks=SLOW),
    pytest.param(ops.softmax, "x", (4, 32768), "d", 2.0, id="too wide to hold", marks=SLOW),
    pytest.param(ops.add_rms_norm_grad, "xxwxx", (40, 32768), "e", 1.5, id="shared", marks=SLOW),
    pytest.param(ops.dropout, "x", (64, 1024), "e", 1.0, id="a mask", marks=SLOW),
]


@pytest.mark.slow
@pytest.mark.parametrize(("f", "kinds", "shape", "dtype", "reasoned"), CASES)
def test_the_figure_is_what_the_kernels_move(f, kinds, shape, dtype, reasoned):
    made = {"x": (shape, dtype), "w": (shape[1], dtype), "t": (shape[0], np.int64)}
    args = [np.ones(*made[kind]) for kind in kinds]
    result, (plan,), launches = byte_counter.measure(lambda: f(*args))
    sizes = {name: np.prod(each.shape) for each, name in byte_counter.names_of(plan).items()}
    # An array that is smaller than x is shared by rows or by columns, and counts once in a launch.
    moved = sum(
        each.written + (each.read if sizes[name] == args[0].size else each.distinct_read)
        for launch in launches
        for name, each in launch.items()
    )
    outputs = result if isinstance(result, tuple) else (result,)
    least = sum(each.nbytes for each in (*args, *outputs))
    shown = float(opgen.show(f, *args).splitlines()[1].split()[2])
    assert moved == sum(size for launch in plan.launches for _, size in launch.moved)
    assert shown == pytest.approx(moved / least, abs=0.011)
    assert shown == pytest.approx(reasoned, abs=0.02)


def test_a_pullback_reads_long_rows_once_with_the_forwards_statistics():
    logits, target = np.ones((4, 50257), "e"), np.zeros(4, np.int64)
    launches = byte_counter.moved(lambda: opgen.vjp(ops.cross_entropy, logits, target)[1](1.0))
    read = [each["logits"].read / logits.nbytes for each in launches if "logits" in each]
    # The forward also looks up one logit in each row. cross_entropy_grad alone reads them twice.
    assert [each for each in read if each] == [1, len(target) / logits.size, 1]


def _ones(*shape):
    return np.ones(shape, "e")


@pytest.mark.parametrize(
    ("f", "args", "untouched"),
    [
        (ops.embedding, (np.arange(0, 60, 3), _ones(100, 1024)), 80 * 2048),
        (ops.causal_conv1d, (_ones(2, 3, 1024), _ones(3, 4), _ones(3)), 0),
        pytest.param(ops.cumsum, (_ones(3, 20001),), 0, marks=SLOW),
        pytest.param(ops.quantize_int8, (_ones(8, 1024),), 0, marks=SLOW),
        pytest.param(ops.quantize_fp8, (_ones(8, 1024),), 0, marks=SLOW),
    ],
    ids=["embedding", "causal_conv1d", "cumsum", "quantize_int8", "quantize_fp8"],
)
def test_lookups_and_scans_move_only_what_they_must(f, args, untouched):
    result, (plan,), (launch,) = byte_counter.measure(lambda: f(*args))
    outputs = result if isinstance(result, tuple) else (result,)
    moved = sum(each.written + each.distinct_read for each in launch.values())
    assert moved == sum(each.nbytes for each in (*args, *outputs)) - untouched
    assert moved == sum(size for _, size in plan.launches[0].moved) and plan.traffic == 1
    # The taps of a window read the same cache lines, each from the two vectors that it lies in.
    large = max(launch.values(), key=lambda each: each.distinct_read)
    assert large.read <= large.distinct_read * (7 if f is ops.causal_conv1d else 1)
