"""The set and the fused chain on a GPU, beside PyTorch and a copy; and the cost of a launch."""

from __future__ import annotations

import argparse
import sys
import traceback
from collections.abc import Iterator
from functools import partial

from benchmarks import common, fused, overhead, workloads
from opgen.errors import BackendUnavailable
from opgen.tools.bench import report
from opgen.tools.bench.cases import Case
from opgen.tools.bench.devices import Host
from opgen.tools.bench.runner import Result

CHAIN = "chain"


def _cases(
    options: argparse.Namespace, device: Host, name: str, size: int, dtype: str
) -> Iterator[Case]:
    make = fused.cases if name == CHAIN else partial(workloads.cases, name)
    return make(size, dtype, device, options.directions)


def measure(options: argparse.Namespace, device: Host) -> common.Table:
    """A case that fails is reported, and the rest still run: time on a GPU is dear."""
    runner = common.runner(options, device)
    names = [*workloads.SET, CHAIN]
    if unknown := set(options.ops or ()) - set(names):
        raise SystemExit(f"unknown: {', '.join(sorted(unknown))}; choose from {', '.join(names)}")
    groups: dict[str, list[Result]] = {}
    chains: list[Result] = []
    failures = []
    for size in options.sizes:
        for dtype in options.dtypes.split(","):
            group = groups.setdefault(f"{report.size_text(size)} {dtype}", [])
            for name in options.ops or names:
                try:
                    found = common.run_cases(runner, _cases(options, device, name, size, dtype))
                except Exception as error:
                    traceback.print_exc()
                    failures.append(f"- {name} in {dtype} FAILED: {error!r:.300}")
                else:
                    (chains if name == CHAIN else group).extend(found)
    setting = runner.setting()
    parts = ["## The set on the GPU", report.setting_text(setting), report.summary_table(groups)]
    if not device.peers:
        parts.append("No PyTorch with CUDA is installed, so there are no peers.")
    groups["The fused chain"] = chains
    for title, results in groups.items():
        if results:
            copy = f"The copy moves {max(each.limit for each in results) / 1e9:.0f} GB/s at best."
            parts += [f"### {title}", report.cases_table(results, ["torch"]), copy]
    data = setting | {"results": common.plain(groups), "failures": failures}
    if not options.ops:
        try:
            launches = overhead.table(device, options.rounds)
        except Exception as error:
            traceback.print_exc()
            failures.append(f"- the small launches FAILED: {error!r:.300}")
        else:
            parts.append(launches.markdown)
            data["launches"] = launches.data
    return common.Table("\n\n".join([*parts, "\n".join(failures)]).strip(), data)


def parser() -> argparse.ArgumentParser:
    found = common.add_subsets(common.parser(__doc__, "64M"))
    found.add_argument("--dtypes", default="float32,bfloat16")
    found.set_defaults(rounds=5)
    return found


def main() -> None:
    options = parser().parse_args()
    try:
        device = common.host(options, "cuda")
    except BackendUnavailable as problem:
        sys.exit(f"There is no GPU to time: {problem}")
    table = measure(options, device)
    common.publish(options, table)
    sys.exit(bool(table.data["failures"]))


if __name__ == "__main__":
    main()
