"""What the machine code of opgen's CUDA kernels shows, beside Liger's. It needs no GPU."""

from __future__ import annotations

import argparse
import json
import re
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import opgen
from benchmarks import liger, sass
from opgen.ir import dtypes
from opgen.tools.bench import report

ROWS = 8192
COLUMNS = {
    "rms_norm": (4096, 32768),
    "softmax": (4096, 32768),
    "layer_norm": (4096, 32768),
    "cross_entropy": (50257, 131072),
    "elu": (4096,),
    "dropout": (4096,),
}
DIRECTIONS = ("forward", "backward")
HEADING = """\
Static evidence, not a timing: no kernel was run. {dtype}, {rows:,} rows, compiled for {arch}."""
NOTES = """\
Instructions are those issued for each element, on the longest path that moves whole packs and calls
no slow subroutine. Registers and spills (bytes of stack and local memory) are a thread's, in the
launch that has most. Traffic is the multiple of the minimum that `opgen.show` gives."""
LIGER_NOTES = """\
Liger's figures are of liger-kernel {liger} and Triton {triton}, for {processors} processors.
The work differs:

- Its backward kernels are given the forward's statistics, or softmax's result, which opgen's
  `<op>_grad` computes again.
- Its cross_entropy computes the gradient in the forward. The backward row has that kernel, which
  gives the loss too; the forward row has it compiled for the loss alone.
- It leaves the last sums of losses and of weights' gradients to PyTorch. Those are not counted.
- Triton contracts products into sums, and its exp and division are approximate."""
NO_LIGER = """\
Liger's columns need PyTorch, Triton and liger-kernel: run `make setup-all`, or
`pip install torch triton liger-kernel`."""


class Figures(NamedTuple):
    instructions: float  # for each element
    registers: int
    spills: int
    launches: int

    @classmethod
    def of(cls, instructions: float, kernels: Sequence[sass.Kernel]) -> Figures:
        registers = max(each.registers for each in kernels)
        return cls(instructions, registers, max(each.spills for each in kernels), len(kernels))


class Row(NamedTuple):
    op: str
    direction: str
    columns: int
    opgen: Figures
    traffic: float | None
    liger: Figures | None

    def cells(self, with_liger: bool) -> list[str]:
        cells = [f"{self.op} {self.direction}", f"{self.columns:,}"]
        cells += [*_cells(self.opgen), report.ratio_text(self.traffic)]
        return cells + _cells(self.liger) * with_liger

    def plain(self) -> dict[str, Any]:
        values = self._asdict().items()
        return {key: each._asdict() if isinstance(each, Figures) else each for key, each in values}


def _cells(figures: Figures | None) -> list[str]:
    return [f"{figures.instructions:.1f}", *map(str, figures[1:])] if figures else ["-"] * 4


def _cost(op: str, backward: bool, columns: int, dtype: str) -> sass.Cost:
    x = np.empty((ROWS, columns), dtypes.to_numpy(dtype))
    weight, function = x[0], getattr(opgen.ops, op)
    inputs: list[Any] = [x, *[weight] * {"rms_norm": 1, "layer_norm": 2}.get(op, 0)]
    if op == "cross_entropy":
        inputs += [np.empty(ROWS, np.int64), None]
    if not backward:
        return sass.cost(function, *inputs)
    if op == "dropout":
        inputs = [np.empty(x.shape, bool)]
    return sass.cost(function.grad, *inputs, np.empty((), x.dtype) if op == "cross_entropy" else x)


def measure(op: str, direction: str, columns: int, dtype: str, with_liger: bool) -> Row:
    backward, elements = direction == "backward", ROWS * columns
    cost = _cost(op, backward, columns, dtype)
    ours = Figures.of(cost.instructions_per_element(elements), cost.kernels)
    traffic = re.search(r"^// traffic: ([\d.]+) x the minimum", cost.source, re.M)
    theirs = None
    if with_liger and op in liger.OPS:
        launches = liger.launches(op, backward, ROWS, columns, dtype)
        instructions = sum(each.instructions for each in launches)
        theirs = Figures.of(instructions / elements, [each.kernel for each in launches])
    return Row(op, direction, columns, ours, float(traffic[1]) if traffic else None, theirs)


def markdown(rows: Sequence[Row], dtype: str, with_liger: bool) -> str:
    header = ["Kernel", "Row", "Instructions", "Registers", "Spills", "Launches", "Traffic"]
    ending = NO_LIGER
    if with_liger:
        header += [f"Liger's {name}" for name in Figures._fields]
        ending = LIGER_NOTES.format(
            liger=metadata.version("liger-kernel"),
            triton=metadata.version("triton"),
            processors=liger.PROCESSORS,
        )
    table = report.table(header, [row.cells(with_liger) for row in rows])
    return "\n\n".join(
        [HEADING.format(dtype=dtype, rows=ROWS, arch=sass.ARCH), table, NOTES, ending]
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.static_cuda", description=__doc__)
    parser.add_argument("--ops", nargs="+", choices=COLUMNS, default=list(COLUMNS))
    parser.add_argument("--directions", nargs="+", choices=DIRECTIONS, default=DIRECTIONS)
    parser.add_argument("--columns", nargs="+", type=int, help="default: each op's own")
    parser.add_argument("--dtype", choices=("bfloat16", "float16"), default="bfloat16")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures there")
    options = parser.parse_args()
    if min(options.columns or [2]) < 2:
        parser.error("a row needs at least 2 columns")
    with_liger = liger.find()
    try:
        rows = [
            measure(op, direction, columns, options.dtype, with_liger)
            for op in options.ops
            for columns in options.columns or COLUMNS[op]
            for direction in options.directions
        ]
    except (opgen.BackendUnavailable, sass.Unreadable) as problem:
        sys.exit(str(problem))
    print(markdown(rows, options.dtype, with_liger), end="\n\n")
    if options.json:
        data = {"arch": sass.ARCH, "dtype": options.dtype, "rows": ROWS}
        data["results"] = [row.plain() for row in rows]
        options.json.write_text(json.dumps(data, indent=1) + "\n")


if __name__ == "__main__":
    main()
