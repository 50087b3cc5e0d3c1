"""Arguments and results of calls on JAX's arrays: types, attributes, seeds and errors."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import opgen
from opgen import ops, registry

jax = pytest.importorskip("jax", "0.10")
jnp = jax.numpy
support = pytest.importorskip("jax_support")
X, DY, WEIGHT, assert_same = support.X, support.DY, support.WEIGHT, support.assert_same

pytestmark = pytest.mark.peers

WHILE_RUNNING = RuntimeError, ValueError  # JAX raises either for an error of XLA's


def mask_of(seed, p=0.5):
    return ops.dropout(X, p, seed=seed, backend="numpy")[1]


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 2**-8), ("float16", 2**-11)])
def test_half_precision_beside_a_weak_float(dtype, tolerance):
    x = jnp.asarray(X, dtype)
    expected = (jax.nn.silu(x.astype("float32")) * 3).astype(dtype)
    assert_same(jax.jit(ops.swiglu)(x, 3.0), expected, 2 * tolerance)
    assert jax.eval_shape(ops.swiglu, x, 3).dtype == dtype
    assert jax.eval_shape(ops.swiglu, x, jnp.float32(3)).dtype == "float32"
    assert jax.eval_shape(opgen.fuse(lambda x, s: x * s), x, 3.0).dtype == dtype
    assert jax.eval_shape(jax.grad(lambda s: ops.swiglu(x, s).sum()), 3.0).dtype == "float32"


def test_float8_goes_in_and_out():
    halve = opgen.loads("inputs: [x]\noutputs: {y: {dtype: x}}\nforward: y = x / 2")
    x = jnp.asarray([-3, 0.25, 448], jnp.float8_e4m3fn)
    assert_same(jax.jit(halve)(x), jnp.asarray([-1.5, 0.125, 224], x.dtype), 0)


def test_results_have_64_bits_only_with_x64():
    assert_same(ops.sigmoid(jnp.arange(3)), jax.nn.sigmoid(jnp.arange(3.0)))
    assert jax.eval_shape(ops.swiglu, jnp.asarray(X), X.astype(np.float64)).dtype == "float32"
    with jax.enable_x64(True):
        x = jnp.asarray(X, np.float64)
        assert_same(jax.grad(lambda x: ops.elu(x).sum())(x), np.exp(np.minimum(x, 0)), 1e-14)
        assert jax.eval_shape(lambda x: ops.topk_softmax(x, 2), x)[1].dtype == "int64"


def test_no_int_is_narrowed_in_silence():
    with pytest.raises(ValueError, match=r"`slots` holds integers that int32 does not.*x64"):
        ops.kv_cache_write(jnp.asarray(X), np.array([2**32 + 1]), X[:1])
    square = opgen.loads("inputs: {n: {dtype: int}}\noutputs: [y]\nforward: y = n * n")
    with pytest.warns(UserWarning, match="`y` is int64.*low 32 bits"):
        assert square(jnp.asarray([3, 2**16 + 1])).tolist() == [9, 2**17 + 1]
    with jax.enable_x64(True):
        assert square(jnp.asarray([3, 2**16 + 1])).tolist() == [9, 2**32 + 2**17 + 1]


def test_subnormal_numbers_are_not_flushed():
    tiny = np.full(X.shape, 1e-40, np.float32)
    found = jax.jit(ops.elu)(jax.device_put(tiny))
    np.testing.assert_array_equal(found, tiny)


def test_empty_and_0d_arrays_and_other_kinds_of_argument():
    empty = jnp.zeros((0, 8))
    assert ops.elu(empty).shape == (0, 8)
    assert_same(jax.grad(lambda w: ops.rms_norm(empty, w).sum())(WEIGHT), 0 * WEIGHT)
    assert_same(jax.grad(ops.elu)(-1.0), np.exp(np.float32(-1)))
    x = jnp.asarray(X)
    for weight in (
        WEIGHT,
        WEIGHT.tolist(),
        SimpleNamespace(__jax_array__=lambda: x[0] * 0 + WEIGHT),
    ):
        assert_same(ops.rms_norm(x, weight), support.rms_norm(x, WEIGHT))
    assert_same(ops.rms_norm(x), support.rms_norm(x, 1))
    assert_same(ops.rms_norm.grad(x, None, DY), (jax.vjp(support.rms_norm, x, 1.0)[1](DY)[0], None))


def test_a_generated_package(build_package):
    package = build_package({"snake": "inputs: [x]\noutputs: [y]\nforward: y = x + sin(x) ** 2"})
    x = jnp.asarray(X)
    assert_same(jax.jit(package.snake_grad)(x, DY), DY * (1 + jnp.sin(2 * x)))


def test_attributes_may_be_arrays_or_traced():
    x, alphas = jnp.asarray(X), jnp.asarray([0.5, -2.0, 3.0])
    expected = jax.vmap(jax.nn.elu, (None, 0))(x, alphas)
    fused = opgen.fuse(lambda x, alpha: ops.elu(x, alpha / 2))
    for at, alpha in enumerate(alphas):
        found = ops.elu(x, alpha), jax.jit(ops.elu)(x, alpha), jax.jit(fused)(x, 2 * alpha)
        assert_same(found, (expected[at],) * 3)
    assert_same(jax.vmap(ops.elu, (None, 0))(x, alphas), expected)
    assert_same(jax.jit(ops.elu)(x, jnp.bfloat16(3)), expected[2])
    assert type(ops.elu(X, alphas[0])) is np.ndarray
    with pytest.raises(TypeError, match="`alpha` is an attribute, which has no derivative"):
        jax.grad(lambda alpha: ops.elu(x, alpha).sum())(1.0)


def test_an_optimizer_with_a_traced_step_and_rate():
    def step(state, at):
        return ops.adamw(state[0], DY * at, *state[1:], at, lr=0.1 / at), None

    (found, _, _), _ = jax.lax.scan(step, (jnp.asarray(X), 0 * X, 0 * X), jnp.arange(1, 5))
    exact, mean, square = X.astype(np.float64), 0.0, 0.0
    for at in range(1, 5):
        mean, square = 0.9 * mean + 0.1 * DY * at, 0.999 * square + 0.001 * (DY * at) ** 2
        update = mean / (1 - 0.9**at) / (np.sqrt(square / (1 - 0.999**at)) + 1e-8)
        exact = (1 - 0.001 / at) * exact - 0.1 / at * update
    assert_same(found, exact.astype(np.float32))


def test_a_traced_attribute_chooses_branches_and_is_checked_when_it_runs():
    drop, x = jax.jit(lambda x, p, on: ops.dropout(x, p, on, seed=3)[0]), jnp.asarray(X)
    for p, on in [(0.5, True), (0.5, False), (0.25, True), (0.25, False)]:
        assert_same(drop(x, p, on), X * mask_of(3, p) / np.float32(1 - p) if on else X)
    with pytest.raises(WHILE_RUNNING, match=r"dropout requires 0 <= p <= 1, but got p = 1\.5"):
        drop(x, 1.5, True).block_until_ready()


def test_a_traced_attribute_may_not_decide_a_shape():
    x = jnp.asarray(X)
    with pytest.raises(TypeError, match=r"`k` decides the shape.*static_argnames"):
        jax.jit(ops.topk_softmax)(x, 2)
    with pytest.raises(TypeError, match="JAX cannot trace `axis`"):
        jax.jit(lambda x, axis: ops.softmax(x, axis))(x, 0)
    with pytest.raises(TypeError, match="value of a JAX array is needed"):
        opgen.fuse(lambda x, axis: ops.softmax(x, axis))(x, jnp.int32(0))
    total = opgen.loads(
        "inputs: [x]\noutputs: [y]\nattrs: {p: {type: float}}\nforward: y = x if p > 0 else sum(x)"
    )
    with pytest.raises(WHILE_RUNNING, match="traced attribute changes the shape"):
        jax.jit(total)(x, -1.0).block_until_ready()


def test_new_numbers_in_eager_calls_compile_no_new_programs(caplog):
    x = jnp.asarray(X)
    with jax.log_compiles():
        found = [ops.dropout(x, at / 16, seed=2**63 + at)[1] for at in range(12)]
    assert sum("Compiling" in each.message for each in caplog.records) <= 2
    assert_same(found, [mask_of(2**63 + at, at / 16) for at in range(12)])


def test_a_key_draws_as_the_int_of_its_two_words():
    def drop(seed):
        return ops.dropout(jnp.asarray(X), seed=seed)[1]

    for seed in (jax.random.key(7), jax.random.PRNGKey(7), jnp.int32(7), 7):
        assert_same([drop(seed), jax.jit(drop)(seed)], [mask_of(7)] * 2)
    key = jax.random.wrap_key_data(np.array([5, 9], np.uint32))
    assert_same(jax.jit(drop)(key), mask_of(5 << 32 | 9))
    np.testing.assert_array_equal(ops.dropout(X, seed=key)[1], mask_of(5 << 32 | 9))
    assert_same(jax.jit(lambda key: ops.dropout(X, seed=key)[1])(key), mask_of(5 << 32 | 9))
    first, second = (drop(jax.random.key(seed, impl="rbg")) for seed in (1, 2))
    assert (first != second).any()
    with pytest.raises(TypeError, match="one JAX key"):
        drop(jax.random.split(key))


@pytest.mark.parametrize("wrap", [lambda f: f, opgen.fuse], ids=["op", "fused"])
def test_keys_under_vmap_and_grad(wrap):
    drop = wrap(lambda x, key: ops.dropout(x, seed=key)[0])
    gradient = jax.grad(lambda x, key: jax.checkpoint(drop)(x, key).sum())
    keys, xs = jax.vmap(jax.random.key)(jnp.arange(3)), jnp.stack([X, DY, -X])
    masks = np.stack([mask_of(seed) for seed in range(3)]).astype(np.float32)
    assert_same(jax.vmap(drop)(xs, keys), 2 * masks * xs)
    assert_same(jax.jit(jax.vmap(gradient))(xs, keys), 2 * masks)
    assert_same(jax.grad(lambda xs: jax.vmap(drop)(xs, keys).sum())(xs), 2 * masks)
    assert_same(jax.vmap(drop, (0, None))(xs, keys[1]), 2 * masks[1] * xs)


def test_a_draw_with_no_seed_is_fresh_or_else_refused():
    x = jnp.asarray(X)
    assert (ops.dropout(x)[1] != ops.dropout(x)[1]).any()
    fused = opgen.fuse(lambda x: ops.dropout(x)[0])
    for run in (
        jax.jit(ops.dropout),
        jax.jit(lambda _: ops.dropout(x)),
        jax.vmap(fused),
        jax.jit(lambda x: opgen.vjp(fused, x)[0]),
    ):
        with pytest.raises(TypeError, match="pass a JAX key as `seed=`"):
            run(x)
    assert_same(jax.jit(lambda x: ops.dropout(x, training=False)[0])(x), X)
    with pytest.raises(TypeError, match="give both the same `seed=`"):
        opgen.loads("inputs: [x]\noutputs: [y]\nforward: y = x * uniform()").grad(x, x)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.make_jaxpr])
def test_errors_are_those_of_any_call(wrap):
    x = jnp.asarray(X)
    with pytest.raises(ValueError, match="dropout requires 0 <= p <= 1, but got p = 2"):
        wrap(lambda x: ops.dropout(x, 2, seed=0))(x)
    with pytest.raises(ValueError, match=r"rms_norm: shape \(3,\) does not lie along"):
        wrap(ops.rms_norm)(x, WEIGHT[:3])
    with pytest.raises(TypeError, match="`x` must hold real numbers, not complex64"):
        wrap(ops.elu)(x * 1j)
    with pytest.raises(TypeError, match="leave out `out=`"):
        wrap(lambda x: ops.elu(x, out=x))(x)
    with pytest.raises(TypeError, match="leave out `out=`"):
        wrap(lambda x: ops.elu.each([x], out=[x]))(x)
    with pytest.raises(ValueError, match="`backend` must be one of"):
        wrap(lambda x: ops.elu(x, backend="tpu"))(x)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_debug_nans_finds_an_op(wrap):
    x = jnp.asarray(X)
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match=r"\(nan\) .* in opgen"):
        wrap(lambda x: ops.elu(x, float("nan")))(x)


def test_a_numpy_array_still_serves_as_out():
    out = np.empty_like(X)
    assert ops.elu(jnp.asarray(X), out=out) is out
    np.testing.assert_allclose(out, jax.nn.elu(X), rtol=1e-6)


def test_a_call_with_a_tensor_stays_with_pytorch():
    torch = pytest.importorskip("torch")
    up, given = jnp.asarray(DY), torch.tensor(X, requires_grad=True)
    ops.swiglu(given, up).sum().backward()
    expected = jax.grad(lambda x: (jax.nn.silu(x) * up).sum())(X)
    np.testing.assert_allclose(given.grad, expected, rtol=1e-5)
    assert isinstance(ops.swiglu(up, given.detach()), torch.Tensor)


def test_the_arrays_of_an_older_jax_are_read_as_numpy_arrays(monkeypatch):
    monkeypatch.setattr(jax, "__version__", "0.9.2")
    monkeypatch.setattr(registry, "_found", {})
    assert type(ops.elu(jnp.asarray(X))) is np.ndarray


def test_the_numpy_back_end_runs_through_a_callback(monkeypatch):
    def gradient(**named):
        return jax.jit(jax.grad(lambda x, p, key: ops.dropout(x, p, seed=key, **named)[0].sum()))

    given = X, 0.75, jax.random.key(7)
    assert "callback" not in gradient().lower(*given).as_text()
    assert "callback" in gradient(backend="numpy").lower(*given).as_text()
    monkeypatch.setenv("OPGEN_BACKEND", "numpy")
    assert "callback" in gradient().lower(*given).as_text()
    assert_same(gradient()(*given), 4 * mask_of(7, 0.75).astype(np.float32))


def test_each():
    xs = [jnp.asarray(X), jnp.asarray(WEIGHT)]
    expected = [jax.nn.elu(x, 2.0) for x in xs]
    assert_same([ops.elu.each(xs, 2.0), jax.jit(ops.elu.each)(xs, 2.0)], [expected] * 2)


def test_a_scatter_overwrites_only_a_donated_array():
    cache, slots = jnp.asarray(X), jnp.asarray([3, 2, 1, 0])
    assert_same([ops.kv_cache_write(cache, slots, DY), cache], [DY[::-1], X])
    write = jax.jit(ops.kv_cache_write, donate_argnums=0)
    assert "output_operand_aliases" in write.lower(cache, slots, DY).as_text()
    assert_same(write(cache + 0, slots - 2, DY), np.stack([DY[1], DY[0], X[2], X[3]]))
    from_itself = jax.jit(lambda c: ops.kv_cache_write(c, slots, c), donate_argnums=0)
    assert_same(from_itself(cache + 0), X[::-1])
    assert_same(jax.jit(ops.rms_norm, donate_argnums=0)(cache + 0), support.rms_norm(X, 1))


def test_a_result_that_is_large_enough_for_huge_pages():
    x = jnp.linspace(-3, 3, 2**23 + 5)
    np.testing.assert_allclose(jax.jit(ops.elu)(x), jax.nn.elu(x), rtol=1e-6, atol=1e-7)


def test_calls_from_several_threads():
    x, compiled = jnp.asarray(support.normal(512, 512)), jax.jit(ops.elu)
    alphas = [at / 4 for at in range(16)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda alpha: (compiled(x, alpha), ops.elu(x, alpha)), alphas))
        masks = list(pool.map(lambda _: ops.dropout(jnp.asarray(X))[1], range(2)))
    assert_same(found, [(jax.nn.elu(x, alpha),) * 2 for alpha in alphas])
    assert (masks[0] != masks[1]).any()
