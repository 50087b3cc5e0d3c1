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


def matrix(elements: int) -> tuple[int, int]:
    """Rows of 1024, or of 16 where there would be fewer than four."""
    length = ROW if elements >= 4 * ROW else 16
    return max(elements // length, 1), length


def volume(elements: int) -> tuple[int, ...]:
    """(N, C, D, H, W), such as (8, 64, 32, 32, 32) for 16M."""
    batch, channels = (8, 64) if elements >= 4 * ROW else (2, 4)
    voxels = max(elements // (batch * channels), 1)
    side: int = 2 ** (int(math.log2(voxels)) // 3)
    return batch, channels, voxels // side**2, side, side


def arguments(name: str, elements: int, dtype: str) -> dict[str, Any]:
    _, attributes, inputs = SET[name]
    rows, length = matrix(elements)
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
    name: str, elements: int, dtype: str, device: Host, directions: Sequence[str]
) -> Iterator[Case]:
    operation = library.built_in()[SET[name][0]]
    workload = Workload(operation, arguments(name, elements, dtype), dtype, device)
    return workload.cases(name, elements, directions)
