"""The column to predict: finding it, and telling classes from numbers."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from retroprop.tables.reading.cells import as_text, label_keys
from retroprop.tables.reading.limits import MAX_CLASSES
from retroprop.tables.reading.names import find_column, names_an_identifier
from retroprop.tables.reading.numerals import number_unit, parse_numbers, to_numbers

Task = Literal["classes", "numbers"]
_FEW_VALUES = 10  # the ten digits are classes; more whole numbers than that are usually counts


@dataclass(frozen=True)
class Target:
    inputs: pd.DataFrame  # without the target, and without the rows where it is missing
    values: np.ndarray  # float64, or an object array of labels in their commonest spelling
    name: str
    task: Task
    reason: str
    dropped_rows: int


def split_target(frame: pd.DataFrame, target: str, task: Task | None = None) -> Target:
    """Part a table into inputs and target. `task` overrides what the target's values suggest."""
    if task not in (None, "classes", "numbers"):
        raise ValueError(f"The task must be 'classes' or 'numbers', not {task!r}.")
    label = find_column(frame, target)
    cells, name = frame[label], str(label)
    unit = number_unit(cells)
    numbers_asked = task == "numbers"
    task, reason = (task, "as asked") if task else _infer_task(cells, unit)
    if task == "numbers":
        values = to_numbers(cells, unit or "", "Correct or empty the cell, or use --task classes.")
    else:
        values = _labels(cells)
    present = ~pd.isna(values)
    values = values[present]
    _check_learnable(name, values, task, numbers_asked)
    return Target(frame.drop(columns=[label])[present], values, name, task, reason, int((~present).sum()))


def _infer_task(cells: pd.Series, unit: str | None) -> tuple[Task, str]:
    if unit is None or isinstance(cells.dtype, pd.CategoricalDtype):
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


def _labels(cells: pd.Series) -> np.ndarray:
    """Each cell's label in the commonest of its spellings; None where missing."""
    positions, distinct = pd.factorize(as_text(cells))
    spellings = pd.DataFrame({"text": distinct, "count": np.bincount(positions)})
    spellings["key"] = label_keys(spellings["text"])
    commonest = spellings.sort_values("count", ascending=False, kind="stable").groupby("key")["text"]
    labels = commonest.transform("first").sort_index().to_numpy(dtype=object)
    return np.where(spellings["key"] == "", np.array(None), labels)[positions]


def _check_learnable(name: str, values: np.ndarray, task: Task, numbers_asked: bool) -> None:
    distinct = pd.unique(values)
    if len(distinct) < 2:
        holds = f"only one value, {str(distinct[0])!r}" if len(distinct) else "no values"
        raise ValueError(f"The target {name!r} has {holds}, so there is nothing to learn.")
    mostly_distinct = len(distinct) >= 20 and len(distinct) > 0.9 * len(values)
    labels_rows = task == "classes" or (names_an_identifier(name) and (values % 1 == 0).all())
    if mostly_distinct and labels_rows and not numbers_asked:
        raise ValueError(
            f"The target {name!r} looks like an identifier: it has {len(distinct):,} different values "
            f"in {len(values):,} rows. Choose another column."
        )
    if task == "classes" and len(distinct) > MAX_CLASSES:
        raise ValueError(f"The target {name!r} has {len(distinct):,} classes; the limit is {MAX_CLASSES:,}.")
