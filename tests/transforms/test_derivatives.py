import numpy as np
import pytest

import opgen
from opgen import ops

rng = np.random.default_rng(1)

DOUBLING = opgen.loads("""
inputs: [x]
outputs: [y]
forward: y = x ** 3
backward: dx = 2 * dy * sin(x)
""")


def elu(x, alpha):
    return ops.elu(x, alpha)


@pytest.mark.parametrize("f", [elu, opgen.fuse(elu), ops.elu], ids=["bare", "fused", "op"])
def test_elu_gradient_for_either_sign_of_alpha(f, backend):
    gradient = opgen.grad(f, 0, backend=backend)
    for shape, alpha in [((3, 4, 5), 1.5), ((3, 7, 8, 3), -0.7)]:
        x = rng.standard_normal(shape).astype("f")
        expected = np.where(x > 0, 1, alpha * np.exp(x))
        np.testing.assert_allclose(gradient(x, alpha), expected, rtol=1e-6, strict=True)


def test_an_attribute_has_no_gradient_but_a_float_used_as_an_input_has():
    with pytest.raises(TypeError, match="make it an input"):
        opgen.grad(elu, 1)(np.ones(3), 0.5)
    assert opgen.grad(lambda x, a: x * a**2, 1)(np.arange(4.0), 0.5) == 6
    assert opgen.grad(opgen.grad(np.sin))(0.5) == pytest.approx(-np.sin(0.5))


def test_argnums_and_containers():
    x, params = np.arange(6.0).reshape(2, 3), {"w": np.ones(3, "f"), "n": np.arange(3)}
    dparams, dx = opgen.grad(lambda p, x: x * p["w"] + p["n"], (0, -1))(params, x)
    np.testing.assert_array_equal(dparams["w"], np.float32([3, 5, 7]), strict=True)
    np.testing.assert_array_equal(dx, np.ones((2, 3)))
    assert dparams["n"] is None
    with pytest.raises(TypeError, match="holds no float"):
        opgen.grad(lambda n: n * 2.0)(np.arange(3))
    with pytest.raises(ValueError, match="argnums"):
        opgen.grad(np.sin, 1)(x)


def test_nested_gradients_keep_their_variables_apart():
    outer = opgen.grad(lambda x: x * opgen.grad(lambda y: x + y)(x))
    assert outer(3.0) == 1


def test_the_written_backward_is_used_in_every_mode(backend):
    x, t = rng.standard_normal((2, 3, 5))
    slope = 2 * np.sin(x)
    options = {"backend": backend}
    for got, expected in [
        (opgen.grad(DOUBLING, **options)(x), slope),
        (opgen.vjp(DOUBLING, x, **options)[1](t)[0], slope * t),
        (opgen.jvp(DOUBLING, (x,), (t,), **options)[1], slope * t),
        (opgen.vmap(opgen.grad(DOUBLING), **options)(x), slope),
        (opgen.grad(opgen.vmap(opgen.vmap(DOUBLING), 1, 1), **options)(x), slope),
        (opgen.grad(opgen.grad(DOUBLING), **options)(x), 2 * np.cos(x)),
    ]:
        np.testing.assert_allclose(got, expected, rtol=1e-13)


@pytest.mark.parametrize("backward", ["clip(dy, -1, 1)", "sign(dy)", "dy + 1", "dy * dy"])
def test_jvp_refuses_a_backward_that_is_not_linear(backward):
    op = opgen.loads(f"inputs: [x]\noutputs: [y]\nforward: y = x\nbackward: dx = {backward}")
    with pytest.raises(TypeError, match="not linear"):
        opgen.jvp(op, (np.ones(2),), (np.ones(2),))


def test_an_op_with_no_gradient_says_so():
    with pytest.raises(TypeError, match="adamw` has no gradient"):
        opgen.grad(lambda x: ops.adamw(x, x, x, x, 1))(np.ones(2))


@pytest.mark.parametrize(
    ("op", "shape"),
    [(ops.dropout, (50,)), (ops.dropout2d, (4, 6, 2, 2)), (ops.dropout_nd, (7, 9))],
)
def test_a_pullback_remembers_its_seeds(op, shape, backend):
    (y, mask), pullback = opgen.vjp(op, np.ones(shape), p=0.25, backend=backend)
    assert 0 < mask.mean() < 1
    for cotangent in [(np.ones(shape), None), (np.ones(shape), mask)]:
        (dx,) = pullback(cotangent)
        np.testing.assert_array_equal(dx, y)


def test_a_mapped_pullback_gives_the_jacobian_of_the_one_draw():
    y, pullback = opgen.vjp(lambda x: ops.drop_path(x, 0.5), np.ones(20))
    np.testing.assert_array_equal(opgen.vmap(pullback)(np.eye(20))[0], np.diag(y))


def test_vjp_inside_a_trace_matches_vjp_outside():
    def pulled(x, w, labels, dy):
        _, pullback = opgen.vjp(
            lambda x, s, w, t: ops.cross_entropy(x * w * s, t), x, 2.0, w, labels
        )
        return pullback(dy)

    args = rng.standard_normal((4, 3)), rng.standard_normal(3), np.array([0, 2, 1, 1]), 0.5
    inside, outside = opgen.fuse(pulled)(*args), pulled(*args)
    assert len(outside) == 3 and inside[2] is outside[2] is None
    for one, other in zip(inside[:2], outside):
        np.testing.assert_allclose(one, other, rtol=1e-12)


def test_a_cotangent_of_the_wrong_shape_is_refused():
    _, pullback = opgen.vjp(np.sin, np.ones(3))
    with pytest.raises(ValueError, match=r"\(2, 3\)"):
        pullback(np.ones((2, 3)))


def test_a_masked_row_of_minus_infinity_has_gradient_zero(backend):
    x = np.array([[0.0, 1.0], [-np.inf, -np.inf]])
    keep = np.array([[True], [False]])
    for op in (ops.softmax, ops.log_softmax, ops.layer_norm, ops.rms_norm, ops.gelu):
        dx = opgen.grad(lambda x, op=op: np.where(keep, op(x) ** 2, 0), backend=backend)(x)
        assert np.isfinite(dx).all() and not dx[1].any()


def torch_cases():
    import torch
    from torch.nn import functional

    labels = np.array([0, 3, 2])
    return {
        "gelu": (lambda x, w: ops.gelu(x * w), lambda x, w: functional.gelu(x * w)),
        "sigmoid": (lambda x, w: ops.sigmoid(x) * w, lambda x, w: torch.sigmoid(x) * w),
        "mish": (lambda x, w: ops.mish(x + w), lambda x, w: functional.mish(x + w)),
        "softmax": (lambda x, w: ops.softmax(x, 0) * w, lambda x, w: x.softmax(0) * w),
        "layer_norm": (ops.layer_norm, lambda x, w: functional.layer_norm(x, (6,), w)),
        "rms_norm": (ops.rms_norm, lambda x, w: functional.rms_norm(x, (6,), w, 1e-6)),
        "glu": (lambda x, w: ops.glu(x * w), lambda x, w: functional.glu(x * w)),
        "cross_entropy": (
            lambda x, w: ops.cross_entropy(x * w, labels, label_smoothing=0.1),
            lambda x, w: functional.cross_entropy(x * w, torch.tensor(labels), label_smoothing=0.1),
        ),
    }


@pytest.mark.peers
@pytest.mark.parametrize(
    "name", ["gelu", "sigmoid", "mish", "softmax", "layer_norm", "rms_norm", "glu", "cross_entropy"]
)
def test_double_backward_matches_pytorch(name, backend):
    torch = pytest.importorskip("torch")
    ours, theirs = torch_cases()[name]
    x, w = rng.standard_normal((3, 6)), rng.standard_normal(6)

    def penalty(x, w):
        return opgen.grad(lambda x: ours(x, w) ** 2)(x) ** 2

    tx, tw = (torch.tensor(each, requires_grad=True) for each in (x, w))
    (first,) = torch.autograd.grad((theirs(tx, tw) ** 2).sum(), tx, create_graph=True)
    expected = torch.autograd.grad((first**2).sum(), (tx, tw))
    for got, wanted in zip(opgen.grad(penalty, (0, 1), backend=backend)(x, w), expected):
        np.testing.assert_allclose(got, wanted, rtol=1e-9, atol=1e-12)


CLIPPED = "inputs: [x]\noutputs: [y]\nforward: y = x\nbackward: dx = clip(dy, -1, 1)"


def test_each_call_applies_its_own_written_backward(build_package):
    twice = "inputs: [x]\noutputs: [y]\nforward: y = 0.7 * clipped(x) + 0.8 * clipped(x)"
    package, x = build_package({"clipped": CLIPPED, "twice": twice}), np.ones(2)
    np.testing.assert_allclose(package.twice_grad(x, x, backend="numpy"), 1.5)
    for f, expected in [
        (lambda x: 0.7 * package.clipped(x) + 0.8 * package.clipped(x), 1.5),
        (lambda x: package.twice(x) + package.twice(x) + package.clipped(x), 4),
        (lambda x: opgen.vmap(package.clipped)(x) + opgen.vmap(package.clipped)(x), 2),
        (lambda x: opgen.vjp(package.clipped, x)[0] + opgen.vjp(package.clipped, x)[0], 2),
    ]:
        np.testing.assert_allclose(opgen.grad(f, backend="numpy")(x), expected)


def test_vjp_differentiates_only_the_positional_arrays():
    floor = opgen.loads("inputs: [x]\noutputs: [y]\nforward: y = floor(x)\nbackward: none")
    x, w = np.ones(3), np.full(3, 2.5)
    pullback = opgen.vjp(lambda x, k: x * floor(w) * floor(k), x, k=w, backend="numpy")[1]
    np.testing.assert_array_equal(pullback(x), [[4, 4, 4]])
    assert opgen.vjp(lambda n: n * w, np.arange(3), backend="numpy")[1](x) == (None,)


def test_a_numpy_scalar_that_is_an_attribute_has_no_gradient_in_vjp():
    x = -np.ones(2)
    dx, dalpha = opgen.vjp(lambda x, a: ops.elu(x, a) * a, x, np.float64(2))[1](1.0)
    np.testing.assert_allclose(dx, 4 * np.exp(x))
    assert dalpha is None


def test_a_pullback_keeps_the_structure_that_its_vjp_was_given():
    def f(p):
        return 2 * p["a"] + 3 * p["b"]

    for _ in range(2):
        given = {"a": np.ones(1), "b": np.ones(1)}
        pullback = opgen.vjp(f, given, backend="numpy")[1]
        given["a"] = given.pop("a")
        assert pullback(np.ones(1)) == ({"a": 2, "b": 3},)
