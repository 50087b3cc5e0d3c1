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
from opgen.tools.bench.cases import SEED, Case, Entry, random_array
from opgen.tools.bench.devices import Host
from opgen.tools.bench.forms import Form
from opgen.tools.bench.peers import Peer
from opgen.tools.bench.timing import Thunk

RATE = workloads.RATE


def chain(x: Any, b: Any, r: Any) -> Any:
    return ops.dropout(ops.gelu(x + b), RATE)[0] + r


def _torch_form(peer: Peer, x: Any, b: Any) -> Form:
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

    return Form(forward, backward, lambda: (torch.native_dropout(x, RATE, True)[1], x + b))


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
        form = _torch_form(peer, x, b)
        if direction == "forward":
            return Entry(peer.bind(form.forward, [x, b, r]))
        return Entry(peer.bind(form.backward, [dy, *form.saved()]))

    for direction in directions:
        calls = partial(ours, direction), partial(theirs, direction)
        # The pullback holds x and b, and reads them.
        held = sum(each.nbytes for each in arrays[:2]) * (direction == "backward")
        yield Case("fused chain", direction, dtype, elements, True, *calls, held_bytes=held)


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
