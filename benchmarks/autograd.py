"""Forward and backward through PyTorch's autograd, as our time over that of PyTorch's own op."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from benchmarks import common
from opgen import ops
from opgen.tools.bench import report
from opgen.tools.bench.devices import Host
from opgen.tools.bench.timing import Thunk, race

Op = Callable[..., Any]

# Ours and PyTorch's, each taking x, a weight, a bias and a target.
PAIRS: dict[str, tuple[Op, Op]] = {
    "softmax": (lambda x, *_: ops.softmax(x), lambda x, *_: torch.softmax(x, -1)),
    "log_softmax": (lambda x, *_: ops.log_softmax(x), lambda x, *_: torch.log_softmax(x, -1)),
    "layer_norm": (
        lambda x, w, b, _: ops.layer_norm(x, w, b),
        lambda x, w, b, _: functional.layer_norm(x, w.shape, w, b),
    ),
    "gelu": (lambda x, *_: ops.gelu(x), lambda x, *_: functional.gelu(x)),
    "cross_entropy": (
        lambda x, w, b, target: ops.cross_entropy(x, target),
        lambda x, w, b, target: functional.cross_entropy(x, target),
    ),
}


def _step(op: Op, arguments: list[Any], leaves: list[Any], cotangent: Any) -> Any:
    return torch.autograd.grad(op(*arguments), leaves, cotangent)


def steps(name: str, rows: int, length: int, dtype: torch.dtype, device: str) -> dict[str, Thunk]:
    """Both contenders, once ours has given the gradients that PyTorch's gives in float64."""
    torch.manual_seed(0)
    floats = [
        torch.randn(shape, device=device).to(dtype) for shape in ((rows, length), length, length)
    ]
    target = torch.randint(length, (rows,), device=device)
    cotangent = torch.randn(() if name == "cross_entropy" else (rows, length), device=device)

    def step(op: Op, real: torch.dtype) -> Thunk:
        given = [each.detach().to(real).requires_grad_() for each in floats]
        leaves = given[: 3 if name == "layer_norm" else 1]
        return partial(_step, op, [*given, target], leaves, cotangent.to(dtype).to(real))

    ours, theirs = PAIRS[name]
    found = {"opgen": step(ours, dtype), "torch": step(theirs, dtype)}
    limits = torch.finfo(dtype)
    for got, exact in zip(found["opgen"](), step(theirs, torch.float64)()):
        tolerance = max(limits.eps, 1e-5) * max(float(exact.abs().max()), limits.tiny)
        torch.testing.assert_close(got.double(), exact, rtol=0, atol=tolerance)
    found["torch"]()
    return found


def table(device: Host, options: argparse.Namespace) -> common.Table:
    dtype, rows, data = getattr(torch, options.dtype), [], []
    for name in options.ops:
        for size in options.sizes:
            for length in options.lengths:
                shape = max(size // length, 1), length
                contenders = steps(name, *shape, dtype, device.torch_device)
                if not options.rounds:
                    continue
                timings = race(contenders, options.rounds, device.clock)
                ratio = timings["opgen"].median / timings["torch"].median
                times = map(report.timing_text, timings.values())
                rows.append([name, "{} x {}".format(*shape), *times, report.ratio_text(ratio)])
                figures = {who: timing._asdict() for who, timing in timings.items()}
                data.append({"op": name, "shape": shape, "timings": figures, "ratio": ratio})
    markdown = report.table(["Op", "Shape", "opgen", "PyTorch", "opgen / PyTorch"], rows)
    return common.Table(
        f"## Forward and backward under autograd, in {options.dtype}\n\n{markdown}",
        {"machine": device.describe(), "dtype": options.dtype, "rows": data},
    )


def measure(options: argparse.Namespace) -> common.Table:
    torch.set_num_threads(options.threads)
    return table(common.host(options, options.backend), options)


def parser() -> argparse.ArgumentParser:
    found = common.parser(__doc__, sizes="256K")
    found.add_argument("--ops", nargs="+", choices=PAIRS, default=list(PAIRS))
    found.add_argument("--lengths", nargs="+", type=int, default=[128, 1024, 4096], help="of a row")
    found.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    found.add_argument("--backend", choices=("cpu", "cuda"), default="cpu")
    return found


if __name__ == "__main__":
    arguments = parser().parse_args()
    common.publish(arguments, measure(arguments))
