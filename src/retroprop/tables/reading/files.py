"""Reading a user's table from CSV, TSV, a workbook or Parquet."""

import csv
import io
import re
import sys
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import chardet
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from retroprop.tables.reading import limits
from retroprop.tables.reading.layout import (
    HEAD_ROWS,
    Row,
    build_table,
    column_names,
    count_expected,
    count_numbers,
    filled,
    find_header,
)
from retroprop.tables.reading.names import name_key
from retroprop.tables.reading.numerals import with_decimal_points

_SEPARATORS = "\t;|,"  # the comma loses ties, because it is also a decimal mark
# One code page only: given a choice, detectors take the few accents of a Western table for Czech or Russian.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_table(
    source: str | Path,
    *,
    sheet: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    expected: Sequence[str] = (),
) -> pd.DataFrame:
    """Read a file, or standard input for "-". Its content decides the format, not its name.

    Parquet keeps its types. Other cells stay text, so that labels keep their spelling; only numbers are
    rewritten, with a decimal point and no thousands separator. Empty cells are NaN. The index holds the
    rows' numbers in the file. `expected` names columns that help to find the header and the sheet.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"The decimal mark must be '.' or ',', not {decimal!r}.")
    content = _read_bytes(source)
    if content.startswith(_WORKBOOK_SIGNATURES):
        table = _read_workbook(content, sheet, decimal, expected)
    elif sheet is not None:
        raise ValueError(f"--sheet {sheet} was given, but {source} is not a workbook.")
    elif content.startswith(b"PAR1\x15") or content.endswith(b"\0PAR1"):
        return _read_parquet(content)
    else:
        table = _read_delimited(content, encoding, decimal, expected)
    return table.mask(table == "")


def _read_bytes(source: str | Path) -> bytes:
    try:
        if str(source) == "-":
            content = sys.stdin.buffer.read(limits.MAX_BYTES + 1)
        else:
            limits.check_limit(Path(source).stat().st_size, limits.MAX_BYTES, "bytes")
            with Path(source).open("rb") as stream:
                content = stream.read(limits.MAX_BYTES + 1)  # a pipe does not tell its size
    except FileNotFoundError:
        raise FileNotFoundError(f"There is no file {source}.") from None
    except OSError as error:
        raise ValueError(f"Cannot read {source}: {error.strerror}.") from error
    limits.check_limit(len(content), limits.MAX_BYTES, "bytes")
    return content


def _read_delimited(content: bytes, encoding: str | None, decimal: str | None, expected: Sequence[str]) -> pd.DataFrame:
    limits.check_limit(content.count(b"\n") - HEAD_ROWS, limits.MAX_ROWS, "rows")
    encoding = encoding or _detect_encoding(content)
    try:
        lines = io.TextIOWrapper(io.BytesIO(content), encoding=encoding)
        top = [lines.readline().lstrip("\ufeff"), *islice(lines, HEAD_ROWS)]
        if declared := re.match(r'"?sep=(.)', top[0], re.IGNORECASE):
            top[0] = "\n"
        separator = declared[1] if declared else _choose_separator(top, expected)
        rows = _split(chain(top, lines), separator)
        head = list(islice(rows, HEAD_ROWS))
        header = find_header(head, expected)
        table = build_table(head[header], chain(head[header + 1 :], rows), header + 2)
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"Cannot read the file as {encoding} ({error}). Check --encoding.") from error
    return with_decimal_points(table, decimal, point_is_usual=separator == "," or table.shape[1] == 1)


def _detect_encoding(content: bytes) -> str:
    encoding = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS)["encoding"]
    if encoding is None:
        raise ValueError("The file is not CSV, a workbook or Parquet. If it is text, give its --encoding.")
    if not encoding.lower().startswith(("utf", "ascii")):
        warnings.warn(f"The file is read as {encoding}. If letters look wrong, give --encoding.", stacklevel=2)
    return encoding


def _choose_separator(lines: list[str], expected: Sequence[str]) -> str:
    """The separator that gives most rows one width. A title above the header misleads library sniffers."""

    def agreement(separator: str) -> int:
        try:
            rows = list(filter(filled, csv.reader(lines, delimiter=separator, skipinitialspace=True)))
        except csv.Error:
            return 0
        widths = Counter(len(row) for row in rows if len(row) > 1)
        if not widths:
            return 0
        first_split = next(row for row in rows if len(row) > 1)
        # Under a lone name, `1,5` is one number and `Smith, Ann` one value.
        values = count_numbers(first_split) == len(first_split) or count_expected(rows[0], expected)
        if len(rows[0]) == 1 and values and not count_expected(first_split, expected):
            return 0
        return max(widths.values())

    return max(_SEPARATORS, key=agreement)


def _split(lines: Iterator[str], separator: str) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    last_good_line = 0
    try:
        for row in reader:
            last_good_line = reader.line_num
            yield [] if len(row) == 1 and row[0].startswith("```") else row  # a pasted code fence
    except csv.Error as error:
        raise ValueError(f"Line {last_good_line + 1} has an unclosed or misplaced quote ({error}).") from error


def _read_workbook(content: bytes, sheet: str | None, decimal: str | None, expected: Sequence[str]) -> pd.DataFrame:
    try:
        if content.startswith(b"PK"):
            unpacked = sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(content)).infolist())
            limits.check_limit(unpacked, limits.MAX_BYTES, "bytes when unpacked")
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        chosen = book.get_sheet_by_name(_choose_sheet(book, sheet, expected), load_merged_cells=False)
        limits.check_shape(chosen.total_height, chosen.total_width)
        values = chosen.to_python(skip_empty_area=False)
    except (CalamineError, zipfile.BadZipFile) as error:
        raise ValueError(f"The file is not a workbook that can be read: {error}") from error
    head = [_row_text(row) for row in values[:HEAD_ROWS]]
    header = find_header(head, expected)
    table = build_table(head[header], map(_row_text, values[header + 1 :]), header + 2)
    # Only cells that hold text can have a decimal comma: the number 1.234 is never a thousand.
    floats = [[type(value) is float for value in row] for row in values]
    is_typed = pd.DataFrame(floats, range(1, len(values) + 1), column_names(head[header])).loc[
        table.index, table.columns
    ]
    return with_decimal_points(table.mask(is_typed, ""), decimal, point_is_usual=True).mask(is_typed, table)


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
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _read_parquet(content: bytes) -> pd.DataFrame:
    try:
        file = pq.ParquetFile(pa.BufferReader(content))
        limits.check_shape(file.metadata.num_rows, file.metadata.num_columns)
        # Nullable integers keep the label 1 from becoming 1.0 beside a missing cell.
        table = file.read().to_pandas(types_mapper=lambda t: pd.Int64Dtype() if pa.types.is_signed_integer(t) else None)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"The Parquet file is damaged: {error}") from error
    if table.empty:
        raise ValueError("The table has no rows.")
    if named := [name for name in table.index.names if name is not None and name not in table]:
        table = table.reset_index(level=named)
    return table.set_axis(pd.Index(np.arange(1, len(table) + 1), name="row"))
