"""Cells as text and as missing values. Within this package an empty cell is ""."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

TEXT = pd.StringDtype("pyarrow", na_value=np.nan)
PADDING = " \t\r\n\0\u00a0\u200b\u202f\u3000\ufeff"

_SPREADSHEET_ERRORS = ["#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"]
MISSING = ["", "na", "n/a", "n.a.", "<na>", "nan", "nat", "null", "\\n", "?", *_SPREADSHEET_ERRORS]
# These mean "missing" among numbers and dates, but are fair labels: "-" beside "+", "None" beside "Mild".
NO_VALUE = [*MISSING, "none", "nil", "missing", "unknown", "-", "--", "–", "—", ".", ".."]
_NO_VALUE = pa.array(NO_VALUE, pa.large_string())
_EMPTY = pa.scalar("", pa.large_string())


def as_text(cells: pd.Series) -> pd.Series:
    """Cells of any dtype as text without stray spaces."""
    return pd.Series(_in_pandas(_trimmed(cells)), cells.index, name=cells.name)


def value_text(cells: pd.Series) -> pd.Series:
    """The text of cells that should hold numbers or dates, with every spelling of "no value" emptied."""
    text = _trimmed(cells)
    return pd.Series(_in_pandas(pc.if_else(_lacks_value(text), _EMPTY, text)), cells.index, name=cells.name)


def sample(cells: pd.Series) -> pd.Series:
    """The text of about 1,000 values from all along a column: enough to tell what it holds."""
    for step in (len(cells) // 2000 | 1, 1):  # a column that is mostly empty needs a closer look
        text = _trimmed(cells.iloc[::step] if step > 1 else cells)
        values = text.filter(pc.invert(_lacks_value(text)))
        if len(values) >= 500 or step == 1:
            break
    return pd.Series(_in_pandas(values[:: len(values) // 2000 | 1]))


def _trimmed(cells: pd.Series) -> pa.Array:
    """In pyarrow, since each pandas call costs more than the work on a short column, and tables can be wide."""
    try:
        text = cells.array if cells.dtype == TEXT else cells.astype(TEXT).array
        return pc.utf8_trim(pa.array(text, pa.large_string()).fill_null(_EMPTY), PADDING)
    except (UnicodeError, TypeError, ValueError) as error:
        raise ValueError(f"Column {str(cells.name)!r} holds values that are not text or numbers.") from error


def _in_pandas(text: pa.Array) -> Any:
    return pd.array(text, TEXT)


def _lacks_value(text: pa.Array) -> pa.Array:
    return pc.is_in(pc.ascii_lower(text), _NO_VALUE)


def cell_error(cells: pd.Series, wrong: np.ndarray | pd.Series, problem: str) -> ValueError:
    """An error that points at the first of the `wrong` cells."""
    first = int(np.argmax(np.asarray(wrong)))
    value = str(cells.iloc[first])[:60]
    return ValueError(f"Column {str(cells.name)!r}, row {cells.index[first]}: {value!r} {problem}")


def first_few(words: Sequence[str], count: int = 3) -> str:
    return ", ".join(words[:count]) + ", ..." * (len(words) > count)


def masked_as_missing(values: Any) -> Any:
    """The values, with NaN in each masked cell."""
    from retroprop.networks.inputs import masked_cells  # brings in torch, which reading a file does not need

    if (mask := masked_cells(values)) is None:
        return values
    floats = isinstance(values, np.ndarray) and values.dtype.kind == "f"
    cells = np.array(values, None if floats else object)
    cells[mask] = np.nan
    return cells
