"""Lookups, scans, quantizers and routers on the CPU, against the fastest installed peer."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from benchmarks import allocators, common, model_workloads
from opgen import ops
from opgen.tools.bench import report
from opgen.tools.bench.cases import DIRECTIONS, Case, Entry
from opgen.tools.bench.devices import Host
from opgen.tools.bench.forms import Absent
from opgen.tools.bench.peers import Peer
from opgen.tools.bench.runner import OURS, Result
from opgen.tools.bench.timing import Thunk


def _written_in_place(case: Case, backend: str) -> Case:
    """A server never copies its cache, so each contender writes into one of its own."""
    cache, slots, values = model_workloads.cache_write(case.elements, case.dtype)

    def ours(seed: int | None) -> Thunk:
        own = cache.copy()
        return partial(ops.kv_cache_write, own, slots, values, out=own, backend=backend)

    def theirs(peer: Peer) -> Entry:
        if not peer.general:
            raise Absent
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


def _arguments_text(result: Result) -> str:
    given = model_workloads.arguments(result.name, result.elements, result.dtype).items()
    return ", ".join(
        f"{name} {'×'.join(map(str, v.shape))}" if isinstance(v, np.ndarray) else f"{name}={v}"
        for name, v in given
    )


def _by_op(groups: Mapping[str, Sequence[Result]]) -> str:
    """A row for each op and size, with the run on tcmalloc beside the plain one."""
    found: dict[tuple[int, str, str], dict[tuple[str, bool], Result]] = {}
    for title, results in groups.items():
        for each in results:
            run = each.direction, title.endswith(allocators.SUFFIX)
            found.setdefault((each.elements, each.dtype, each.name), {})[run] = each
    rows = []
    for (_, dtype, name), runs in found.items():
        row = [model_workloads.op_of(name) + f" {dtype}" * (dtype != "float32")]
        row.append(_arguments_text(next(iter(runs.values()))))
        for direction in DIRECTIONS:
            plain, again = runs.get((direction, False)), runs.get((direction, True))
            row.append(report.timing_text(plain.timings[OURS] if plain else None))
            row += [report.score_text(plain), report.score_text(again)]
        rows.append(row)
    ratios = ["Fastest peer / opgen", "On tcmalloc"]
    return report.table(["Op", "Arrays", "Forward", *ratios, "Backward", *ratios], rows)


def measure(options: argparse.Namespace) -> common.Table:
    title = "Lookups, scans, quantizers and routers"
    return allocators.measure(options, "model_ops", title, _cases, _by_op)[0]


def parser() -> argparse.ArgumentParser:
    return allocators.parser(__doc__, "16M", "float32")


if __name__ == "__main__":
    arguments = parser().parse_args()
    common.publish(arguments, measure(arguments))
