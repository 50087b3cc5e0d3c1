"""The command line of `opgen bench`."""

from __future__ import annotations

import ast
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from opgen.ir import dtypes
from opgen.language import folder, library
from opgen.language.operation import Operation
from opgen.runtime.native.threads import get_num_threads
from opgen.tools import samples
from opgen.tools.bench import peers, report
from opgen.tools.bench.cases import DIRECTIONS, Case, Workload
from opgen.tools.bench.devices import Host, installed, open_device
from opgen.tools.bench.runner import Result, Runner, WrongResult

_DEFAULT_SIZES = {"cpu": ("256K", "16M"), "cuda": ("64M",)}
_FILE = click.Path(dir_okay=False, path_type=Path)


def _split(values: Sequence[str]) -> list[str]:
    return [part.strip() for value in values for part in value.split(",")]


def _operations(names: Sequence[str]) -> list[Operation]:
    if names:
        return [folder.find(name) for name in names]
    if Path("opdefs").is_dir() and library.opdef_files(Path("opdefs")):
        return folder.load_folder(Path("opdefs"))
    raise click.UsageError("there is no op in ./opdefs: name one, as in `opgen bench gelu`")


def _attribute_value(text: str, choices: Sequence[str]) -> Any:
    words = {"true": True, "false": False, "null": None, "inf": float("inf"), "-inf": -float("inf")}
    try:
        return text if text in choices else words[text] if text in words else ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text  # the op's own error says what it takes


def _attributes(operations: Sequence[Operation], settings: Sequence[str]) -> dict[str, str]:
    known = sorted({name for operation in operations for name in operation.attrs})
    for setting in settings:
        if "=" not in setting or setting.partition("=")[0] not in known:
            hint = f"the attributes are {', '.join(known)}" if known else "there is no attribute"
            raise click.BadParameter(f"{setting!r} is not NAME=VALUE; {hint}", param_hint="--attr")
    return dict(setting.partition("=")[::2] for setting in settings)


def _cases(
    operation: Operation,
    texts: Mapping[str, str],
    size: int,
    dtype: str,
    device: Host,
    directions: Sequence[str],
) -> Iterator[Case]:
    chosen = {
        each.name: _attribute_value(texts[each.name], each.choices)
        for each in operation.definition.attrs
        if each.name in texts
    }
    given = samples.example(operation, size, dtype, attrs=chosen)
    if any(each.sets and each.name in chosen for each in operation.definition.attrs):
        given = {name: value for name, value in given.items() if name not in operation.respelt}
    try:
        workload = Workload(operation, given | chosen, dtype, device)
    except (TypeError, ValueError) as problem:
        raise click.ClickException(str(problem)) from None
    settings = ", ".join(f"{name}={texts[name]}" for name in chosen)
    return workload.cases(operation.name + (settings and f"({settings})"), size, directions)


def _check_outputs(json_path: Path | None, plot: Path | None) -> None:
    """Before any time is spent."""
    for path in (json_path, plot):
        if path and not path.parent.is_dir():
            raise click.ClickException(f"the folder of {path} does not exist")
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise click.BadParameter("the name must end in .png, .svg or .pdf", param_hint="--plot")
    if plot and not installed("matplotlib"):
        raise click.ClickException("--plot needs matplotlib: run `pip install matplotlib`")


def _text(results: Sequence[Result], setting: Mapping[str, Any], source: bool) -> str:
    parts = [report.setting_text(setting), report.cases_table(results)]
    parts += ["Medians, ± half the interquartile range.", report.first_calls_table(results)]
    for each in results if source else ():
        for name, text in each.formulas.items():
            parts.append(f"{report.label(each)}, {peers.TITLES[name]}:\n```python\n{text}```")
    return "\n\n".join(parts)


@click.command("bench")
@click.argument("names", metavar="[OP]...", nargs=-1)
@click.option("--size", "sizes", multiple=True, help="Elements.  [default: 256K,16M; on cuda 64M]")
@click.option(
    "--dtype",
    "types",
    multiple=True,
    help=f"Of {', '.join(dtypes.ALL_FLOATS)}.  [default: float32]",
)
@click.option("--attr", "settings", multiple=True, metavar="NAME=VALUE", help="Set an attribute.")
@click.option("--direction", type=click.Choice(DIRECTIONS), help="Time only this one.")
@click.option("--threads", type=click.IntRange(1, 4096), help="For opgen and every peer.")
@click.option(
    "--peers",
    "peer_names",
    multiple=True,
    help=f"Of {', '.join(peers.TITLES)}; or none.  [default: all that are installed]",
)
@click.option("--backend", type=click.Choice(["cpu", "cuda"]), default="cpu", show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=7, show_default=True)
@click.option("--source", is_flag=True, help="Print the formulas that the peers were given.")
@click.option(
    "--json",
    "json_path",
    type=_FILE,
    is_flag=False,
    flag_value="-",
    help="Write JSON to FILE; with no FILE, print it in place of the table.",
)
@click.option("--plot", type=_FILE, help="Write a chart, as PNG or SVG.")
def command(
    names: tuple[str, ...],
    sizes: tuple[str, ...],
    types: tuple[str, ...],
    settings: tuple[str, ...],
    direction: str | None,
    threads: int | None,
    peer_names: tuple[str, ...],
    backend: str,
    rounds: int,
    source: bool,
    json_path: Path | None,
    plot: Path | None,
) -> None:
    """Time ops, forward and backward, beside the installed peers and a plain copy.

    OP is a path to an opdef, a name in ./opdefs, or a built-in name; the default is all of
    ./opdefs. Sizes, dtypes and peers may be repeated, or joined by commas.
    """
    _check_outputs(json_path, plot)
    operations = _operations(names)
    attributes = _attributes(operations, settings)
    float_types = _split(types) or ["float32"]
    if unknown := [name for name in float_types if name not in dtypes.ALL_FLOATS]:
        hint = f"choose from {', '.join(dtypes.ALL_FLOATS)}"
        raise click.BadParameter(f"{unknown[0]!r}: {hint}", param_hint="--dtype")
    try:
        counts = [report.parse_size(size) for size in _split(sizes or _DEFAULT_SIZES[backend])]
        device = open_device(backend, threads or get_num_threads())
        device.confine()
        wanted = [name for name in _split(peer_names) if name != "none"] if peer_names else None
        runner = Runner(device, peers.load(wanted, device), rounds)
    except ValueError as problem:
        raise click.UsageError(str(problem)) from None
    directions = [direction] if direction else DIRECTIONS
    groups: dict[str, list[Result]] = {report.size_text(count): [] for count in counts}
    jobs = [(op, size, dtype) for size in counts for dtype in float_types for op in operations]
    try:
        for operation, size, dtype in jobs:
            for case in _cases(operation, attributes, size, dtype, device, directions):
                title = report.size_text(size)
                click.echo(f"timing {case.name} {case.direction}, {title} {dtype}", err=True)
                groups[title].append(runner.run(case))
    except (WrongResult, MemoryError) as problem:
        raise click.ClickException(str(problem) or "out of memory") from None
    results, setting = [each for group in groups.values() for each in group], runner.setting()
    if not results:
        raise click.ClickException("there is no gradient to time")
    data = json.dumps(setting | {"results": [each.plain() for each in results]}, indent=1)
    click.echo(data if str(json_path) == "-" else _text(results, setting, source))
    if json_path and str(json_path) != "-":
        json_path.write_text(data + "\n")
    if plot:
        report.plot(groups, setting["machine"], plot)
