"""The cells of the sheet that holds a workbook's table."""

import io
from collections.abc import Sequence

import pandas as pd
from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from retroprop.tables.reading import limits
from retroprop.tables.reading.cells import PADDING, TEXT
from retroprop.tables.reading.header import HEAD_ROWS, Grid, Row, count_expected, filled
from retroprop.tables.reading.names import name_key
from retroprop.tables.reading.sources import ZIP_SIGNATURE

WORKBOOK_SIGNATURES = (ZIP_SIGNATURE, b"\xd0\xcf\x11\xe0")


def read_workbook(content: bytes, sheet: str | None, expected: Sequence[str]) -> tuple[Grid, pd.DataFrame]:
    """The cells as text, and which of them the workbook stores as numbers."""
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        chosen = book.get_sheet_by_name(_choose_sheet(book, sheet, expected), load_merged_cells=False)
        limits.check_shape(chosen.total_height, chosen.total_width)
        values = chosen.to_python(skip_empty_area=False)
    except CalamineError as error:
        raise ValueError(f"The file is not a workbook that can be read: {error}") from error
    is_number = pd.DataFrame([[type(value) is float for value in row] for row in values])
    return Grid(pd.DataFrame(map(_row_text, values), dtype=TEXT)), is_number


def _choose_sheet(book: CalamineWorkbook, sheet: str | None, expected: Sequence[str]) -> str:
    """The sheet asked for, or else the only visible one that holds the table."""
    if sheet is not None:
        for name in book.sheet_names:
            if name_key(name) == name_key(sheet):
                return name
        raise ValueError(f"The workbook has no sheet {sheet!r}. Its sheets are {book.sheet_names}.")
    visible = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
    if len(visible) == 1:
        return visible[0]
    scores = {}
    for name in visible:
        values = book.get_sheet_by_name(name, load_merged_cells=False).to_python(nrows=HEAD_ROWS)
        head = [_row_text(row) for row in values]
        if head:
            wide = max(len(filled(row)) for row in head) > 1
            scores[name] = (max(count_expected(row, expected) for row in head), wide)
    best = [name for name, score in scores.items() if score == max(scores.values())]
    if not best:
        raise ValueError("The workbook is empty.")
    if len(best) > 1:
        raise ValueError(f"The table could be on any of the sheets {best}. Choose one with --sheet.")
    return best[0]


def _row_text(row: Sequence[object]) -> Row:
    return [_cell_text(value) for value in row]


def _cell_text(value: object) -> str:
    """A cell as the spreadsheet shows it: 7 and TRUE, not 7.0 and True."""
    if isinstance(value, bool):
        return str(value).upper()
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value).strip(PADDING)
