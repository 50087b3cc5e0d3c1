"""Lookups, scans, quantizers and routers on the CPU, against PyTorch, torch.compile and jax.jit."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from functools import partial
from typing import Any

from benchmarks import common, model_workloads
from opgen import ops
from opgen.tools.bench import report
from opgen.tools.bench.cases import Case, Entry
from opgen.tools.bench.devices import Host
from opgen.tools.bench.peers import Peer
from opgen.tools.bench.timing import Thunk


def _written_in_place(case: Case, backend: str) -> Case:
    """A server never copies its cache, so each contender writes into one of its own."""
    cache, slots, values = model_workloads.cache_write(case.elements, case.dtype)

    def ours(seed: int | None) -> Thunk:
        own = cache.copy()
        return partial(ops.kv_cache_write, own, slots, values, out=own, backend=backend)

    def theirs(peer: Peer) -> Entry:
        arrays = [peer.put(each) for each in (cache.copy(), slots, values)]
        if peer.library == "jax":
            form = peer.forms()["kv_cache_write"](*arrays)
            assert form
            return Entry(_donating(form.forward, *arrays))
        return Entry(peer.bind(_assign if peer.name == "numpy" else _index_copy, arrays))

    # The runner counts the cache three times: as an input, as `out` and as the result.
    return case._replace(ours=ours, theirs=theirs, held_bytes=values.nbytes - 3 * cache.nbytes)


def _assign(cache: Any, slots: Any, values: Any) -> Any:
    cache[slots] = values
    return cache


def _index_copy(cache: Any, slots: Any, values: Any) -> Any:
    return cache.index_copy_(0, slots, values)


def _donating(function: Any, cache: Any, *others: Any) -> Thunk:
    import jax

    jitted, held = jax.jit(function, donate_argnums=0), [cache]

    def call() -> Any:
        held[0] = jitted(held[0], *others).block_until_ready()
        return held[0]

    return call


def _cases(options: argparse.Namespace, elements: int, device: Host) -> Iterator[Case]:
    for dtype in options.dtypes.split(","):
        for name in model_workloads.chosen(options.ops):
            workload = model_workloads.workload(name, elements, dtype, device)
            for case in workload.cases(name, elements, options.directions):
                in_place = (name, case.direction) == ("kv_cache_write", "forward")
                yield _written_in_place(case, device.backend) if in_place else case


def measure(options: argparse.Namespace) -> common.Table:
    runner = common.runner(options, common.host(options), ["torch", "compile", "jax"])
    groups = {
        report.size_text(size): common.run_cases(runner, _cases(options, size, runner.device))
        for size in options.sizes
    }
    setting = runner.setting()
    parts = ["## Lookups, scans, quantizers and routers", report.setting_text(setting)]
    parts += [report.summary_table(groups), *map(report.cases_table, groups.values())]
    return common.Table("\n\n".join(parts), setting | {"results": common.plain(groups)})


def parser() -> argparse.ArgumentParser:
    found = common.add_subsets(common.parser(__doc__, "16M"))
    found.add_argument("--dtypes", default="float32")
    return found


if __name__ == "__main__":
    arguments = parser().parse_args()
    common.publish(arguments, measure(arguments))
