"""Cells as text and as missing values. Within this package an empty cell is ""."""

from typing import Any

import numpy as np
import pandas as pd

from retroprop.networks.inputs import masked_cells

TEXT = pd.StringDtype("pyarrow", na_value=np.nan)
PADDING = " \t\r\n\0\u00a0\u200b\u202f\u3000\ufeff"

_SPREADSHEET_ERRORS = ["#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"]
MISSING = ["", "na", "n/a", "n.a.", "<na>", "nan", "nat", "null", "\\n", "?", *_SPREADSHEET_ERRORS]
# These mean "missing" among numbers and dates, but are fair labels: "-" beside "+", "None" beside "Mild".
NO_VALUE = [*MISSING, "none", "nil", "missing", "unknown", "-", "--", "–", "—", ".", ".."]


def as_text(cells: pd.Series) -> pd.Series:
    """Cells of any dtype as text without stray spaces."""
    try:
        return cells.astype(TEXT).fillna("").str.strip(PADDING)
    except (UnicodeError, TypeError, ValueError) as error:
        raise ValueError(f"Column {str(cells.name)!r} holds values that are not text or numbers.") from error


def value_text(cells: pd.Series) -> pd.Series:
    """The text of cells that should hold numbers or dates, with every spelling of "no value" emptied."""
    text = as_text(cells)
    return text.mask(text.str.lower().isin(NO_VALUE), "")


def sample(cells: pd.Series) -> pd.Series:
    """The text of about 1,000 values from all along a column: enough to tell what it holds."""
    text = value_text(cells.iloc[:: len(cells) // 2000 | 1])
    if len(text) < len(cells) and (text != "").sum() < 500:  # a column that is mostly empty
        text = value_text(cells)
    filled = np.flatnonzero(text != "")
    return text.iloc[filled[:: max(1, len(filled) // 1000)]]


def cell_error(cells: pd.Series, wrong: np.ndarray | pd.Series, problem: str) -> ValueError:
    """An error that points at the first of the `wrong` cells."""
    first = int(np.argmax(np.asarray(wrong)))
    value = str(cells.iloc[first])[:60]
    return ValueError(f"Column {str(cells.name)!r}, row {cells.index[first]}: {value!r} {problem}")


def masked_as_missing(values: Any) -> Any:
    """The values, with NaN in each masked cell."""
    if (mask := masked_cells(values)) is None:
        return values
    floats = isinstance(values, np.ndarray) and values.dtype.kind == "f"
    cells = np.array(values, None if floats else object)
    cells[mask] = np.nan
    return cells
