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
    fields = r"^(?P<a>\d+)(?:[:.h](?P<b>\d\d))?(?:[:.](?P<c>\d\d)\b)?"
    plain = text.str.replace(r"(:\d\d)[.,]\d+$", r"\1", regex=True).str.replace(r" ?[ap].*", "", regex=True)
    first, second, third = plain.str.extract(fields).astype(float).T.to_numpy()
    fraction = ("0." + text.str.extract(r":\d\d[.,](?P<digits>\d+)$")["digits"].fillna("0")).astype(float).to_numpy()
    afternoon = text.str.contains("p").to_numpy()
    first = np.where(text.str.contains("m"), first % 12 + 12 * afternoon, first)
    short = (first + (np.nan_to_num(second) + fraction) / 60) / (60 if short_unit == "minutes" else 1)
    return np.where(np.isnan(third), short, first + second / 60 + (third + fraction) / 3600)[codes]


def clock(hours: float) -> str:
    minutes, seconds = divmod(round(hours * 3600), 60)
    return f"{minutes // 60:02}:{minutes % 60:02}" + f":{seconds:02}" * bool(seconds)
