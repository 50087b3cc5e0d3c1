"""`op.each` on device arrays, against plain calls on the same arrays."""

import numpy as np
import pytest
from gpu_libraries import WITH_STREAMS, WRITABLE, among, cuda
from gpu_references import normal
from numpy.testing import assert_array_equal

import opgen
from opgen import ops

pytestmark = pytest.mark.gpu

AXPY = opgen.loads("name: axpy\ninputs: [x, y]\noutputs: [z]\nforward: z = 2 * x + y")
SIZES = [8, 4096, 0, 1001, 70000, 8, 3]


def put(library, shapes, seed=0):
    return [library.put(normal(shape, "float32", seed + at)) for at, shape in enumerate(shapes)]


def assert_same(library, found, expected):
    for one, other in zip(found, expected, strict=True):
        assert_array_equal(library.get(one), library.get(other), strict=True)


def test_reductions_and_their_temporaries(library):
    xs = put(library, [(3, 256), (700, 256), (41, 256), (900, 256)])
    (weight,) = put(library, [(256,)])
    expected = [ops.rms_norm_grad(x, weight, x) for x in xs]
    for _ in range(2):
        for found, wanted in zip(ops.rms_norm_grad.each(xs, weight, xs), zip(*expected)):
            assert_same(library, found, wanted)


@among(WRITABLE)
def test_in_place_and_overlaps(library):
    shapes = [(size,) for size in SIZES * 60]  # their table takes more than one copy
    xs, ys = put(library, shapes), put(library, shapes, 1)
    for _ in range(2):
        expected = [AXPY(x, y) for x, y in zip(xs, ys)]
        assert all(z is x for z, x in zip(AXPY.each(xs, ys, out=xs), xs))
        assert_same(library, xs, expected)
    with pytest.raises(ValueError, match="overlaps item"):
        AXPY.each(xs, ys, out=[*xs[:-2], xs[0], xs[-1]])
    assert_same(library, xs, expected)


def test_seeded_draws(library):
    xs = put(library, [(512,), (2048,), (512,)])
    assert_same(library, ops.dropout.each(xs, seed=3)[1], [ops.dropout(x, seed=3)[1] for x in xs])


@among(WITH_STREAMS)
def test_two_streams_share_the_table_and_a_graph_does_without(library):
    hosts = [np.full(size, size, np.float32) for size in (64, 128, 192)]
    xs, ys = ([library.put(each) for each in hosts] for _ in range(2))
    AXPY.each(xs, 1.0, out=xs)
    library.get(xs[0])
    with library.side_stream():
        _, replay = library.capture(lambda: AXPY.each(xs, 1.0, out=xs))
        library.stall()
        AXPY.each(xs, 1.0, out=xs)
        replay()
        with library.side_stream():
            AXPY.each(ys, 5.0, out=ys)
            assert [library.get(y)[-1] for y in ys] == [2 * len(each) + 5 for each in hosts]
    cuda("cuCtxSynchronize")
    assert [library.get(x)[-1] for x in xs] == [8 * len(each) + 7 for each in hosts]


@among(["torch"])
def test_the_optimizer_on_two_kinds_of_device_in_a_launch_for_each_variant(library):
    torch = library.module
    from examples.optimizer import AdamW

    found = []
    for kind in (torch.optim.AdamW, AdamW):
        params = [*put(library, [(64 * size,) for size in range(1, 41)]), torch.ones(5)]
        for param in params:
            param.requires_grad_().grad = param.detach().cos()
        optimizer = kind(params, lr=0.1)
        optimizer.step()
        version = params[0]._version
        with torch.profiler.profile() as profile:
            optimizer.step()
            torch.cuda.synchronize()
        optimizer.step()
        found.append(params)
    torch.testing.assert_close(*found)
    assert params[0]._version == version + 2
    # Where the profiler cannot see the GPU, it reports no kernel.
    assert sum("adamw_forward_kernel" in event.name for event in profile.events()) <= 3
