"""Numbers as people write them: decimal commas, grouped thousands, currencies and units."""

import re
from collections.abc import Mapping

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import is_bool_dtype, is_complex_dtype, is_numeric_dtype

from retroprop.tables.reading.cells import cell_error, sample, value_text
from retroprop.tables.reading.names import name_key

_GROUPING = " '’\u00a0\u202f"
_THOUSANDS = {".": f"[,{_GROUPING}]", ",": f"[.{_GROUPING}]"}  # by decimal mark
_CURRENCY = "[$€£¥₹]"
_SPACE = "[ \u00a0\u202f]?"
_UNIT = f"(?:{_CURRENCY}|%|[A-Za-zµ°][A-Za-z/²³]{{0,7}})"
_PLAIN = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|[-+]?(?i:inf|infinity)"


def _pattern(decimal: str, *, units: bool) -> str:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:{_THOUSANDS[decimal]}\d{{3}})+)"
    digits = rf"(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?"
    if units:
        return f"[-+−]?(?:{_CURRENCY}{_SPACE}-?)?{digits}(?:{_SPACE}{_UNIT})?"
    return f"[-+−]?{digits}"


NUMERAL = f"(?:{_pattern('.', units=False)}|{_pattern(',', units=False)})"
QUANTITY = f"(?:{_pattern('.', units=True)}|{_pattern(',', units=True)})"


def with_decimal_points(
    table: pd.DataFrame, decimal: str | None, earlier: Mapping[str, str], *, point_is_usual: bool
) -> tuple[pd.DataFrame, dict[str, str]]:
    """A table of text with `1.234,5` and `1,234.5` both rewritten as `1234.5`, and each column's decimal mark.

    A cell such as `1,234` follows `decimal`, or else the clear cells of its column, or else the column's `earlier`
    mark, or else the clear cells of the whole table. With none, `1.234` is taken as written if `point_is_usual`,
    and anything else is refused.
    """
    numeric = [name for name in table if sample(table[name]).str.fullmatch(QUANTITY).mean() >= 0.5]
    marked = any(table[name].str.contains(_THOUSANDS["."] + r"\d").any() for name in numeric)
    if not marked and (decimal == "." or (decimal is None and point_is_usual)):
        return table, {name: "." for name in numeric if decimal or table[name].str.contains(".", regex=False).any()}
    fits = {name: {m: table[name].str.fullmatch(_pattern(m, units=True)) for m in ".,"} for name in numeric}
    shown = {name: _marks_shown(fits[name]) for name in numeric}
    shown_anywhere = set().union(*shown.values())
    marks_by_key = {name_key(name): {mark} for name, mark in earlier.items()}
    remembered = {name: marks_by_key.get(name_key(name)) for name in numeric}
    if any(shown[name] and shown[name] != remembered[name] for name in numeric if remembered[name]):
        remembered = dict.fromkeys(numeric)  # this file is written otherwise
    table, decimals = table.copy(deep=False), {}
    for name in numeric:
        text, fit = table[name], fits[name]
        marks = {decimal} if decimal else shown[name] or remembered[name] or shown_anywhere
        if decimal and shown[name] - marks:
            raise cell_error(text, (fit["."] | fit[","]) & ~fit[decimal], f"contradicts --decimal {decimal!r}.")
        if len(marks) == 1:
            [decimals[name]] = marks
        else:
            usual = point_is_usual and "," not in shown[name]
            if (ambiguous := fit["."] & fit[","] & text.str.contains("," if usual else "[.,]")).any():
                fix = "Give the decimal mark with --decimal . or --decimal ,"
                raise cell_error(text, ambiguous, f"may hold a decimal mark or a thousands separator. {fix}")
        for mark in sorted(marks or {"."}, reverse=True):
            text = text.mask(fit[mark], _rewrite(table[name], mark))
        table[name] = text
    return table, decimals


def _marks_shown(fits: dict[str, pd.Series]) -> set[str]:
    return {mark for mark, other in (".,", ",.") if (fits[mark] & ~fits[other]).any()}


def _rewrite(text: pd.Series, decimal: str) -> pd.Series:
    return text.str.replace(rf"{_THOUSANDS[decimal]}(\d)", r"\1", regex=True).str.replace(decimal, ".")


def is_typed_number(cells: pd.Series) -> bool:
    return is_numeric_dtype(cells) and not is_bool_dtype(cells) and not is_complex_dtype(cells)


def number_unit(cells: pd.Series) -> str | None:
    """The unit written beside a column's numbers ("" for none), or None if it is not a column of numbers.

    Stray words do not change the answer: they are for `to_numbers` to refuse.
    """
    if is_typed_number(cells):
        return ""
    if (text := sample(cells)).str.fullmatch(f"(?:{_PLAIN})").all() and len(text):
        return ""
    text = text.str.normalize("NFKC")
    numerals = text.str.fullmatch(NUMERAL)
    varied = text[numerals].nunique() >= max(5, 0.8 * text.nunique())
    if numerals.mean() >= 0.5 or varied:
        return ""
    quantities = text[text.str.fullmatch(QUANTITY) & ~numerals]
    units = quantities.str.replace(r"[-+−\d.,' ]", "", regex=True).value_counts()
    if units.empty:
        return None
    # A few values with differing endings ("1st", "2nd") are labels; many are measurements.
    uniform = units.iloc[0] + numerals.sum() >= 0.9 * len(text)
    measured = len(quantities) >= 0.8 * len(text) and text.nunique() > 20 and len(units) <= 3
    return str(units.index[0]) if uniform or measured else None


def parse_numbers(cells: pd.Series, unit: str = "") -> tuple[np.ndarray, np.ndarray]:
    """The cells as float64, NaN where there is no number, and which of those hold a word instead."""
    no_words = np.zeros(len(cells), dtype=bool)
    if is_typed_number(cells):
        return cells.to_numpy(dtype=np.float64, na_value=np.nan), no_words
    text = value_text(cells)
    filled = (text != "").to_numpy()
    try:
        return _cast(text.where(filled)), no_words  # ten times faster than matching each cell first
    except pa.ArrowInvalid:
        bare = text.str.normalize("NFKC").str.replace("−", "-")
    if unit:
        bare = bare.str.replace(f" ?{re.escape(unit)} ?", "", n=1, regex=True)
    bare = bare.str.replace(r"(?i)^true$", "1", regex=True).str.replace(r"(?i)^false$", "0", regex=True)
    numbers = _cast(bare.where(bare.str.fullmatch(f"(?:{_PLAIN})")))
    if unit == "%":  # a workbook stores 12% as 0.12, and its CSV export must read the same
        numbers = np.where(text.str.endswith("%"), numbers / 100, numbers)
    return numbers, filled & np.isnan(numbers)


def to_numbers(cells: pd.Series, unit: str, fix: str) -> np.ndarray:
    """The cells as float64, NaN where missing. A word or an infinity is refused, with `fix` as advice."""
    numbers, words = parse_numbers(cells, unit)
    if words.any():
        raise cell_error(cells, words, f"is not a number, in a column of numbers. {fix}")
    if np.isinf(numbers).any():
        raise cell_error(cells, np.isinf(numbers), "is infinity or too large. Correct or empty the cell.")
    return numbers


def _cast(text: pd.Series) -> np.ndarray:
    return np.asarray(pa.array(text, type=pa.large_string()).cast(pa.float64()))
