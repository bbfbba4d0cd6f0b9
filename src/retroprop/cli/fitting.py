"""`retroprop fit`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from retroprop.cli import options


def fit(
    data: Annotated[
        str, Argument(metavar="DATA", help="A text, ARFF, xlsx or Parquet table, or - for standard input.")
    ],
    target: Annotated[list[str], Option(help="The column to predict; repeat it for several.")],
    out: Annotated[Path, Option(help="The file for the model.")] = Path("model.safetensors"),
    recipe: options.Recipe = "default",
    holdout: Annotated[float, Option(help="The share of rows to score on, up to 10,000.", min=0, max=0.9)] = 0.2,
    hidden: Annotated[str | None, Option(help="Hidden sizes, like 64-64, in place of the recipe's.")] = None,
    lr: Annotated[float | None, Option(help="The learning rate, in place of the recipe's.")] = None,
    epochs: Annotated[int | None, Option(help="In place of the recipe's.")] = None,
    seed: Annotated[int, Option(help="The seed of the weights and the splits.", min=0, max=2**32 - 1)] = 0,
    method: Annotated[str, Option(help="delta or autograd.")] = "delta",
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
    """Train a model on a table, score it on held-out rows, and save it."""
    options.check_output(out, data)
    hidden_layers = options.parse_layers(hidden) if hidden else None

    from retroprop.cli import fit_report
    from retroprop.tables.reading.columns import Columns
    from retroprop.tables.reading.files import read_table
    from retroprop.tables.reading.target import split_targets

    _check_replaceable(out)
    table, notation = read_table(
        data,
        sheet=sheet,
        header=header,
        decimal=decimal,
        encoding=encoding,
        date_order=date_order,
        missing=missing,
        expected=target,
    )
    inputs, targets = split_targets(table, target, task, label or ())
    origin = {"notation": asdict(notation), "columns": list(map(str, table)), "targets": [t.name for t in targets]}
    del table
    columns = Columns.fit(inputs, categorical=categorical or (), ignore=ignore or ())
    fit_report.show_reading(columns, targets)

    from retroprop.reports.events import claim_folders
    from retroprop.storage.saving import save
    from retroprop.tables.estimators.book_recipe import BookModel
    from retroprop.tables.estimators.holdout import fit_and_score
    from retroprop.tables.estimators.mixed import MixedModel

    folder = claim_folders(log_dir, ["fit"])[0] if log else None
    model: Any = (BookModel if recipe == "book" else MixedModel)(
        hidden_layers=hidden_layers,
        lr=lr,
        epochs=epochs,
        # The whole table has decided what kind each column is, so that no part of it reads one otherwise.
        categorical=[column.name for column in columns.of_kind("category")],
        ignore=[column.name for column in columns.of_kind("ignored")],
        random_state=seed,
        method=method,
        device=device,
        log_dir=folder,
        progress=None,
    )
    held, rows = fit_and_score(model, inputs, targets, holdout, seed)
    saved = model.estimators_[0] if recipe == "default" and len(model.estimators_) == 1 else model
    saved.origin_ = origin
    try:
        if recipe == "book":
            fit_report.show_training(model, inputs, targets)
        fit_report.show_scores(held)
        if folder:
            fit_report.draw(model, columns, inputs, targets, held, folder)
    finally:  # a closed pipe or Ctrl-C must not cost the model
        save(saved, out)
    nets = "one net" if recipe == "book" else f"{sum(len(part.net_.members) for part in model.estimators_)} nets"
    print(f"\nSaved {out}: {nets}, trained on {rows:,} rows.")


def _check_replaceable(out: Path) -> None:
    from retroprop import checksummed

    if out.is_file() and out.stat().st_size and not checksummed.is_ours(out):
        raise ValueError(f"{out} exists and is not a retroprop model; choose another --out, or delete it first")
