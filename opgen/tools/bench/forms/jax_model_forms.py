"""JAX's forms of the ops that look up, scan, regroup and rank."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from opgen.tools.bench.forms import NF4_LEVELS, Form, Function, forward_only


def _rows(table: Any, ids: Any) -> Any:
    return table.at[ids].get(mode="promise_in_bounds")


def _embedding(ids: Any, weight: Any) -> Form:
    return Form(
        lambda ids, weight: _rows(weight, ids),
        lambda dy, ids: jnp.zeros(weight.shape, dy.dtype).at[ids].add(dy, mode="promise_in_bounds"),
        lambda: (ids,),
    )


def _scan(step: Function, *arrays: Any, axis: int, reverse: bool = False) -> Any:
    """`step` takes a state and a slice of each array. The last array gives the first state.

    On the CPU this loop is faster than `lax.cumsum`, `lax.cumlogsumexp` and `associative_scan`.
    """
    x = arrays[-1]
    if x.ndim > 1 and axis == x.ndim - 1:  # contiguous slices pay for the transposes
        return _scan(step, *(a.mT for a in arrays), axis=axis - 1, reverse=reverse).mT

    def body(count: Any, carried: Any) -> Any:
        at = x.shape[axis] - 1 - count if reverse else count
        state = step(carried[0], *(lax.dynamic_index_in_dim(a, at, axis) for a in arrays))
        return state, lax.dynamic_update_index_in_dim(carried[1], state, at, axis)

    first = lax.index_in_dim(x, -1 if reverse else 0, axis)
    return lax.fori_loop(1, x.shape[axis], body, (first, x))[1]


_recurrence = partial(_scan, lambda h, a, b: a * h + b)


def _cumsum(x: Any, axis: int) -> Form:
    forward = partial(_scan, jnp.add, axis=axis % x.ndim)
    return Form(forward, partial(forward, reverse=True), tuple)


def _shifted(x: Any, by: int, axis: int) -> Any:
    widths = [(by, -by, 0) if at == axis else (0, 0, 0) for at in range(x.ndim)]
    return lax.pad(x, jnp.zeros((), x.dtype), widths)


def _logcumsumexp(x: Any, axis: int) -> Form:
    axis %= x.ndim
    forward = partial(_scan, jnp.logaddexp, axis=axis)

    def backward(dy: Any, x: Any, y: Any) -> Any:
        kept = jnp.exp(jnp.minimum(y - _shifted(y, -1, axis), 0))
        return jnp.exp(x - y) * _recurrence(kept, dy, axis=axis, reverse=True)

    return Form(forward, backward, lambda: (x,), forward)


def _gated_recurrence(gate: Any, x: Any, axis: int) -> Form | None:
    axis %= x.ndim
    forward = partial(_recurrence, axis=axis)

    def backward(dh: Any, gate: Any, h: Any) -> Any:
        dx = forward(_shifted(gate, -1, axis), dh, reverse=True)
        return dx * _shifted(h, 1, axis), dx

    form = Form(forward, backward, lambda: (gate,), forward)
    return form if gate.shape == x.shape else None


def _causal_conv1d(x: Any, weight: Any, bias: Any, activation: str | None = None) -> Form | None:
    """XLA fuses shifted products. Its depthwise convolution is far slower on the CPU."""
    lags = range(weight.shape[1])[::-1]

    def taps(x: Any, weight: Any, sign: int) -> Any:
        return sum(_shifted(x, sign * lag, 2) * weight[:, ~lag, None] for lag in lags)

    def forward(x: Any, weight: Any, bias: Any) -> Any:
        total = taps(x, weight, 1) + bias[:, None]
        return jax.nn.silu(total) if activation else total

    def backward(dy: Any, x: Any, weight: Any, bias: Any) -> Any:
        if activation:
            (dy,) = jax.vjp(jax.nn.silu, taps(x, weight, 1) + bias[:, None])[1](dy)
        dweight = jnp.stack([(dy * _shifted(x, lag, 2)).sum((0, 2)) for lag in lags], 1)
        return taps(dy, weight, -1), dweight, dy.sum((0, 2))

    return Form(forward, backward, lambda: (x, weight, bias)) if x.ndim == 3 else None


def _rope_cached(x: Any, cos: Any, sin: Any, positions: Any) -> Form | None:
    def turned(x: Any, cos: Any, sin: Any, positions: Any, sign: int = 1) -> Any:
        c, s = _rows(cos, positions)[..., None, :], sign * _rows(sin, positions)[..., None, :]
        x1, x2 = jnp.split(x, 2, -1)
        return jnp.concatenate([x1 * c - x2 * s, x2 * c + x1 * s], -1)

    form = Form(turned, partial(turned, sign=-1), lambda: (cos, sin, positions))
    return form if 2 * cos.shape[-1] == x.shape[-1] and positions.ndim < x.ndim - 1 else None


def _group_norm(x: Any, weight: Any, bias: Any, num_groups: int, eps: float) -> Form:
    channels = (num_groups, x.shape[1] // num_groups)

    def grouped(x: Any) -> Any:
        return x.reshape(len(x), *channels, -1)

    def laid(weight: Any) -> Any:
        return weight.reshape(*channels, 1)

    def mean(groups: Any) -> Any:
        return groups.mean((2, 3), keepdims=True)

    def forward(x: Any, weight: Any, bias: Any) -> Any:
        normal = jax.nn.standardize(grouped(x), (2, 3), epsilon=eps)
        return (normal * laid(weight) + laid(bias)).reshape(x.shape)

    def backward(dy: Any, x: Any, weight: Any, centre: Any, scale: Any) -> Any:
        normal, dy, weight = (grouped(x) - centre) * scale, grouped(dy), laid(weight)
        plain, along = (each.mean(3, keepdims=True) for each in (dy, dy * normal))
        dx = (dy * weight - mean(plain * weight) - normal * mean(along * weight)) * scale
        return dx.reshape(x.shape), *(each.sum(0).ravel() * dy.shape[3] for each in (along, plain))

    def keeping(x: Any, weight: Any, bias: Any) -> Any:
        groups = grouped(x)
        centre = mean(groups)
        scale = lax.rsqrt(mean(groups * groups) - centre * centre + eps)  # as `standardize` has it
        y = (groups - centre) * scale * laid(weight) + laid(bias)
        return y.reshape(x.shape), centre, scale

    return Form(forward, backward, lambda: (x, weight), keeping)


def _silu_and_mul(x: Any) -> Form:
    def forward(x: Any) -> Any:
        gate, up = jnp.split(x, 2, -1)
        return jax.nn.silu(gate) * up

    return Form(forward, lambda dy, x: jax.vjp(forward, x)[1](dy), lambda: (x,))


def _quantize(dtype: Any, largest: int, x: Any, group_size: int) -> Form:
    def forward(x: Any) -> Any:
        groups = x.reshape(*x.shape[:-1], -1, group_size)
        scale = jnp.maximum(jnp.abs(groups).max(-1).astype(jnp.float32), 1e-10) / largest
        q = (groups / scale[..., None]).reshape(x.shape)
        return (jnp.rint(q) if dtype is jnp.int8 else q).astype(dtype), scale

    return forward_only(forward)


def _dequantize_nf4(packed: Any, absmax: Any, block_size: int) -> Form:
    def blocks(packed: Any) -> Any:
        codes = jnp.stack([packed >> 4, packed & 15], -1).reshape(*absmax.shape, block_size)
        return _rows(jnp.array(NF4_LEVELS, absmax.dtype), codes)

    return Form(
        lambda packed, absmax: (blocks(packed) * absmax[..., None]).reshape(*packed.shape[:-1], -1),
        lambda dy, packed: (blocks(packed) * dy.reshape(*absmax.shape, -1)).sum(-1),
        lambda: (packed,),
    )


def _topk_softmax(logits: Any, k: int) -> Form:
    def forward(logits: Any) -> Any:
        chosen, experts = lax.top_k(logits, k)
        return jax.nn.softmax(chosen), experts

    def backward(dy: Any, weights: Any, experts: Any) -> Any:
        slopes = weights * (dy - (dy * weights).sum(-1, keepdims=True))
        zeros = jnp.zeros(logits.shape, dy.dtype)
        return jnp.put_along_axis(zeros, experts, slopes, -1, inplace=False)

    return Form(forward, backward, lambda: forward(logits))


def _kv_cache_write(cache: Any, slots: Any, values: Any) -> Form | None:
    def forward(cache: Any, slots: Any, values: Any) -> Any:
        return cache.at[slots].set(values, unique_indices=True, mode="promise_in_bounds")

    form = Form(
        forward, lambda dy, slots: (forward(dy, slots, 0), _rows(dy, slots)), lambda: (slots,)
    )
    distinct = np.intersect1d(slots, np.arange(len(cache)))
    return form if distinct.shape == slots.shape else None


FORMS: dict[str, Callable[..., Form | None]] = {
    "embedding": _embedding,
    "cumsum": _cumsum,
    "logcumsumexp": _logcumsumexp,
    "gated_recurrence": _gated_recurrence,
    "causal_conv1d": _causal_conv1d,
    "rope_cached": _rope_cached,
    "group_norm": _group_norm,
    "silu_and_mul": _silu_and_mul,
    "quantize_int8": partial(_quantize, jnp.int8, 127),
    "quantize_fp8": partial(_quantize, jnp.float8_e4m3fn, 448),
    "dequantize_nf4": _dequantize_nf4,
    "topk_softmax": _topk_softmax,
    "kv_cache_write": _kv_cache_write,
}
