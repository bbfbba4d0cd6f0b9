"""`retroprop predict`."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from retroprop.cli import options
from retroprop.files import write_atomically


def predict(
    model: Annotated[Path, Argument(metavar="MODEL", help="A file from `retroprop fit`.")],
    data: Annotated[str, Argument(metavar="[DATA]", help="A table, or - for standard input.")] = "-",
    probabilities: Annotated[bool, Option("--probabilities", help="Add a column for each class.")] = False,
    keep: Annotated[list[str] | None, Option(help="Copy this column, such as an id, to the output.")] = None,
    out: Annotated[Path | None, Option(help="A file for the CSV, in place of standard output.")] = None,
    sheet: options.Sheet = None,
    decimal: options.Decimal = None,
    encoding: options.Encoding = None,
    header: options.Header = None,
    date_order: options.DateOrder = None,
    missing: options.Missing = None,
) -> None:
    """Write CSV with one prediction for each row of a table, which is read as the training table was."""
    if out:
        options.check_output(out, model, data)

    import pandas as pd

    from retroprop.reports.spreadsheet import csv_bytes, write_csv
    from retroprop.storage.saving import load
    from retroprop.tables.estimators.mixed import MixedModel
    from retroprop.tables.reading.files import Notation, read_table
    from retroprop.tables.reading.names import find_column

    loaded = load(model)
    if not hasattr(loaded, "predict"):
        raise ValueError(f"{model} holds a bare net or a run; predict takes a model from `retroprop fit`")
    fitted = loaded if hasattr(loaded, "answers") else MixedModel.of([loaded])
    if probabilities and "classes" not in fitted.tasks_:
        raise ValueError("--probabilities is for classes, and this model predicts numbers")
    columns, origin = fitted.columns_, getattr(loaded, "origin_", {})
    names = [column.name for column in columns.columns] if columns else []
    table, _ = read_table(
        data,
        sheet=sheet,
        header=header,
        decimal=decimal,
        encoding=encoding,
        date_order=date_order,
        missing=missing,
        expected=columns.required if columns else (),
        earlier=Notation(**origin.get("notation", {})),
        layouts=[origin.get("columns", names), columns.required, names] if columns else (),
    )
    kept = [find_column(table, name) for name in keep or ()]
    answers = fitted.answers(table if columns else table.drop(columns=kept).to_numpy(float))
    output = pd.DataFrame(_output_columns(answers, origin.get("targets"), probabilities), table.index)
    output = pd.concat([table[kept], output], axis=1)
    if out:
        write_atomically(out, csv_bytes(output))
        print(f"Wrote {len(output):,} rows to {out}.")
    else:
        write_csv(output, sys.stdout)


def _output_columns(answers: list[Any], targets: list[str] | None, probabilities: bool) -> dict[str, Any]:
    suffixes = [""] if len(answers) == 1 else [f"_{name}" for name in targets or range(1, len(answers) + 1)]
    output = {f"prediction{suffix}": answer.values for suffix, answer in zip(suffixes, answers, strict=True)}
    for suffix, answer in zip(suffixes, answers, strict=True):
        if probabilities:
            output |= {f"probability{suffix}_{label}": p.round(6) for label, p in answer.probabilities.items()}
    return output
