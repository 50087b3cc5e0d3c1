"""SmolLM2-135M on opgen's ops, as examples/smollm2.py swaps them in, against the stock model."""

from __future__ import annotations

import argparse
from functools import partial
from typing import Any

import torch

from benchmarks import common
from examples import smollm2
from examples.optimizer import AdamW
from opgen.tools.bench import report
from opgen.tools.bench.devices import Host
from opgen.tools.bench.timing import Thunk, race

NEW_TOKENS = 16


def matrix_products(call: Thunk, device: str) -> float:
    """The seconds of a call that go to them and to attention, which opgen leaves to PyTorch."""
    with torch.profiler.profile() as profile:
        call()
    events = [
        each
        for each in profile.key_averages()
        if each.key in ("aten::mm", "aten::addmm", "aten::bmm")
        or each.key.startswith("aten::_scaled_dot_product")
    ]
    return 1e-6 * float(
        sum(e.cpu_time_total if device == "cpu" else e.device_time_total for e in events)
    )


def table(stock: Any, device: Host, rounds: int, shape: tuple[int, int]) -> common.Table:
    """Both models have the same parameters, and a rate of 0 keeps those as they are."""
    model, where = smollm2.swapped(stock), device.torch_device
    torch.manual_seed(0)
    tokens = torch.randint(3, stock.config.vocab_size, shape, device=where)
    loss, gradients = smollm2.differences(model, stock, tokens)
    if stock.dtype == torch.float32 and not (loss < 1e-5 and gradients < 1e-3):
        raise SystemExit(f"the loss differs by {loss:.1e}, and gradients by {gradients:.1e}")

    def step(model: Any, optimizer: Any, **options: Any) -> Thunk:
        made = optimizer(model.parameters(), lr=0.0, **options)
        return partial(smollm2.train_step, model, made, tokens)

    def generate(model: Any) -> Thunk:
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        return partial(model.generate, tokens[:1, :16], do_sample=False, **lengths)

    ours, training = step(model, AdamW), "A training step of {} x {} tokens".format(*shape)
    cases = {
        training: (ours, step(stock, torch.optim.AdamW)),
        "The same, where stock has `fused=True`": (
            ours,
            step(stock, torch.optim.AdamW, fused=True),
        ),
        f"Greedy generation of {NEW_TOKENS} tokens": (generate(model), generate(stock)),
    }
    rows, data = [], {}
    for title, (mine, theirs) in cases.items():
        mine(), theirs()
        timings = race({"opgen": mine, "stock": theirs}, max(rounds, 1), device.clock)
        products = matrix_products(theirs, where)
        ratios = [each / timings["stock"].median for each in (timings["opgen"].median, products)]
        rows.append(
            [title, *map(report.timing_text, timings.values()), *map("{:.2f}".format, ratios)]
        )
        data[title] = {name: each._asdict() for name, each in timings.items()} | {
            "limit": ratios[1]
        }
    markdown = report.table(
        [str(stock.dtype).replace("torch.", "In "), "opgen", "Stock", "Ratio", "Limit"], rows
    )
    note = (
        "The limit is the share of the stock time that matrix products and attention take. "
        f"The loss differs from stock by {loss:.1e}, and gradients by at most {gradients:.1e}."
    )
    return common.Table(
        f"## SmolLM2-135M\n\n{markdown}\n\n{note}", {"machine": device.describe(), "timings": data}
    )


def measure(options: argparse.Namespace) -> common.Table:
    device = common.host(options, options.device)
    torch.set_num_threads(options.threads)
    stock = smollm2.load(device.torch_device, options.random, getattr(torch, options.dtype))
    return table(stock, device, options.rounds, (options.batch, options.length))


def parser() -> argparse.ArgumentParser:
    found = common.parser(__doc__)
    found.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    found.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    found.add_argument("--random", action="store_true", help="random weights, with no download")
    found.add_argument("--batch", type=int, default=2)
    found.add_argument("--length", type=int, default=64)
    return found


if __name__ == "__main__":
    arguments = parser().parse_args()
    common.publish(arguments, measure(arguments))
