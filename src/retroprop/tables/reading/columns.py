"""How each input column is read: as a number, a category or a date, or not at all."""

from collections.abc import Hashable, Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np
import pandas as pd
from pandas.api.types import is_timedelta64_dtype

from retroprop.tables.reading import limits
from retroprop.tables.reading.cells import TEXT, as_text, label_keys
from retroprop.tables.reading.dates import DATE_PARTS, TIME_PARTS, date_numbers, holds_dates, is_day_first, to_dates
from retroprop.tables.reading.names import find_columns, names_an_identifier
from retroprop.tables.reading.numerals import number_unit, parse_numbers, to_numbers

_FIT_FIX = "Correct or empty the cell, or name the column in --categorical or --ignore."
_PREDICT_FIX = "Correct or empty the cell."


@dataclass(frozen=True)
class Column:
    """One column's reading. Its fields are stored in saved models."""

    name: str
    kind: Literal["number", "category", "date", "ignored"]
    detail: str
    unit: str = ""  # number: what may stand beside the digits
    levels: list[str] = field(default_factory=list)  # category: the keys in code order; "" is missing
    day_first: bool | None = None  # date: the order in 01/02/2024, if fitting met that form
    with_time: bool = False  # date: whether the time of day is an input

    @property
    def number_names(self) -> list[str]:
        if self.kind == "date":
            return [f"{self.name} ({part})" for part in DATE_PARTS + (TIME_PARTS if self.with_time else ())]
        return [self.name] if self.kind == "number" else []

    def numbers(self, cells: pd.Series) -> list[np.ndarray]:
        if self.kind == "date":
            return date_numbers(to_dates(cells, self.day_first, _PREDICT_FIX), self.with_time)
        return [to_numbers(_durations_in_seconds(cells), self.unit, _PREDICT_FIX)]

    def span(self, low: float, high: float) -> str:
        return f"{low:g} to {high:g}"

    def codes(self, cells: pd.Series) -> np.ndarray:
        positions, keys = _category_keys(cells)
        return pd.Index(self.levels, dtype=TEXT).get_indexer(keys)[positions]


@dataclass(frozen=True)
class Columns:
    """The readings of a table's input columns, decided on the training rows and applied to any others."""

    columns: list[Column]

    @classmethod
    def fit(
        cls, frame: pd.DataFrame, *, categorical: Iterable[Hashable] = (), ignore: Iterable[Hashable] = ()
    ) -> "Columns":
        limits.check_shape(*frame.shape)
        if frame.empty:
            raise ValueError("The table has no rows." if len(frame.columns) else "The table has no inputs.")
        categories, ignored = set(find_columns(frame, categorical)), set(find_columns(frame, ignore))
        readings = [
            (Column(str(label), "ignored", "as asked"), "")
            if label in ignored
            else _read(frame[label], label in categories)
            for label in find_columns(frame, frame.columns)
        ]
        columns = [Column(c.name, "ignored", doubt) if doubt else c for c, doubt in readings]
        if not cls(columns).required:  # a lone `id` is the input, and in a single row all is constant
            columns = [column for column, _ in readings]
        fitted = cls(columns)
        if not fitted.required:
            reasons = "; ".join(f"{c.name!r}: {c.detail}" for c in columns[:10])
            raise ValueError(f"No column can serve as an input ({reasons}).")
        inputs = len(fitted.number_names) + sum(fitted.level_counts)
        limits.check_limit(inputs, limits.MAX_INPUTS, "inputs (numbers and category levels)")
        return fitted

    def transform(self, frame: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """Numbers, float64 [rows, k] with NaN for missing, and codes, int32 [rows, c].

        Code -1 stands for a value that fitting never met, or met too rarely to give it a level.
        """
        labels = find_columns(frame, self.required)
        for column, label in zip(self.of_kind("number", "category", "date"), labels, strict=True):
            if str(label) != column.name and labels.count(label) > 1:  # `x` may not stand in for `X` too
                raise ValueError(f"The table has no column {column.name!r}.")
        cells = {name: frame[label] for name, label in zip(self.required, labels, strict=True)}
        numbers = np.empty((len(frame), len(self.number_names)), dtype=np.float64)
        parts = (part for column in self.of_kind("number", "date") for part in column.numbers(cells[column.name]))
        for k, part in enumerate(parts):
            numbers[:, k] = part
        codes = np.empty((len(frame), len(self.level_counts)), dtype=np.int32)
        for k, column in enumerate(self.of_kind("category")):
            codes[:, k] = column.codes(cells[column.name])
        return numbers, codes

    @property
    def required(self) -> list[str]:
        return [column.name for column in self.columns if column.kind != "ignored"]

    @property
    def number_names(self) -> list[str]:
        return [name for column in self.columns for name in column.number_names]

    @property
    def level_counts(self) -> list[int]:
        return [len(column.levels) for column in self.of_kind("category")]

    def describe(self) -> list[tuple[str, str, str]]:
        return [(column.name, column.kind, column.detail) for column in self.columns]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Columns":
        try:
            return cls([Column(**column) for column in stored["columns"]])
        except (KeyError, TypeError) as error:
            raise ValueError(f"The stored description of the columns is damaged: {error}") from error

    def of_kind(self, *kinds: str) -> list[Column]:
        return [column for column in self.columns if column.kind in kinds]


def _read(cells: pd.Series, categorical: bool) -> tuple[Column, str]:
    """A column's reading, and the reason, if any, to leave it out where the table has other inputs."""
    cells = _durations_in_seconds(cells)
    if categorical or isinstance(cells.dtype, pd.CategoricalDtype):
        return _read_categories(cells, asked=categorical)
    if (unit := number_unit(cells)) is not None:
        return _read_numbers(cells, unit)
    if holds_dates(cells):
        return _read_dates(cells)
    return _read_categories(cells, asked=False)


def _read_numbers(cells: pd.Series, unit: str) -> tuple[Column, str]:
    name, numbers = str(cells.name), to_numbers(cells, unit, _FIT_FIX)
    present = numbers[~np.isnan(numbers)]
    if not len(present):
        return Column(name, "ignored", "empty"), ""
    missing = len(numbers) - len(present)
    span = f"{present.min():g} to {present.max():g}" + (f" {unit}" if unit not in ("", "%") else "")
    column = Column(name, "number", span + _missing_note(missing), unit=unit)
    if not missing and present.min() == present.max():
        return column, "constant"
    # Values alone cannot tell a row number from x = 1..50, so the name must say so too.
    if names_an_identifier(name) and (present % 1 == 0).all() and len(np.unique(present)) > 0.9 * len(present):
        return column, "identifier or row number"
    return column, ""


def _read_dates(cells: pd.Series) -> tuple[Column, str]:
    name, day_first = str(cells.name), is_day_first(cells)
    dates = to_dates(cells, day_first, _FIT_FIX).dropna()
    if dates.empty:
        return Column(name, "ignored", "empty"), ""
    detail = f"{dates.min().date()} to {dates.max().date()}" + _missing_note(len(cells) - len(dates))
    with_time = bool((dates != dates.normalize()).any())
    column = Column(name, "date", detail, day_first=day_first, with_time=with_time)
    return column, "constant" if dates.min() == dates.max() else ""


def _read_categories(cells: pd.Series, *, asked: bool) -> tuple[Column, str]:
    name, (positions, keys) = str(cells.name), _category_keys(cells)
    counts = pd.Series(np.bincount(positions)).groupby(keys.array).sum()
    missing = int(counts.get("", 0))
    counts = counts.drop("", errors="ignore")
    if counts.empty:
        return Column(name, "ignored", "empty"), ""
    mostly_distinct = len(counts) > 0.9 * counts.sum()
    if mostly_distinct and len(counts) >= 20 and not asked:
        return Column(name, "ignored", "identifier or free text"), ""
    kept = counts.sort_values(ascending=False, kind="stable").index[: limits.MAX_LEVELS - bool(missing)]
    examples = ", ".join(keys.index[keys == key][0][:20] for key in kept[:3]) + ", ..." * (len(kept) > 3)
    detail = f"{len(counts):,} value{'s' * (len(counts) > 1)}: {examples}"
    if len(kept) < len(counts):
        detail += f"; the {len(counts) - len(kept):,} rarest pooled"
    levels = sorted(kept) + [""] * bool(missing)
    column = Column(name, "category", detail + _missing_note(missing), levels=levels)
    if len(levels) == 1:
        return column, "constant"
    return column, "identifier" if mostly_distinct and names_an_identifier(name) and not asked else ""


def _category_keys(cells: pd.Series) -> tuple[np.ndarray, pd.Series]:
    """Each cell's position among the distinct cells, and their keys: one for 7, "7.0" and "007"."""
    positions, distinct = pd.factorize(as_text(cells))
    keys = label_keys(pd.Series(distinct))
    digits = keys[keys.str.fullmatch(r"(?:[-+]?[\d.]+(?:e[-+]?\d+)?|true|false)")]
    numbers, _ = parse_numbers(digits)
    exact = np.abs(numbers) < 1e15  # longer codes would lose digits
    keys.loc[digits.index[exact]] = [f"{number + 0.0:.15g}" for number in numbers[exact]]
    return positions, keys.set_axis(distinct)


def _durations_in_seconds(cells: pd.Series) -> pd.Series:
    return cells.dt.total_seconds() if is_timedelta64_dtype(cells) else cells


def _missing_note(missing: int) -> str:
    return f"; {missing:,} missing" if missing else ""
