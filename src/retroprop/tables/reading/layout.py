"""Cutting the table out of a file's cells: below its header, above its totals, without blank rows."""

import re
import warnings

import numpy as np
import pandas as pd

from retroprop.tables.reading.cells import PADDING
from retroprop.tables.reading.header import Grid, Header, Row, count_numbers, filled
from retroprop.tables.reading.limits import check_shape

_TOTAL = r"(?:grand )?totals?:?|sum:?|summe|gesamt|totale?|totaal|итого|合计|合計"


def cut_table(grid: Grid, header: Header) -> pd.DataFrame:
    """The rows as text under the header's names, "" where empty, indexed by row number in the file."""
    cells, names, width = grid.cells, header.names, len(header.names)
    body = cells.iloc[header.first_row :].reindex(columns=range(max(width, cells.shape[1]))).astype(cells.dtypes[0])
    body.index = pd.RangeIndex(header.first_row + 1, len(cells) + 1, name="row")
    lengths, body = body.notna().to_numpy().sum(axis=1), body.fillna("")
    is_filled = (body != "").to_numpy()
    counts = is_filled.sum(axis=1)
    keep = (counts > 0) | ((lengths == 1) & (cells.shape[1] == 1))
    keep[_footer(body, counts)] = False
    if width > 1 and (again := (body[0] == names[0]).to_numpy(copy=True)).any():
        again[again] = (body.iloc[again, :width] == names).all(axis=1)
        if again.any() and not count_numbers(names):  # as in files that were joined end to end
            warnings.warn(f"Row {body.index[again][0]} repeats the header, and is left out.", stacklevel=2)
            keep &= ~again
    if not keep.any():
        raise ValueError("The table has a header but no rows.")
    check_shape(keep.sum(), width)
    too_long = keep & is_filled[:, width:].any(axis=1)
    short = keep & (lengths < max((k + 1 for k, name in enumerate(names) if name), default=0))
    # Between spaces, nothing shows which of a short row's cells is missing.
    if (wrong := too_long | (short & (grid.separator == " "))).any():
        fix = "Put quotes around values that contain the separator" if too_long[wrong][0] else "Write NA for a gap"
        row, length = body.index[wrong][0], lengths[wrong][0]
        raise ValueError(f"Row {row} has {length} cells, but the table has {width} columns. {fix}, or remove the row.")
    if short.any():
        row = body.index[short][0]
        warnings.warn(f"Row {row} has fewer cells than the header; the rest are read as missing.", stacklevel=2)
    used = [bool(name) or is_filled[keep, k].any() for k, name in enumerate(names)]
    table = body.iloc[:, :width].set_axis(column_names(names), axis="columns").loc[:, used]
    return table if keep.all() else table[keep]


def _footer(table: pd.DataFrame, counts: np.ndarray) -> list[int]:
    """The positions of notes that a blank row sets off below the data, and of a row of totals."""
    full = np.flatnonzero(counts > 1)
    if len(full) < 2:
        return []
    last = int(full[-1])
    below = counts[last + 1 :]
    notes = last + 1 + np.flatnonzero((below > 0) & np.logical_or.accumulate(below == 0))
    footer = [int(k) for k in notes if not count_numbers(table.iloc[k].tolist())]
    column = table.iloc[:, int(np.argmax(table.iloc[last] != ""))]
    label = column.iloc[last]
    if re.fullmatch(_TOTAL, label.lower()) and (column == label).sum() == 1:
        footer.insert(0, last)
    for k in footer:
        text = filled(table.iloc[k].tolist())[0][:40]
        warnings.warn(f"Row {table.index[k]} ({text!r}) is a total or a note, and is left out.", stacklevel=2)
    return footer


def column_names(header: Row) -> pd.Index:
    names = pd.Index([" ".join(name.strip(PADDING).split()) or f"Unnamed: {k}" for k, name in enumerate(header)])
    if names.has_duplicates:
        name = names[names.duplicated()][0]
        raise ValueError(f"The header names more than one column {name!r}. Rename all but one.")
    return names
