"""How each input column is read: as a number, a category, a date or a time, or not at all."""

from collections.abc import Hashable, Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, Literal

import numpy as np
import pandas as pd
from pandas.api.types import is_timedelta64_dtype

from retroprop.tables.reading import limits
from retroprop.tables.reading.cells import MISSING, as_text, first_few
from retroprop.tables.reading.dates import (
    DATE_PARTS,
    TIME_PARTS,
    date_numbers,
    first_year,
    holds_dates,
    is_day_first,
    to_dates,
)
from retroprop.tables.reading.labels import Levels, count_labels, holds_codes, label_key
from retroprop.tables.reading.names import find_columns, names_an_identifier
from retroprop.tables.reading.numerals import number_unit, to_numbers
from retroprop.tables.reading.times import clock, holds_times, short_time_unit, to_hours

_FIT_FIX = "Correct or empty the cell, or name the column in --categorical or --ignore."
_PREDICT_FIX = "Correct or empty the cell."


@dataclass(frozen=True)
class Column:
    """One column's reading. Its fields are stored in saved models."""

    name: str
    kind: Literal["number", "category", "date", "time", "ignored"]
    detail: str
    unit: str = ""  # number: what may stand beside the digits; time: what 12:30 counts
    levels: list[str] = field(default_factory=list)  # category: the labels in code order; "" is missing
    day_first: bool | None = None  # date: the order in 01/02/2024, if fitting met that form
    first_year: int | None = None  # date: the earliest that a year of two digits can be
    with_time: bool = False  # date: whether the time of day is an input

    @property
    def number_names(self) -> list[str]:
        if self.kind == "date":
            return [f"{self.name} ({part})" for part in DATE_PARTS + (TIME_PARTS if self.with_time else ())]
        if self.kind == "time":
            return [f"{self.name} ({part})" for part in ("hours", *TIME_PARTS)]
        return [self.name] if self.kind == "number" else []

    def numbers(self, cells: pd.Series) -> list[np.ndarray]:
        if self.kind == "date":
            return date_numbers(to_dates(cells, self.day_first, self.first_year, _PREDICT_FIX), self.with_time)
        if self.kind == "time":
            hours = to_hours(cells, self.unit, _PREDICT_FIX)
            return [hours, np.sin(hours * np.pi / 12), np.cos(hours * np.pi / 12)]
        return [to_numbers(_durations_in_seconds(cells), self.unit, _PREDICT_FIX)]

    def codes(self, cells: pd.Series) -> np.ndarray:
        positions, spellings = pd.factorize(as_text(cells))
        return np.array([self._levels.code(spelling) for spelling in spellings.tolist()], np.int32)[positions]

    def span(self, low: float, high: float) -> str:
        """In words, a range of the column's first number."""
        if self.kind == "date":
            return " to ".join(str(np.datetime64(int(days // 1), "D")) for days in (low, high))
        if self.kind == "time":
            return f"{clock(low)} to {clock(high)}"
        return f"{low:g} to {high:g}" + (f" {self.unit}" if self.unit not in ("", "%") else "")

    @cached_property
    def _levels(self) -> Levels:
        return Levels(self.levels)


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
        for column, label in zip(self.of_kind("number", "category", "date", "time"), labels, strict=True):
            if str(label) != column.name and labels.count(label) > 1:  # `x` may not stand in for `X` too
                raise ValueError(f"The table has no column {column.name!r}.")
        cells = {name: frame[label] for name, label in zip(self.required, labels, strict=True)}
        numbers = np.empty((len(frame), len(self.number_names)), dtype=np.float64)
        for first, column in self.by_first_number.items():
            for k, part in enumerate(column.numbers(cells[column.name]), first):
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

    @cached_property
    def by_first_number(self) -> dict[int, Column]:
        """Each column that gives numbers, by the place of its first one."""
        numeric = self.of_kind("number", "date", "time")
        return dict(zip(accumulate((len(c.number_names) for c in numeric), initial=0), numeric, strict=False))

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
    unit = number_unit(cells)
    if unit != "" and holds_times(cells):  # before units, or 3 PM would be a measurement
        return _read_times(cells)
    if unit is not None and not holds_codes(cells):
        return _read_numbers(cells, unit)
    if holds_dates(cells):
        return _read_dates(cells)
    return _read_categories(cells, asked=False)


def _read_numbers(cells: pd.Series, unit: str) -> tuple[Column, str]:
    numbers = to_numbers(cells, unit, _FIT_FIX)
    column, doubt = _with_span(Column(str(cells.name), "number", "", unit=unit), numbers)
    present = numbers[~np.isnan(numbers)]
    # Values alone cannot tell a row number from x = 1..50, so the name must say so too.
    if names_an_identifier(cells.name) and (present % 1 == 0).all() and len(np.unique(present)) > 0.9 * len(present):
        return column, doubt or "identifier or row number"
    return column, doubt


def _read_times(cells: pd.Series) -> tuple[Column, str]:
    unit = short_time_unit(cells)
    return _with_span(Column(str(cells.name), "time", "", unit=unit), to_hours(cells, unit, _FIT_FIX))


def _read_dates(cells: pd.Series) -> tuple[Column, str]:
    day_first, year = is_day_first(cells), first_year(cells)
    days = date_numbers(to_dates(cells, day_first, year, _FIT_FIX), with_time=False)[0]
    with_time = bool((days % 1 > 0).any())
    return _with_span(
        Column(str(cells.name), "date", "", day_first=day_first, first_year=year, with_time=with_time), days
    )


def _with_span(column: Column, numbers: np.ndarray) -> tuple[Column, str]:
    present = numbers[~np.isnan(numbers)]
    if not len(present):
        return Column(column.name, "ignored", "empty"), ""
    low, high, missing = present.min(), present.max(), len(numbers) - len(present)
    column = replace(column, detail=column.span(low, high) + _missing_note(missing))
    return column, "constant" if low == high and not missing else ""


def _read_categories(cells: pd.Series, *, asked: bool) -> tuple[Column, str]:
    name, text = str(cells.name), as_text(cells)
    spellings = text[~text.str.lower().isin(MISSING)]
    mostly_distinct = (distinct := spellings.nunique()) > 0.9 * len(spellings)
    if mostly_distinct and distinct >= 20 and not asked:
        return Column(name, "ignored", "identifier or free text"), ""
    labels = count_labels(text)
    missing, counts = labels.counts.pop("", 0), labels.counts
    if not counts:
        return Column(name, "ignored", "empty"), ""
    kept = [label for label, _ in counts.most_common(limits.MAX_LEVELS - bool(missing))]
    detail = f"{len(counts):,} value{'s' * (len(counts) > 1)}: {first_few([label[:20] for label in kept])}"
    if len(kept) < len(counts):
        detail += f"; the {len(counts) - len(kept):,} rarest pooled"
    if labels.joined:
        detail += f"; {labels.joined}"
    levels = sorted(kept, key=label_key) + [""] * bool(missing)
    column = Column(name, "category", detail + _missing_note(missing), levels=levels)
    if len(levels) == 1:
        return column, "constant"
    return column, "identifier" if mostly_distinct and names_an_identifier(name) and not asked else ""


def _durations_in_seconds(cells: pd.Series) -> pd.Series:
    return cells.dt.total_seconds() if is_timedelta64_dtype(cells) else cells


def _missing_note(missing: int) -> str:
    return f"; {missing:,} missing" if missing else ""
