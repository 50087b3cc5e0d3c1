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

# Each round runs these in turn on one cache, which starts empty.
_STEPS = (
    ("A new op's first result, empty cache", _NEW),
    ("`from opgen import ops` and elu, only the runtime cached", _BUILT_IN.format("elu")),
    ("`from opgen import ops` and layer_norm, likewise", _BUILT_IN.format("layer_norm")),
    ("`from opgen import ops` and elu, warm cache", _BUILT_IN.format("elu")),
    ("`from opgen import ops` and layer_norm, warm cache", _BUILT_IN.format("layer_norm")),
    ("`opgen.loads` and a call, warm cache", _NEW),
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
