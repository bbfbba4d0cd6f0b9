"""Text with a separator between its cells. Python looks at the first lines, and pyarrow reads them all."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from retroprop.tables.reading import limits
from retroprop.tables.reading.cells import PADDING, TEXT
from retroprop.tables.reading.header import HEAD_ROWS, Grid, Row, count_expected, count_numbers, filled

SPACES = " "  # as a separator, any run of spaces and tabs
_SEPARATORS = "\t;|,"  # the comma loses ties, because it is also a decimal mark


def read_delimited(text: str, expected: Sequence[str], separator: str | None) -> Grid:
    if declared := re.match(r'"?sep=(.).*', text, re.IGNORECASE):
        separator, text = declared[1], text[declared.end() :]
    if re.match(r"\s*```", text):  # a pasted code fence
        text = re.sub(r"(?m)^```.*", "", text)
    comment = ""
    if comments := re.match(r"(?:\s*(?:#(?![,;|\t]|N/A)|%(?![,;|\t\w])).*\n)++(?=\s*\S)", text):
        comment = comments[0].rstrip("#%\n ").rpartition("\n")[2].lstrip("#% ")
        text = "\n" * comments[0].count("\n") + text[comments.end() :]
    separator = separator or choose_separator(text, expected)
    if "\n#" in text:  # among the rows, only a line that cannot be a row counts as a comment
        text = _replaced(text, r"(?m)^#+ .*" if separator == SPACES else rf'(?m)^#+ [^{re.escape(separator)}"\n]*$', "")
    commas_in_doubt = separator == "," and "." not in text and '"' not in text
    return Grid(split_cells(text, separator), separator, next(iter(_head(comment, separator)), []), commas_in_doubt)


def choose_separator(text: str, expected: Sequence[str]) -> str:
    """The separator that gives most rows one width. A title above the header misleads library sniffers."""

    def merit(separator: str) -> tuple[int, int]:
        """How many rows agree on a width, and how many numbers they hold."""
        rows = list(filter(filled, _head(text, separator)))
        split = [row for row in rows if len(row) > 1]
        if not split:
            return 0, 0
        # Under a lone name, `1,5` is one number and `Smith, Ann` one value. R quotes the row names beside them.
        one_number = separator == "," and count_numbers(split[0]) == len(split[0]) == 2
        lone = len(rows[0]) == 1 and (one_number or count_expected(rows[0], expected))
        if lone and not count_expected(split[0], expected) and not re.match(r'"[^"\n]*"\n"[^"\n]*"[ ,;\t]', text):
            return 0, 0
        [(width, agreeing)] = Counter(map(len, split)).most_common(1)
        return agreeing, sum(count_numbers(row) for row in split[:20] if len(row) == width)

    if count_expected([text.lstrip().partition("\n")[0]], expected):
        return _SEPARATORS[0]  # the whole first line is one name, such as `body mass`
    merits = {separator: merit(separator) for separator in _SEPARATORS + SPACES}
    best = max(_SEPARATORS, key=lambda separator: merits[separator][0])
    # Spaces also stand inside cells and names, so they have to do better than any other separator.
    (rows, numbers), (best_rows, best_numbers) = merits[SPACES], merits[best]
    if rows and rows == best_rows:
        crowded = [any(map(_holds_several_numbers, row)) for row in _head(text, best)]
        return SPACES if 2 * sum(crowded) >= len(crowded) and numbers >= best_numbers else best
    return SPACES if rows > best_rows and numbers >= best_numbers else best


def _holds_several_numbers(cell: str) -> bool:
    return count_numbers(words := cell.split()) == len(words) > 1 and not count_numbers([cell])


def split_cells(text: str, separator: str, quote: str = '"', escape: str = "") -> pd.DataFrame:
    """One row for each row of the text, blank ones too. Cells are trimmed, and NaN beyond a short row's end."""
    limits.check_limit(text.count("\n") - HEAD_ROWS, limits.MAX_ROWS, "rows")
    if separator == SPACES:
        text = _replaced(_replaced(text, r"[ \t]{2,}|\t", " "), r"(?m)^ | $", "")
    if quote in text:
        if separator + " " in text:
            text = _replaced(text, f"({re.escape(separator)}) +{quote}", rf"\1{quote}")
        if line := _line_of_stray_quote(text, separator, quote, escape):
            if separator != "\t":
                raise ValueError(f"Line {line} has an unclosed or misplaced quote.")
            quote = ""  # many programs quote nothing between tabs
    content, width = (text + "\n").encode(), max(map(len, [[""], *_head(text, separator)]))
    too_long: list[int] = []

    def note_length(row: pyarrow.csv.InvalidRow) -> str:
        too_long.append(row.actual_columns)
        return "skip"

    def read(width: int) -> pa.Table:
        limits.check_shape(max(1, content.count(b"\n") - HEAD_ROWS), width)
        names = [str(k) for k in range(width)]
        return pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=2**24, column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                quote_char=quote or False,
                escape_char=escape or False,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=note_length,
                pad_short_rows=True,
            ),
            # In a single column, pandas writes a missing cell as "", which is a row and not a blank line.
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.large_string()),
                null_values=[""],
                strings_can_be_null=width == 1,
                quoted_strings_can_be_null=False,
            ),
        )

    table = read(width)
    table = read(max(too_long)) if too_long else table
    return pd.DataFrame({k: pd.Series(pc.utf8_trim(cells, PADDING), dtype=TEXT) for k, cells in enumerate(table)})


def _head(text: str, separator: str) -> list[Row]:
    lines = [line[0] for line in islice(re.finditer(r".+\n?", text), HEAD_ROWS)]
    if separator == SPACES:
        lines = [" ".join(line.split()) for line in lines]
    try:
        return list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return []


def _line_of_stray_quote(text: str, separator: str, quote: str, escape: str) -> int | None:
    """pyarrow would let such a quote swallow the rows after it."""
    between, escape = re.escape(separator), re.escape(escape)
    inside = f"[^{quote}{escape}]|{quote}{quote}" + (f"|{escape}." if escape else "")
    cells = rf"^(?:(?:{quote}(?:{inside})*{quote} *|[^{quote}{between}\n][^{between}\n]*|)[{between}\n])*"
    if pc.match_substring_regex(pa.scalar(text + "\n", pa.large_string()), cells + "$").as_py():
        return None
    return text.count("\n") - _replaced(text, cells, "").count("\n") + 1


def _replaced(text: str, pattern: str, replacement: str) -> str:
    return pc.replace_substring_regex(pa.scalar(text, pa.large_string()), pattern, replacement).as_py()
