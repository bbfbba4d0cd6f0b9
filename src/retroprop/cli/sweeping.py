"""`retroprop sweep`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from retroprop.cli import options
from retroprop.cli.options import parse_formula, parse_list
from retroprop.cli.problem import load_problem

_MOST_ROWS_SHOWN = 30


def _axis(text: str) -> Any:
    return Option(help=f"{text} Commas make a list.", rich_help_panel="Axes")


def sweep(
    data: options.Source = "xor",
    target: options.Target = None,
    recipe: options.Recipe = "default",
    seeds: Annotated[int, Option(help="How many seeds each setting gets, from 0.", min=1)] = 100,
    layers: Annotated[list[str] | None, Option(help="Sizes like 2-2-1; repeat it.", rich_help_panel="Axes")] = None,
    hidden: Annotated[list[str] | None, Option(help="Hidden sizes; repeat it.", rich_help_panel="Axes")] = None,
    lr: Annotated[str | None, _axis("The learning rate.")] = None,
    momentum: Annotated[str | None, _axis("Momentum.")] = None,
    weight_decay: Annotated[str | None, _axis("Weight decay.")] = None,
    init_scale: Annotated[str, _axis("A factor on the starting weights.")] = "1",
    activation: Annotated[str, _axis("The hidden activation.")] = "sigmoid",
    optimizer: Annotated[str, _axis("sgd, nesterov, adam, adamw, rmsprop, rprop or lm.")] = "sgd",
    method: Annotated[str, _axis("delta or autograd.")] = "delta",
    epochs: Annotated[int | None, Option(help="By default 2,000, and 50 for a table in the default recipe.")] = None,
    batch_size: Annotated[int | None, Option(help="Rows in an update; 0 is all of them.")] = None,
    init: Annotated[str | None, Option(help="scaled (the default), he, book, normal or zeros.")] = None,
    shuffle: Annotated[bool | None, Option(help="Shuffle the rows in each epoch; the book does not.")] = None,
    target_loss: Annotated[float | None, Option(help="A member stops, and succeeds, at this loss.")] = None,
    holdout: Annotated[
        float | None, Option(help="The share of rows to validate on; 0.2 for a table.", min=0, max=0.9)
    ] = None,
    patience: Annotated[int | None, Option(help="Epochs to wait for a better validation loss.")] = None,
    out: Annotated[Path | None, Option(help="A CSV file with one row a member.")] = None,
    folder: Annotated[Path | None, Option(help="Keeps finished blocks, to resume from.")] = None,
    jobs: Annotated[int | None, Option(help="Threads; all cores by default.")] = None,
    scheduler: Annotated[str | None, Option(help="A Dask scheduler's address.")] = None,
    engine: Annotated[str | None, Option(help="kernel, matrix, cuda, compiled or eager.")] = None,
    device: options.Device = "cpu",
    log_dir: options.LogDir = Path("runs"),
    log: options.Log = True,
    task: options.Task = None,
    categorical: options.Categorical = None,
    ignore: options.Ignore = None,
    sheet: options.Sheet = None,
    decimal: options.Decimal = None,
    encoding: options.Encoding = None,
    header: options.Header = None,
    date_order: options.DateOrder = None,
    missing: options.Missing = None,
    label: options.Label = None,
) -> None:
    """Train many nets at once: every setting, for every seed."""
    numbers = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "init_scale": init_scale}
    given: dict[str, Any] = {
        name: parse_list(text, float, f"--{name.replace('_', '-')}") for name, text in numbers.items() if text
    }
    names = {"activation": activation, "optimizer": optimizer, "method": method}
    given |= {name: [parse_formula(part.strip()) for part in text.split(",")] for name, text in names.items()}
    given |= {} if batch_size is None else {"batch_size": batch_size or None}
    if out:
        options.check_output(out, data)

    import numpy as np

    from retroprop.api import sweeping
    from retroprop.reports.terminal import show
    from retroprop.training.interruption import Interrupted

    reading: dict[str, Any] = {"sheet": sheet, "header": header, "decimal": decimal, "encoding": encoding}
    reading |= {"date_order": date_order, "missing": missing}
    problem = load_problem(data, target, task, categorical, ignore, label, recipe, **reading)
    if problem.scaling:
        show(problem.scaling)
    if (by_the_book := recipe == "book") and optimizer == "sgd":
        from retroprop.tables.estimators.book_recipe import RATE

        given.setdefault("lr", RATE)
    rows = len(problem.x)
    held = round(rows * (holdout if holdout is not None else 0.2 if target and rows >= 20 else 0))
    run_sweep = partial(
        sweeping.sweep,
        problem.sizes(layers or [], hidden or []),
        problem.x,
        problem.y,
        seeds=range(seeds),
        validation_masks=np.random.default_rng(0).permutation(rows) < held if held else None,
        epochs=epochs if epochs is not None else 50 if target and not by_the_book else 2000,
        log_dir=log_dir if log else None,
        output=problem.output,
        loss=problem.loss,
        init=init or ("book" if by_the_book else "scaled"),
        shuffle=not by_the_book if shuffle is None else shuffle,
        target_loss=target_loss,
        patience=patience,
        engine=engine,
        device=device,
        n_jobs=jobs,
        scheduler=scheduler,
        folder=folder,
        **given,
    )
    try:
        result, interrupted = run_sweep(), False
    except Interrupted as interruption:
        result, interrupted = interruption.result, True
    try:
        _show(result, rated=target_loss is not None or ("accuracy" in result.table and not target))
        if result.log_dir:
            result.plot_curves().savefig(result.log_dir / "curves.png")
            print(f"The curves are in {result.log_dir}.")
    finally:  # a closed pipe or Ctrl-C must not cost the table
        if out and interrupted and out.exists():
            print(f"The sweep was interrupted, so {out} stays as it was.")
        elif out:
            result.to_csv(out)
    if interrupted:
        raise typer.Exit(options.INTERRUPTED)


def _show(result: Any, rated: bool) -> None:
    from retroprop.reports.terminal import Sheet, show

    table, axes = result.table, result.axes or ["layers"]
    measures = [name for name in table if name.endswith(("loss", "accuracy", "r2"))]
    summary = table.groupby(axes, observed=True)[measures].median().map("{:.4g}".format)
    ranks = table.groupby(axes, observed=True)["validation_loss" if "validation_loss" in table else "loss"].median()
    if rated:
        rates = result.success(by=axes).set_index(axes)
        summary["success (95% interval)"] = [
            f"{r.rate:.1%} ({r.low:.1%} to {r.high:.1%})" if r.members else "-" for r in rates.itertuples()
        ]
    shown = summary.loc[ranks.sort_values().index[:_MOST_ROWS_SHOWN]].reset_index()
    header = [name.replace("_", " ") for name in shown]
    show(
        repr(result).strip("<>").removeprefix("SweepResult of "),
        Sheet(header, shown.astype(str).to_numpy().tolist(), len(summary.columns)),
    )
    print(f"Medians over the seeds, best first: {len(shown):,} of {len(summary):,} settings.")
