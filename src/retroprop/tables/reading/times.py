"""Times of day, and durations that are written like them."""

import numpy as np
import pandas as pd

from retroprop.tables.reading.cells import cell_error, sample, value_text

_WITH_COLONS = r"\d{1,3}[:h][0-5]\d(?::[0-5]\d)?(?:[.,]\d+)?"
_WITH_DOTS = r"(?:[01]?\d|2[0-4])\.[0-5]\d\.[0-5]\d"
_TWELVE_HOURS = r"(?:0?\d|1[0-2])(?:[:.][0-5]\d){0,2} ?[aApP]\.?[mM]\.?"
TIME = f"(?:{_WITH_COLONS}|{_WITH_DOTS}|{_TWELVE_HOURS})"
_DOTTED_DATE = r"(?:0?[1-9]|[12]\d)\.(?:0[1-9]|1[0-2])\.\d\d"


def holds_times(cells: pd.Series) -> bool:
    """10.03.04 is a date, unless other cells of its column can only be times."""
    text = sample(cells)
    only_times = text.str.fullmatch(TIME) & ~text.str.fullmatch(_DOTTED_DATE)
    return bool(text.str.fullmatch(TIME).mean() >= 0.8 and only_times.mean() > 0.2)


def short_time_unit(cells: pd.Series) -> str:
    """What 12:30 counts: hours, but minutes in a column that also holds 59:30 and 1:02:03, or 12:30.5."""
    text = value_text(cells)
    beside_hours = text.str.fullmatch(r"(?:2[5-9]|[3-5]\d):\d\d").any() and text.str.match(r"\d+:\d\d:").any()
    return "minutes" if beside_hours or text.str.fullmatch(r"\d+:\d\d[.,]\d+").any() else "hours"


def to_hours(cells: pd.Series, short_unit: str, fix: str) -> np.ndarray:
    """The cells as hours since midnight, NaN where missing. Anything else is refused, with `fix` as advice."""
    codes, distinct = pd.factorize(value_text(cells))
    text = pd.Series(distinct).str.lower()
    if (wrong := ~text.str.fullmatch(TIME) & (text != "")).any():
        raise cell_error(cells, wrong.to_numpy()[codes], f"is not a time like the column's others. {fix}")
    digits = text.str.replace(r" ?[ap].*", "", regex=True).str.replace("h", ":").str.replace(",", ".")
    is_twelve_hour = text.str.contains("m")
    digits = digits.mask(is_twelve_hour | text.str.fullmatch(r"\d+[.h]\d\d\.\d\d"), digits.str.replace(".", ":"))
    fields = digits.where(text != "").str.split(":", expand=True).reindex(columns=range(3)).astype(float)
    fields[0] = fields[0].mask(is_twelve_hour, fields[0] % 12 + 12 * text.str.contains("p"))
    hours = (fields / [1, 60, 3600]).sum(axis=1, min_count=1)
    return hours.mask(fields[2].isna() & (short_unit == "minutes"), hours / 60).to_numpy()[codes]


def clock(hours: float) -> str:
    minutes, seconds = divmod(round(hours * 3600), 60)
    return f"{minutes // 60:02}:{minutes % 60:02}" + f":{seconds:02}" * bool(seconds)
