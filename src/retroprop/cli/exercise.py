"""`retroprop exercise`."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from retroprop.exercise import templates

_Work = Annotated[Path, Argument(metavar="[FILE]", help="Your solved exercise, which is run as Python.")]
_FILE = Path(templates.FILE_NAME)

exercise = typer.Typer(name="exercise")


@exercise.callback(invoke_without_command=True)
def write(
    context: typer.Context,
    style: Annotated[Literal["loops", "numpy", "torch"], Option(help="What you will write it with.")] = "loops",
    out: Annotated[Path, Option(help="The new file. One that exists is never replaced.")] = _FILE,
    solved: Annotated[bool, Option("--solved", help="Write a model answer.")] = False,
) -> None:
    """Write a template for your own backward pass. Then check it, and train with it."""
    if context.invoked_subcommand:
        if (style, out, solved) != ("loops", _FILE, False):
            raise ValueError(f"those options write a template; give your file after `{context.invoked_subcommand}`")
        return
    path = templates.write(out, style, solved=solved)
    print(f"Wrote {path}. {'Try' if solved else 'Fill in its five parts, and then run'}:")
    print(f"  retroprop exercise check {shlex.quote(str(path))}")


@exercise.command()
def check(file: _Work = _FILE) -> None:
    """Check your backward pass, and name its slips. Exits with 1 unless it passes."""
    from retroprop.exercise import trials
    from retroprop.reports import terminal

    terminal.show(report := trials.check(file))
    raise typer.Exit(0 if report.ok else 1)
