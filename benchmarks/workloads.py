"""The benchmark set: its ops, and their arguments at each size."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opgen.language import library
from opgen.tools.bench.cases import Case, Workload, random_array
from opgen.tools.bench.devices import Host

ROW = 1024
RATE = 0.1

# Each case's op and attributes, and the shape of each input: that of the data, or one of its rows.
SET: dict[str, tuple[str, dict[str, Any], dict[str, str]]] = {
    "sigmoid": ("sigmoid", {}, {"x": "full"}),
    "elu": ("elu", {}, {"x": "full"}),
    "gelu": ("gelu", {}, {"x": "full"}),
    "gelu_tanh": ("gelu", {"approximate": "tanh"}, {"x": "full"}),
    "swiglu": ("swiglu", {}, {"gate": "full", "up": "full"}),
    "dropout": ("dropout", {"p": RATE}, {"x": "full"}),
    "dropout3d": ("dropout3d", {"p": RATE}, {"x": "volume"}),
    "bias_dropout_add": (
        "bias_dropout_add",
        {"p": RATE},
        {"x": "full", "bias": "row", "residual": "full"},
    ),
    "softmax": ("softmax", {}, {"x": "full"}),
    "rms_norm": ("rms_norm", {}, {"x": "full", "weight": "row"}),
    "layer_norm": ("layer_norm", {}, {"x": "full", "weight": "row", "bias": "row"}),
    "cross_entropy": ("cross_entropy", {}, {"logits": "full", "target": "classes"}),
}
HALF_TYPES = ("bfloat16", "float16")
IN_HALF_TYPES = ("gelu", "swiglu")

# The shapes of language models, most informative first: a case of the set, its dtype, the number
# of rows and their length. None stands for as many rows as fill the size.
MODEL_ROWS: tuple[tuple[str, str, int | None, int], ...] = (
    ("rms_norm", "bfloat16", None, 4096),
    ("cross_entropy", "bfloat16", None, 131072),
    ("softmax", "bfloat16", None, 32768),
    ("rms_norm", "bfloat16", 1, 4096),
    ("softmax", "float32", 1, 131072),
    ("layer_norm", "bfloat16", None, 8192),
    ("cross_entropy", "float32", None, 50257),
    ("swiglu", "bfloat16", None, 8192),
    ("rms_norm", "bfloat16", 32, 8192),
    ("softmax", "float32", 32, 131072),
    ("softmax", "bfloat16", None, 4096),
    ("softmax", "float32", None, 131072),
    ("softmax", "bfloat16", None, 50257),
    ("softmax", "float32", 4, 50257),
    ("cross_entropy", "bfloat16", 4, 131072),
    ("rms_norm", "bfloat16", None, 8192),
    ("rms_norm", "bfloat16", None, 32768),
    ("layer_norm", "bfloat16", None, 4096),
    ("layer_norm", "bfloat16", 4, 4096),
    ("swiglu", "bfloat16", 4, 8192),
    ("cross_entropy", "bfloat16", None, 50257),
    ("cross_entropy", "bfloat16", None, 32768),
    ("cross_entropy", "float32", None, 131072),
    ("cross_entropy", "float32", 32, 50257),
    ("softmax", "bfloat16", None, 8192),
    ("softmax", "bfloat16", 32, 32768),
    ("softmax", "float32", None, 8192),
    ("rms_norm", "float32", None, 4096),
    ("layer_norm", "float32", None, 8192),
    ("layer_norm", "float32", None, 32768),
)


def matrix(elements: int, length: int | None = None) -> tuple[int, int]:
    """By default rows of 1024, or of 16 where there would be fewer than four."""
    length = length or (ROW if elements >= 4 * ROW else 16)
    return max(elements // length, 1), length


def volume(elements: int) -> tuple[int, ...]:
    """(N, C, D, H, W), such as (8, 64, 32, 32, 32) for 16M."""
    batch, channels = (8, 64) if elements >= 4 * ROW else (2, 4)
    voxels = max(elements // (batch * channels), 1)
    side: int = 2 ** (int(math.log2(voxels)) // 3)
    return batch, channels, voxels // side**2, side, side


def arguments(name: str, elements: int, dtype: str, length: int | None = None) -> dict[str, Any]:
    _, attributes, inputs = SET[name]
    rows, length = matrix(elements, length)
    shapes = {"full": (rows, length), "row": (length,), "volume": volume(elements)}
    return attributes | {
        input_: np.random.default_rng(0).integers(length, size=rows)
        if kind == "classes"
        else random_array(shapes[kind], dtype, stream)
        for stream, (input_, kind) in enumerate(inputs.items())
    }


def chosen(names: Sequence[str] | None) -> list[str]:
    if unknown := set(names or ()) - set(SET):
        raise SystemExit(f"not in the set: {', '.join(sorted(unknown))}; it has {', '.join(SET)}")
    return [name for name in SET if not names or name in names]


def cases(
    name: str,
    elements: int,
    dtype: str,
    device: Host,
    directions: Sequence[str],
    length: int | None = None,
) -> Iterator[Case]:
    operation = library.built_in()[SET[name][0]]
    workload = Workload(operation, arguments(name, elements, dtype, length), dtype, device)
    return workload.cases(name, elements, directions)
