"""The `opgen` command."""

from __future__ import annotations

import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import click

import opgen
from opgen.errors import BackendUnavailable, CompileError, OverCapacity
from opgen.language.source import OpdefError

# Commands that live beside their tool, and load only when run or listed.
_ELSEWHERE = {name: f"opgen.tools.{name}.command" for name in ("check", "bench", "export")}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted([*super().list_commands(ctx), *_ELSEWHERE])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _ELSEWHERE:
            command: click.Command = import_module(_ELSEWHERE[cmd_name]).command
            return command
        return super().get_command(ctx, cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except OpdefError as problem:
            click.echo(problem, err=True)
            sys.exit(1)
        except click.UsageError as problem:
            # Click's own guesses are too free: it takes `--hex` for `--help`.
            word = getattr(problem, "option_name", None) or getattr(problem, "command_name", "")
            if hasattr(problem, "possibilities"):
                problem.possibilities = _meant(word, problem.ctx or ctx)
            raise
        except BrokenPipeError:
            raise
        except (BackendUnavailable, CompileError, OSError, OverCapacity) as problem:
            raise click.ClickException(str(problem)) from None


def _meant(word: str, ctx: click.Context) -> list[str]:
    """The option or the command that `word` was meant to be, or nothing."""
    from opgen.language.spelling import meant

    choices = [name for each in ctx.command.get_params(ctx) for name in each.opts if name[0] == "-"]
    if isinstance(ctx.command, click.Group):
        choices += ctx.command.list_commands(ctx)
    return [found] if (found := meant(word, choices)) else []


@click.group(cls=_Commands)
@click.version_option(opgen.__version__, prog_name="opgen")
@click.pass_context
def main(ctx: click.Context) -> None:
    """Write an op once, as a formula; get CUDA, SIMD C++ and NumPy kernels, with gradients."""
    if ctx.invoked_subcommand in ("list", *_ELSEWHERE):
        _warn_of_strays(Path("opdefs"))


def _warn_of_strays(opdefs: Path) -> None:
    from opgen.language.strays import strays

    for message in strays(opdefs).values():
        click.echo(f"warning: {message}", err=True)


def _folder(default: str) -> dict[str, Any]:
    return {"type": click.Path(path_type=Path), "default": default}


def _plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


@main.command()
@click.argument("opdefs", **_folder("opdefs"))
@click.option(
    "-o", "--output", **_folder("generated"), show_default=True, help="The package to write."
)
@click.option("--check", is_flag=True, help="Write nothing, and exit 1 if the package is stale.")
def build(opdefs: Path, output: Path, check: bool) -> None:
    """Generate a package from the folder OPDEFS (default: opdefs)."""
    from opgen.codegen import build as builder

    _warn_of_strays(opdefs)
    try:
        changes = builder.plan_build(opdefs, output)
    except builder.BuildError as problem:
        raise click.ClickException(str(problem)) from None
    stale = [*changes.written, *changes.removed]
    if check and stale:
        click.echo("\n".join(f"stale: {path}" for path in stale))
        raise click.ClickException(f"{output} is out of date: run `opgen build`")
    if not check:
        builder.apply(changes)
    done = f"{_plural(len(changes.written), 'file')} written, {len(changes.removed)} removed"
    click.echo(f"{output}: {_plural(changes.ops, 'op')}, {done if stale else 'up to date'}")


@main.command()
@click.argument("name")
def new(name: str) -> None:
    """Start the opdef opdefs/NAME.yaml."""
    from opgen.codegen import render
    from opgen.language import folder

    try:
        name = folder.new_name(name, Path("opdefs"))
    except OpdefError as problem:
        raise click.ClickException(str(problem)) from None
    path = Path("opdefs", f"{name}.yaml")
    path.parent.mkdir(exist_ok=True)
    with path.open("x", encoding="utf-8") as file:
        file.write(render.fill("opdef.yaml.j2", name=name))
    click.echo(f"wrote {path}; edit it, then run `opgen check {name}` and `opgen build`")


@main.command("list")
def list_ops() -> None:
    """List the ops of ./opdefs and the built-in ones."""
    from opgen.tools.listing import listing

    click.echo(listing(Path("opdefs")))


@main.command()
@click.argument("op")
@click.option(
    "--target",
    type=click.Choice(["cuda", "ptx", "cpu", "numpy", "grad"]),
    default="cuda",
    show_default=True,
)
@click.option("--arch", help="The GPU architecture of the target ptx.  [default: sm_90]")
def show(op: str, target: str, arch: str | None) -> None:
    """Print OP's source, its PTX, or its gradient as a formula.

    OP is a path to an opdef, a name in ./opdefs, or a built-in name.
    """
    from opgen.language import folder
    from opgen.tools.show import show_operation

    operation = folder.find(op)
    try:
        text = show_operation(operation, target, arch)
    except ValueError as problem:
        if arch is None or isinstance(problem, OpdefError):
            raise
        raise click.UsageError(str(problem).removeprefix("show: ")) from None
    click.echo(text, nl=False)


@main.command()
def doctor() -> None:
    """Say which back ends work here, and how to get the others."""
    from opgen.tools.doctor import report

    click.echo(report())
