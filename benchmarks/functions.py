"""The language's elementary functions, each as an op of its own, beside NumPy and PyTorch."""

from __future__ import annotations

import argparse
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from benchmarks import common
from opgen.ir.primitives import PRIMITIVES
from opgen.language import folder
from opgen.runtime import loaded
from opgen.tools.bench import report
from opgen.tools.bench.cases import Case, Entry
from opgen.tools.bench.dialects import scipy_special
from opgen.tools.bench.forms import Absent
from opgen.tools.bench.peers import Peer

_ANY, _POSITIVE, _UNIT = (-5.0, 5.0), (0.01, 10.0), (-0.99, 0.99)

# The range of each argument.
FUNCTIONS = {
    **dict.fromkeys(("exp", "exp2", "expm1"), (_ANY,)),
    **dict.fromkeys(("log", "log2", "log1p"), (_POSITIVE,)),
    "pow": (_POSITIVE, _ANY),
    **dict.fromkeys(("sin", "cos", "tan", "atan", "sinh", "cosh", "tanh", "asinh"), (_ANY,)),
    **dict.fromkeys(("asin", "acos", "atanh"), (_UNIT,)),
    "acosh": ((1.0, 10.0),),
    **dict.fromkeys(("erf", "erfc"), (_ANY,)),
    **dict.fromkeys(("atan2", "hypot", "logaddexp"), (_ANY, _ANY)),
    **dict.fromkeys(("remainder", "floor_divide"), (_ANY, _POSITIVE)),
}


def _theirs(name: str, arrays: list[Any], peer: Peer) -> Entry:
    if not peer.general:
        raise Absent
    module = import_module("jax.numpy" if peer.library == "jax" else peer.library)
    if not hasattr(module, name):
        module = import_module("jax.lax") if peer.library == "jax" else scipy_special()
    return Entry(peer.bind(getattr(module, name), list(map(peer.put, arrays))))


def _case(name: str, elements: int, dtype: str) -> Case:
    rng = np.random.default_rng(0)
    arrays = [rng.uniform(*ends, elements).astype(dtype) for ends in FUNCTIONS[name]]
    inputs, operator = ", ".join("ab"[: len(arrays)]), PRIMITIVES[name].operator
    formula = f"a {operator} b" if operator else f"{name}({inputs})"
    text = f"{{inputs: [{inputs}], outputs: [y], forward: 'y = {formula}'}}"
    call = partial(loaded.from_operation(folder.load_text(text)), *arrays, backend="cpu")
    theirs = partial(_theirs, name, arrays)
    return Case(name, "forward", dtype, elements, False, lambda seed: call, theirs)


def measure(options: argparse.Namespace) -> common.Table:
    if unknown := set(options.ops or ()) - set(FUNCTIONS):
        raise SystemExit(f"unknown: {', '.join(sorted(unknown))}; there is {', '.join(FUNCTIONS)}")
    runner = common.runner(options, common.host(options), ["numpy", "torch"])
    names = options.ops or FUNCTIONS
    cases = (_case(name, size, options.dtype) for size in options.sizes for name in names)
    results = common.run_cases(runner, cases)
    markdown = f"## Elementary functions\n\n{report.cases_table(results)}"
    return common.Table(markdown, runner.setting() | {"results": [r.plain() for r in results]})


def parser() -> argparse.ArgumentParser:
    found = common.add_subsets(common.parser(__doc__, "256K"))
    found.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    return found


if __name__ == "__main__":
    arguments = parser().parse_args()
    common.publish(arguments, measure(arguments))
