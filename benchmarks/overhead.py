"""What a warm call costs when there is next to nothing to compute."""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import Any

import numpy as np

import opgen
from benchmarks import common
from benchmarks.fused import RATE, chain
from opgen import ops
from opgen.tools.bench import report
from opgen.tools.bench.cases import random_array
from opgen.tools.bench.devices import Host, installed, to_tensor
from opgen.tools.bench.timing import Thunk, race

_SHAPE = (4, 16)


def _elu(x: Any, alpha: float) -> Any:
    return ops.elu(x, alpha)


def _unwatchable(f: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, which also reads a clock, and so is traced on every call."""
    return lambda *args: f(*args) if time.monotonic() else None


def calls(device: Host) -> dict[str, Thunk]:
    host = random_array(_SHAPE, "float32")
    x, row = device.put(host), device.put(host[0])
    fused = opgen.fuse(chain)
    state = [device.put(abs(host)) for _ in range(4)]

    def adamw(steps: Iterator[int], rates: Iterator[float]) -> Any:
        return ops.adamw(*state, next(steps), next(rates))

    def elu(alphas: Iterator[float]) -> Any:
        return ops.elu(x, next(alphas))

    found: dict[str, Thunk] = {
        "`ops.sigmoid(x)`": partial(ops.sigmoid, x),
        # Python 3.11 runs the op's own frame for such a caller, and not for a `partial`.
        "`lambda: ops.sigmoid(x)`": lambda: ops.sigmoid(x),
        "`ops.elu(x, 0.5)`": partial(ops.elu, x, 0.5),
        "`ops.elu(x, out=y)`": partial(ops.elu, x, out=device.put(host.copy())),
        "`ops.elu_grad(x, dy)`": partial(ops.elu_grad, x, x),
        "`ops.dropout(x, 0.1)`": partial(ops.dropout, x, RATE),
        "`ops.layer_norm(x, w, b)`": partial(ops.layer_norm, x, row, row),
        "`ops.elu(x, next(a))`, one value": partial(elu, count(0.5, 0.0)),
        "`ops.elu(x, next(a))`, new values": partial(elu, count(0.5, 1e-9)),
        "`ops.adamw`, one `step` and `lr`": partial(adamw, count(1000, 0), count(1e-3, 0.0)),
        "`ops.adamw`, new `step` and `lr`": partial(adamw, count(1000), count(1e-3, 1e-12)),
        "`fuse(f)(x, 0.5)`, f calling elu": partial(opgen.fuse(_elu), x, 0.5),
        "`grad(f)(x, 0.5)`": partial(opgen.grad(_elu), x, 0.5),
        "The fused chain": partial(fused, x, row, x),
        "Its pullback": partial(opgen.vjp(fused, x, row, x)[1], x),
        "The chain, `frozen=True`": partial(opgen.fuse(chain, frozen=True), x, row, x),
        "The chain, traced on every call": partial(opgen.fuse(_unwatchable(chain)), x, row, x),
    }
    if device.backend == "cpu":
        found["`np.exp(x)`"] = partial(np.exp, x)
    if "torch" in device.peers and installed("torch"):
        import torch

        tensor, weight = (to_tensor(each, device.torch_device) for each in (host, host[0]))
        found["`torch.sigmoid(x)`"] = partial(torch.sigmoid, tensor)
        norm = partial(torch.layer_norm, tensor, _SHAPE[1:], weight, weight)
        found["`torch.layer_norm(x, ...)`"] = norm
        module = torch.nn.Sequential(torch.nn.RMSNorm(_SHAPE[1]), torch.nn.SiLU())
        module.to(device.torch_device).requires_grad_(False)
        found["`nn.Sequential(RMSNorm, SiLU)`"] = partial(module, tensor)
        found["The module, fused"] = partial(opgen.fuse(module), tensor)
        found["The module, `frozen=True`"] = partial(opgen.fuse(module, frozen=True), tensor)
        retraced = opgen.fuse(_unwatchable(module))
        found["The module, traced on every call"] = partial(retraced, tensor)
    return found


def table(device: Host, rounds: int) -> common.Table:
    """On a GPU the queue never fills, so the time between the events is that of launching."""
    contenders = calls(device)
    for call in [*contenders.values()] * 12:  # the first traces of a function are watched
        call()
    timings = race(contenders, max(rounds, 1), device.clock)
    base = timings.get("`torch.sigmoid(x)`")
    rows = [
        [name, report.timing_text(each), report.ratio_text(base and each.median / base.median)]
        for name, each in timings.items()
    ]
    markdown = report.table(["Call on 64 elements", "Time", "Over `torch.sigmoid`"], rows)
    data = {name: timing._asdict() for name, timing in timings.items()}
    return common.Table(
        f"## The cost of a call\n\n{markdown}", {"machine": device.describe(), "timings": data}
    )


def measure(options: argparse.Namespace) -> common.Table:
    return table(common.host(options), options.rounds)


def parser() -> argparse.ArgumentParser:
    return common.parser(__doc__)


if __name__ == "__main__":
    arguments = parser().parse_args()
    common.publish(arguments, measure(arguments))
