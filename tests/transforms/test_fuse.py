import math
import pickle
import threading
import types

import numpy as np
import pytest

import opgen
from opgen import ops
from opgen.runtime.compiler import Compiler

rng = np.random.default_rng(0)


def normal(*shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def launches(f, *args, target="cuda"):
    source = opgen.show(f, *args, target=target)
    count = source.count('extern "C"')
    assert f": {count} launch" in source.splitlines()[0]
    return count


def chain(x, b, r):
    return ops.dropout(ops.gelu(x + b), 0.1)[0] + r


def test_fused_chain_draws_what_eager_draws(backend):
    args = normal(33, 70), normal(70), normal(33, 70)
    fused = opgen.fuse(chain, backend=backend)
    opgen.manual_seed(5)
    eager = [chain(*args) for _ in range(3)]
    opgen.manual_seed(5)
    for expected in eager:
        np.testing.assert_allclose(fused(*args), expected, rtol=1e-5, atol=1e-6, strict=True)
    assert not np.array_equal(eager[0], eager[1])


def test_each_call_takes_a_seed_whether_used_or_not():
    def f(x):
        ops.dropout(x)
        ops.dropout(x, training=False)
        fixed = ops.dropout(x, seed=3)[1]
        return fixed, ops.dropout(x)[1]

    x = normal(200)
    opgen.manual_seed(1)
    expected = [f(x), f(x)]
    opgen.manual_seed(1)
    fused = opgen.fuse(f)
    np.testing.assert_array_equal([fused(x), fused(x)], expected)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("rows", [512, 16384])
def test_launch_counts(target, rows):
    args = np.zeros((rows, 1024), "f"), np.zeros(1024, "f"), np.zeros((rows, 1024), "f")
    assert launches(opgen.fuse(chain), *args, target=target) == 1
    assert launches(opgen.grad(chain, (0, 1, 2)), *args, target=target) == 2
    assert launches(lambda *a: ops.layer_norm(chain(*a)), *args, target=target) == 1


def test_no_rounding_between_ops():
    x = np.float16([1e-4, 3e-4, 300])
    fused = opgen.fuse(lambda x: ops.relu(x * x) / x)
    np.testing.assert_array_equal(fused(x), x, strict=True)


def test_new_sizes_and_floats_neither_retrace_nor_recompile(monkeypatch):
    traces = []

    def f(x, b, alpha):
        traces.append(1)
        return ops.layer_norm(ops.elu(x + b, alpha)) * x.shape[-1] ** -0.5

    fused = opgen.fuse(f, backend="cpu")
    fused(normal(3, 4, 5), normal(5), 0.5)
    cases = [(normal(3, 7, 8), normal(8), -1.5), (normal(2, 90, 300), normal(300), 2.0)]
    expected = [f(*case) for case in cases]
    traces.clear()
    monkeypatch.setattr(Compiler, "library", lambda *_: pytest.fail("compiled"))
    for case, wanted in zip(cases, expected):
        np.testing.assert_allclose(fused(*case), wanted, rtol=1e-4, atol=1e-6, strict=True)
    assert not traces


def test_an_attribute_may_come_as_a_numpy_scalar():
    x = normal(9)
    fused = opgen.fuse(lambda x, alpha: ops.elu(x, alpha))
    for alpha in (np.float64(0.3), np.float32(2), np.array(0.7), np.array(-0.2)):
        np.testing.assert_array_equal(fused(x, alpha), ops.elu(x, float(alpha)), strict=True)


def test_a_requirement_is_checked_on_every_call():
    fused = opgen.fuse(lambda x, p: ops.dropout(x, p)[0])
    fused(normal(4), 0.5)
    with pytest.raises(ValueError, match=r"dropout requires 0 <= p <= 1, but got p = 1\.5"):
        fused(normal(4), 1.5)


NUMPY_CASES = {
    "ufuncs": lambda x, y: np.maximum(np.tanh(x), -y) / np.hypot(x, 2) + abs(y) ** 1.5 % 0.7,
    "where": lambda x, y: np.where((x > 0) & ~(y > 1), np.clip(x, None, 1), 2 - y),
    "reductions": lambda x, y: (x.sum(0), np.mean(x * y, axis=(0, 1)), x.max(-1, keepdims=True)),
    "variance": lambda x, y: (x.var(1), np.std(x, axis=0, ddof=1)),
    "views": lambda x, y: (x.T * y[:, None], x[None, ..., None].squeeze(0), np.moveaxis(x, 0, 1)),
    "outer": lambda x, y: y[:, None] * y,
    "split": lambda x, y: np.concatenate([np.split(x, 2, axis=1)[1], x * y], axis=1) + 1,
    "types": lambda x, y: {"a": (x * 9).astype(np.int8), "b": [x.astype(np.float16), x > y, None]},
    "constants": lambda x, y: x * np.float64(2) + np.ones_like(y) + np.arange(6, dtype="f"),
    "sizes": lambda x, y: x / len(x) + (y if x.shape[1] > 4 else -y) * x.ndim,
}


@pytest.mark.parametrize("f", NUMPY_CASES.values(), ids=NUMPY_CASES)
def test_traced_numpy_means_what_numpy_means(f, backend):
    from opgen.transforms.trees import flatten

    x, y = normal(4, 6), normal(6)
    (got, structure), (expected, wanted) = map(
        flatten, (opgen.fuse(f, backend=backend)(x, y), f(x, y))
    )
    assert structure == wanted
    for one, other in zip(got, expected):
        if other is None:
            assert one is None
        else:
            assert (one.shape, one.dtype) == (other.shape, other.dtype)
            np.testing.assert_allclose(one, other, rtol=2e-5, atol=2e-6)


def test_a_branch_on_a_size_is_traced_again_for_other_sizes():
    fused = opgen.fuse(lambda x: x if x.shape[0] > 2 else -x)
    assert [fused(np.ones(n))[0] for n in (3, 2, 3)] == [1, -1, 1]


scale = 2.0


def scaled(x):
    return x * scale


def test_closed_over_values_are_never_stale(monkeypatch):
    w, params, config = np.ones(3), {"b": np.zeros(3)}, types.SimpleNamespace(shift=1.0)

    def f(x):
        return scaled(x) * w + params["b"] + config.shift

    fused, x = opgen.fuse(f), np.arange(3.0)

    def agree():
        for _ in range(2):
            np.testing.assert_array_equal(fused(x), f(x))

    agree()
    w[1] = 5
    agree()
    w = np.full(3, 7.0)
    agree()
    params["b"] = np.full(1, 0.25)
    agree()
    config.shift = 10.5
    agree()
    monkeypatch.setitem(globals(), "scale", -30.0)
    agree()


@pytest.mark.parametrize(
    "use",
    [lambda x, w: x * np.exp(w), lambda x, w: x * w / w.sum(), lambda x, w: x * w * float(w[0])],
)
def test_values_derived_from_a_closed_over_array_follow_it(use):
    w = np.ones(3)
    fused, x = opgen.fuse(lambda x: use(x, w)), np.arange(3.0)
    for step in range(3):
        w += step
        np.testing.assert_allclose(fused(x), use(x, w))


def test_a_rebound_array_is_an_input_and_needs_no_new_trace():
    w, traces = np.ones(3), []

    def f(x):
        traces.append(1)
        return x * w

    fused = opgen.fuse(f)
    for step in range(4):
        w = np.full(3, float(step))
        np.testing.assert_array_equal(fused(np.ones(3)), w)
    assert len(traces) == 1


def test_methods_and_object_arguments_see_changed_attributes():
    class Layer:
        gain = 2.0

        @opgen.fuse
        def apply(self, x):
            return x * self.gain

        def plain(self, x):
            return x * self.gain

    layer = Layer()
    bound = opgen.fuse(layer.plain)
    for gain in (2.0, 5.5, -7.25):
        layer.gain = gain
        assert layer.apply(np.ones(2))[0] == bound(np.ones(2))[0] == gain


def branches(x):
    return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("f", "line", "advice"),
    [
        (branches, branches.__code__.co_firstlineno + 1, "np.where"),
        (lambda x: np.sort(x), None, "np.sort cannot be traced"),
        (lambda x: x @ x, None, "matrix product"),
        (lambda x: x[x > 0], None, "use `where`"),
        (lambda x: x.nonzero(), None, "nonzero"),
        (lambda x: math.exp(x.sum()), None, "NumPy's function"),
        (lambda x: ops.elu(x, x.sum()), None, "make it an input"),
        (lambda x: ops.elu(x, out=x), None, "use its result"),
    ],
)
def test_errors_name_the_users_line(f, line, advice):
    with pytest.raises(TypeError, match=advice) as raised:
        opgen.fuse(f)(np.ones(3))
    assert f"{__file__}:{line or f.__code__.co_firstlineno}" in str(raised.value)


def test_a_leaked_tracer_is_refused():
    kept = []
    opgen.fuse(lambda x: kept.append(x) or x)(np.ones(3))
    for use in (
        lambda: kept[0] + 1,
        lambda: ops.relu(kept[0]),
        lambda: opgen.fuse(lambda x: x * kept[0])(1.0),
    ):
        with pytest.raises(TypeError, match=r"test_fuse\.py:\d+.*leaked.*return it"):
            use()


def test_a_trace_in_one_thread_leaves_the_others_alone():
    seen = []

    def f(x):
        other = threading.Thread(target=lambda: seen.append(ops.relu(np.float32([-1, 2]))))
        other.start()
        other.join()
        return x

    opgen.fuse(f)(np.ones(2))
    np.testing.assert_array_equal(seen[0], [0, 2])


def test_transformed_functions_pickle():
    gradient = opgen.grad(scaled)
    gradient(np.ones(2))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(gradient))(np.ones(2)), [2, 2])
