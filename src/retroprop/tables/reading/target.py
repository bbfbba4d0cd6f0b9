"""The columns to predict: finding them, and telling classes from numbers."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd

from retroprop.tables.reading.cells import as_text
from retroprop.tables.reading.labels import count_labels, holds_codes, label_key
from retroprop.tables.reading.limits import MAX_CLASSES
from retroprop.tables.reading.names import find_columns, names_an_identifier
from retroprop.tables.reading.numerals import number_unit, parse_numbers, to_numbers

Task = Literal["classes", "numbers"]
_FEW_VALUES = 10  # the ten digits are classes; more whole numbers than that are usually counts


@dataclass(frozen=True)
class Target:
    name: str
    values: np.ndarray  # float64, or an object array of labels in their commonest spelling
    task: Task
    reason: str
    notes: list[str]  # what was decided about doubtful cells


def split_targets(
    frame: pd.DataFrame, names: Sequence[str], task: Task | None = None, labels: Collection[str] = ()
) -> tuple[pd.DataFrame, list[Target]]:
    """Part a table into inputs and targets, without the rows where a target is missing.

    `task` overrides what the targets' values suggest. `labels` are classes even if they look missing, as NA does.
    """
    if task not in (None, "classes", "numbers"):
        raise ValueError(f"The task must be 'classes' or 'numbers', not {task!r}.")
    found = find_columns(frame, names)
    if len(set(found)) < len(found):
        raise ValueError("--target names one column twice.")
    targets = [_read_target(frame[column], task, labels) for column in found]
    present = np.logical_and.reduce([~pd.isna(target.values) for target in targets])
    targets = [replace(target, values=target.values[present]) for target in targets]
    for target in targets:
        _check_learnable(target, numbers_asked=task == "numbers")
    return frame.drop(columns=found)[present], targets


def _read_target(cells: pd.Series, task: Task | None, labels: Collection[str]) -> Target:
    unit, text, notes = number_unit(cells), as_text(cells), []
    task, reason = (task, "as asked") if task else _infer_task(cells, unit)
    if task == "numbers":
        values = to_numbers(cells, unit or "", "Correct or empty the cell, or use --task classes.")
    else:
        read = count_labels(text, labels)
        values = text.map(read.of_spelling).to_numpy(object)
        values[values == ""] = None
        notes += [f"{read.joined}."] if read.joined else []
        notes += [
            f"{label!r} is read as a class, like the codes beside it. If it means missing, give --missing {label}."
            for label in read.counts
            if label and not label_key(label) and label not in labels
        ]
        if alike := read.alike():
            notes.append(f"{' and '.join(map(repr, alike))} are different classes, since neither is a rare spelling.")
    if (absent := pd.isna(values)).any():
        notes.append(f"{absent.sum():,} rows without a target are left out.")
        if task == "classes" and (words := [word for word in text[absent].unique() if word.isalpha()]):
            notes.append(f"If {words[0]!r} is a class and not a missing value, give --label {words[0]}.")
    return Target(str(cells.name), values, task, reason, notes)


def _infer_task(cells: pd.Series, unit: str | None) -> tuple[Task, str]:
    if unit is None or isinstance(cells.dtype, pd.CategoricalDtype) or holds_codes(cells):
        return "classes", "its values are labels"
    numbers, words = parse_numbers(cells, unit)
    numbers = numbers[~np.isnan(numbers)]
    distinct = np.unique(numbers)
    if np.isinf(distinct).any() or 0 < words.sum() < max(2, 0.02 * len(cells)):
        return "numbers", "nearly all its values are numbers"  # reading them points at the stray cell
    if (distinct != np.round(distinct)).any():
        return "numbers", "its values have fractions"
    repeated = len(distinct) <= max(2, len(numbers) / 2)
    if repeated and as_text(cells).str.match(r"0\d").any():
        return "classes", "its values are codes with leading zeros"
    if repeated and len(distinct) <= _FEW_VALUES:
        return ("classes", "its values are labels" if words.any() else f"it has only {len(distinct)} whole numbers")
    return "numbers", f"it has {len(distinct):,} different numbers"


def _check_learnable(target: Target, numbers_asked: bool) -> None:
    name, values, task = target.name, target.values, target.task
    distinct = pd.unique(values)
    if len(distinct) < 2:
        holds = f"only one value, {str(distinct[0])!r}" if len(distinct) else "no values"
        raise ValueError(" ".join([f"The target {name!r} has {holds}, so there is nothing to learn.", *target.notes]))
    mostly_distinct = len(distinct) >= 20 and len(distinct) > 0.9 * len(values)
    labels_rows = task == "classes" or (names_an_identifier(name) and (values % 1 == 0).all())
    if mostly_distinct and labels_rows and not numbers_asked:
        raise ValueError(
            f"The target {name!r} looks like an identifier: it has {len(distinct):,} different values "
            f"in {len(values):,} rows. Choose another column."
        )
    if task == "classes" and len(distinct) > MAX_CLASSES:
        raise ValueError(f"The target {name!r} has {len(distinct):,} classes; the limit is {MAX_CLASSES:,}.")
