"""`retroprop fit`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from retroprop.cli import options

_MOST_COLUMNS_SHOWN = 100
_MOST_CLASSES_SHOWN = 8


def fit(
    data: Annotated[str, Argument(metavar="DATA", help="A CSV, TSV, xlsx or Parquet file, or - for standard input.")],
    target: Annotated[str, Option(help="The column to predict.")],
    out: Annotated[Path, Option(help="The file for the model.")] = Path("model.safetensors"),
    holdout: Annotated[float, Option(help="The share of rows to score on, up to 10,000.", min=0, max=0.9)] = 0.2,
    hidden: Annotated[str | None, Option(help="Hidden sizes, like 64-64, in place of the recipe's.")] = None,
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
) -> None:
    """Train a model on a table, score it on held-out rows, and save it."""
    options.check_output(out, data)
    hidden_layers = options.parse_layers(hidden) if hidden else None

    from retroprop.tables.reading.columns import Columns
    from retroprop.tables.reading.files import read_table
    from retroprop.tables.reading.target import split_target

    _check_replaceable(out)
    table = read_table(data, sheet=sheet, decimal=decimal, encoding=encoding, expected=[target])
    split = split_target(table, target, task)
    del table
    columns = Columns.fit(split.inputs, categorical=categorical or (), ignore=ignore or ())
    _show_reading(columns, split)

    from retroprop.reports.events import claim_folders
    from retroprop.storage.saving import save
    from retroprop.tables.estimators.holdout import fit_and_score
    from retroprop.tables.estimators.models import Classifier, Regressor

    folder = claim_folders(log_dir, ["fit"])[0] if log else None
    # The whole table has decided what kind each column is, so that no part of it reads one otherwise.
    named = {kind: [c.name for c in columns.columns if c.kind == kind] for kind in ("category", "ignored")}
    model = (Classifier if split.task == "classes" else Regressor)(
        hidden_layers,
        epochs=epochs,
        categorical=named["category"],
        ignore=named["ignored"],
        random_state=seed,
        method=method,
        device=device,
        log_dir=folder,
        progress=None,
    )
    held = fit_and_score(model, split.inputs, split.values, holdout, seed)
    save(model, out)
    _show_scores(held, split, folder)
    rows = len(split.values) - (0 if held is None or held.refitted else len(held.truth))
    print(f"\nSaved {out}: {len(model.net_.members)} nets, trained on {rows:,} rows.")


def _check_replaceable(out: Path) -> None:
    from retroprop import checksummed

    if out.is_file() and out.stat().st_size and not checksummed.is_ours(out):
        raise ValueError(f"{out} exists and is not a retroprop model; choose another --out, or delete it first")


def _show_reading(columns: Any, split: Any) -> None:
    from retroprop.reports.terminal import Sheet, show

    described = columns.describe()
    show(Sheet(("column", "read as", "values"), described[:_MOST_COLUMNS_SHOWN]))
    if len(described) > _MOST_COLUMNS_SHOWN:
        ignored = [name for name, kind, _ in described[_MOST_COLUMNS_SHOWN:] if kind == "ignored"]
        print(f"… and {len(described) - _MOST_COLUMNS_SHOWN:,} more columns; ignored: {', '.join(ignored) or 'none'}")
    other = "numbers" if split.task == "classes" else "classes"
    dropped = f" {split.dropped_rows:,} rows without a target are left out." * bool(split.dropped_rows)
    show(f"\nPredicting {split.name!r} as {split.task}: {split.reason} (--task {other} overrides this).{dropped}")


def _show_scores(held: Any, split: Any, folder: Path | None) -> None:
    from retroprop.reports.terminal import Sheet, show

    if held is None:
        return show("No rows were held out, so there is no score.")
    rows = [(name, f"{ours:,.4g}", f"{trivial:,.4g}") for name, (ours, trivial) in held.scores.items()]
    baseline = "baseline (commonest class)" if split.task == "classes" else "baseline (mean)"
    show(f"\nOn {len(held.truth):,} held-out rows:", Sheet(("score", "model", baseline), rows, 2))
    counts = held.confusion() if split.task == "classes" else None
    if counts is not None and len(counts) <= _MOST_CLASSES_SHOWN:
        lines = [(str(label), *map(str, row)) for label, row in counts.iterrows()]
        show("\nConfusion matrix:", Sheet(("true \\ predicted", *map(str, counts)), lines, len(counts)))
    if folder:
        from retroprop.reports import figures
        from retroprop.reports.figures.fits import confusion_matrix, residuals

        name = "residuals" if counts is None else "confusion"
        figure = residuals(held.truth, held.predicted, split.name) if counts is None else confusion_matrix(counts)
        print(f"\nThe {name} plot is {figures.save({name: figure}, folder) / name}.png")
