"""Measures what a call costs on tiny tensors and Dask arrays, where the kernel costs nothing.

OMP_NUM_THREADS=1 python examples/bridge_costs.py
"""

from __future__ import annotations

import timeit
from collections.abc import Callable
from typing import Any

import dask.array
import numpy as np
import torch
from torch.nn import functional

from opgen import ops

CHUNKS = 50


def microseconds(call: Callable[[], object], number: int, repeat: int) -> float:
    call()
    return min(timeit.repeat(call, number=number, repeat=repeat)) / number * 1e6


def torch_costs(gelu: Any, dropout: Any) -> dict[str, float]:
    x = torch.ones(8)
    mapped = torch.vmap(gelu)
    compiled = torch.compile(lambda x: gelu(x), fullgraph=True)
    calls = {
        "dropout": lambda: dropout(x),
        "gelu under vmap": lambda: mapped(x),
        "a compiled graph of one gelu": lambda: compiled(x),
    }
    return {name: microseconds(call, 10, 300) for name, call in calls.items()}


def dask_costs(relu: Any, dropout: Any) -> dict[str, float]:
    da: Any = dask.array
    x = da.from_array(np.ones(8 * CHUNKS, np.float32), 8)

    def per_chunk(array: Any) -> float:
        return microseconds(lambda: array.compute(scheduler="synchronous"), 1, 15) / CHUNKS

    return {
        "Dask: building a relu call": microseconds(lambda: relu(x), 1, 50),
        "Dask: a chunk of relu": per_chunk(relu(x)),
        "Dask: a chunk of dropout": per_chunk(dropout(x)),
    }


def dask_dropout(x: Any) -> Any:
    da: Any = dask.array
    return da.where(da.random.default_rng(0).random(x.shape, chunks=x.chunks) >= 0.5, 2 * x, 0)


def main() -> None:
    ours = torch_costs(ops.gelu, ops.dropout)
    theirs = torch_costs(functional.gelu, functional.dropout)
    ours |= dask_costs(ops.relu, lambda x: ops.dropout(x)[0])
    theirs |= dask_costs(lambda x: np.maximum(x, 0), dask_dropout)
    print(f"{'microseconds':32}{'opgen':>8}{'library':>10}")
    for name, cost in ours.items():
        print(f"{name:32}{cost:8.1f}{theirs[name]:10.1f}")


if __name__ == "__main__":
    main()
