"""Dates: recognising them, and turning each into a few numbers."""

import numpy as np
import pandas as pd
from pandas.api.types import is_datetime64_any_dtype

from retroprop.tables.reading.cells import cell_error, sample, value_text

DATE_PARTS = ("days", "year sine", "year cosine", "weekday")
TIME_PARTS = ("day sine", "day cosine")

_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_YEAR = r"(?:\d{4}|\d\d)"
_FORMS = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",
    r"[12]\d{3}-(?:0[1-9]|1[0-2])",
    rf"\d\d?/\d\d?/{_YEAR}",
    r"\d\d?[-.]\d\d?[-.]\d{4}",
    r"\d\d\.\d\d\.\d\d",
    rf"\d\d?[- ]{_MONTH}[- ]{_YEAR}",
    rf"{_MONTH}(?: \d\d?,)? \d{{4}}|{_MONTH} \d\d? \d{{4}}",
)
_DATE = rf"(?:{'|'.join(_FORMS)})(?:,?[ t]\d\d?:\d\d.*)?"
_OVER_TWELVE = r"(?:1[3-9]|[23]\d)"


def holds_dates(cells: pd.Series) -> bool:
    if is_datetime64_any_dtype(cells):
        return True
    return bool(sample(value_text(cells)).str.fullmatch(_DATE, case=False).mean() >= 0.8)


def is_day_first(cells: pd.Series) -> bool | None:
    """Whether 01/02/2024 is in February, going by the column's other dates; None if it has no such dates."""
    if is_datetime64_any_dtype(cells):
        return None
    text = value_text(cells)
    if text.str.match(rf"(?:{_OVER_TWELVE}[-/]\d|\d\d?\.\d)").any():
        return True
    if text.str.match(rf"\d\d?[-/]{_OVER_TWELVE}[-/]").any():
        return False
    if (unclear := text.str.match(r"\d\d?[-/]\d\d?[-/]")).any():
        raise cell_error(text, unclear, "may be day first or month first. Write the dates as 2024-01-31.")
    return None


def to_dates(cells: pd.Series, day_first: bool | None, fix: str) -> pd.DatetimeIndex:
    """The cells as moments in UTC, NaT where missing. Anything else is refused, with `fix` as advice."""
    if is_datetime64_any_dtype(cells):
        return pd.DatetimeIndex(pd.to_datetime(cells, utc=True)).as_unit("us")
    codes, distinct = pd.factorize(value_text(cells))
    text = pd.Series(distinct)
    if day_first is None:
        day_first = is_day_first(cells)
    order = r"\3-\2-\1" if day_first else r"\3-\1-\2"
    iso = text
    for century, years in (("19", r"69|[7-9]\d"), ("20", r"\d\d")):  # as POSIX reads two-digit years
        iso = iso.str.replace(rf"^(\d\d?)[/.](\d\d?)[/.]({years})\b", rf"\1/\2/{century}\3", regex=True)
    iso = iso.str.replace(r"^(\d\d?)[-/.](\d\d?)[-/.](\d{4})", order, regex=True)
    iso = iso.where(text.str.fullmatch(_DATE, case=False))
    dates = _parse(iso, "ISO8601")
    dates = dates.fillna(_parse(iso[dates.isna()], "mixed"))  # month names and AM/PM take the slow parser
    if (wrong := dates.isna() & (text != "")).any():
        raise cell_error(cells, wrong.to_numpy()[codes], f"is not a date like the column's others. {fix}")
    return pd.DatetimeIndex(dates).take(codes)


def date_numbers(dates: pd.DatetimeIndex, with_time: bool) -> list[np.ndarray]:
    """One array for each of DATE_PARTS, and of TIME_PARTS too if `with_time`."""
    days = ((dates - pd.Timestamp(0, unit="s", tz="UTC")) / pd.Timedelta(days=1)).to_numpy()
    year_angle, day_angle = 2 * np.pi * days / 365.2425, 2 * np.pi * (days % 1)
    numbers = [days, np.sin(year_angle), np.cos(year_angle), dates.day_of_week.to_numpy(dtype=np.float64)]
    return [*numbers, np.sin(day_angle), np.cos(day_angle)] if with_time else numbers


def _parse(text: pd.Series, form: str) -> pd.Series:
    return pd.to_datetime(text, format=form, utc=True, errors="coerce").dt.as_unit("us")
