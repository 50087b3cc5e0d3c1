"""Ops, gradients and transforms on each library's arrays."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import gpu_references as references
import numpy as np
import pytest
from gpu_libraries import LIBRARIES, WRITABLE, among
from gpu_references import arguments, assert_close, normal, wide

import opgen
from opgen import ops

pytestmark = pytest.mark.gpu

X = normal((37, 260))


@pytest.mark.parametrize(
    ("name", "dtype", "shape"),
    [
        ("elu", "float32", (37, 261)),
        ("elu", "float64", (37, 261)),
        ("swiglu", "float16", (37, 261)),
        ("swiglu", "bfloat16", (64, 512)),
        ("layer_norm", "float32", (37, 260)),
        ("layer_norm", "bfloat16", (32, 4096)),
        ("softmax", "float32", (1, 131072)),
        ("cross_entropy", "float32", (4, 50257)),
    ],
    ids=lambda value: "x".join(map(str, value)) if isinstance(value, tuple) else None,
)
def test_values_and_gradients(library, name, dtype, shape):
    op = getattr(ops, name)
    for seed in (0, 1):  # a repeated call takes another path
        inputs = arguments(name, shape, dtype, seed)
        expected, gradients = getattr(references, name)(*wide(*inputs))
        dy = np.asarray(normal(np.shape(expected), dtype, 99))
        placed = list(map(library.put, inputs))
        assert_close(library.get(op(*placed)), expected, dtype)
        weight = [None] * (name == "cross_entropy")
        found = op.grad(*placed, *weight, library.put(dy))
        found = found if isinstance(found, tuple) else [found]
        for each, wanted in zip(found, gradients(*wide(dy)), strict=True):
            assert_close(library.get(each), wanted, dtype)


def test_new_attributes_and_shapes_on_repeated_calls(library):
    for host in (X, X[:5], X):
        x = library.put(host)
        alphas = (0.5, 0.5, 2.0, -1.0, 0.5)
        results = [ops.elu(x, alpha) for alpha in alphas]
        for y, alpha in zip(results, alphas):
            assert_close(library.get(y), references.elu(*wide(host), alpha)[0])


def test_masks_are_those_of_the_host(library):
    x = library.put(X)
    for p, seed in ((0.25, 1), (0.25, 2**63 + 5), (0.5, 1)):
        y, mask = ops.dropout(x, p, seed=seed)
        expected = ops.dropout(X, p, seed=seed, backend="numpy")[1]
        np.testing.assert_array_equal(library.get(mask), expected, strict=True)
        assert_close(library.get(y), expected / (1 - p) * X)
        assert_close(library.get(ops.dropout_grad(mask, x, p)), expected / (1 - p) * X)
    assert (library.get(ops.dropout(x)[1]) != library.get(ops.dropout(x)[1])).any()


def test_empty_and_0d_arrays_and_numbers(library):
    assert tuple(ops.elu(library.put(X[:0])).shape) == (0, 260)
    assert_close(library.get(ops.elu(library.put(np.float32(-1)))), np.expm1(-1.0))
    x = library.put(X)
    for up in (2.0, np.float32(3), np.array(4, np.float32)):
        assert_close(library.get(ops.swiglu(x, up)), references.swiglu(*wide(X), up)[0])


def test_an_op_of_ones_own(library):
    op = opgen.loads("inputs: [x]\noutputs: [y]\nforward: y = x + sin(x) ** 2")
    x, (exact,) = library.put(X), wide(X)
    assert_close(library.get(op(x)), exact + np.sin(exact) ** 2)
    assert_close(library.get(op.grad(x, x)), exact * (1 + np.sin(2 * exact)))


def test_fuse_grad_and_vjp(library):
    def block(x, bias):
        return ops.softmax(ops.elu(x + bias))

    bias, dy = normal(260, seed=1), normal(X.shape, seed=2)
    hidden, inner = references.elu(sum(wide(X, bias)))
    expected, outer = references.softmax(hidden)
    (dx,) = inner(*outer(dy))
    x, b, cotangent = map(library.put, (X, bias, dy))
    assert_close(library.get(opgen.fuse(block)(x, b)), expected)
    y, pullback = opgen.vjp(block, x, b)
    assert_close(library.get(y), expected)
    for found, wanted in zip(pullback(cotangent), [dx, dx.sum(0)], strict=True):
        assert_close(library.get(found), wanted)
    weighted = opgen.grad(lambda x, b, dy: block(x, b) * dy, 1)
    assert_close(library.get(weighted(x, b, cotangent)), dx.sum(0))


def test_calls_from_threads_that_have_not_used_cuda(library):
    x, alphas = library.put(X), [0.5, 1.5, 2.5, 3.5] * 4
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda alpha: ops.elu(x, alpha), alphas))
    for y, alpha in zip(results, alphas):
        assert_close(library.get(y), references.elu(*wide(X), alpha)[0])


@among(WRITABLE)  # JAX moves it to the device
def test_a_host_array_is_refused_beside_a_device_array(library):
    with pytest.raises((TypeError, ValueError), match="device"):
        ops.swiglu(library.put(X), X)


@among(WRITABLE)
@pytest.mark.parametrize(
    "select",
    [lambda x: x.T, lambda x: x[1:, ::2], lambda x: x[:, 1:]],
    ids=["transposed", "stepped", "off-the-packs"],
)
def test_views(library, select):
    x, host = library.view(library.put(X), select), select(*wide(X))
    assert_close(library.get(ops.elu(x)), references.elu(host)[0])
    assert_close(library.get(ops.softmax(x)), references.softmax(host)[0])


@among(WRITABLE)
def test_out_may_be_a_view_or_the_input(library):
    x, whole, expected = library.put(X), library.put(np.zeros((37, 521), "f")), np.zeros((37, 521))
    out = library.view(whole, lambda each: each[:, 1::2])
    assert ops.elu(x, out=out) is out
    expected[:, 1::2] = references.elu(*wide(X))[0]
    assert_close(library.get(whole), expected)
    for _ in range(2):
        ops.elu(x, out=x)
    assert_close(library.get(x), references.elu(expected[:, 1::2])[0])


@among(WRITABLE)
def test_adamw_steps_in_place_under_a_schedule(library):
    exact, mean, square = *wide(X), 0.0, 0.0
    param, *moments = map(library.put, (X, 0 * X, 0 * X))
    for step, lr in enumerate((0.1, 0.05, 0.02), 1):
        grad = normal(X.shape, seed=step)
        ops.adamw(param, library.put(grad), *moments, step, lr, out=(param, *moments))
        (grad,) = wide(grad)
        mean, square = 0.9 * mean + 0.1 * grad, 0.999 * square + 0.001 * grad**2
        update = mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
        exact = (1 - lr * 0.01) * exact - lr * update
    assert_close(library.get(param), exact)


@pytest.mark.parametrize(("first", "second"), list(itertools.combinations(LIBRARIES, 2)))
def test_libraries_mix(open_library, first, second):
    """The result is of the kind of the first, or of the only one that opgen knows."""
    one, other = open_library(first), open_library(second)
    gate, up = arguments("swiglu", X.shape)
    y = ops.swiglu(one.put(gate), other.put(up))
    reader = other if second == "pycuda" and first == "bare" else one
    assert_close(reader.get(y), references.swiglu(*wide(gate, up))[0])
