"""Cells as text, as missing values and as categories. Within this package an empty cell is ""."""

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


def sample(text: pd.Series) -> pd.Series:
    """Up to about 1,000 filled cells from all along a column: enough to tell what it holds."""
    filled = np.flatnonzero(text != "")
    return text.iloc[filled[:: max(1, len(filled) // 1000)]]


def label_keys(text: pd.Series) -> pd.Series:
    """One key for labels that differ in case, spacing, Unicode form or a final `.` or `.0`; "" if missing."""
    keys = text.str.lower()
    if keys.str.contains(r"[^ -~]").any():
        keys = text.str.normalize("NFKC").str.casefold().astype(TEXT)
    keys = keys.str.replace(r"\s+", " ", regex=True).str.replace(r"^(-?\d+)\.0+$", r"\1", regex=True)
    return keys.mask(keys.isin(MISSING), "").str.replace(r"([a-z])\.$", r"\1", regex=True)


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
