#!/usr/bin/env python3
"""Prints a digest of each built-in op's plans, kernel text and result bits, one line for each.

A change that should alter none of them is checked by running this before and after it:

    python scripts/snapshot.py > before.txt
    python scripts/snapshot.py | diff before.txt -

Plans and text take seconds. `--run` adds the results, for which hundreds of kernels are compiled.
"""

from __future__ import annotations

import argparse
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opgen import ops
from opgen.ir import dtypes
from opgen.language import library
from opgen.runtime.function import Function
from opgen.runtime.op import op_of
from opgen.tools.samples import Sampler, example

SEED = 7
# Elements, dtype and memory order. Results are taken for the first two.
CASES = (
    (4096, "float32", "C"),
    (64, "float64", "C"),
    (4096, "bfloat16", "F"),
    (1 << 20, "float16", "C"),
)


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def calls(name: str, elements: int, dtype: str, order: Any) -> Iterator[tuple[Function, list[Any]]]:
    """The op's forward and then its gradient, each with its arguments."""
    found = op_of(getattr(ops, name))
    assert found
    op = found[0]
    arguments = Sampler(op.operation).positional(example(op.operation, elements))
    for at, value in enumerate(arguments):
        if isinstance(value, np.ndarray):
            stored = dtypes.to_numpy(dtype) if value.dtype.kind == "f" else value.dtype
            arguments[at] = value.astype(stored, order)
    yield op.forward, arguments
    if gradient := op.forward.gradient_for([True] * len(arguments)):
        results = op.forward.run(arguments, None, "numpy", SEED)
        yield gradient.function, gradient.arguments(op.forward, arguments, results, results)


def planned(function: Function, arguments: Sequence[Any], target: str) -> tuple[str, str]:
    """The digests of the plan and of its kernels' text."""
    signatures, arrays, *_ = function.bind(arguments)
    strides = {node: array.strides for node, array in arrays.items()}
    plan = function.prepare(signatures)[0].plan(
        target, strides, [None] * len(function.graph.outputs)
    )
    buffers = [*plan.inputs.values(), *plan.outputs, *plan.temporaries]
    facts: list[object] = [each and (each.shape, each.dtype, each.strides) for each in buffers]
    for launch in plan.launches:
        params = launch.params
        facts += [params.words, launch.tasks, launch.block, launch.parallel, launch.scratch]
        facts += [(word, buffers.index(buffer)) for word, buffer in params.buffers]
        facts += [(word, node.digest) for word, node in params.values]
    texts = [function.code.source(launch.variant, target) for launch in plan.launches]
    return digest(facts), digest(texts)


def bits(function: Function, arguments: Sequence[Any], backend: str) -> str:
    """Of a first call and of a repeated one, which take different routes."""
    runs = [function.call(arguments, None, backend, SEED) for _ in range(2)]
    return digest([each is not None and (each.strides, each.tobytes()) for r in runs for each in r])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--run", action="append", default=[], metavar="BACKEND")
    backends = parser.parse_args().run
    for name in library.built_in():
        for case in CASES:
            for function, arguments in calls(name, *case):
                label = " ".join(map(str, (function.name, *case)))
                for target in ("cpu", "cuda"):
                    plan, text = planned(function, arguments, target)
                    print(f"{label} {target} plan {plan}\n{label} {target} text {text}")
                for backend in backends if case in CASES[:2] else ():
                    print(
                        f"{label} {backend} bits {bits(function, arguments, backend)}", flush=True
                    )


if __name__ == "__main__":
    main()
