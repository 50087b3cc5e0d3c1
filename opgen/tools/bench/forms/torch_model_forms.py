"""PyTorch's forms of the ops that look up, scan, regroup and rank."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from opgen.tools.bench.forms import NF4_LEVELS, Form, Function, forward_only

aten: Any = torch.ops.aten
_BLOCK = 16  # steps of a recurrence that torch.compile unrolls


def _embedding(ids: Any, weight: Any) -> Form:
    kernel, rows = aten.embedding_dense_backward.default, len(weight)
    return Form(
        functional.embedding, lambda dy, ids: kernel(dy, ids, rows, -1, False), lambda: (ids,)
    )


def _cumsum(x: Any, axis: int) -> Form:
    return Form(lambda x: x.cumsum(axis), lambda dy: dy.flip(axis).cumsum(axis).flip(axis), tuple)


def _logcumsumexp(x: Any, axis: int) -> Form:
    def backward(dy: Any, x: Any, y: Any) -> Any:
        """As autograd's: one scan for each sign of the cotangent."""
        logs = (dy.abs().log() - y).flip(axis)
        above, below = (
            (logs.masked_fill(other.flip(axis), -torch.inf).logcumsumexp(axis).flip(axis) + x).exp()
            for other in (dy <= 0, dy >= 0)
        )
        return above - below

    def forward(x: Any) -> Any:
        return x.logcumsumexp(axis)

    return Form(forward, backward, lambda: (x,), forward)


def _looped(gate: Any, x: Any, axis: int, reverse: bool) -> Any:
    """One call for each step. Along the last axis, a transposed copy pays for itself."""
    if x.ndim > 1 and axis == x.ndim - 1:
        return _looped(gate.mT.contiguous(), x.mT.contiguous(), axis - 1, reverse).mT
    h = torch.empty_like(x)
    order = -1 if reverse else 1
    gates, terms, states = (each.unbind(axis)[::order] for each in (gate, x, h))
    state = states[0].copy_(terms[0])
    for a, b, into in zip(gates[1:], terms[1:], states[1:]):
        state = torch.addcmul(b, a, state, out=into)
    return h


def _blocked(gate: Any, x: Any, axis: int, reverse: bool) -> Any:
    """Scans short blocks side by side, and then their ends, so that the graph stays small."""
    order, length = -1 if reverse else 1, x.shape[axis]
    nested = length > _BLOCK and length % _BLOCK == 0
    if nested:
        gate, x = (each.unflatten(axis, (-1, _BLOCK)) for each in (gate, x))
    gates, terms = (each.unbind(axis + nested)[::order] for each in (gate, x))

    def states(state: Any) -> list[Any]:
        return [state := a * state + b for a, b in zip(gates, terms)]

    start: Any = 0
    if nested:
        ends = _blocked(gate.prod(axis + 1), states(0)[-1], axis, reverse)
        start = _shifted(ends, order, axis)
    h = torch.stack(states(start)[::order], axis + nested)
    return h.flatten(axis, axis + 1) if nested else h


def _shifted(x: Any, by: int, axis: int) -> Any:
    return functional.pad(x, [0, 0] * (x.ndim - 1 - axis) + [by, -by])


def _gated_recurrence(scan: Function, gate: Any, x: Any, axis: int) -> Form | None:
    axis %= x.ndim

    def backward(dh: Any, gate: Any, h: Any) -> Any:
        dx = scan(_shifted(gate, -1, axis), dh, axis, True)
        return _shifted(h, 1, axis).mul_(dx), dx

    def forward(gate: Any, x: Any) -> Any:
        return scan(gate, x, axis, False)

    return Form(forward, backward, lambda: (gate,), forward) if gate.shape == x.shape else None


def _causal_conv1d(x: Any, weight: Any, bias: Any, activation: str | None = None) -> Form | None:
    (channels, width), time = weight.shape, x.shape[-1]
    kernel, settings = aten.convolution_backward.default, ([1], [width - 1], [1], False, [0])

    def linear(x: Any, weight: Any, bias: Any) -> Any:
        return functional.conv1d(x, weight[:, None], bias, 1, width - 1, 1, channels)[..., :time]

    def backward(dy: Any, x: Any, weight: Any, total: Any = None) -> Any:
        dy = functional.pad(aten.silu_backward(dy, total) if activation else dy, (0, width - 1))
        dx, dw, db = kernel(dy, x, weight[:, None], [channels], *settings, channels, [True] * 3)
        return dx, dw[:, 0], db

    def keeping(*inputs: Any) -> Any:
        total = linear(*inputs)
        return functional.silu(total), total

    form = Form(linear, backward, lambda: (x, weight))
    if activation:
        form = form._replace(forward=lambda *inputs: keeping(*inputs)[0], keeping=keeping)
    return form if x.ndim == 3 else None


def _shifted_sums(x: Any, weight: Any, bias: Any, activation: str | None = None) -> Form | None:
    """torch.compile fuses these with the activation, which it cannot do to a convolution."""
    lags = range(weight.shape[1])[::-1]

    def taps(x: Any, weight: Any, sign: int) -> Any:
        return sum(_shifted(x, sign * lag, 2) * weight[:, ~lag, None] for lag in lags)

    def forward(x: Any, weight: Any, bias: Any) -> Any:
        total = taps(x, weight, 1) + bias[:, None]
        return functional.silu(total) if activation else total

    def backward(dy: Any, x: Any, weight: Any, bias: Any) -> Any:
        dy = aten.silu_backward(dy, taps(x, weight, 1) + bias[:, None]) if activation else dy
        dweight = torch.stack([(dy * _shifted(x, lag, 2)).sum((0, 2)) for lag in lags], 1)
        return taps(dy, weight, -1), dweight, dy.sum((0, 2))

    return Form(forward, backward, lambda: (x, weight, bias)) if x.ndim == 3 else None


def _rope_cached(x: Any, cos: Any, sin: Any, positions: Any) -> Form | None:
    def turned(x: Any, cos: Any, sin: Any, positions: Any, sign: int = 1) -> Any:
        c, s = (functional.embedding(positions, table)[..., None, :] for table in (cos, sin))
        x1, x2 = x.chunk(2, -1)
        halves = (x1 * c).addcmul_(x2, s, value=-sign), (x2 * c).addcmul_(x1, s, value=sign)
        return torch.cat(halves, -1)

    form = Form(turned, partial(turned, sign=-1), lambda: (cos, sin, positions))
    return form if 2 * cos.shape[-1] == x.shape[-1] and positions.ndim < x.ndim - 1 else None


def _group_norm(x: Any, weight: Any, bias: Any, num_groups: int, eps: float) -> Form:
    kernel = aten.native_group_norm_backward.default
    sizes = (*x.shape[:2], x.shape[2:].numel(), num_groups)
    return Form(
        lambda x, weight, bias: torch.group_norm(x, num_groups, weight, bias, eps),
        lambda dy, x, weight, mean, scale: kernel(dy, x, mean, scale, weight, *sizes, [True] * 3),
        lambda: (x, weight),
        lambda x, weight, bias: aten.native_group_norm.default(x, weight, bias, *sizes, eps),
    )


def _silu_and_mul(x: Any) -> Form:
    def forward(x: Any) -> Any:
        gate, up = x.chunk(2, -1)
        return functional.silu(gate).mul_(up)

    def backward(dy: Any, x: Any) -> Any:
        gate, up = x.chunk(2, -1)
        return torch.cat([aten.silu_backward(dy * up, gate), functional.silu(gate).mul_(dy)], -1)

    return Form(forward, backward, lambda: (x,))


def _quantize(dtype: torch.dtype, largest: int, x: Any, group_size: int) -> Form:
    def forward(x: Any) -> Any:
        groups = x.unflatten(-1, (-1, group_size))
        scale = groups.abs().amax(-1, keepdim=True).float().clamp_min(1e-10) / largest
        q = groups / scale
        return (q if dtype.is_floating_point else q.round_()).to(dtype).flatten(-2), scale[..., 0]

    return forward_only(forward)


def _dequantize_nf4(packed: Any, absmax: Any, block_size: int) -> Form:
    levels = torch.tensor(NF4_LEVELS, dtype=absmax.dtype, device=absmax.device)
    pairs = torch.cartesian_prod(levels, levels)  # one lookup for both codes of a byte

    def blocks(packed: Any) -> Any:
        return functional.embedding(packed.int(), pairs).view(*absmax.shape, block_size)

    return Form(
        lambda packed, absmax: blocks(packed).mul_(absmax[..., None]).flatten(-2),
        lambda dy, packed: blocks(packed).mul_(dy.unflatten(-1, (-1, block_size))).sum(-1),
        lambda: (packed,),
    )


def _topk_softmax(logits: Any, k: int) -> Form:
    def forward(logits: Any) -> Any:
        chosen, experts = logits.topk(k)
        return chosen.softmax(-1), experts

    def backward(dy: Any, weights: Any, experts: Any) -> Any:
        slopes = weights * (dy - (dy * weights).sum(-1, keepdim=True))
        return dy.new_zeros(logits.shape).scatter_(-1, experts, slopes)

    return Form(forward, backward, lambda: forward(logits))


def _kv_cache_write(cache: Any, slots: Any, values: Any) -> Form | None:
    form = Form(
        lambda cache, slots, values: cache.index_copy(0, slots, values),
        lambda dy, slots: (dy.index_fill(0, slots, 0), dy.index_select(0, slots)),
        lambda: (slots,),
    )
    distinct = slots[(slots >= 0) & (slots < len(cache))].unique()
    return form if distinct.shape == slots.shape else None


FORMS: dict[str, Callable[..., Form | None]] = {
    "embedding": _embedding,
    "cumsum": _cumsum,
    "logcumsumexp": _logcumsumexp,
    "gated_recurrence": partial(_gated_recurrence, _looped),
    "causal_conv1d": _causal_conv1d,
    "rope_cached": _rope_cached,
    "group_norm": _group_norm,
    "silu_and_mul": _silu_and_mul,
    "quantize_int8": partial(_quantize, torch.int8, 127),
    "quantize_fp8": partial(_quantize, torch.float8_e4m3fn, 448),
    "dequantize_nf4": _dequantize_nf4,
    "topk_softmax": _topk_softmax,
    "kv_cache_write": _kv_cache_write,
}

COMPILED: dict[str, Callable[..., Form | None]] = {
    "gated_recurrence": partial(_gated_recurrence, _blocked),
    "causal_conv1d": _shifted_sums,
}
