"""Start-up, in fresh processes: the time from having imported NumPy to having a result."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile

from benchmarks import common
from opgen.tools.bench import report
from opgen.tools.bench.timing import summarise

_SCRIPT = """
import time
import numpy as np
x = np.linspace(-3, 3, 4096, dtype=np.float32).reshape(4, -1)
start = time.perf_counter()
{}
print(time.perf_counter() - start)
"""
_OPDEF = "{name: snake, inputs: [x], outputs: [y], forward: 'y = x + sin(x) ** 2'}"
_NEW = f"import opgen; opgen.loads({_OPDEF!r})(x, backend='cpu')"
_BUILT_IN = "from opgen import ops; ops.{}(x, backend='cpu')"
_SERIES = """
import opgen
terms = "".join(f"  y += sin(x * {{1 + n / 64}})\\n" for n in range(1, {} + 1))
op = opgen.loads("inputs: [x]\\noutputs: [y]\\nforward: |\\n  y = x\\n" + terms)
{}
"""
_SINKHORN = """
import opgen
def sinkhorn(a):
    for axis in (1, 0) * {}:
        top = a.max(axis, keepdims=True)
        a = a - (top + np.log(np.exp(a - top).sum(axis, keepdims=True)))
    return np.exp(a) * a
opgen.{}(sinkhorn, backend='cpu')(x.reshape(64, 64))
"""
_FORWARD, _BACKWARD = "op(x, backend='cpu')", "op.grad(x, x, backend='cpu')"

# Each round runs these in turn on one cache, which starts empty.
_STEPS = (
    ("A new op's first result, empty cache", _NEW),
    ("`from opgen import ops` and elu, only the runtime cached", _BUILT_IN.format("elu")),
    ("`from opgen import ops` and layer_norm, likewise", _BUILT_IN.format("layer_norm")),
    ("`from opgen import ops` and elu, warm cache", _BUILT_IN.format("elu")),
    ("`from opgen import ops` and layer_norm, warm cache", _BUILT_IN.format("layer_norm")),
    ("`opgen.loads` and a call, warm cache", _NEW),
    ("`y += sin(x * c)` with 20 terms, only the runtime cached", _SERIES.format(20, _FORWARD)),
    ("With 200 terms", _SERIES.format(200, _FORWARD)),
    ("The gradient of those 200", _SERIES.format(200, _BACKWARD)),
    ("With 2,000 terms", _SERIES.format(2000, _FORWARD)),
    ("Ten fused rounds of Sinkhorn's algorithm", _SINKHORN.format(10, "fuse")),
    ("The gradient of those rounds", _SINKHORN.format(10, "grad")),
)


def _seconds(statement: str, cache: str, threads: int) -> float:
    environment = os.environ | {"OPGEN_CACHE_DIR": cache, "OPGEN_NUM_THREADS": str(threads)}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    command = [sys.executable, "-c", _SCRIPT.format(statement)]
    return float(subprocess.check_output(command, env=environment, cwd=common.ROOT))


def measure(options: argparse.Namespace) -> common.Table:
    machine = common.host(options).describe()
    samples: dict[str, list[float]] = {title: [] for title, _ in _STEPS}
    for _ in range(max(options.rounds, 1)):
        with tempfile.TemporaryDirectory() as cache:
            for title, statement in _STEPS:
                samples[title].append(_seconds(statement, cache, options.threads))
    timings = {title: summarise(times) for title, times in samples.items()}
    rows = [[title, report.timing_text(timing)] for title, timing in timings.items()]
    table = report.table(["In a fresh process", "Time after importing NumPy"], rows)
    data = {title: timing._asdict() for title, timing in timings.items()}
    return common.Table(f"## Start-up\n\n{table}", {"machine": machine, "timings": data})


def parser() -> argparse.ArgumentParser:
    found = common.parser(__doc__)
    found.set_defaults(rounds=3)
    return found


if __name__ == "__main__":
    arguments = parser().parse_args()
    common.publish(arguments, measure(arguments))
