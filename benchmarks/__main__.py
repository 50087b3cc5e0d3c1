"""Prints every CPU table, each from a process of its own, and keeps the figures and the chart."""

from __future__ import annotations

import argparse
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.common import ROOT
from opgen.tools.bench import report
from opgen.tools.bench.devices import installed

TABLES = (
    *("cpu_set", "layouts", "float64", "fused", "memory", "startup", "overhead"),
    *("tensors", "autograd", "optimizer", "model_ops", "growth", "jax_calls", "exported"),
    *("functions", "accuracy"),
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "bench", metavar="FOLDER")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    output = options.output.resolve()
    output.mkdir(parents=True, exist_ok=True)
    failed, seconds = [], {}
    for name in options.tables:
        command = [sys.executable, "-m", f"benchmarks.{name}", f"--threads={options.threads}"]
        command.append(f"--json={output / name}.json")
        if name == "cpu_set" and installed("matplotlib"):
            command.append(f"--plot={output / name}.svg")
        start = time.monotonic()
        done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=False)
        seconds[name] = time.monotonic() - start
        print(f"{name} took {seconds[name]:.0f} s", file=sys.stderr, flush=True)
        sys.stdout.buffer.write(done.stdout)
        sys.stdout.flush()
        (output / f"{name}.md").write_bytes(done.stdout)
        failed += [name] * bool(done.returncode)
    seconds["all"] = sum(seconds.values())
    rows = [[name, f"{each:.0f}"] for name, each in seconds.items()]
    print(report.table(["Table", "Seconds"], rows), end="\n\n")
    print(f"The tables, their JSON and the chart are in {output}.")
    sys.exit(f"failed: {', '.join(failed)}" if failed else None)


if __name__ == "__main__":
    main()
