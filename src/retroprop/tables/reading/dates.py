"""Dates: recognising them, and turning each into a few numbers."""

import re
from datetime import date
from itertools import groupby

import numpy as np
import pandas as pd
from pandas.api.types import is_datetime64_any_dtype

from retroprop.tables.reading.cells import TEXT, cell_error, sample, value_text
from retroprop.tables.reading.times import holds_times

DATE_PARTS = ("days", "year sine", "year cosine", "weekday")
TIME_PARTS = ("day sine", "day cosine")

DATE_ORDERS = ("dmy", "mdy", "ymd")

_MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
_MONTH = f"(?:{'|'.join(_MONTHS)})[A-Z]*"
_BEFORE_YEAR = rf"\d\d?[-/.]\d\d?|\d\d?[-/ ]{_MONTH}|{_MONTH} \d\d?,?"
_UP_TO_TWELVE = r"(?:0?[1-9]|1[0-2])"
_FORMS = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",
    r"[12]\d{3}-(?:0[1-9]|1[0-2])",
    rf"(?:{_BEFORE_YEAR})[-/. ]\d{{4}}",
    r"\d\d?/\d\d?/\d\d|\d\d\.\d\d\.\d\d",
    rf"(?:\d\d?[-.]{_UP_TO_TWELVE}[-.]|{_UP_TO_TWELVE}-[0-3]?\d-)\d\d",  # and not a code such as 20-45-77
    rf"{_MONTH}-\d\d|\d\d{_MONTH}\d\d(?:\d\d)?",  # as Excel and SAS write them
    rf"(?:\d\d?[-/ ]{_MONTH}[-/ ]|{_MONTH} \d\d?,? )\d\d",
    rf"{_MONTH} \d{{4}}",
)
DATE = rf"(?i:(?:{'|'.join(_FORMS)})(?:,?[ T]\d\d?[:.]\d\d.*)?)"
_THREE_NUMBERS = r"^(?P<first>\d\d?)[-/.](?P<second>\d\d?)[-/.](?P<third>\d{4}|\d\d?)\b"
_OVER_TWELVE = r"(?:1[3-9]|[23]\d)"
_ORDER_FIX = "Give --date-order dmy, mdy or ymd, or write the dates as 2024-01-31."


def holds_dates(cells: pd.Series) -> bool:
    if is_datetime64_any_dtype(cells):
        return True
    return bool(sample(cells).str.fullmatch(DATE).mean() >= 0.8)


def is_day_first(cells: pd.Series) -> bool | None:
    """Whether 01/02/2024 is in February, going by the column's other dates; None if it has no such dates."""
    if is_datetime64_any_dtype(cells):
        return None
    text = value_text(cells)
    first, _, third = sample(cells).str.extract(_THREE_NUMBERS).astype(float).T.to_numpy()
    days = np.unique(third[third > 0])  # if the last number behaves like a day, and the first one does not
    if len(days) and days[-1] <= 31 and (len(days) >= max(20, 2 * len(np.unique(first))) or (first > 31).any()):
        raise cell_error(text, text.str.match(r"\d\d?[-/.]"), f"may have the year first. {_ORDER_FIX}")
    if text.str.match(rf"(?:{_OVER_TWELVE}[-/]\d|\d\d?\.\d)").any():
        return True
    if text.str.match(rf"\d\d?[-/]{_OVER_TWELVE}[-/]").any():
        return False
    if (unclear := text.str.match(r"\d\d?[-/]\d\d?[-/]")).any():
        raise cell_error(text, unclear, f"may be day first or month first. {_ORDER_FIX}")
    return None


def with_clear_dates(cells: pd.Series, order: str) -> pd.Series:
    """Dates such as 01/02/2024, whose parts stand in `order`, rewritten so that they have only one reading."""

    def rewrite(match: re.Match[str]) -> str:
        day, month, year = (match[order.index(part) + 1] for part in "dmy")
        if len(year) == 4:
            return f"{year}-{month}-{day}"
        return f"{day} {_MONTHS[int(month) - 1]} {year}" if 1 <= int(month) <= 12 else f"{match[0]} ({order})"

    if cells.dtype != TEXT or holds_times(cells) or not holds_dates(cells):
        return cells
    return cells.str.replace(_THREE_NUMBERS, rewrite, regex=True)


def first_year(cells: pd.Series) -> int:
    """The first of the hundred years that two digits can name in this column.

    The column's years are kept together, so 98, 99, 00 and 01 follow each other. They end in the past, or
    else, if they span under 40 years, in the next 10.
    """
    text = _spelled_out(value_text(pd.Series(cells.unique())))
    short = np.unique(text.str.extract(rf"^(?:{_BEFORE_YEAR})[-/. ](?P<year>\d\d)\b")["year"].dropna().astype(int))
    today = date.today().year
    if not len(short):
        years = text.str.extract(r"\b(?P<year>\d{4})\b")["year"].dropna().astype(int)
        return int(years.min() + years.max()) // 2 - 50 if len(years) else today - 79
    gaps = np.diff(short, append=short[0] + 100)
    gap, last = int(gaps.max()), int(short[gaps.argmax()])
    latest = today + 10 if gap > 60 else today
    last = latest - (latest - last) % 100
    return last + (gap + 1) // 2 - 100


def to_dates(cells: pd.Series, day_first: bool | None, first_year: int | None, fix: str) -> pd.DatetimeIndex:
    """The cells as moments in UTC, NaT where missing. Anything else is refused, with `fix` as advice.

    Without a `first_year`, 01/02/69 is in 1969, as POSIX has it, and pandas decides about 1 Feb 69.
    """
    if is_datetime64_any_dtype(cells):
        return pd.DatetimeIndex(pd.to_datetime(cells, utc=True)).as_unit("us")
    codes, distinct = pd.factorize(value_text(cells))
    text = iso = _spelled_out(pd.Series(distinct))
    if day_first is None:
        day_first = is_day_first(cells)
    before, start = (_BEFORE_YEAR, first_year) if first_year else (r"\d\d?[-/.]\d\d?", 1969)
    for century, years in groupby(range(start, start + 100), lambda year: year // 100):
        digits = "|".join(f"{year % 100:02}" for year in years)
        iso = iso.str.replace(rf"^({before})[-/. ]({digits})\b", rf"\1 {century}\2", regex=True)
    iso = iso.str.replace(r"^(\d\d?)[-/.](\d\d?)[-/. ](\d{4})", r"\3-\2-\1" if day_first else r"\3-\1-\2", regex=True)
    iso = iso.str.replace(r"([ T]\d\d?)\.(\d\d)\.(\d\d)$", r"\1:\2:\3", regex=True)
    iso = iso.str.replace(r"([ T]\d\d?)\.(\d\d)$", r"\1:\2", regex=True).where(text.str.fullmatch(DATE))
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


def _spelled_out(text: pd.Series) -> pd.Series:
    """In capitals, with Jun-70 and 01JUN70 both as 01 JUN 70."""
    text = text.str.upper().str.replace(rf"^({_MONTH})-(\d\d)$", r"01 \1 \2", regex=True)
    return text.str.replace(rf"^(\d\d)({_MONTH})(\d)", r"\1 \2 \3", regex=True)


def _parse(text: pd.Series, form: str) -> pd.Series:
    return pd.to_datetime(text, format=form, utc=True, errors="coerce").dt.as_unit("us")
