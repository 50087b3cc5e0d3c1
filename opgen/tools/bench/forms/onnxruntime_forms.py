"""ONNX Runtime: its own fused op, or the few nodes around one. A forward returns a `Graph`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opgen.tools.bench.forms import Form, forward_only
from opgen.tools.bench.onnx_graphs import Graph

_SILU = "com.microsoft.QuickGelu <alpha = 1.0>"


def _form(nodes: str, outputs: str = "y", shapes: Sequence[Any] = (), **inputs: Any) -> Form:
    return forward_only(lambda *_: Graph(nodes, inputs, outputs, shapes))


def _unary(op: str) -> Callable[..., Form]:
    return lambda x: _form(f"y = {op} (x)", x=x)


def _real(value: float) -> str:
    """The text format takes a number without a point for an integer."""
    return f"{value:.9e}"


def _dropping(source: str, result: str, p: float) -> str:
    return f"""
        ratio = Constant <value_float = {_real(p)}> ()
        training = Constant <value = bool {{1}}> ()
        {result}, mask = Dropout ({source}, ratio, training)
    """


def _dropout(x: Any, p: float) -> Form | None:
    return _form(_dropping("x", "y", p), "y, mask", x=x) if p < 1 else None


def _bias_dropout_add(x: Any, bias: Any, residual: Any, p: float) -> Form | None:
    nodes = f"total = Add (x, bias) {_dropping('total', 'kept', p)} y = Add (kept, residual)"
    return _form(nodes, x=x, bias=bias, residual=residual) if p < 1 else None


def _gelu(x: Any, approximate: str) -> Form:
    return _form(f"y = com.microsoft.{'FastGelu' if approximate == 'tanh' else 'Gelu'} (x)", x=x)


def _bias_gelu(x: Any, bias: Any) -> Form | None:
    form = _form("y = com.microsoft.BiasGelu (x, bias)", x=x, bias=bias)
    return form if bias.shape == x.shape[-1:] else None


def _swiglu(gate: Any, up: Any) -> Form:
    return _form(f"active = {_SILU} (gate) y = Mul (active, up)", gate=gate, up=up)


def _silu_and_mul(x: Any) -> Form:
    halves = "gate, up = Split <axis = -1, num_outputs = 2> (x)"
    return _form(f"{halves} active = {_SILU} (gate) y = Mul (active, up)", x=x)


def _rms_norm(x: Any, weight: Any, eps: float) -> Form:
    return _form(f"y = RMSNormalization <epsilon = {_real(eps)}> (x, weight)", x=x, weight=weight)


def _layer_norm(x: Any, weight: Any, bias: Any, eps: float) -> Form:
    nodes = f"y = LayerNormalization <epsilon = {_real(eps)}> (x, weight, bias)"
    return _form(nodes, x=x, weight=weight, bias=bias)


def _group_norm(x: Any, weight: Any, bias: Any, num_groups: int, eps: float) -> Form:
    """The CPU has no kernel for GroupNormalization, and this is faster than its expansion."""
    nodes = f"""
        normal = InstanceNormalization <epsilon = {_real(eps)}> (x, ones, zeros)
        shape = Constant <value_ints = [0, {x.shape[1]}, -1]> ()
        channels = Reshape (normal, shape)
        scaled = Mul (channels, weight)
        y = Add (scaled, bias)
    """
    plain = {"ones": np.ones(num_groups, x.dtype), "zeros": np.zeros(num_groups, x.dtype)}
    groups = x.reshape(len(x), num_groups, -1)
    return _form(
        nodes, "y", [x.shape], x=groups, weight=weight[:, None], bias=bias[:, None], **plain
    )


def _cross_entropy(logits: Any, target: Any) -> Form | None:
    """SoftmaxCrossEntropyLoss expands to these nodes, with transposes that copy the logits."""
    nodes = """
        logs = LogSoftmax (logits)
        picked = GatherElements <axis = 1> (logs, target)
        mean = ReduceMean <keepdims = 0> (picked)
        y = Neg (mean)
    """
    return _form(nodes, logits=logits, target=target[:, None]) if logits.ndim == 2 else None


def _cumsum(x: Any, axis: int) -> Form:
    return _form(f"axis = Constant <value_int = {axis}> () y = CumSum (x, axis)", x=x)


def _causal_conv1d(x: Any, weight: Any, bias: Any, activation: str | None = None) -> Form | None:
    op = f'com.microsoft.CausalConvWithState <activation = "{activation or "none"}">'
    form = _form(f"y, state = {op} (x, weight, bias)", x=x, weight=weight[:, None], bias=bias)
    return form if x.ndim == 3 else None


def _rope_cached(x: Any, cos: Any, sin: Any, positions: Any) -> Form | None:
    if x.ndim != 3 or positions.shape != x.shape[:1] or 2 * cos.shape[-1] != x.shape[-1]:
        return None
    return _form(
        f"y = RotaryEmbedding <num_heads = {x.shape[1]}> (x, cos, sin, positions)",
        shapes=[x.shape],
        x=x.reshape(1, len(x), -1),
        cos=cos,
        sin=sin,
        positions=positions[None].astype(np.int64),
    )


def _quantize_int8(x: Any, group_size: int) -> Form | None:
    nodes = """
        axes = Constant <value_ints = [1]> ()
        least = Constant <value_float = 1.0e-10> ()
        levels = Constant <value_float = 127.0> ()
        sizes = Abs (x)
        largest = ReduceMax <keepdims = 0> (sizes, axes)
        top = Max (largest, least)
        scale = Div (top, levels)
        q = QuantizeLinear <axis = 0, output_dtype = 3> (x, scale)
    """
    shapes = [x.shape, (*x.shape[:-1], x.shape[-1] // group_size)]
    form = _form(nodes, "q, scale", shapes, x=x.reshape(-1, group_size))
    return form if x.dtype == np.float32 else None


def _topk_softmax(logits: Any, k: int) -> Form:
    nodes = f"k = Constant <value_ints = [{k}]> () chosen, experts = TopK (logits, k)"
    return _form(f"{nodes} weights = Softmax (chosen)", "weights, experts", logits=logits)


FORMS: dict[str, Callable[..., Form | None]] = {
    "sigmoid": _unary("Sigmoid"),
    "tanh": _unary("Tanh"),
    "relu": _unary("Relu"),
    "selu": _unary("Selu"),
    "silu": _unary(_SILU),
    "mish": _unary("Mish"),
    "softplus": _unary("Softplus"),
    "softsign": _unary("Softsign"),
    "hardswish": _unary("HardSwish"),
    "hardsigmoid": _unary(f"HardSigmoid <alpha = {_real(1 / 6)}>"),
    "hardshrink": _unary("Shrink"),
    "softshrink": _unary("Shrink <bias = 0.5>"),
    "softmax": _unary("Softmax"),
    "log_softmax": _unary("LogSoftmax"),
    "elu": lambda x, alpha: _form(f"y = Elu <alpha = {_real(alpha)}> (x)", x=x),
    "celu": lambda x, alpha: _form(f"y = Celu <alpha = {_real(alpha)}> (x)", x=x),
    "leaky_relu": lambda x, negative_slope: _form(
        f"y = LeakyRelu <alpha = {_real(negative_slope)}> (x)", x=x
    ),
    "gelu": _gelu,
    "bias_gelu": _bias_gelu,
    "swiglu": _swiglu,
    "silu_and_mul": _silu_and_mul,
    "dropout": _dropout,
    "bias_dropout_add": _bias_dropout_add,
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
    "group_norm": _group_norm,
    "cross_entropy": _cross_entropy,
    "embedding": lambda ids, weight: _form("y = Gather (weight, ids)", ids=ids, weight=weight),
    "cumsum": _cumsum,
    "causal_conv1d": _causal_conv1d,
    "rope_cached": _rope_cached,
    "quantize_int8": _quantize_int8,
    "topk_softmax": _topk_softmax,
}
