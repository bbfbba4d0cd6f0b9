"""Reading a user's table from a file of any format."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from retroprop.tables.reading import limits
from retroprop.tables.reading.arff import is_arff, read_arff
from retroprop.tables.reading.dates import DATE_ORDERS, with_clear_dates
from retroprop.tables.reading.delimited import SPACES, read_delimited
from retroprop.tables.reading.header import Header, Row, find_header
from retroprop.tables.reading.layout import column_names, cut_table
from retroprop.tables.reading.numerals import parse_numbers, with_decimal_points
from retroprop.tables.reading.sources import decoded, detect_encoding, read_bytes, unpacked
from retroprop.tables.reading.workbooks import WORKBOOK_SIGNATURES, read_workbook


@dataclass(frozen=True)
class Notation:
    """How a table was written. A model keeps it, so that new rows are read as the training rows were."""

    header: bool = True
    separator: str | None = None
    decimals: dict[str, str] = field(default_factory=dict)  # the mark of each column of numbers
    encoding: str | None = None  # this and the rest, if the user gave them
    date_order: str | None = None
    missing: Sequence[str] = ()


def read_table(
    source: str | Path,
    *,
    sheet: str | None = None,
    header: bool | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    date_order: str | None = None,
    missing: Sequence[str] | None = None,
    expected: Sequence[str] = (),
    earlier: Notation | None = None,
    layouts: Sequence[Sequence[str]] = (),
) -> tuple[pd.DataFrame, Notation]:
    """Read a file, or standard input for "-". Its content decides the format, not its name.

    Parquet keeps its types. Other cells stay text, so that labels keep their spelling; only numbers are
    rewritten, with a decimal point and no thousands separator. Empty cells are NaN. The index holds the
    rows' numbers in the file.

    `expected` names columns that help to find the header and the sheet. `earlier` settles what the file
    leaves open. Without a header, the columns take the names in `layouts` that match their count, or 1, 2, 3, …
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"The decimal mark must be '.' or ',', not {decimal!r}.")
    if date_order not in (None, *DATE_ORDERS):
        raise ValueError(f"The order of dates must be one of {', '.join(DATE_ORDERS)}, not {date_order!r}.")
    earlier = earlier or Notation()
    missing = [*earlier.missing, *(missing or ())]
    notation = Notation(encoding=encoding, date_order=date_order or earlier.date_order, missing=missing)
    content, sheet = unpacked(read_bytes(source), sheet)
    is_number = None
    if content.startswith(WORKBOOK_SIGNATURES):
        grid, is_number = read_workbook(content, sheet, expected)
    elif sheet is not None:
        raise ValueError(f"--sheet {sheet} was given, but {source} is not a workbook or a zip archive.")
    elif content.startswith(b"PAR1\x15") or content.endswith(b"\0PAR1"):
        return _as_told(_read_parquet(content), notation), notation
    elif is_arff(text := decoded(content, encoding or detect_encoding(content, earlier.encoding))):
        return _as_told(read_arff(text), notation), notation
    else:
        # Where one input was written with a decimal comma, `2,5` without a header is one number.
        lone_number = not earlier.header and [earlier.decimals.get(name) for name in expected] == [","]
        grid = read_delimited(text, expected, earlier.separator if lone_number else None)

    found = find_header(grid, expected, header, usual=earlier.header)
    if not (has_header := bool(found.names)):
        found = found._replace(names=_names_by_position(found, header is None and earlier.header, layouts))
    table, separator = cut_table(grid, found), grid.separator
    text = table
    if is_number is not None:  # only cells that hold text can have a decimal comma
        is_number = is_number.set_axis(column_names(found.names), axis=1).set_axis(is_number.index + 1)
        is_number = is_number.loc[table.index, table.columns]
        text = table.mask(is_number, "")
    text, decimals = _with_points(text, decimal, separator, earlier)
    table = _as_told(text if is_number is None else text.mask(is_number, table), notation)
    return table.mask(table == ""), replace(notation, header=has_header, separator=separator, decimals=decimals)


def _with_points(
    table: pd.DataFrame, decimal: str | None, separator: str | None, earlier: Notation
) -> tuple[pd.DataFrame, dict[str, str]]:
    """In a file of another make, the earlier marks decide nothing, but a decimal comma still casts doubt on 1.234."""
    is_lone = table.shape[1] == 1
    marks = earlier.decimals if is_lone or separator == earlier.separator else {}
    suggests_a_point = (is_lone or separator in (",", SPACES)) and "," not in earlier.decimals.values()
    return with_decimal_points(table, decimal, marks, point_is_usual=suggests_a_point or separator is None)


def _names_by_position(found: Header, surprise: bool, layouts: Sequence[Sequence[str]]) -> Row:
    """`surprise` says that neither the user nor the training table has announced that there is no header."""
    row, width = found.first_row + 1, found.width
    if surprise and layouts:
        raise ValueError(
            f"Row {row} reads like data, so the file has no header. Add one, or give --no-header if its columns "
            f"stand in this order: {', '.join(layouts[-1][:20])}."
        )
    if surprise:
        warnings.warn(
            f"Row {row} reads like data, so the columns are named 1 to {width}. If it holds the names, give --header.",
            stacklevel=3,
        )
    fitting = [names for names in layouts if len(names) == width]
    if layouts and not fitting:
        raise ValueError(
            f"The file has no header and {width} columns. The model takes {len(layouts[0])} as in training, "
            f"or {len(layouts[-1])} without the target."
        )
    return list(fitting[0]) if fitting else [str(k + 1) for k in range(width)]


def _as_told(table: pd.DataFrame, notation: Notation) -> pd.DataFrame:
    """The table after the user's --missing and --date-order."""
    if notation.missing:
        words = pd.Series(notation.missing)
        numbers, _ = parse_numbers(words)  # so that -999 finds -999.0 too
        table = table.apply(lambda cells: cells.mask(cells.isin(words) | np.isin(parse_numbers(cells)[0], numbers)))
    return table.apply(with_clear_dates, order=notation.date_order) if notation.date_order else table


def _read_parquet(content: bytes) -> pd.DataFrame:
    import pyarrow.parquet as pq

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
