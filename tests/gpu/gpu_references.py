"""Ops and their gradients in float64 NumPy. Each returns the result, and a function of dy."""

import ml_dtypes
import numpy as np

# Of the value, and of the largest one. Kernels compute in float32 at least, and round once.
_TOLERANCES = {"float64": 1e-11, "float32": 2e-5, "float16": 1e-3, "bfloat16": 8e-3}


def normal(shape, dtype="float32", seed=0):
    dtype = ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def wide(*arrays):
    return [each if each.dtype.kind == "i" else each.astype(np.float64) for each in arrays]


def assert_close(found, expected, dtype="float32"):
    assert (found.dtype.name, found.shape) == (dtype, np.shape(expected))
    margin = min(_TOLERANCES[dtype], 2e-5) * np.abs(expected).max(initial=0)
    margin += 2**-24 * (dtype == "float16")  # its least step
    np.testing.assert_allclose(*wide(found), expected, _TOLERANCES[dtype], margin, equal_nan=False)


def sigmoid(x):
    y = 1 / (1 + np.exp(-x))
    return y, lambda dy: [dy * y * (1 - y)]


def elu(x, alpha=1.0):
    slope = np.where(x > 0, 1, alpha * np.exp(x))
    return np.where(x > 0, x, alpha * np.expm1(x)), lambda dy: [dy * slope]


def swiglu(gate, up):
    s = sigmoid(gate)[0]
    return gate * s * up, lambda dy: [dy * up * s * (1 + gate * (1 - s)), dy * gate * s]


def softmax(x):
    y = np.exp(x) / np.exp(x).sum(-1, keepdims=True)
    return y, lambda dy: [y * (dy - (dy * y).sum(-1, keepdims=True))]


def layer_norm(x, weight, bias, eps=1e-5):
    scale = 1 / np.sqrt(x.var(-1, keepdims=True) + eps)
    unit = (x - x.mean(-1, keepdims=True)) * scale

    def gradients(dy):
        g = dy * weight
        dx = scale * (g - g.mean(-1, keepdims=True) - unit * (g * unit).mean(-1, keepdims=True))
        return [dx, (dy * unit).sum(0), dy.sum(0)]

    return unit * weight + bias, gradients


def cross_entropy(logits, target):
    p, hit = softmax(logits)[0], np.arange(logits.shape[1]) == target[:, None]
    return -np.log(p[hit]).mean(), lambda dy: [dy * (p - hit) / len(p)]


def arguments(name, shape, dtype="float32", seed=0):
    """The inputs of the op of that name."""
    rows, length = shape
    if name == "cross_entropy":
        return [normal(shape, dtype, seed), np.random.default_rng(seed).integers(length, size=rows)]
    more = {"swiglu": [shape], "layer_norm": [length, length]}.get(name, [])
    return [normal(each, dtype, 10 * seed + at) for at, each in enumerate([shape, *more])]
