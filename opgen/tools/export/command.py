"""`opgen export`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import click

from opgen.ir.dtypes import ALL_FLOATS
from opgen.language import folder as opdefs
from opgen.language.operation import Operation
from opgen.language.spelling import suggest
from opgen.tools.export import flags, folder, images, library, sources
from opgen.tools.export.flags import ExportError


def _listed(texts: Sequence[str]) -> list[str]:
    return [*dict.fromkeys(filter(None, (n.strip() for text in texts for n in text.split(","))))]


def _dtypes(texts: Sequence[str]) -> list[str]:
    """In a fixed order, so that the order on the command line changes nothing."""
    for name in (names := _listed(texts)) or [""]:
        if name not in ALL_FLOATS:
            hint = suggest(name, ALL_FLOATS, f"the float types are {', '.join(ALL_FLOATS)}")
            raise ExportError(f"--dtype has `{name}`, which is no float type; {hint}")
    return [name for name in ALL_FLOATS if name in names]


def _operations(names: Sequence[str]) -> list[Operation]:
    found: dict[str, Operation] = {}
    for operation in map(opdefs.find, names):
        if repr(found.setdefault(operation.name, operation)) != repr(operation):
            raise ExportError(f"two different ops are named `{operation.name}`; rename one")
    return [*found.values()]


@click.command("export")
@click.argument("ops", nargs=-1, required=True, metavar="OP...")
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    required=True,
    help="The folder to write. The library is named after it.",
)
@click.option(
    "--shape",
    "shapes",
    multiple=True,
    metavar="[OP.]INPUT=DIMS",
    help="An input's shape, such as x=B,T,768. A name is a size that each call gives.",
)
@click.option(
    "--dtype",
    "dtypes",
    multiple=True,
    default=["float32"],
    metavar="TYPES",
    show_default=True,
    help="The float types, with commas between.",
)
@click.option(
    "--attr", "attrs", multiple=True, metavar="[OP.]NAME=VALUE", help="Fix an attribute's value."
)
@click.option("--target", type=click.Choice(["cpu", "cuda"]), default="cpu", show_default=True)
@click.option(
    "--arch",
    "archs",
    multiple=True,
    metavar="ARCHS",
    help="The GPU architectures of the target cuda.  [default: sm_80,sm_90]",
)
def command(
    ops: Sequence[str],
    output: Path,
    shapes: Sequence[str],
    dtypes: Sequence[str],
    attrs: Sequence[str],
    target: str,
    archs: Sequence[str],
) -> None:
    """Write the ops and their gradients as a C library, which CMake builds.

    OP is a path to an opdef, a name in ./opdefs, or a built-in name.
    """
    if archs and target == "cpu":
        raise click.UsageError(
            "--arch is for --target cuda. For another CPU, give CMake its compiler."
        )
    name, report = os.path.basename(os.path.abspath(output)), partial(click.echo, err=True)
    try:
        library.check_name(name)
        folder.written_before(output)
        orders, types = flags.orders(_operations(ops), shapes, attrs), _dtypes(dtypes)
        if target == "cuda":
            archs = images.architectures(_listed(archs) or ["sm_80", "sm_90"])
        functions = library.plan_library(orders, types, target, report)
        written, removed = folder.write(
            output, sources.export_files(name, functions, archs, report)
        )
    except ExportError as problem:
        raise click.ClickException(str(problem)) from None
    done = f"{written} files written, {removed} removed" if written or removed else "up to date"
    kernels = sum(len(overload.kernels) for each in functions for overload in each.overloads)
    symbols = ", ".join(f"{name}_{each.name}" for each in functions)
    click.echo(f"{output}: {symbols}; {kernels} kernel{'s' * (kernels != 1)}; {done}")
