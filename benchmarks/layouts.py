"""What other layouts cost per element, as a multiple of the contiguous time."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks import common, workloads
from opgen import ops
from opgen.tools.bench import agreement, report
from opgen.tools.bench.cases import SEED, random_array
from opgen.tools.bench.runner import WrongResult
from opgen.tools.bench.timing import race

# Each op's number of arrays, and its attributes where it draws.
OPS: dict[str, tuple[int, dict[str, Any]]] = {
    "sigmoid": (1, {}),
    "gelu": (1, {}),
    "swiglu": (2, {}),
    "dropout": (1, {"p": workloads.RATE}),
    "bias_dropout_add": (3, {"p": workloads.RATE}),
}


def layouts(elements: int) -> dict[str, Callable[[int], Any]]:
    """For each layout, what makes an op's first, second or third array."""
    rows, length = workloads.matrix(elements)
    batch, channels, depth, height, width = workloads.volume(elements)

    def array(at: int, *shape: int) -> Any:
        return random_array(shape, "float32", at)

    def image(at: int) -> Any:
        return array(at, batch, depth * height, width, channels).transpose(0, 3, 1, 2)

    return {
        "contiguous": lambda at: array(at, rows, length),
        "channels-last": image,
        "transposed": lambda at: array(at, length, rows).T,
        "row-sliced": lambda at: array(at, rows, length + 40)[:, 8 : 8 + length],
        "broadcast row": lambda at: array(at, length) if at == 1 else array(at, rows, length),
        "broadcast column": lambda at: array(at, rows, 1 if at == 1 else length),
        "odd-sized": lambda at: array(at, rows | 1, length - 1),
        "one transposed": lambda at: array(at, length, rows).T if at else array(at, rows, length),
    }


def _relative_times(name: str, elements: int, rounds: int) -> dict[str, float]:
    count, attributes = OPS[name]
    op, seed = getattr(ops, name), {"seed": SEED} if attributes else {}
    calls, sizes = {}, {}
    for layout, make in layouts(elements).items():
        if count == 1 and layout.startswith(("broadcast", "one")):
            continue
        arrays = [make(at) for at in range(count)]
        sizes[layout] = arrays[0].size
        calls[layout] = partial(op, *arrays, **attributes)
        dense = [np.ascontiguousarray(each) for each in np.broadcast_arrays(*arrays)]
        expected = agreement.flatten(op(*dense, **attributes, **seed))
        if not all(map(np.array_equal, agreement.flatten(calls[layout](**seed)), expected)):
            raise WrongResult(f"{name} gives other values on {layout} arrays")
    timings = race(calls, max(rounds, 1))
    each = {layout: timing.median / sizes[layout] for layout, timing in timings.items()}
    ratios = {layout: seconds / each["contiguous"] for layout, seconds in each.items()}
    return ratios | {"seconds": timings["contiguous"].median}


def measure(options: argparse.Namespace) -> common.Table:
    machine = common.host(options).describe()
    names = list(layouts(64))[1:]
    data = [
        {"op": name, "elements": size, **_relative_times(name, size, options.rounds)}
        for size in options.sizes
        for name in options.ops
    ]
    rows = [
        [
            *(each["op"], "yes" if OPS[each["op"]][1] else "no"),
            *(report.size_text(each["elements"]), report.time_text(each["seconds"])),
            *(report.ratio_text(each.get(name)) for name in names),
        ]
        for each in data
    ]
    table = report.table(["Op", "Draws", "Elements", "contiguous", *names], rows)
    return common.Table(f"## Layouts\n\n{__doc__}\n\n{table}", {"machine": machine, "rows": data})


def parser() -> argparse.ArgumentParser:
    found = common.parser(__doc__, "256K,16M")
    found.add_argument("--ops", nargs="+", choices=list(OPS), default=list(OPS))
    return found


if __name__ == "__main__":
    arguments = parser().parse_args()
    common.publish(arguments, measure(arguments))
