"""How large a table may be. Past these a run would exhaust memory, so it is refused at once."""

MAX_BYTES = 2_000_000_000
MAX_ROWS = 10_000_000
MAX_COLUMNS = 10_000
MAX_CELLS = 200_000_000
MAX_CLASSES = 1_000
MAX_LEVELS = 100  # of one category column; rarer values are pooled, not refused
MAX_INPUTS = 20_000  # numbers and category levels together
MAX_ENCODED = 2_000_000_000  # rows times inputs


def check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"The table has more than {limit:,} {what}, which is the limit.")


def check_shape(rows: int, columns: int) -> None:
    check_limit(rows, MAX_ROWS, "rows")
    check_limit(columns, MAX_COLUMNS, "columns")
    check_limit(rows * columns, MAX_CELLS, "cells")
