"""JAX's transformations of ops, against the same transformations of plain JAX."""

import numpy as np
import pytest

import opgen
from opgen import ops

jax = pytest.importorskip("jax", "0.10")
jnp = jax.numpy
support = pytest.importorskip("jax_support")
X, DY, WEIGHT, assert_same = support.X, support.DY, support.WEIGHT, support.assert_same

pytestmark = pytest.mark.peers


def loss_of(f):
    return lambda x, w: jnp.sum(jnp.sin(f(x, w)) * DY)


def both(f):
    return jax.grad(f, (0, 1))


def scanned(f):
    def run(x, w):
        carry, ys = jax.lax.scan(lambda c, s: (f(c, w * s), c[0]), x, jnp.arange(1.0, 4.0))
        return carry + ys.sum(0)

    return run


def branching(f):
    return lambda x, w: jax.lax.cond(x.sum() > 0, lambda: f(x, w), lambda: f(2 - x, w))


def looping(f):
    def run(x, w):
        return jax.lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, f(s[1], w)), (0, x))[1]

    return run


def along(f):
    return lambda x, w: jax.jvp(f, (x, w), (DY, DY[0]))[1]


def mixed_derivative_transposed(f):
    """The second derivative along a fixed direction and a free one, as a map of the latter."""

    def run(x, w):
        def second(t):
            return jax.jvp(lambda x: jax.jvp(lambda x: f(x, w), (x,), (t,))[1], (x,), (DY,))[1]

        return jax.linear_transpose(second, x)(x)

    return run


TRANSFORMS = {
    "eager": lambda f: f,
    "jit": jax.jit,
    "grad": lambda f: both(loss_of(f)),
    "jit of grad of jit": lambda f: jax.jit(both(loss_of(jax.jit(f)))),
    "jvp": along,
    "linearize": lambda f: lambda x, w: jax.linearize(f, x, w)[1](DY, DY[0]),
    "grad of jvp": lambda f: jax.jit(both(loss_of(along(f)))),
    "hessian": lambda f: jax.jit(jax.hessian(loss_of(f), 1)),
    "grad of grad": lambda f: jax.jit(both(loss_of(jax.grad(loss_of(f))))),
    "transposed second derivative": lambda f: jax.jit(mixed_derivative_transposed(f)),
    "vmap of one, on axis 1": lambda f: lambda x, w: jax.vmap(f, (1, None), 1)(x.T, w),
    "nested vmaps": lambda f: lambda x, w: jax.vmap(jax.vmap(f, (0, None)), (None, 0))(x, x + w),
    "grad of vmap": lambda f: jax.jit(both(loss_of(jax.vmap(f, (0, None))))),
    "vmap of grad": lambda f: jax.vmap(both(lambda x, w: jnp.sin(f(x, w)).sum()), (0, None)),
    "grad of checkpoint": lambda f: both(loss_of(jax.checkpoint(f))),
    "grad of scan of checkpoint": lambda f: both(loss_of(scanned(jax.checkpoint(f)))),
    "hessian of scan": lambda f: jax.jit(jax.hessian(loss_of(scanned(jax.checkpoint(f))), 1)),
    "grad of cond": lambda f: both(loss_of(branching(f))),
    "jvp of while": lambda f: along(looping(f)),
}


@pytest.mark.exhaustive
@pytest.mark.sweep
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations(name):
    transform, given = TRANSFORMS[name], (jnp.asarray(X), jnp.asarray(WEIGHT))
    with jax.enable_checks(True):
        found = transform(ops.rms_norm)(*given)
    assert_same(found, transform(support.rms_norm)(*given), 1e-4)


@pytest.mark.parametrize("name", ["grad", "jvp", "hessian"])
def test_an_op_whose_gradient_takes_its_output(name):
    transform, given = TRANSFORMS[name], (jnp.asarray(X), jnp.asarray(WEIGHT))
    expected = transform(lambda x, w: jax.nn.sigmoid(x * w))(*given)
    assert_same(transform(lambda x, w: ops.sigmoid(x * w))(*given), expected)


def written(backward):
    return opgen.loads(f"inputs: [x]\noutputs: [y]\nforward: y = floor(x)\nbackward: {backward}")


def test_a_written_backward_is_honoured_in_every_mode():
    op, x = written("dx = dy * x * x"), jnp.asarray(WEIGHT)
    assert_same(jax.grad(lambda x: op(x).sum())(x), x * x)
    assert_same(jax.jvp(op, (x,), (x,)), (jnp.floor(x), x**3))
    assert_same(jax.hessian(lambda x: op(x).sum())(x), jnp.diag(2 * x))
    assert_same(jax.grad(lambda x: jax.vmap(op)(x).sum())(x), x * x)


def test_a_backward_that_is_not_linear_has_a_gradient_and_no_forward_mode():
    op, x = written("dx = clip(dy, -1, 1)"), jnp.asarray(X)
    for wrap in (lambda f: f, jax.jit, jax.checkpoint):
        assert_same(jax.grad(lambda x, f=wrap(op): (f(x) * DY).sum())(x), np.clip(DY, -1, 1))  # noqa: B008
    with pytest.raises(TypeError, match="not linear in its cotangents"):
        jax.jvp(op, (x,), (x,))


def test_vmap_does_not_map_a_result_that_depends_on_nothing_mapped():
    def both_results(x, w):
        return x * w, w * w

    def run(f):
        mapped = jax.vmap(f, (1, None), (0, None))
        return jax.jvp(mapped, (X.T, WEIGHT), (DY.T, DY[0]))

    assert_same(run(opgen.fuse(both_results)), run(both_results))


def test_only_a_linear_function_is_transposed():
    x = jnp.asarray(X)
    (found,) = jax.linear_transpose(lambda dy: ops.sigmoid.grad(x, dy), x)(DY)
    assert_same(found, DY * X * (1 - X))
    with pytest.raises(TypeError, match="sigmoid is not linear in `x`"):
        jax.linear_transpose(ops.sigmoid, x)(x)


def test_an_op_with_no_gradient_raises_only_if_one_is_needed():
    op, x = written("none"), jnp.asarray(X)
    with pytest.raises(TypeError, match=r"has no gradient.*stop_gradient"):
        jax.grad(lambda x: op(x).sum())(x)
    found = jax.grad(lambda x: ((x * x).sum(), op(x)), has_aux=True)(x)
    assert_same(found, (2 * x, jnp.floor(x)))


def test_int_results_have_no_tangent():
    def plain(x):
        top, experts = jax.lax.top_k(x, 2)
        return jax.nn.softmax(top), experts

    def ours(x):
        return ops.topk_softmax(x, 2)

    x = jnp.asarray(X)
    found, (tangent, none) = jax.jvp(ours, (x,), (DY,))
    assert_same(found, plain(x))
    assert_same(tangent, jax.jvp(plain, (x,), (DY,))[1][0])
    assert none.dtype == jax.dtypes.float0
    found, expected = (jax.grad(lambda x, f=f: f(x)[0][:, 0].sum())(x) for f in (ours, plain))
    assert_same(found, expected)


def test_an_output_that_is_not_used_needs_no_cotangent():
    given = jnp.asarray(X), jnp.asarray(WEIGHT)
    found = both(loss_of(lambda x, w: ops.add_rms_norm(x, DY, w)[0]))(*given)
    assert_same(found, both(loss_of(lambda x, w: support.rms_norm(x + DY, w)))(*given))


def test_a_loss_with_int_targets_keeps_its_statistics():
    logits, targets = jnp.asarray(support.normal(16, 100)), jnp.arange(16) * 6

    def plain(logits, targets):
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), targets[:, None], 1).mean()

    def curvature(f):
        return jax.jit(lambda x: jax.jvp(lambda x: jax.grad(f)(x, targets), (x,), (x,)))(logits)

    assert_same(curvature(ops.cross_entropy), curvature(plain))
    calls = jax.make_jaxpr(jax.grad(ops.cross_entropy))(logits, targets).eqns
    assert len(next(each for each in calls if each.primitive.name == "opgen").outvars) > 1
    dtargets = jax.grad(ops.cross_entropy, 1, allow_int=True)(logits, targets)
    assert dtargets.dtype == jax.dtypes.float0


def block(x, bias):
    return ops.softmax(np.tanh(x + bias) * 2)


def plain_block(x, bias):
    return jax.nn.softmax(jnp.tanh(x + bias) * 2)


def test_fused_functions_and_opgens_own_transforms():
    x, bias, fused = jnp.asarray(X), jnp.asarray(WEIGHT), opgen.fuse(block)
    expected, pullback = jax.vjp(plain_block, x, bias)
    assert_same([fused(x, bias), jax.jit(fused)(x, bias)], [expected, expected])
    assert str(jax.make_jaxpr(fused)(x, bias)).count("opgen[") == 1
    assert_same(jax.vjp(fused, x, bias)[1](DY), pullback(DY))
    assert_same(jax.jit(lambda x, b: opgen.vjp(block, x, b)[1](DY))(x, bias), pullback(DY))
    weighted = opgen.grad(lambda x, b, dy: block(x, b) * dy, (0, 1))
    assert_same(jax.jit(weighted)(x, bias, DY), pullback(DY))
    pairs = (x, bias), (x, bias)
    assert_same(opgen.jvp(block, *pairs), jax.jvp(plain_block, *pairs))
    assert_same(jax.jit(opgen.vmap(block, (0, None)))(x, bias), expected)


def test_a_fused_function_follows_the_arrays_and_tracers_that_it_closes_over():
    x, held = jnp.asarray(X), {}
    fused = opgen.fuse(lambda x: held["scale"] * ops.elu(x, held["alpha"]))

    def run(scale, alpha):
        held.update(scale=scale, alpha=alpha)
        return fused(x)

    for alpha in (0.5, 2.0, 3.0):
        given = jnp.asarray(WEIGHT) * alpha, jnp.float32(alpha)
        expected = given[0] * jax.nn.elu(x, alpha)
        assert_same([run(*given), jax.jit(run)(*given), run(*given)], [expected] * 3)
    assert_same(jax.grad(lambda s: run(s, 3.0).sum())(given[0]), jax.nn.elu(x, 3.0).sum(0))


def test_a_fused_function_sees_arrays_of_jax():
    def f(x):
        y = x
        y += 1  # which binds the name anew
        return x * y if isinstance(x, jax.Array) else x

    x = jnp.asarray(X)
    assert_same([opgen.fuse(f)(x), jax.jit(opgen.fuse(f))(x)], [f(x)] * 2)
    with pytest.raises(TypeError, match=r"`.at` cannot be traced; write"):
        opgen.fuse(lambda x: x.at[0].set(1))(x)


@pytest.mark.parametrize("name", ["tanh", "sum", "asarray"])
def test_jax_numpy_inside_a_fused_function_says_what_to_do(name):
    function = getattr(jnp, name)
    with pytest.raises(TypeError, match=r"test_jax_transforms.py.*function of JAX.*np.tanh for"):
        opgen.fuse(lambda x: function(x))(jnp.asarray(X))
