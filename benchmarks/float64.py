"""The set in float64, against PyTorch eager."""

from __future__ import annotations

import argparse

from benchmarks import common, workloads
from opgen.tools.bench import report


def measure(options: argparse.Namespace) -> common.Table:
    runner = common.runner(options, common.host(options), ["torch"])
    groups = {
        report.size_text(size): [
            result
            for name in workloads.chosen(options.ops)
            for result in common.run_cases(
                runner, workloads.cases(name, size, "float64", runner.device, options.directions)
            )
        ]
        for size in options.sizes
    }
    results = [each for group in groups.values() for each in group]
    parts = ["## float64", report.summary_table(groups), report.cases_table(results)]
    return common.Table("\n\n".join(parts), runner.setting() | {"results": common.plain(groups)})


def parser() -> argparse.ArgumentParser:
    return common.add_subsets(common.parser(__doc__, "256K"))


if __name__ == "__main__":
    arguments = parser().parse_args()
    common.publish(arguments, measure(arguments))
