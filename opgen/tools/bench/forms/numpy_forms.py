"""NumPy: few passes, in place where a temporary is at hand, and products in place of `where`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opgen.tools.bench.dialects import scipy_special
from opgen.tools.bench.forms import Form

_rng = np.random.default_rng(0)
_erf = scipy_special().erf
_SLOPE, _CUBIC = math.sqrt(2 / math.pi), 0.044715


def _logistic(x: Any) -> Any:
    y = np.negative(x)
    np.exp(y, out=y)
    y += 1
    return np.divide(1, y, out=y)


def _sigmoid(x: Any) -> Form:
    return Form(_logistic, lambda dy, y: (1 - y) * y * dy, lambda: (_logistic(x),))


def _elu(x: Any, alpha: float) -> Form | None:
    def forward(x: Any) -> Any:
        y = np.minimum(x, 0)
        np.expm1(y, out=y)
        return np.maximum(x, y, out=y)

    form = Form(forward, lambda dy, y: (np.minimum(y, 0) + 1) * dy, tuple, forward)
    return form if alpha == 1 else None


def _gelu(x: Any, approximate: str) -> Form:
    def cdf(x: Any) -> Any:
        if approximate == "tanh":
            return (np.tanh((x * x * (_SLOPE * _CUBIC) + _SLOPE) * x) + 1) * 0.5
        return (_erf(x * math.sqrt(0.5)) + 1) * 0.5

    def backward(dy: Any, x: Any, cdf: Any) -> Any:
        if approximate == "tanh":
            pdf = (x * x * (6 * _SLOPE * _CUBIC) + 2 * _SLOPE) * cdf * (1 - cdf)
        else:
            pdf = np.exp(x * x * -0.5) * (_SLOPE / 2)
        return (pdf * x + cdf) * dy

    return Form(
        lambda x: cdf(x) * x, backward, lambda: (x,), lambda x: ((kept := cdf(x)) * x, kept)
    )


def _wide(x: Any) -> Any:
    return x if x.itemsize > 2 else x.astype(np.float32)


def _swiglu(gate: Any, up: Any) -> Form | None:
    def backward(dy: Any, gate: Any, up: Any, logistic: Any) -> Any:
        scaled = dy * logistic
        return ((1 - logistic) * gate + 1) * scaled * up, scaled * gate

    form = Form(
        lambda gate, up: _logistic(gate) * gate * up,
        backward,
        lambda: (gate, up),
        lambda gate, up: ((kept := _logistic(gate)) * gate * up, kept),
    )
    return form if gate.shape == up.shape else None


def _dropout(x: Any, p: float) -> Form | None:
    def forward(x: Any) -> Any:
        mask = _rng.random(x.shape, np.float32) >= p
        return backward(x, mask), mask

    def backward(dy: Any, mask: Any) -> Any:
        return dy * mask * (1 / (1 - p))

    return Form(forward, backward, lambda: (forward(x)[1],)) if p < 1 else None


def _channel_dropout(x: Any, p: float) -> Form | None:
    shape, real = (*x.shape[:2], *[1] * (x.ndim - 2)), _wide(x).dtype.type

    def factors() -> Any:
        return (_rng.random(shape, np.float32) >= p) * real(1 / (1 - p))

    return Form(lambda x: x * factors(), np.multiply, lambda: (factors(),)) if p < 1 else None


def _columns(x: Any) -> Any:
    return x.reshape(-1, x.shape[-1]).sum(0)


def _bias_dropout_add(x: Any, bias: Any, residual: Any, p: float) -> Form | None:
    dropout = _dropout(x, p)
    if dropout is None or bias.shape != x.shape[-1:] or residual.shape != x.shape:
        return None

    def keeping(x: Any, bias: Any, residual: Any) -> Any:
        y, mask = x + bias, _rng.random(x.shape, np.float32) >= p
        y *= mask
        y *= 1 / (1 - p)
        y += residual
        return y, mask

    def backward(dy: Any, mask: Any) -> Any:
        dx = dropout.backward(dy, mask)
        return dx, _columns(dx), dy

    return Form(lambda *inputs: keeping(*inputs)[0], backward, tuple, keeping)


def _dot(a: Any, b: Any) -> Any:
    """Along the last axis, which stays. Unlike `vecdot`, it starts no BLAS threads."""
    return np.einsum("...i,...i->...", a, b)[..., None]


def _probabilities(x: Any) -> Any:
    y = x - x.max(-1, keepdims=True)
    np.exp(y, out=y)
    y /= y.sum(-1, keepdims=True)
    return y


def _softmax(x: Any) -> Form:
    return Form(_probabilities, lambda dy, y: (dy - _dot(dy, y)) * y, tuple, _probabilities)


def _rms_norm(x: Any, weight: Any, eps: float) -> Form:
    length = x.shape[-1]

    def scale(x: Any) -> Any:
        return (_dot(x, x) / length + eps) ** -0.5

    def forward(x: Any, weight: Any) -> Any:
        y = x * scale(x)
        y *= weight
        return y

    def backward(dy: Any, weight: Any, normal: Any, scale: Any) -> Any:
        dx = dy * weight
        dx -= normal * (_dot(dx, normal) / length)
        dx *= scale
        return dx, _columns(dy * normal)

    def keeping(x: Any, weight: Any) -> Any:
        normal = x * (factor := scale(x))
        return normal * weight, normal, factor

    return Form(forward, backward, lambda: (weight,), keeping)


def _layer_norm(x: Any, weight: Any, bias: Any, eps: float) -> Form:
    rms = _rms_norm(x, weight, eps)
    length = x.shape[-1]

    def forward(x: Any, weight: Any, bias: Any) -> Any:
        y = x - x.mean(-1, keepdims=True)
        y *= (_dot(y, y) / length + eps) ** -0.5
        y *= weight
        y += bias
        return y

    def backward(dy: Any, *saved: Any) -> Any:
        dx, dweight = rms.backward(dy, *saved)
        dx -= dx.mean(-1, keepdims=True)
        return dx, dweight, _columns(dy)

    def keeping(x: Any, weight: Any, bias: Any) -> Any:
        normal = x - x.mean(-1, keepdims=True)
        normal *= (scale := (_dot(normal, normal) / length + eps) ** -0.5)
        return normal * weight + bias, normal, scale

    return Form(forward, backward, rms.saved, keeping)


def _cross_entropy(logits: Any, target: Any) -> Form | None:
    rows = np.arange(len(logits))

    def keeping(logits: Any, target: Any) -> Any:
        shifted = logits - logits.max(1, keepdims=True)
        picked = shifted[rows, target]
        totals = np.exp(shifted, out=shifted).sum(1)
        return (np.log(totals) - picked).mean(), shifted, totals

    def backward(dy: Any, target: Any, powers: Any, totals: Any) -> Any:
        share = dy / len(rows)
        dlogits = powers * (share / totals)[:, None]
        dlogits[rows, target] -= share
        return dlogits

    form = Form(lambda *inputs: keeping(*inputs)[0], backward, lambda: (target,), keeping)
    return form if logits.ndim == 2 else None


FORMS: dict[str, Callable[..., Form | None]] = {
    "sigmoid": _sigmoid,
    "elu": _elu,
    "gelu": _gelu,
    "swiglu": _swiglu,
    "dropout": _dropout,
    **dict.fromkeys(("dropout1d", "dropout2d", "dropout3d"), _channel_dropout),
    "bias_dropout_add": _bias_dropout_add,
    "softmax": _softmax,
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
    "cross_entropy": _cross_entropy,
}
