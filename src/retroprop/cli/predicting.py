"""`retroprop predict`."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from retroprop.cli import options


def predict(
    model: Annotated[Path, Argument(metavar="MODEL", help="A file from `retroprop fit`.")],
    data: Annotated[str, Argument(metavar="[DATA]", help="A table, or - for standard input.")] = "-",
    probabilities: Annotated[bool, Option("--probabilities", help="Add a column for each class.")] = False,
    keep: Annotated[list[str] | None, Option(help="Copy this column, such as an id, to the output.")] = None,
    sheet: options.Sheet = None,
    decimal: options.Decimal = None,
    encoding: options.Encoding = None,
) -> None:
    """Write CSV with one prediction for each row of a table, whose columns are matched by name."""
    import pandas as pd

    from retroprop.reports.spreadsheet import write_csv
    from retroprop.storage.saving import load
    from retroprop.tables.reading.files import read_table
    from retroprop.tables.reading.names import find_column

    estimator = load(model)
    if not hasattr(estimator, "predict"):
        raise ValueError(f"{model} holds a bare net or a run; predict takes a model from `retroprop fit`")
    if probabilities and not hasattr(estimator, "predict_proba"):
        raise ValueError("--probabilities is for classes, and this model predicts numbers")
    columns = estimator.preparation_.columns
    expected = columns.required if columns else ()
    table = read_table(data, sheet=sheet, decimal=decimal, encoding=encoding, expected=expected)
    kept = [find_column(table, name) for name in keep or ()]
    inputs = table if columns else table.drop(columns=kept).to_numpy(float)
    answers = pd.DataFrame(_answers(estimator, inputs, probabilities), table.index)
    write_csv(pd.concat([table[kept], answers], axis=1), sys.stdout)


def _answers(estimator: Any, inputs: Any, probabilities: bool) -> dict[str, Any]:
    outputs, coding = estimator.outputs(inputs), estimator.coding_
    predicted = coding.decode(outputs)
    targets = [predicted] if predicted.ndim == 1 else list(predicted.T)
    suffixes = [""] if len(targets) == 1 else [f"_{k}" for k in range(1, len(targets) + 1)]
    answers = {f"prediction{suffix}": values for suffix, values in zip(suffixes, targets, strict=True)}
    if probabilities:
        for suffix, labels, shares in zip(suffixes, coding.classes, coding.probabilities(outputs), strict=True):
            answers |= {f"probability{suffix}_{label}": p.round(6) for label, p in zip(labels, shares.T, strict=True)}
    return answers
