"""A step of the AdamW in examples/optimizer.py, against `torch.optim.AdamW`."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial

import torch

from benchmarks import common
from examples.optimizer import AdamW
from opgen.tools.bench import report
from opgen.tools.bench.devices import Host
from opgen.tools.bench.timing import race

_LAYER = [(576, 576), (192, 576)] * 2 + [(1536, 576), (1536, 576), (576, 1536), (576,), (576,)]
SHAPES = {
    "420 small tensors": [(64,), (256,), (768,), (16, 64), (3072,), (64, 64)] * 70,
    "SmolLM2-135M's 272 tensors": [(49152, 576), *_LAYER * 30, (576,)],
}
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "opgen": AdamW,
    "`fused=True`": partial(torch.optim.AdamW, fused=True),
    "`foreach=True`": partial(torch.optim.AdamW, foreach=True),
}


def table(device: Host, rounds: int, small: bool = False) -> common.Table:
    """The optimizers share their parameters and gradients, and each has its own state."""
    rows, data = [], {}
    for title, shapes in list(SHAPES.items())[: 1 if small else None]:
        params = [torch.randn(shape, device=device.torch_device) for shape in shapes]
        for param in params:
            param.requires_grad_().grad = torch.randn_like(param)
        steps = {name: make(params).step for name, make in OPTIMIZERS.items()}
        for step in steps.values():
            step()
        timings = race(steps, max(rounds, 1), device.clock)
        ratio = timings["opgen"].median / timings["`fused=True`"].median
        rows.append([title, *map(report.timing_text, timings.values()), report.ratio_text(ratio)])
        data[title] = {name: timing._asdict() for name, timing in timings.items()}
    markdown = report.table(["A step in float32", *OPTIMIZERS, "Over `fused=True`"], rows)
    return common.Table(f"## AdamW\n\n{markdown}", {"machine": device.describe(), "timings": data})


def measure(options: argparse.Namespace) -> common.Table:
    return table(common.host(options, options.device), options.rounds, options.small)


def parser() -> argparse.ArgumentParser:
    found = common.parser(__doc__)
    found.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    found.add_argument("--small", action="store_true", help="leave out the model, which takes 5 GB")
    return found


if __name__ == "__main__":
    arguments = parser().parse_args()
    common.publish(arguments, measure(arguments))
