"""Side streams and CUDA graphs. A first call may wait for the device, so each test makes one."""

import gpu_references as references
import numpy as np
import pytest
from gpu_libraries import WITH_STREAMS, WRITABLE, among
from gpu_references import arguments, assert_close, normal, wide

from opgen import ops

pytestmark = pytest.mark.gpu

SHAPE = (37, 260)
X, WEIGHT, BIAS = arguments("layer_norm", SHAPE)
OLD, DY = normal(SHAPE, seed=5), normal(SHAPE, seed=6)


@among(WITH_STREAMS)
def test_kernels_follow_a_slow_producer_and_the_host_does_not_wait(library):
    with library.side_stream():
        x, new, old, weight, bias, dy = map(library.put, (OLD, X, OLD, WEIGHT, BIAS, DY))

        def work():  # with a result as an input, and a temporary between two launches
            return ops.layer_norm_grad(ops.elu(x), weight, bias, dy)

        for _ in range(2):
            library.get(work()[0])
        library.stall()
        library.assign(x, new)
        found = work()
        library.assign(x, old)
        assert library.is_busy()
        found = list(map(library.get, found))
    hidden = references.elu(*wide(X))[0]
    expected = references.layer_norm(hidden, *wide(WEIGHT, BIAS))[1](*wide(DY))
    for each, wanted in zip(found, expected, strict=True):
        assert_close(each, wanted)


@pytest.mark.parametrize(
    ("first", "second"), [(a, b) for a in WRITABLE for b in WITH_STREAMS if a != b or a == "bare"]
)
@pytest.mark.parametrize("slow", ["producer", "kernel"])
def test_another_librarys_stream_is_joined_before_and_after(open_library, first, second, slow):
    """The kernel must follow the write before it, and the write after it must follow the kernel."""
    one, other = open_library(first), open_library(second)
    with other.side_stream():
        gate = one.put(DY)
        up, new, old = map(other.put, (OLD, X, OLD))
        # A bare array does not lead beside one that opgen knows.
        reader = other if first == "bare" else one
        reader.get(ops.swiglu(gate, up))
        (other if slow == "producer" else one).stall()
        other.assign(up, new)
        y = ops.swiglu(gate, up)
        other.assign(up, old)
        if slow == "kernel":
            other.get(up)
        assert_close(reader.get(y), references.swiglu(*wide(DY, X))[0])


@among(WITH_STREAMS)
def test_a_graph_with_out_replays_on_new_data(library):
    with library.side_stream():
        x, weight, bias, dy = map(library.put, (OLD, WEIGHT, BIAS, DY))
        out = tuple(map(library.put, (X, WEIGHT, BIAS)))

        def work():
            return ops.layer_norm_grad(x, weight, bias, dy, out=out)

        work()
        _, replay = library.capture(work)
        for host in (X, 2 * DY):
            new = library.put(host)
            library.assign(x, new)
            replay()
            expected = references.layer_norm(*wide(host, WEIGHT, BIAS))[1](*wide(DY))
            for each, wanted in zip(out, expected, strict=True):
                assert_close(library.get(each), wanted)


@among(["torch", "cupy"])
def test_a_graph_allocates_its_results_and_keeps_its_attributes(library):
    with library.side_stream():
        x, new = library.put(OLD), library.put(X)

        def work(alpha):
            return ops.softmax(ops.elu(ops.swiglu(x, np.array(2, np.float32)), alpha))

        work(0.5)
        y, replay = library.capture(lambda: work(0.5))
        work(3.0)
        library.assign(x, new)
        replay()
        hidden = references.elu(references.swiglu(*wide(X), 2)[0], 0.5)[0]
        assert_close(library.get(y), references.softmax(hidden)[0])


@among(WITH_STREAMS)
def test_a_random_op_refuses_a_capture_and_leaves_it_whole(library):
    with library.side_stream():
        x, y, mask = map(library.put, (X, OLD, X > 0))
        for _ in range(2):
            ops.dropout(x, out=(y, mask))
        ops.elu(x, out=y)

        def work():
            with pytest.raises(RuntimeError, match="random"):
                ops.dropout(x, out=(y, mask))
            ops.elu(x, 0.5, out=y)

        library.capture(work)[1]()
        assert_close(library.get(y), references.elu(*wide(X), 0.5)[0])


@among(["jax"])
def test_kernels_take_their_turn_on_the_stream_of_jax(library):
    jax = library.module

    @jax.jit
    def slowly(x):
        return jax.lax.fori_loop(0, 20_000, lambda _, each: jax.numpy.roll(each, 1, 0), x)

    for host in (OLD, X):
        y = ops.elu(slowly(library.put(host)))
        expected = references.elu(np.roll(*wide(host), 20_000, 0))[0]
        assert_close(np.asarray(y * 2), 2 * expected)
