"""Finding the table within a sheet: under its title, above its totals, between blank rows."""

import re
import warnings
from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from retroprop.tables.reading.cells import PADDING, TEXT
from retroprop.tables.reading.limits import check_shape
from retroprop.tables.reading.names import name_key
from retroprop.tables.reading.numerals import NUMERAL

HEAD_ROWS = 100  # the header is sought among these
_CELLS_AT_ONCE = 50_000
_TOTAL = r"(?:grand )?totals?:?|sum:?|summe|gesamt|totale?|totaal|итого|合计|合計"

Row = list[str]


def filled(row: Row) -> Row:
    return [text for cell in row if (text := cell.strip(PADDING))]


def count_numbers(row: Row) -> int:
    return sum(re.fullmatch(NUMERAL, cell) is not None for cell in filled(row))


def count_expected(row: Row, expected: Sequence[str]) -> int:
    return len(set(map(name_key, filled(row))) & set(map(name_key, expected)))


def find_header(head: list[Row], expected: Sequence[str]) -> int:
    """The header's position: the first row about as full as any, unless a later one has `expected` names."""
    widths = [len(filled(row)) for row in head]
    if not any(widths):
        raise ValueError("The file is empty.")
    wide = [k for k, width in enumerate(widths) if 2 * width > max(widths) or _is_over_index(head[k], widths)]
    numbers = count_numbers(head[wide[0]])
    header = wide[0]
    if count_expected(head[header], expected) < len(expected):
        narrow = [k for k in range(header) if widths[k] > 1]  # a header over rows that are too long
        # A data row may hold a name by chance, but it has numbers too.
        wordy = [k for k in wide + narrow if count_numbers(head[k]) <= numbers]
        header = max(wordy, key=lambda k: count_expected(head[k], expected))
    names = filled(head[header])
    numbered = names == [str(k) for k in range(len(names))]  # as pandas names an array's columns
    if count_numbers(names) == len(names) and not numbered and not count_expected(names, expected):
        raise ValueError(f"Row {header + 1} holds numbers where the column names should be. Add a header row.")
    return header


def _is_over_index(row: Row, widths: list[int]) -> bool:
    """True for `,x`: the header of one column beside unnamed row numbers."""
    return max(widths) == 2 and len(row) == 2 and not row[0] and bool(row[1])


def build_table(header: Row, rows: Iterable[Row], first_row: int) -> pd.DataFrame:
    """The rows as text under the header's names, "" where empty, indexed by row number in the file."""
    check_shape(1, len(header))
    cells, lengths = _gather(rows, len(header), first_row)
    table = pd.DataFrame(dict(enumerate(cells)))
    table.index = pd.RangeIndex(first_row, first_row + len(table), name="row")
    counts = (table != "").to_numpy().sum(axis=1)
    # pandas writes the missing cell of a one-column table as "", which is a row and not a blank line.
    keep = (counts > 0) | ((lengths == 1) & (len(header) == 1))
    keep[_footer(table, counts)] = False
    if not keep.any():
        raise ValueError("The table has a header but no rows.")
    if (short := keep & (lengths < max(k + 1 for k, name in enumerate(header) if name))).any():
        row = table.index[short][0]
        warnings.warn(f"Row {row} has fewer cells than the header; the rest are read as missing.", stacklevel=2)
    return _named(table if keep.all() else table[keep], header)


def _gather(rows: Iterable[Row], width: int, first_row: int) -> tuple[list[pd.Series], np.ndarray]:
    """The columns' cells, and each row's length. Batches keep few Python strings alive at a time."""
    rows, batches, lengths = iter(rows), [], list[int]()
    while batch := list(islice(rows, max(500, _CELLS_AT_ONCE // width))):
        sizes = list(map(len, batch))
        for k in np.flatnonzero(np.array(sizes) != width):
            if filled(batch[k][width:]):
                raise ValueError(
                    f"Row {first_row + len(lengths) + k} has {sizes[k]} cells, but the header has {width}. "
                    "Put quotes around values that contain the separator."
                )
            batch[k] = (batch[k] + [""] * width)[:width]
        lengths += sizes
        check_shape(len(lengths), width)
        batches.append(pc.utf8_trim(pa.array(batch, pa.list_(pa.large_string())).flatten(), PADDING))
    columns = (
        pa.chunked_array([cells.take(np.arange(k, len(cells), width)) for cells in batches], pa.large_string())
        for k in range(width)
    )
    return [pd.Series(cells, dtype=TEXT) for cells in columns], np.array(lengths)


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


def _named(table: pd.DataFrame, header: Row) -> pd.DataFrame:
    used = [bool(filled([name])) or bool((table[k] != "").any()) for k, name in enumerate(header)]
    return table.set_axis(column_names(header), axis="columns").loc[:, used]


def column_names(header: Row) -> pd.Index:
    names = pd.Index([" ".join(name.strip(PADDING).split()) or f"Unnamed: {k}" for k, name in enumerate(header)])
    if names.has_duplicates:
        name = names[names.duplicated()][0]
        raise ValueError(f"The header names more than one column {name!r}. Rename all but one.")
    return names
