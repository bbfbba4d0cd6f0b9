"""What `retroprop fit` prints and draws. torch and matplotlib are imported only once the table is read."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from retroprop.reports.terminal import Sheet, show
from retroprop.tables.reading.columns import Columns
from retroprop.tables.reading.target import Target

if TYPE_CHECKING:
    from retroprop.tables.estimators.book_recipe import BookModel
    from retroprop.tables.estimators.holdout import Scored

_MOST_COLUMNS_SHOWN = 100
_MOST_CLASSES_SHOWN = 8
_MOST_ROWS_SHOWN = 20
_MOST_POINTS_DRAWN = 5000
_MOST_TARGETS_DRAWN = 12


def show_reading(columns: Columns, targets: list[Target]) -> None:
    described = columns.describe()
    show(Sheet(("column", "read as", "values"), described[:_MOST_COLUMNS_SHOWN]), "")
    if len(described) > _MOST_COLUMNS_SHOWN:
        ignored = [name for name, kind, _ in described[_MOST_COLUMNS_SHOWN:] if kind == "ignored"]
        print(f"… and {len(described) - _MOST_COLUMNS_SHOWN:,} more columns; ignored: {', '.join(ignored) or 'none'}\n")
    for target in targets:
        other = "numbers" if target.task == "classes" else "classes"
        choice = f"Predicting {target.name!r} as {target.task}: {target.reason} (--task {other} overrides this)."
        show(" ".join([choice, *target.notes]))


def show_training(model: "BookModel", inputs: pd.DataFrame, targets: list[Target]) -> None:
    """The book judges a net on its training rows, and its recipe often fails on them."""
    from retroprop.tables.estimators.holdout import score

    show(f"\n{model.describe()}")
    scored = score(model, inputs, targets, targets)
    if len(inputs) <= _MOST_ROWS_SHOWN and len(targets) <= 4:
        header = [name for target in targets for name in (target.name, f"the net's {target.name}")]
        cells = [[_cell(value) for value in values] for one in scored for values in (one.target.values, one.predicted)]
        show("", Sheet(("row", *header), list(zip(map(str, inputs.index), *cells, strict=True)), len(header)))
    show(f"\nOn all {len(inputs):,} rows of the table:", _scores_sheet(scored))
    if stuck := [one.target.name for one in scored if _barely_learned(one)]:
        show(
            f"\nThe net fits {', '.join(map(repr, stuck))} poorly, even on its training rows. The book's recipe often "
            "stalls: try another --seed, --lr or --hidden, more --epochs, or the default recipe."
        )


def show_scores(held: list["Scored"]) -> None:
    if not held:
        return show("\nNo rows were held out, so there is no score on new rows.")
    show(f"\nOn {len(held[0].predicted):,} held-out rows:", _scores_sheet(held))
    for one in held:
        if one.target.task == "classes" and len(counts := one.confusion()) <= _MOST_CLASSES_SHOWN:
            lines = [(str(label), *map(str, row)) for label, row in counts.iterrows()]
            title = "\nConfusion matrix" + f" of {one.target.name!r}" * (len(held) > 1) + ":"
            show(title, Sheet(("true \\ predicted", *map(str, counts)), lines, len(counts)))


def draw(
    model: Any, columns: Columns, inputs: pd.DataFrame, targets: list[Target], held: list["Scored"], folder: Path
) -> None:
    """Several targets' figures are numbered in the order of --target, since a name may not suit a file."""
    from retroprop.reports.figures import canvas, fits
    from retroprop.tables.estimators.book_recipe import BookModel

    figures: dict[str, Any] = {}
    suffixes = [""] if len(targets) == 1 else [f"-{k + 1}" for k in range(min(len(targets), _MOST_TARGETS_DRAWN))]
    rows = slice(None, None, len(inputs) // _MOST_POINTS_DRAWN | 1)
    numeric = [(k, suffix) for k, suffix in enumerate(suffixes) if targets[k].task == "numbers"]
    if numeric and columns.number_names == columns.required and len(columns.required) == 1:
        [column] = columns.of_kind("number")
        x = columns.transform(inputs[rows])[0][:, 0]
        grid = np.linspace(np.nanmin(x), np.nanmax(x), 400)
        answers = model.answers(pd.DataFrame({column.name: grid}))
        for k, suffix in numeric:
            points, curve = (x, targets[k].values[rows]), (grid, answers[k].values)
            figures[f"curve{suffix}"] = fits.fitted_curve(points, curve, column.name, targets[k].name)
    elif numeric and isinstance(model, BookModel):
        answers = model.answers(inputs[rows])
        for k, suffix in numeric:
            values = (targets[k].values[rows], answers[k].values)
            figures[f"fitted{suffix}"] = fits.fitted_against_true(*values, targets[k].name)
    for suffix, one in zip(suffixes, held, strict=False):
        if one.target.task == "classes":
            figures[f"confusion{suffix}"] = fits.confusion_matrix(one.confusion())
        else:
            figures[f"residuals{suffix}"] = fits.residuals(one.target.values, one.predicted, one.target.name)
    if figures:
        saved = canvas.save(figures, folder)
        print("", *(f"The {name} plot is {saved / name}.png" for name in figures), sep="\n")


def _scores_sheet(scored: list["Scored"]) -> Sheet:
    baselines = dict.fromkeys("commonest class" if one.target.task == "classes" else "mean" for one in scored)
    rows = [
        (f"{one.target.name}: " * (len(scored) > 1) + name, f"{ours:,.4g}", f"{trivial:,.4g}")
        for one in scored
        for name, (ours, trivial) in one.scores.items()
    ]
    return Sheet(("score", "model", f"baseline ({' or '.join(baselines)})"), rows, 2)


def _barely_learned(one: "Scored") -> bool:
    """Whether it is less than half of the way from the baseline to a perfect score."""
    ours, trivial = one.scores["accuracy" if one.target.task == "classes" else "R²"]
    return ours - trivial <= (1 - trivial) / 2


def _cell(value: Any) -> str:
    return value if isinstance(value, str) else f"{value:,.6g}"
