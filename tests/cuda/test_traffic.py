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
    assert [each for each in read if each] == [1, 1]  # cross_entropy_grad alone reads them twice
