"""Calls on PyTorch's tensors against its own ops: on 64 elements, and after a matrix product."""

from __future__ import annotations

import argparse
import statistics
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from benchmarks import common
from opgen import ops
from opgen.tools.bench import report
from opgen.tools.bench.devices import Host
from opgen.tools.bench.timing import Thunk

Op = Callable[..., Any]

# Ours and PyTorch's, and how many of x, a weight and a bias they take. Each is called through one
# function of Python. PyTorch's gelu is left out: it is so slow here that it would hide our costs.
PAIRS: dict[str, tuple[Op, Op, int]] = {
    "relu": (lambda x: ops.relu(x), lambda x: torch.relu(x), 1),
    "sigmoid": (lambda x: ops.sigmoid(x), lambda x: torch.sigmoid(x), 1),
    "softmax": (lambda x: ops.softmax(x), lambda x: torch.softmax(x, -1), 1),
    "layer_norm": (
        lambda x, w, b: ops.layer_norm(x, w, b),
        lambda x, w, b: torch.layer_norm(x, (16,), w, b),
        3,
    ),
}
DTYPES = ("float32", "float64", "float16", "bfloat16")


def _both_ways(op: Op, leaves: list[Any], cotangent: Any) -> Any:
    return torch.autograd.grad(op(*leaves), leaves, cotangent)


def small_calls(name: str, dtype: str, device: str) -> Iterator[tuple[str, list[Thunk]]]:
    *pair, count = PAIRS[name]
    shapes = [(4, 16), (16,), (16,)][:count]
    given = [torch.randn(shape, dtype=getattr(torch, dtype), device=device) for shape in shapes]
    leaves = [each.clone().requires_grad_() for each in given]
    yield "Call", [partial(op, *given) for op in pair]
    yield "Forward and backward", [partial(_both_ways, op, leaves, given[0]) for op in pair]


def best_times(calls: list[Thunk], rounds: int) -> list[float]:
    """From runs that take turns, and are short enough for some to be left undisturbed."""
    timers = list(map(timeit.Timer, calls))
    runs = [[each.timeit(20) / 20 for each in timers] for _ in range(1 + 50 * rounds)]
    return list(map(min, zip(*runs)))


def small_table(device: Host, rounds: int) -> common.Table:
    rows: dict[tuple[str, str], list[str]] = {}
    data = []
    for name in PAIRS:
        for dtype in DTYPES:
            for work, (ours, theirs) in small_calls(name, dtype, device.torch_device):
                for _ in range(4):  # the dispatcher learns a call in a few steps
                    torch.testing.assert_close(ours(), theirs(), rtol=0.05, atol=0.1)
                times = best_times([ours, theirs], rounds)
                ratio, first = times[0] / times[1], [work, name, *map(report.time_text, times)]
                rows.setdefault((work, name), first).append(report.ratio_text(ratio))
                data.append({"work": work, "op": name, "dtype": dtype, "ratio": ratio})
    header = ["On 64 elements", "Op", "opgen, float32", "PyTorch, float32", *DTYPES]
    return common.Table(report.table(header, [rows[key] for key in sorted(rows)]), data)


def after_product_table(rounds: int) -> common.Table:
    """A NumPy array of the same memory takes the same kernel, on opgen's own threads."""
    a, b, x = torch.randn(512, 256), torch.randn(256, 512), torch.empty(512, 512)
    calls: dict[str, Thunk] = {
        "`ops.softmax` on the tensor": partial(ops.softmax, x),
        "`ops.softmax` on its NumPy array": partial(ops.softmax, x.numpy()),
        "`torch.softmax`": partial(torch.softmax, x, -1),
    }
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in calls}
    for _ in range(max(rounds, 1)):
        for name, call in calls.items():
            for _ in range(100):
                start = time.perf_counter()
                torch.mm(a, b, out=x)
                middle = time.perf_counter()
                call()
                times[name].append((time.perf_counter() - middle, middle - start))
    data = {name: list(map(statistics.median, zip(*each))) for name, each in times.items()}
    rows = [[name, *map(report.time_text, each)] for name, each in data.items()]
    header = ["In turns with a product, on 256K elements", "The op", "The product"]
    return common.Table(report.table(header, rows), data)


def measure(options: argparse.Namespace) -> common.Table:
    device = common.host(options, options.backend)
    torch.set_num_threads(1)  # with more, PyTorch wakes them even for four rows
    tables = {"small": small_table(device, options.rounds)}
    torch.set_num_threads(options.threads)
    if options.backend == "cpu":
        tables["after_product"] = after_product_table(options.rounds)
    return common.Table(
        "\n\n".join(["## Calls on tensors", *(each.markdown for each in tables.values())]),
        {"machine": device.describe()} | {name: each.data for name, each in tables.items()},
    )


def parser() -> argparse.ArgumentParser:
    found = common.parser(__doc__)
    found.add_argument("--backend", choices=("cpu", "cuda"), default="cpu")
    return found


if __name__ == "__main__":
    arguments = parser().parse_args()
    common.publish(arguments, measure(arguments))
