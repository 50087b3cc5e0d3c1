"""A short run of each kind of CUDA kernel, for compute-sanitizer to watch.

It takes host arrays, so each operand is an allocation of its own exact size and an overrun shows.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from benchmarks import gpu_items, model_workloads, workloads
from opgen.language import library
from opgen.tools.bench import agreement
from opgen.tools.bench.cases import DIRECTIONS, SEED, Workload, random_array
from opgen.tools.bench.devices import Host


def _calls() -> Iterator[tuple[str, str, str, dict[str, Any]]]:
    """Each op, dtype, kind of operands and arguments."""

    def array(*shape: int) -> Any:
        return random_array(shape, "float32", len(shape))

    for name in ("elu", "dropout3d", "bias_dropout_add", "layer_norm", "cross_entropy"):
        yield name, "float32", "8K", workloads.arguments(name, 8192, "float32")
    yield "dropout", "float16", "with a tail", {"x": random_array([4099], "float16")}
    yield "swiglu", "float32", "strided", {"gate": array(67, 33).T, "up": array(33, 1)}
    yield "softmax", "float32", "down columns", {"x": array(301, 40), "axis": 0}
    for name, dtype, (rows, length) in (
        ("softmax", "float32", (37, 33)),  # several rows to a warp
        ("softmax", "float32", (3, 5001)),  # skewed rows
        ("softmax", "float32", (2, 70001)),  # chunks
        ("softmax", "bfloat16", (2, 32768)),  # in shared memory, for the gradient
        ("layer_norm", "float32", (2, 70001)),
        ("layer_norm", "bfloat16", (1001, 520)),  # teams that add up their partial gradients
        ("rms_norm", "bfloat16", (8, 1024)),
        ("rms_norm", "bfloat16", (32, 8192)),
        ("layer_norm", "bfloat16", (4, 32768)),
        ("cross_entropy", "bfloat16", (4, 50257)),
        ("softmax", "bfloat16", (1, 131072)),
    ):
        arguments = workloads.arguments(name, rows * length, dtype, length)
        yield name, dtype, f"{rows}x{length}", arguments
    for name in (
        *("embedding", "cumsum:columns", "gated_recurrence", "causal_conv1d"),
        *("dequantize_nf4", "topk_softmax", "kv_cache_write"),
    ):
        arguments = model_workloads.arguments(name, 1 << 17, "float32")
        yield model_workloads.op_of(name), "float32", name.partition(":")[2] or "128K", arguments
    yield "logcumsumexp", "float32", "skewed, in a loop", {"x": array(2, 9001)}
    yield "topk_softmax", "float32", "of a long row", {"logits": array(2, 9001), "k": 32}


def _check(device: Host, name: str, dtype: str, arguments: dict[str, Any]) -> None:
    workload = Workload(library.built_in()[name], arguments, dtype, device)
    for case in workload.cases(name, 0, DIRECTIONS):
        assert case.reference
        ours, expected = agreement.sample(case.ours(SEED)()), agreement.sample(case.reference())
        if problem := agreement.difference(ours, [expected], dtype):
            raise AssertionError(f"{name} {case.direction}: {problem}")
        print(f"{name} {dtype} {case.direction}: agrees with `numpy`", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["cuda", "cuda-sim"], default="cuda")
    device = Host(1)
    device.backend = parser.parse_args().backend
    items = {
        f"{name} {dtype} {operands}": partial(_check, device, name, dtype, arguments)
        for name, dtype, operands, arguments in _calls()
    }
    sys.exit(bool(gpu_items.run(items)))


if __name__ == "__main__":
    main()
