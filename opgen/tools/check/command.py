"""`opgen check`."""

from __future__ import annotations

import dataclasses
import importlib
import importlib.util
import json
import math
import runpy
import sys
from collections.abc import Callable, Sequence
from functools import partial, reduce
from pathlib import Path
from typing import Any

import click

from opgen import resources
from opgen.ir.dtypes import ALL_FLOATS, FLOATS
from opgen.language import folder
from opgen.runtime import loaded
from opgen.runtime.backends import NAMES
from opgen.tools.check import kernels, plot, run
from opgen.tools.check.report import Failure, Report, Tally
from opgen.tools.check.subject import Subject

_NOTABLE_ULPS = 1000


def _subjects(ops: Sequence[str]) -> list[Subject]:
    if ops:
        return [Subject(op) for op in dict.fromkeys(ops)]
    own = folder.load_folder(Path("opdefs")) if Path("opdefs").is_dir() else []
    operations = own or folder.load_folder(resources.OPDEFS)
    return [Subject(loaded.from_operation(operation)) for operation in operations]


def _reference(spec: str) -> Callable[..., Any]:
    refuse = partial(click.BadParameter, param_hint="--reference")
    module, _, name = spec.rpartition(":")
    if not module or not name:
        raise refuse("write module:function, such as refs:my_op")
    sys.path.insert(0, str(Path.cwd()))  # as `python -m` does, and a console script does not
    try:
        head, *rest = name.split(".")
        if module.endswith(".py"):
            start = runpy.run_path(module)[head]
        else:
            start = getattr(importlib.import_module(module), head)
        found: Callable[..., Any] = reduce(getattr, rest, start)
    except Exception as problem:  # importing runs the user's code
        raise refuse(f"cannot load {spec}: {type(problem).__name__}: {problem}") from None
    if not callable(found):
        raise refuse(f"{spec} is not a function")
    return found


def _strict(value: Any) -> Any:
    """JSON has no inf or NaN, so they become text."""
    if isinstance(value, dict):
        return {key: _strict(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(part) for part in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _as_json(reports: Sequence[Report], backends: Sequence[str]) -> str:
    def result(key: tuple[str, str, str], tally: Tally) -> dict[str, Any]:
        named = dict(zip(("check", "direction", "dtype"), key))
        return named | {"result": tally.verdict.lower()} | dataclasses.asdict(tally)

    ops = [
        {
            "op": report.op,
            "passed": not report.failures,
            "results": [result(*entry) for entry in report.tallies.items()],
            "failures": [dataclasses.asdict(each) for each in report.failures],
            "notes": [dataclasses.asdict(each) for each in report.notes],
        }
        for report in reports
    ]
    passed = all(op["passed"] for op in ops)
    return json.dumps(_strict({"passed": passed, "backends": backends, "ops": ops}), indent=2)


def _brief(note: Failure) -> str:
    """For the table, which has no room for arrays."""
    single = {name: x for name, x in note.inputs.items() if isinstance(x, int | float)}
    given = ", ".join(f"{name} = {value!r}" for name, value in (single | note.attrs).items())
    values = f"{note.dtype} {note.output} is {note.got}, not {note.expected:.6g}"
    return f"{values}, at {given}" if single else values


def _print_table(reports: Sequence[Report]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    numbers = [Column(title, justify="right") for title in ("values", "decisive", "worst ULP")]
    fixed = [Column(title, no_wrap=True) for title in ("op", "check", "result")]
    table = Table(*fixed, *numbers, "at", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    colors = {"ok": "green", "undecided": "yellow", "note": "yellow", "FAILED": "bold red"}
    console = Console(highlight=False, markup=False)
    console.width = console.width if console.is_terminal else 200
    for report in reports:
        noted = {each.check: _brief(each) for each in report.notes}
        uncompared = {each.check: Tally(wrong=1) for each in report.failures}
        summary = report.summary()
        summary |= {check: tally for check, tally in uncompared.items() if check not in summary}
        for at, (check, tally) in enumerate(summary.items()):
            table.add_row(
                "" if at else report.op,
                check,
                console.render_str(tally.verdict, style=colors[tally.verdict]),
                f"{tally.compared:,}",
                f"{tally.decisive / max(tally.compared, 1):.0%}",
                f"{tally.worst.ulps:.3g}" if tally.worst else "",
                tally.worst.where if tally.worst else noted.get(check, ""),
            )
    console.print(table)


def _note(report: Report) -> str | None:
    """Where a formula that its kernels follow faithfully loses most."""
    total = Tally()
    for tally in report.tallies.values():
        total.add(tally)
    worst = total.worst_ill_conditioned
    if report.failures or worst is None or worst.ulps < _NOTABLE_ULPS:
        return None
    values = f"{worst.got:.6g}, where exact arithmetic gives {worst.exact:.6g}"
    return f"note: {report.op}'s formula is sensitive to rounding: {worst.where} is {values}"


def _check_all(
    subjects: Sequence[Subject],
    backends: Sequence[str],
    dtypes: Sequence[str],
    reference: Callable[..., Any] | None,
) -> list[Report]:
    from rich.console import Console
    from rich.progress import Progress

    console, reports = Console(stderr=True), []
    for count, subject in enumerate(subjects, 1):
        title = f"checking {subject.name} ({count}/{len(subjects)})"
        if not console.is_terminal:
            click.echo(title, err=True)
        with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
            show = partial(_show_progress, bar, bar.add_task(title, total=None))
            reports.append(run.check_op(subject, backends, dtypes, reference, show))
    return reports


def _show_progress(bar: Any, task: Any, done: int, total: int) -> None:
    bar.update(task, completed=done, total=total)


@click.command("check")
@click.argument("ops", nargs=-1, metavar="[OP]...")
@click.option("--reference", metavar="MODULE:FUNCTION", help="Compare the op with this function.")
@click.option("--backend", type=click.Choice(NAMES), multiple=True, help="Only this back end.")
@click.option("--dtype", type=click.Choice(ALL_FLOATS), multiple=True, help="Only this float type.")
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
@click.option(
    "--plot",
    "picture",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE.png",
    help="Draw value, gradient and error against x.",
)
def command(
    ops: tuple[str, ...],
    reference: str | None,
    backend: tuple[str, ...],
    dtype: tuple[str, ...],
    as_json: bool,
    picture: Path | None,
) -> None:
    """Prove ops right, or exit 1.

    OP is a path to an opdef, a name in ./opdefs, or a built-in name. With none, it checks the ops
    of ./opdefs, or else the built-in ones. --backend and --dtype may be repeated.
    """
    if picture and not importlib.util.find_spec("matplotlib"):
        raise click.ClickException("--plot needs matplotlib: pip install matplotlib")
    if picture and (picture.suffix not in (".png", ".svg", ".pdf") or not picture.parent.is_dir()):
        cause = "name a .png, .svg or .pdf file in a folder that exists"
        raise click.BadParameter(cause, param_hint="--plot")
    subjects = _subjects(ops)
    if reference and len(subjects) != 1:
        raise click.UsageError("--reference goes with exactly one OP")
    function = _reference(reference) if reference else None
    backends, dtypes = kernels.working_backends(backend), list(dict.fromkeys(dtype or FLOATS))
    reports = _check_all(subjects, backends, dtypes, function)
    failed = [report for report in reports if report.failures]
    if as_json:
        click.echo(_as_json(reports, backends))
    else:
        for report in failed:
            click.echo(f"{report.message}\n")
        for each in (note for report in reports for note in report.notes):
            click.echo(f"{each.message}\n")
        for note in filter(None, map(_note, reports)):
            click.echo(note)
        _print_table(reports)
        skipped = [] if backend else [name for name in NAMES if name not in backends]
        unavailable = f"; not available here: {', '.join(skipped)}" if skipped else ""
        click.echo(f"{len(reports) - len(failed)} of {len(reports)} passed{unavailable}")
    if picture:
        drawn = [subject for subject, report in zip(subjects, reports) if report.tallies]
        if drawn:
            plot.draw(drawn, backends, "float32" if "float32" in dtypes else dtypes[0], picture)
    sys.exit(1 if failed else 0)
