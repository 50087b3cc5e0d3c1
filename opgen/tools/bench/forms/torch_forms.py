"""PyTorch: its functional forwards, and the kernels that autograd would call, without autograd."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from opgen.tools.bench.forms import Form, Function, torch_model_forms

aten: Any = torch.ops.aten
_MEAN = 1  # aten's code for the reduction


def _from_input(forward: Function, backward: Any) -> Callable[..., Form]:
    return lambda x: Form(forward, backward.default, lambda: (x,))


def _from_output(forward: Function, backward: Any) -> Callable[..., Form]:
    return lambda x: Form(forward, backward.default, lambda: (forward(x),))


def _with(forward: Function, backward: Any, x: Any, *attributes: Any) -> Form:
    kernel = backward.default
    return Form(
        lambda x: forward(x, *attributes), lambda dy, x: kernel(dy, x, *attributes), lambda: (x,)
    )


def _elu(x: Any, alpha: float) -> Form:
    kernel = aten.elu_backward.default
    return Form(
        lambda x: functional.elu(x, alpha),
        lambda dy, x: kernel(dy, alpha, 1, 1, False, x),
        lambda: (x,),
    )


def _relu(x: Any) -> Form:
    kernel = aten.threshold_backward.default
    return Form(torch.relu, lambda dy, x: kernel(dy, x, 0), lambda: (x,))


def _leaky_relu(x: Any, negative_slope: float) -> Form:
    kernel = aten.leaky_relu_backward.default
    return Form(
        lambda x: functional.leaky_relu(x, negative_slope),
        lambda dy, x: kernel(dy, x, negative_slope, False),
        lambda: (x,),
    )


def _gelu(x: Any, approximate: str) -> Form:
    kernel = aten.gelu_backward.default
    return Form(
        lambda x: functional.gelu(x, approximate=approximate),
        lambda dy, x: kernel(dy, x, approximate=approximate),
        lambda: (x,),
    )


def _swiglu(gate: Any, up: Any) -> Form | None:
    kernel = aten.silu_backward.default
    form = Form(
        lambda gate, up: functional.silu(gate) * up,
        lambda dy, gate, up, active: (kernel(dy * up, gate), dy * active),
        lambda: (gate, up),
        lambda gate, up: ((active := functional.silu(gate)) * up, active),
    )
    return form if gate.shape == up.shape else None


def _swiglu_recomputed(gate: Any, up: Any) -> Form | None:
    """Once fused, computing silu again is cheaper than reading it."""
    form = _swiglu(gate, up)
    if form is None:
        return None
    backward = form.backward
    return form._replace(
        backward=lambda dy, gate, up: backward(dy, gate, up, functional.silu(gate)), keeping=None
    )


def _dropout(x: Any, p: float) -> Form | None:
    if p == 1:
        return None
    kernel, scale = aten.native_dropout_backward.default, 1 / (1 - p)
    return Form(
        lambda x: torch.native_dropout(x, p, True),
        lambda dy, mask: kernel(dy, mask, scale),
        lambda: (torch.native_dropout(x, p, True)[1],),
    )


def _channel_dropout(x: Any, p: float) -> Form:
    # What dropout1d, dropout2d and dropout3d call. Autograd keeps its scaled mask.
    ones = x.new_ones(*x.shape[:2], *[1] * (x.ndim - 2))
    return Form(
        lambda x: torch.feature_dropout(x, p, True),
        torch.mul,
        lambda: (torch.feature_dropout(ones, p, True),),
    )


def _bias_dropout_add(x: Any, bias: Any, residual: Any, p: float) -> Form | None:
    dropout = _dropout(x, p)
    if dropout is None or x.shape != residual.shape or x.numel() < bias.numel():
        return None
    shape, dropout_backward = tuple(bias.shape), dropout.backward

    def backward(dy: Any, mask: Any) -> Any:
        dx = dropout_backward(dy, mask)
        return dx, dx.sum_to_size(shape), dy  # autograd passes dy on without a copy

    def keeping(x: Any, bias: Any, residual: Any) -> Any:
        y, mask = torch.native_dropout(x + bias, p, True)
        return y.add_(residual), mask

    return Form(
        lambda x, bias, residual: torch.dropout(x + bias, p, True).add_(residual),
        backward,
        tuple,
        keeping,
    )


def _softmax(function: Function, backward: Any, x: Any) -> Form:
    kernel, dtype = backward.default, x.dtype

    def forward(x: Any) -> Any:
        return function(x, -1)

    return Form(forward, lambda dy, y: kernel(dy, y, -1, dtype), tuple, forward)


def _rms_norm(x: Any, weight: Any, eps: float) -> Form:
    shape, rows = [x.shape[-1]], tuple(weight.shape)

    def forward(x: Any, weight: Any) -> Any:
        return torch.rms_norm(x, shape, weight, eps)

    if x.is_cuda and hasattr(aten, "_fused_rms_norm_backward"):
        kernel = aten._fused_rms_norm_backward.default
        return Form(
            forward,
            lambda dy, x, weight, scale: kernel(dy, x, shape, scale, weight, [True, True]),
            lambda: (x, weight),
            lambda x, weight: aten._fused_rms_norm.default(x, shape, weight, eps),
        )

    # PyTorch has no such kernel for the CPU. This takes fewer passes than autograd does.
    def backward(dy: Any, x: Any, weight: Any, scale: Any) -> Any:
        normal, scaled = x * scale, dy * weight
        along = (scaled * normal).mean(-1, keepdim=True)
        dx = torch.addcmul(scaled, normal, along, value=-1).mul_(scale)
        return dx, (dy * normal).sum_to_size(rows)

    def keeping(x: Any, weight: Any) -> Any:
        scale = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
        return (x * scale).mul_(weight), scale

    return Form(forward, backward, lambda: (x, weight), keeping)


def _layer_norm(x: Any, weight: Any, bias: Any, eps: float) -> Form:
    shape, kernel = [x.shape[-1]], aten.native_layer_norm_backward.default

    def backward(dy: Any, x: Any, weight: Any, bias: Any, mean: Any, scale: Any) -> Any:
        return kernel(dy, x, shape, mean, scale, weight, bias, [True, True, True])

    return Form(
        lambda x, weight, bias: torch.layer_norm(x, shape, weight, bias, eps),
        backward,
        lambda: (x, weight, bias),
        lambda x, weight, bias: torch.native_layer_norm(x, shape, weight, bias, eps),
    )


def _cross_entropy(logits: Any, target: Any) -> Form | None:
    pick, normalise = aten.nll_loss_backward.default, aten._log_softmax_backward_data.default
    dtype = logits.dtype

    def keeping(logits: Any, target: Any) -> Any:
        logs = torch.log_softmax(logits, 1)
        return *aten.nll_loss_forward.default(logs, target, None, _MEAN, -100), logs

    def backward(dy: Any, target: Any, count: Any, logs: Any) -> Any:
        return normalise(pick(dy, logs, target, None, _MEAN, -100, count), logs, 1, dtype)

    form = Form(functional.cross_entropy, backward, lambda: (target,), keeping)
    return form if logits.ndim == 2 else None


def _cross_entropy_recomputed(logits: Any, target: Any) -> Form | None:
    """torch.compile saves a number per row, and needs no pass over a one-hot gradient."""
    rows, classes = logits.shape[:2]

    def backward(dy: Any, logits: Any, target: Any, total: Any) -> Any:
        hit = torch.arange(classes, device=logits.device) == target[:, None]
        return ((torch.exp(logits - total) - hit.to(total.dtype)) * (dy / rows)).to(logits.dtype)

    def keeping(logits: Any, target: Any) -> Any:
        wide = torch.promote_types(logits.dtype, torch.float32)
        total = torch.logsumexp(logits.to(wide), 1, keepdim=True)
        return (total - logits.gather(1, target[:, None])).mean().to(logits.dtype), total

    form = Form(functional.cross_entropy, backward, lambda: (logits, target), keeping)
    return form if logits.ndim == 2 else None


FORMS: dict[str, Callable[..., Form | None]] = {
    "sigmoid": _from_output(torch.sigmoid, aten.sigmoid_backward),
    "tanh": _from_output(torch.tanh, aten.tanh_backward),
    "silu": _from_input(functional.silu, aten.silu_backward),
    "mish": _from_input(functional.mish, aten.mish_backward),
    "hardswish": _from_input(functional.hardswish, aten.hardswish_backward),
    "hardsigmoid": _from_input(functional.hardsigmoid, aten.hardsigmoid_backward),
    "relu": _relu,
    "leaky_relu": _leaky_relu,
    "relu6": lambda x: _with(functional.hardtanh, aten.hardtanh_backward, x, 0, 6),
    "hardtanh": lambda x: _with(functional.hardtanh, aten.hardtanh_backward, x, -1, 1),
    "softplus": lambda x: _with(functional.softplus, aten.softplus_backward, x, 1, 20),
    "hardshrink": lambda x: _with(functional.hardshrink, aten.hardshrink_backward, x, 0.5),
    "softshrink": lambda x: _with(functional.softshrink, aten.softshrink_backward, x, 0.5),
    "elu": _elu,
    "gelu": _gelu,
    "swiglu": _swiglu,
    "dropout": _dropout,
    **dict.fromkeys(("dropout1d", "dropout2d", "dropout3d"), _channel_dropout),
    "bias_dropout_add": _bias_dropout_add,
    "softmax": partial(_softmax, torch.softmax, aten._softmax_backward_data),
    "log_softmax": partial(_softmax, torch.log_softmax, aten._log_softmax_backward_data),
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
    "cross_entropy": _cross_entropy,
    **torch_model_forms.FORMS,
}

COMPILED: dict[str, Callable[..., Form | None]] = {
    "swiglu": _swiglu_recomputed,
    "cross_entropy": _cross_entropy_recomputed,
    **torch_model_forms.COMPILED,
}
