"""`retroprop exercise`."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from retroprop.cli import options
from retroprop.cli.problem import load_problem
from retroprop.exercise import templates
from retroprop.files import for_shell

_Work = Annotated[Path, Argument(metavar="[FILE]", help="Your solved exercise, which is run as Python.")]
_FILE = Path(templates.FILE_NAME)
_UPDATES = 32_000  # the book's for XOR; plain Python takes too long for its other runs
_MOST_ROWS_SHOWN = 10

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
    print(f"  retroprop exercise check {for_shell(path)}")


@exercise.command()
def check(file: _Work = _FILE) -> None:
    """Check your backward pass, and name its slips. Exits with 1 unless it passes."""
    from retroprop.exercise import trials
    from retroprop.reports import terminal

    terminal.show(report := trials.check(file))
    raise typer.Exit(0 if report.ok else 1)


@exercise.command()
def train(
    file: _Work = _FILE,
    data: options.Source = "xor",
    target: options.Target = None,
    layers: Annotated[str | None, Option(help="All the layer sizes, like 2-4-1.")] = None,
    hidden: Annotated[str | None, Option(help="Only the hidden sizes, like 8-8.")] = None,
    lr: Annotated[float, Option("--lr", "--rate", help="The rate α.")] = 0.4,
    epochs: Annotated[int | None, Option(help=f"By default, enough for about {_UPDATES:,} updates.")] = None,
    batch_size: Annotated[int, Option(help="The rows of one update.")] = 1,
    seed: Annotated[int, Option(help="The seed of the weights.")] = 0,
    out: Annotated[Path | None, Option(help="Save the trained net in this file.")] = None,
    log_dir: Annotated[Path | None, Option(help="Write TensorBoard's logs here.")] = None,
    task: options.Task = None,
    categorical: options.Categorical = None,
    ignore: options.Ignore = None,
    sheet: options.Sheet = None,
    decimal: options.Decimal = None,
    encoding: options.Encoding = None,
    header: options.Header = None,
    date_order: options.DateOrder = None,
    missing: options.Missing = None,
) -> None:
    """Train one of the book's nets with your backward pass, beside the library's from the same start."""
    if layers and hidden:
        raise ValueError("give --layers or --hidden, not both")
    if out:
        options.check_output(out, file, data)

    import torch

    from retroprop.api import single
    from retroprop.exercise import training
    from retroprop.networks.mlp import MLP
    from retroprop.storage.saving import save
    from retroprop.training.config import check_count

    check_count("--batch-size", batch_size)
    reading: dict[str, Any] = {"sheet": sheet, "decimal": decimal, "encoding": encoding}
    reading |= {"header": header, "date_order": date_order, "missing": missing}
    problem = load_problem(data, target, task, categorical, ignore, None, "book", **reading)
    [sizes] = problem.sizes([layers] if layers else [], [hidden] if hidden else [])
    rows = torch.as_tensor(problem.x, device="cpu"), torch.as_tensor(problem.y, device="cpu")
    epochs = math.ceil(_UPDATES / math.ceil(len(problem.x) / batch_size)) if epochs is None else epochs
    recipe: dict[str, Any] = {"lr": lr, "epochs": epochs, "batch_size": batch_size, "shuffle": False}
    own, twin = (MLP(sizes, init="book", seed=seed, dtype=torch.float64, device="cpu") for _ in range(2))
    print(f"{own.extra_repr()}, on {len(problem.x):,} rows\n{problem.scaling}".strip(), flush=True)
    yours = training.train(file, own, *rows, log_dir=log_dir, **recipe)
    _show_beside(yours, single.train(twin, *rows, progress=False, **recipe), rows)
    if out:
        save(own, out)
        print(f"Saved {out}.")


def _show_beside(yours: Any, ours: Any, rows: Any) -> None:
    from torch.nn.utils import parameters_to_vector

    from retroprop.book.lesson import mark
    from retroprop.reports.numbers import listed
    from retroprop.reports.terminal import Sheet, show

    runs = {"yours": yours, "the library's": ours}
    scores = [(name, f"{run.epochs:,}", f"{run.loss:.6g}", mark(run.net, rows).text) for name, run in runs.items()]
    show("", Sheet(("backward pass", "epochs", "error", "score"), scores, 3), "")
    if len(rows[0]) <= _MOST_ROWS_SHOWN:
        answers = [
            (listed(x, ".3g"), listed(t, ".3g"), listed(yours.net(x), ".3f")) for x, t in zip(*rows, strict=True)
        ]
        show(Sheet(("input", "target", "your net's output"), answers), "")
    if yours.status != "finished":
        show(yours.message)
    first, second = (parameters_to_vector(run.net.parameters()) for run in runs.values())
    show(f"The largest gap between the two nets' weights is {(first - second).abs().max():.1e}.")
