"""The ops that look up, scan, regroup and rank, with the shapes that models give them.

A size is about the number of elements in the largest array of activations. The comments give the
shapes at 16M. A sequence grows with the size, so a scan that is not linear in it shows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opgen.ir import dtypes
from opgen.language import library
from opgen.tools.bench.cases import Workload, random_array
from opgen.tools.bench.devices import Host

Arguments = dict[str, Any]
SLOT = (8, 128)  # heads, and their width


class _Arrays:
    def __init__(self, elements: int, dtype: str) -> None:
        self._elements, self._dtype = elements, dtype
        self.rng = np.random.default_rng(0)

    def count(self, each: int) -> int:
        """How many parts of that many elements make up the size."""
        return max(self._elements // each, 1)

    def normal(self, *shape: int, stream: int = 0) -> Any:
        return random_array(shape, self._dtype, stream)

    def uniform(self, *shape: int, low: float) -> Any:
        values = self.rng.random(shape, np.float32) * (1 - low) + low
        return values.astype(dtypes.to_numpy(self._dtype), copy=False)


def _embedding(make: _Arrays) -> Arguments:
    """16,384 tokens of a vocabulary of 32,768. As in text, the k-th word's share is about 1 / k."""
    words = make.count(512)
    ranks = (words ** make.rng.random((8, make.count(8 * 1024)))).astype(int)
    return {"ids": make.rng.permutation(words)[ranks - 1], "weight": make.normal(words, 1024)}


def _rows(make: _Arrays) -> Arguments:
    """512 distributions over 32,768 words."""
    return {"x": make.normal(512, make.count(512))}


def _steps(make: _Arrays) -> Arguments:
    """4 sequences of 4,096 steps, with the channels last."""
    return {"x": make.normal(4, make.count(4096), 1024), "axis": 1}


def _channels(make: _Arrays) -> Arguments:
    """The same, with time last."""
    return {"x": make.normal(4, 1024, make.count(4096))}


def _gated(make: _Arrays, arguments: Arguments) -> Arguments:
    return {"gate": make.uniform(*arguments["x"].shape, low=0.5), **arguments}


def _causal_conv1d(make: _Arrays) -> Arguments:
    weights = {"weight": make.normal(1024, 4, stream=1), "bias": make.normal(1024, stream=2)}
    return _channels(make) | weights | {"activation": "silu"}


def _rope_cached(make: _Arrays) -> Arguments:
    """4,096 tokens with 32 heads, at any of 8,192 positions."""
    tokens = make.count(32 * 128)
    tables = {name: make.uniform(2 * tokens, 64, low=-1) for name in ("cos", "sin")}
    positions = make.rng.integers(2 * tokens, size=tokens)
    return {"x": make.normal(tokens, 32, 128), **tables, "positions": positions}


def _group_norm(make: _Arrays) -> Arguments:
    """12 images in the first block of a diffusion model's U-Net."""
    weights = {"weight": make.normal(320, stream=1), "bias": make.normal(320, stream=2)}
    return {"x": make.normal(make.count(320 * 64 * 64), 320, 64, 64), **weights, "num_groups": 32}


def _tokens(width: int) -> Callable[[_Arrays], Arguments]:
    return lambda make: {"x": make.normal(make.count(width), width)}


def _dequantize_nf4(make: _Arrays) -> Arguments:
    """A weight of 4,096 by 4,096."""
    packed = make.rng.integers(256, size=(make.count(4096), 2048), dtype=np.uint8)
    return {"packed": packed, "absmax": make.uniform(len(packed), 64, low=0.1)}


def _router(experts: int, k: int) -> Callable[[_Arrays], Arguments]:
    """32,768 tokens."""
    return lambda make: {"logits": make.normal(make.count(512), experts), "k": k}


def _kv_cache_write(make: _Arrays, tokens: int | None = None) -> Arguments:
    """2,048 tokens, and a cache of 16,384."""
    slots = make.count(SLOT[0] * SLOT[1])
    chosen = make.rng.permutation(slots)[: tokens or max(slots // 8, 1)]
    values = make.normal(len(chosen), *SLOT, stream=1)
    return {"cache": make.normal(slots, *SLOT), "slots": chosen, "values": values}


# What follows a colon in a case's name tells it from another of the same op.
SET: dict[str, Callable[[_Arrays], Arguments]] = {
    "embedding": _embedding,
    "cumsum": _rows,
    "cumsum:columns": _steps,
    "logcumsumexp": _rows,
    "gated_recurrence": lambda make: _gated(make, _channels(make)),
    "gated_recurrence:columns": lambda make: _gated(make, _steps(make)),
    "causal_conv1d": _causal_conv1d,
    "rope_cached": _rope_cached,
    "group_norm": _group_norm,
    "silu_and_mul": _tokens(2 * 8192),
    "quantize_int8": _tokens(4096),
    "quantize_fp8": _tokens(4096),
    "dequantize_nf4": _dequantize_nf4,
    "topk_softmax": _router(128, 8),
    "topk_softmax:few": _router(8, 2),
    "kv_cache_write": _kv_cache_write,
}


def op_of(name: str) -> str:
    return name.partition(":")[0]


def chosen(names: Sequence[str] | None) -> list[str]:
    """An op's name stands for all its cases."""
    if unknown := set(names or ()) - set(SET):
        raise SystemExit(f"not in the set: {', '.join(sorted(unknown))}; it has {', '.join(SET)}")
    return [name for name in SET if not names or name in names or op_of(name) in names]


def arguments(name: str, elements: int, dtype: str) -> Arguments:
    return SET[name](_Arrays(elements, dtype))


def workload(name: str, elements: int, dtype: str, device: Host) -> Workload:
    operation = library.built_in()[op_of(name)]
    return Workload(operation, arguments(name, elements, dtype), dtype, device)


def cache_write(elements: int, dtype: str, tokens: int | None = None) -> list[Any]:
    """A cache that may be written, the slots and the values."""
    cache, *others = _kv_cache_write(_Arrays(elements, dtype), tokens).values()
    return [cache.copy(), *others]
