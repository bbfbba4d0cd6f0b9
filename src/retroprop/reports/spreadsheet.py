"""Writing CSV that is safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Iterable
from typing import TextIO

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

_TEXT = pd.StringDtype("pyarrow", na_value=np.nan)
_SIGNED_NUMBER = r"[-+](?:[\d.,][\d.,' ]*(?:[eE][-+]?\d+)?%?|inf)?"  # or a lone sign
_ROWS_AT_ONCE = 50_000


def write_csv(frame: pd.DataFrame, stream: TextIO) -> None:
    """Write a header and the rows, without the index. Text that would run as a formula gets a leading `'`."""
    stream.write(_lines([_fields(pd.Series([str(name) for name in frame.columns], dtype=_TEXT))]))
    for start in range(0, len(frame), _ROWS_AT_ONCE):
        rows = frame.iloc[start : start + _ROWS_AT_ONCE]
        stream.write(_lines(zip(*(_fields(cells) for _, cells in rows.items()), strict=True)))


def csv_bytes(frame: pd.DataFrame) -> bytes:
    write_csv(frame, text := io.StringIO())
    return text.getvalue().encode()


def _lines(rows: Iterable[Iterable[str]]) -> str:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
    return text.getvalue()


def _fields(cells: pd.Series) -> list[str]:
    if is_numeric_dtype(cells):
        return np.where(cells.isna(), "", cells.astype(str)).tolist()
    codes, distinct = pd.factorize(cells.astype(_TEXT).fillna(""))
    # The writer leaves a lone carriage return unquoted, and it would start a new row.
    text = pd.Series(distinct).str.replace(r"\r\n?", "\n", regex=True)
    formula = text.str.match(r"\s*[-+=@]") & ~text.str.fullmatch(_SIGNED_NUMBER)
    return text.mask(formula, "'" + text).to_numpy(object)[codes].tolist()
