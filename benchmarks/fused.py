"""The fused chain dropout(gelu(x + b), 0.1) + r, against PyTorch eager and torch.compile."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import opgen
from benchmarks import common, workloads
from opgen import ops
from opgen.tools.bench import report
from opgen.tools.bench.cases import SEED, Case, Entry, backward_entry, random_array
from opgen.tools.bench.devices import Host
from opgen.tools.bench.forms import Form
from opgen.tools.bench.peers import Peer
from opgen.tools.bench.timing import Thunk

RATE = workloads.RATE


def chain(x: Any, b: Any, r: Any) -> Any:
    return ops.dropout(ops.gelu(x + b), RATE)[0] + r


def _torch_form(peer: Peer) -> Form:
    import torch

    if peer.library != "torch":
        raise NotImplementedError("the chain is written for PyTorch only")
    aten: Any = torch.ops.aten
    undo_gelu, undo_dropout = aten.gelu_backward.default, aten.native_dropout_backward.default

    def forward(x: Any, b: Any, r: Any) -> Any:
        return torch.dropout(torch.nn.functional.gelu(x + b), RATE, True).add_(r)

    def backward(dy: Any, mask: Any, total: Any) -> Any:
        dx = undo_gelu(undo_dropout(dy, mask, 1 / (1 - RATE)), total)
        return dx, dx.sum(0), dy  # autograd passes dy on without a copy

    def keeping(x: Any, b: Any, r: Any) -> Any:
        total = x + b
        y, mask = torch.native_dropout(torch.nn.functional.gelu(total), RATE, True)
        return y.add_(r), mask, total

    return Form(forward, backward, tuple, keeping)


def cases(elements: int, dtype: str, device: Host, directions: Sequence[str]) -> Iterator[Case]:
    shape = workloads.matrix(elements)
    shapes = (shape, shape[1:], shape, shape)
    arrays = [random_array(each, dtype, stream) for stream, each in enumerate(shapes)]
    *inputs, cotangent = map(device.put, arrays)
    fused = opgen.fuse(chain)

    def ours(direction: str, seed: int | None) -> Thunk:
        opgen.manual_seed(seed or SEED)
        if direction == "forward":
            return partial(fused, *inputs)
        return partial(opgen.vjp(fused, *inputs)[1], cotangent)

    def theirs(direction: str, peer: Peer) -> Entry:
        x, b, r, dy = map(peer.put, arrays)
        form = _torch_form(peer)
        if direction == "forward":
            return Entry(peer.bind(form.forward, [x, b, r]))
        return backward_entry(peer, form, [x, b, r], dy)

    def case(direction: str) -> Case:
        calls = partial(ours, direction), partial(theirs, direction)
        return Case("fused chain", direction, dtype, elements, True, *calls)

    forward = case("forward")
    backward = case("backward")._replace(
        held_bytes=sum(each.nbytes for each in arrays[:2]),  # The pullback reads x and b.
        forward=forward,
        keeping=partial(opgen.vjp, fused, *inputs),
    )
    return (forward if direction == "forward" else backward for direction in directions)


def measure(options: argparse.Namespace) -> common.Table:
    runner = common.runner(options, common.host(options), ["torch", "compile"])
    results = [
        result
        for size in options.sizes
        for result in common.run_cases(
            runner, cases(size, "float32", runner.device, options.directions)
        )
    ]
    markdown = f"## The fused chain\n\n{report.cases_table(results, ['torch', 'compile'])}"
    return common.Table(markdown, runner.setting() | {"results": [r.plain() for r in results]})


def parser() -> argparse.ArgumentParser:
    return common.add_subsets(common.parser(__doc__, "256K,16M"))


if __name__ == "__main__":
    arguments = parser().parse_args()
    common.publish(arguments, measure(arguments))
