"""Finding the columns' names among a file's first rows, or finding that it has none."""

import re
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from retroprop.tables.reading.cells import NO_VALUE, PADDING
from retroprop.tables.reading.dates import DATE
from retroprop.tables.reading.names import name_key
from retroprop.tables.reading.numerals import NUMERAL, QUANTITY
from retroprop.tables.reading.times import TIME

HEAD_ROWS = 100  # the header is sought among these
_COLUMNS_JUDGED = 200
_NUMBER, _VALUE = re.compile(NUMERAL), re.compile(f"{QUANTITY}|{DATE}|{TIME}")

Row = list[str]


class Grid(NamedTuple):
    """All of a file's cells as text, titles and blank rows too. A short row ends in NaN."""

    cells: pd.DataFrame
    separator: str | None = None
    comment: Sequence[str] = ()  # the last one above the cells, where NumPy writes the names
    commas_in_doubt: bool = False  # whether decimal commas may have been taken for separators


class Header(NamedTuple):
    names: Row  # empty if the file has none
    first_row: int  # of the data, counted from 0
    width: int = 0  # of the data, if there are no names


def filled(row: Row) -> Row:
    return [text for cell in row if (text := cell.strip(PADDING))]


def count_numbers(row: Row) -> int:
    return sum(_NUMBER.fullmatch(cell) is not None for cell in filled(row))


def count_expected(row: Row, expected: Sequence[str]) -> int:
    return len(set(map(name_key, filled(row))) & set(map(name_key, expected)))


def find_header(grid: Grid, expected: Sequence[str], told: bool | None, usual: bool) -> Header:
    """`told` is whether the user says that there is a header. `usual` decides where the rows give no sign."""
    cells, comment = grid.cells, list(grid.comment)
    if not len(places := np.flatnonzero((cells.fillna("") != "").any(axis=1))):
        raise ValueError("The file is empty.")
    head = [[cell for cell in row if isinstance(cell, str)] for row in cells.iloc[places[:HEAD_ROWS]].to_numpy()]
    words = [name for name in expected if not (name.isdecimal() and int(name) <= cells.shape[1])]  # not positions
    top = _top_row(head, words)
    if not told and not count_expected(head[top], words) and _gives_the_size(head[top], len(places) - top - 1):
        warnings.warn(f"Row {places[top] + 1} gives the table's size, and is left out.", stacklevel=2)
        head, places, top = head[top + 1 :], places[top + 1 :], 0
    row, below = head[top], head[top + 1 :]
    sure = told is not None or (row[0] == "0" and str(len(row)) in expected)  # names from 0 would lack that one
    is_data = told is False or _reads_like_data(row, below, words, usual, sure)
    in_comment = count_expected(comment, expected)
    named_above = in_comment > count_expected(row, words) or (is_data and (words or not expected))
    if told is not False and len(comment) == len(row) and named_above:
        return Header(comment, places[0])
    if told or not is_data:
        if _has_row_names(row, below) and not grid.commas_in_doubt:
            warnings.warn("The header is one cell short, so the first column is read as row names.", stacklevel=2)
            row = ["", *row]
        return Header(row, places[top] + 1)
    while top and len(head[top - 1]) == len(row) and (told is False or count_numbers(head[top - 1])):
        top -= 1  # a row with few values, and not a title
    lengths = [len(row) for row in head[top:]]
    return Header([], places[top], max(sorted(lengths, reverse=True), key=lengths.count))


def _top_row(head: list[Row], expected: Sequence[str]) -> int:
    """The first row about as full as any, unless another one has more of the `expected` names."""
    widths = [len(filled(row)) for row in head]
    # In `,x`, one name stands over a column beside the row names.
    lone = [max(widths) == 2 and len(row) == 2 and not row[0] for row in head]
    wide = [k for k, width in enumerate(widths) if 2 * width > max(widths) or lone[k]]
    if count_expected(head[wide[0]], expected) == len(expected):
        return wide[0]
    # A data row may hold a name by chance, but it has numbers too.
    wordy = [k for k in [*wide, *range(wide[0])] if count_numbers(head[k]) <= count_numbers(head[wide[0]])]
    return max(wordy, key=lambda k: count_expected(head[k], expected))


def _gives_the_size(row: Row, rows_below: int) -> bool:
    """True for the first line of scikit-learn's own files, such as `150,4,setosa,versicolor,virginica`."""
    sizes = [str(rows_below), str(len(row) - 1)]
    return len(row) > 2 and row[:2] == sizes and not count_numbers(row[2:]) and count_numbers(row) < len(row) - 1


def _reads_like_data(row: Row, below: list[Row], expected: Sequence[str], usual: bool, sure: bool) -> bool:
    """Whether the row's cells are like those under them. If that is in doubt, it is an error unless `sure`."""
    below = [other for other in below if other != row]
    values = repeats = others = fractional = 0
    named = {name_key(name) for name in expected}
    for k, cell in enumerate(row):
        if cell.lower() in NO_VALUE or (k >= _COLUMNS_JUDGED and name_key(cell) not in named):
            continue
        column = [other[k] for other in below if k < len(other) and other[k].lower() not in NO_VALUE]
        share = np.mean([_VALUE.fullmatch(other) is not None for other in column]) if column else np.nan
        if name_key(cell) in named and cell not in column:
            return False
        unlike = column and count_numbers(column) == len(column) and not count_numbers([cell])  # as 1st is
        if _VALUE.fullmatch(cell) and not share < 0.5 and not unlike:
            values += 1
            fractional += 2 * sum(not other.lstrip("-").isdecimal() for other in column) > len(column)
        elif cell in column:
            repeats += 1
        elif share == 1 or (share >= 0.9 and not re.search(r"\d", cell)):
            return False  # a word over numbers
        else:
            others += 1
    if (numbers := [cell for cell in row if _NUMBER.fullmatch(cell)]) and all(map(str.isdecimal, numbers)):
        start, steps = int(numbers[0]), set(np.diff([float(number) for number in numbers]))
        if len(steps) == 1 and min(steps) > 0 and 1800 < start < 2100 and (others or len(numbers) > 2):
            return False  # years
        if steps == {1} and len(numbers) == len(filled(row)) and (start == 0 or (start == 1 and fractional)):
            if start == 0 and (not row[0] or len(row) > 4 or (len(row) > 2 and fractional)):
                return False  # as pandas names an array's columns
            if not sure and (usual or fractional):
                raise ValueError(f"The row {', '.join(row[:9])} may hold names or data. Give --header or --no-header.")
    return values > 0 or (repeats > 0 and repeats >= others) or not usual


def _has_row_names(names: Row, below: list[Row]) -> bool:
    """True if every row starts with a name of its own that the header does not count, as R writes tables."""
    if not below or any(len(row) != len(names) + 1 for row in below) or not any(row[-1] for row in below):
        return False
    return len({row[0] for row in below}) == len(below)
