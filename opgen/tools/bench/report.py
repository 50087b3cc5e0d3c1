"""Results as Markdown and as a chart."""

from __future__ import annotations

import math
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from opgen.tools.bench.peers import TITLES
from opgen.tools.bench.runner import OURS, Result
from opgen.tools.bench.timing import Timing

_UNITS = {"G": 2**30, "M": 2**20, "K": 2**10, "": 1}
_JOINT = (
    "- Of two ratios, the first is for forward plus backward and the second for the backward\n"
    "  alone, where a peer's backward reads something from its forward that opgen's is not given."
)


def parse_size(text: str) -> int:
    """Such as 1000, 256K or 16M, in powers of 1024."""
    found = re.fullmatch(r"([0-9]{1,12})([KMG]?)", text.strip().upper())
    if not found or not int(found[1]):
        raise ValueError(f"{text!r} is not a number of elements, such as 1000, 256K or 16M")
    return int(found[1]) * _UNITS[found[2]]


def size_text(size: int) -> str:
    return next(f"{size // unit}{name}" for name, unit in _UNITS.items() if size % unit == 0)


def time_text(seconds: float) -> str:
    units = (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6))
    name, unit = next((each for each in units if seconds >= 0.9995 * each[1]), units[-1])
    return f"{seconds / unit:.3g} {name}"


def timing_text(timing: Timing | None) -> str:
    return "-" if timing is None else f"{time_text(timing.median)} ±{timing.spread / 2:.0%}"


def ratio_text(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}"


def score_text(result: Result | None, peer: str | None = None) -> str:
    """The ratio that counts, bold for a loss. After a joint one stands the backward's alone."""
    score = result and result.score(peer)
    if not result or not score:
        return "-"
    text = f"**{score:.2f}**" if score < 1 else f"{score:.2f}"
    return f"{text} ({ratio_text(result.ratio(peer))})" if result.forwards else text


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Markdown that lines up in a terminal too."""
    lines = [list(header), *map(list, rows)]
    widths = [max(3, *(len(line[at]) for line in lines)) for at in range(len(header))]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def label(result: Result) -> str:
    dtype = "" if result.dtype == "float32" else f" {result.dtype}"
    return f"{result.name}{dtype} {result.direction}"


def setting_text(setting: Mapping[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in setting["versions"].items())
    return f"{setting['machine']}; {versions}."


def _peers(results: Sequence[Result]) -> list[str]:
    return [name for name in TITLES if any(name in each.timings for each in results)]


def cases_table(results: Sequence[Result], against: Sequence[str] = ()) -> str:
    """With a further column of ratios for each peer in `against`."""
    peers = _peers(results)
    against = [name for name in against if name in peers]
    header = ["Case", "Elements", OURS, *(TITLES[name] for name in peers), "Fastest peer / opgen"]
    header += [*(f"{TITLES[name]} / opgen" for name in against), "GB/s", "Of a copy"]
    rows = [
        [
            *(label(each), size_text(each.elements), timing_text(each.timings[OURS])),
            *(
                timing_text(each.timings.get(name)) + "*" * (name in each.formulas)
                for name in peers
            ),
            *(score_text(each, name) for name in (None, *against)),
            *(f"{each.bandwidth / 1e9:.1f}", f"{each.bandwidth / each.limit:.0%}"),
        ]
        for each in results
    ]
    marked = ["- `*`: the op's formula, in the peer's own operations."]
    lines = [*marked * any(each.formulas for each in results), notes(results)]
    return "\n\n".join(filter(None, [table(header, rows), "\n".join(filter(None, lines))]))


def notes(results: Sequence[Result]) -> str:
    """What a table of these needs said beneath it."""
    lines = [_JOINT] * any(each.forwards for each in results)
    lines += [
        f"- {TITLES[name]} is left out of {label(each)} at {size_text(each.elements)}: {reason}"
        for each in results
        for name, reason in each.left_out.items()
    ]
    return "\n".join(lines)


def first_calls_table(results: Sequence[Result]) -> str:
    names = [OURS, *_peers(results)]
    rows = [
        [label(each), size_text(each.elements)]
        + [time_text(each.timings[name].first) if name in each.timings else "-" for name in names]
        for each in results
    ]
    return table(["First call", "Elements", *(TITLES.get(name, name) for name in names)], rows)


def _scored(result: Result) -> str:
    return label(result._replace(direction="forward + backward") if result.forwards else result)


def summary_table(groups: Mapping[str, Sequence[Result]]) -> str:
    """For each group, the geometric mean and the worst of the ratios that count, case by case."""
    rows = []
    for title, results in groups.items():
        row = [title, str(len(results))]
        for peer in (None, "torch"):
            ratios = [(ratio, _scored(each)) for each in results if (ratio := each.score(peer))]
            if ratios:
                mean = statistics.geometric_mean(ratio for ratio, _ in ratios)
                row += [f"{mean:.2f}", "{:.2f} ({})".format(*min(ratios))]
            else:
                row += ["-", "-"]
        rows.append(row)
    header = ["Elements", "Cases", "Fastest peer / opgen: geometric mean", "Worst case"]
    return table([*header, "PyTorch eager / opgen: geometric mean", "Worst case"], rows)


def plot(groups: Mapping[str, Sequence[Result]], title: str, path: Path) -> None:
    """A panel of bars for each group: the ratio to the fastest peer, or else GB/s."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullLocator

    results = [each for group in groups.values() for each in group]
    labels = list(dict.fromkeys(map(_scored, results)))
    relative = any(each.ratio() for each in results)
    size = (2.5 + 2 * max(len(groups), 2), 1.3 + 0.2 * len(labels))
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(1, len(groups), sharey=True, squeeze=False)[0]
    for panel, (name, group) in zip(panels, groups.items()):
        found = {_scored(r): r.score() if relative else r.bandwidth / 1e9 for r in group}
        values = {labels.index(key): value for key, value in found.items() if value}
        start = 1 if relative else 0
        colours = ["#2a78b5" if value >= start else "#d1603d" for value in values.values()]
        widths = [value - start for value in values.values()]
        panel.barh(list(values), widths, left=start, color=colours)
        if relative:
            low = math.floor(math.log2(min([0.5, *values.values()])))
            high = math.ceil(math.log2(max([2, *values.values()])))
            ticks = [2.0**power for power in range(low, high + 1)]
            panel.set_xscale("log")
            panel.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
            panel.xaxis.set_minor_locator(NullLocator())
            panel.axvline(1, color="black", linewidth=0.8)
        panel.set_title(name, fontsize=9)
        panel.tick_params(labelsize=7)
    panels[0].set_yticks(range(len(labels)), labels)
    panels[0].set_ylim(len(labels) - 0.5, -0.5)
    figure.supxlabel("Fastest peer's time / opgen's" if relative else "GB/s", fontsize=9)
    figure.suptitle(title, fontsize=9)
    with matplotlib.rc_context({"svg.fonttype": "none"}):  # text as text keeps an SVG small
        figure.savefig(path, dpi=100)
