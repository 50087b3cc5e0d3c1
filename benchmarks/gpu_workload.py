"""A short run of each kind of CUDA kernel, for compute-sanitizer to watch.

It takes host arrays, so each operand is an allocation of its own exact size and an overrun shows.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import Any

from benchmarks import workloads
from opgen.language import library
from opgen.tools.bench import agreement
from opgen.tools.bench.cases import DIRECTIONS, SEED, Workload, random_array
from opgen.tools.bench.devices import Host


def _calls() -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each op, dtype and arguments."""

    def array(*shape: int) -> Any:
        return random_array(shape, "float32", len(shape))

    for name in ("elu", "dropout3d", "bias_dropout_add", "layer_norm", "cross_entropy"):
        yield name, "float32", workloads.arguments(name, 8192, "float32")
    yield "rms_norm", "bfloat16", workloads.arguments("rms_norm", 8192, "bfloat16")
    yield "dropout", "float16", {"x": random_array([4099], "float16")}  # a tail
    yield "swiglu", "float32", {"gate": array(67, 33).T, "up": array(33, 1)}  # strides, a sum
    for shape in ((37, 33), (3, 5001), (2, 70001)):  # a warp, a block and several passes to a row
        yield "softmax", "float32", {"x": array(*shape)}
    yield "softmax", "float32", {"x": array(301, 40), "axis": 0}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["cuda", "cuda-sim"], default="cuda")
    device = Host(1)
    device.backend = parser.parse_args().backend
    for name, dtype, arguments in _calls():
        workload = Workload(library.built_in()[name], arguments, dtype, device)
        for case in workload.cases(name, 0, DIRECTIONS):
            assert case.reference
            ours, expected = agreement.sample(case.ours(SEED)()), agreement.sample(case.reference())
            if problem := agreement.difference(ours, [expected], dtype):
                raise SystemExit(f"{name} {case.direction}: {problem}")
            print(f"{name} {dtype} {case.direction}: agrees with `numpy`", flush=True)


if __name__ == "__main__":
    main()
