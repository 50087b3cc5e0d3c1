"""Shapes with which each built-in op is exported."""

from opgen.language import library
from opgen.language.definition import REQUIRED
from opgen.tools.export import flags

_SHAPES = {
    "adamw": "param=N grad=N exp_avg=N exp_avg_sq=N",
    "add_rms_norm": "weight=D",
    "bias_dropout_add": "bias=D",
    "bias_gelu": "bias=D",
    "binary_cross_entropy_with_logits": "pos_weight=D",
    "causal_conv1d": "x=B,C,T weight=C,W bias=C",
    "cross_entropy": "logits=N,C target=N weight=C",
    "dequantize_nf4": "packed=R,P absmax=R,G",
    "dropout2d": "x=N,C,H,W",
    "dropout3d": "x=N,C,2,H,W",
    "dropout_add_layer_norm": "weight=D bias=D",
    "embedding": "ids=B,T weight=V,D",
    "group_norm": "x=N,C,S weight=C bias=C",
    "kv_cache_write": "cache=S,H,D slots=T values=T,H,D",
    "layer_norm": "weight=D bias=D",
    "prelu": "x=N,C,S weight=C",
    "rms_norm": "weight=D",
    "rope": "cos=T,H sin=T,H",
    "rope_cached": "x=T,N,D cos=P,H sin=P,H positions=T",
}


def shapes_of(name):
    """Any other input that it needs has the shape (B, T, D)."""
    needed = [e.name for e in library.built_in()[name].definition.inputs if e.default is REQUIRED]
    given = dict(each.split("=") for each in _SHAPES.get(name, "").split())
    return [
        f"{name}.{each}={dims}" for each, dims in (dict.fromkeys(needed, "B,T,D") | given).items()
    ]


def order_of(name, *attrs):
    return flags.orders([library.built_in()[name]], shapes_of(name), attrs)[0]
