"""The `retroprop` command. Commands import torch only once they run, so that help is instant."""

import atexit
import gc
import sys
import warnings
from typing import Any

import typer

from retroprop.cli.book import book
from retroprop.cli.checking import check
from retroprop.cli.exercise import exercise
from retroprop.cli.explanation import explain
from retroprop.cli.fitting import fit
from retroprop.cli.formula import formula
from retroprop.cli.predicting import predict
from retroprop.cli.sweeping import sweep

app = typer.Typer(
    help="Small neural networks, trained by the delta rule and by autograd.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (book, explain, check, sweep, fit, predict, formula):
    app.command()(command)
app.add_typer(exercise)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    warnings.formatwarning = _as_note
    # Importing torch and reading a table make millions of objects and no garbage, so collecting is wasted.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    try:
        app(windows_expand_args=False)  # or `--missing ?` would become the names of files
    except (ValueError, OSError, MemoryError) as error:
        sys.exit(f"retroprop: error: {error}")


def _as_note(message: Any, *_: Any, **__: Any) -> str:
    return f"retroprop: note: {message}\n"
