"""JAX: `jax.nn`, with backwards that read as few arrays as they can. Draws take a key, last."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from opgen.tools.bench.forms import Form, Function, jax_model_forms


def _recomputed(forward: Function, *inputs: Any) -> Form:
    """XLA fuses the forward's part into the backward. Its residuals would cost more to read."""
    return Form(forward, lambda dy, *inputs: jax.vjp(forward, *inputs)[1](dy), lambda: inputs)


def _activation(forward: Function) -> Callable[..., Form]:
    return lambda x: _recomputed(forward, x)


def _sigmoid(x: Any) -> Form:
    return Form(jax.nn.sigmoid, lambda dy, y: dy * y * (1 - y), lambda: (jax.nn.sigmoid(x),))


def _gelu(x: Any, approximate: str) -> Form:
    return _recomputed(partial(jax.nn.gelu, approximate=approximate == "tanh"), x)


def _masked(shape: tuple[int, ...], p: float) -> Form | None:
    def draw(key: Any) -> Any:
        return jax.random.bernoulli(key, jnp.float32(1 - p), shape)

    def forward(x: Any, key: Any) -> Any:
        mask = draw(key)
        return backward(x, mask), mask

    def backward(dy: Any, mask: Any) -> Any:
        return jnp.where(mask, dy * (1 / (1 - p)), 0)

    return Form(forward, backward, lambda: (draw(jax.random.PRNGKey(0)),)) if p < 1 else None


def _channel_dropout(x: Any, p: float) -> Form | None:
    return _masked((*x.shape[:2], *[1] * (x.ndim - 2)), p)


def _columns(x: Any) -> Any:
    return x.reshape(-1, x.shape[-1]).sum(0)


def _bias_dropout_add(x: Any, bias: Any, residual: Any, p: float) -> Form | None:
    dropout = _masked(x.shape, p)
    if dropout is None or bias.shape != x.shape[-1:] or residual.shape != x.shape:
        return None

    def backward(dy: Any, mask: Any) -> Any:
        dx = dropout.backward(dy, mask)
        return dx, _columns(dx)  # the residual's gradient is dy itself, which jit would copy

    def keeping(x: Any, bias: Any, residual: Any, key: Any) -> Any:
        y, mask = dropout.forward(x + bias, key)
        return y + residual, mask

    return Form(lambda *arguments: keeping(*arguments)[0], backward, tuple, keeping)


def _softmax(x: Any) -> Form:
    def backward(dy: Any, y: Any) -> Any:
        return y * (dy - (dy * y).sum(-1, keepdims=True))

    return Form(jax.nn.softmax, backward, tuple, jax.nn.softmax)


def _mean(x: Any) -> Any:
    return x.mean(-1, keepdims=True)


def _rms_norm(x: Any, weight: Any, eps: float) -> Form:
    def keeping(x: Any, weight: Any) -> Any:
        scale = jax.lax.rsqrt(_mean(x * x) + eps)
        return x * scale * weight, scale

    def backward(dy: Any, x: Any, weight: Any, scale: Any) -> Any:
        normal, scaled = x * scale, dy * weight
        return (scaled - normal * _mean(scaled * normal)) * scale, _columns(dy * normal)

    return Form(lambda *inputs: keeping(*inputs)[0], backward, lambda: (x, weight), keeping)


def _layer_norm(x: Any, weight: Any, bias: Any, eps: float) -> Form:
    def backward(dy: Any, x: Any, weight: Any, mean: Any, scale: Any) -> Any:
        normal, scaled = (x - mean) * scale, dy * weight
        dx = (scaled - _mean(scaled) - normal * _mean(scaled * normal)) * scale
        return dx, _columns(dy * normal), _columns(dy)

    def keeping(x: Any, weight: Any, bias: Any) -> Any:
        mean = _mean(x)
        scale = jax.lax.rsqrt(_mean(x * x) - mean * mean + eps)  # as `standardize` has it
        return (x - mean) * scale * weight + bias, mean, scale

    return Form(
        lambda x, weight, bias: jax.nn.standardize(x, epsilon=eps) * weight + bias,
        backward,
        lambda: (x, weight),
        keeping,
    )


def _cross_entropy(logits: Any, target: Any) -> Form | None:
    rows, classes = logits.shape[:2]

    def keeping(logits: Any, target: Any) -> Any:
        total = jax.nn.logsumexp(logits, 1, keepdims=True)
        return (total - jnp.take_along_axis(logits, target[:, None], 1)).mean(), total

    def backward(dy: Any, logits: Any, target: Any, total: Any) -> Any:
        hit = jax.nn.one_hot(target, classes, dtype=logits.dtype)
        return (jnp.exp(logits - total) - hit) * (dy / rows)

    form = Form(lambda *inputs: keeping(*inputs)[0], backward, lambda: (logits, target), keeping)
    return form if logits.ndim == 2 else None


FORMS: dict[str, Callable[..., Form | None]] = {
    **{
        name: _activation(getattr(jax.nn, name))
        for name in (
            *("tanh", "silu", "mish", "relu", "relu6", "selu", "celu", "softplus"),
            *("leaky_relu", "log_sigmoid", "log_softmax", "glu"),
        )
    },
    "hardswish": _activation(jax.nn.hard_swish),
    "hardsigmoid": _activation(jax.nn.hard_sigmoid),
    "hardtanh": _activation(jax.nn.hard_tanh),
    "softsign": _activation(jax.nn.soft_sign),
    "sigmoid": _sigmoid,
    "elu": lambda x, alpha: _recomputed(partial(jax.nn.elu, alpha=alpha), x),
    "gelu": _gelu,
    "swiglu": lambda gate, up: _recomputed(lambda gate, up: jax.nn.silu(gate) * up, gate, up),
    "dropout": lambda x, p: _masked(x.shape, p),
    **dict.fromkeys(("dropout1d", "dropout2d", "dropout3d"), _channel_dropout),
    "bias_dropout_add": _bias_dropout_add,
    "softmax": _softmax,
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
    "cross_entropy": _cross_entropy,
    **jax_model_forms.FORMS,
}
