"""Gives a fitted preparation new inputs for what later rows bring: columns, levels, missing cells and wider ranges.

The earlier inputs keep their meaning, and a net takes the new ones with weights of 0. So growing changes no answer
for rows like those that it has seen.
"""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd

from retroprop.tables.estimators.encoding import Encoding
from retroprop.tables.estimators.preparation import Parsed, Preparation, Table
from retroprop.tables.reading import limits
from retroprop.tables.reading.cells import as_text
from retroprop.tables.reading.columns import Column, Columns
from retroprop.tables.reading.labels import Levels, count_labels
from retroprop.tables.reading.names import find_column
from retroprop.tables.reading.novelty import number_ranges

_REACH = 3.0  # in spreads from the centre: beyond it, a softly clipped number hardly changes
_FARTHEST_EDGE = 1e100
_DORMANT = ("constant", "empty")  # the reasons for ignoring a column that later rows can overturn


def grown(
    preparation: Preparation, table: Table, categorical: Sequence[Hashable]
) -> tuple[Preparation, Parsed, np.ndarray | None]:
    """The preparation for these rows too, the rows, and each input's earlier place or −1, unless none has changed."""
    parsed, columns = preparation.parse(table), preparation.columns
    if columns and ((parsed.codes < 0).any() or any(map(_is_dormant, columns.columns))):
        columns = _grown_columns(columns, table, parsed.codes, categorical)
    if columns != preparation.columns:
        parsed = Preparation(columns, parsed.encoding).parse(table)
    elif _holds_nothing_new(parsed.encoding, parsed.numbers):
        return preparation, parsed, None
    before, after = _names(preparation.columns, preparation.encoding), _names(columns, preparation.encoding)
    encoding, refitted = _grown_encoding(preparation.encoding, before[0], after[0], parsed.numbers)
    encoding = replace(encoding, level_counts=columns.level_counts if columns else [])
    places = {key: place for place, key in enumerate(preparation.encoding.input_keys(*before))}
    for name in refitted:
        places.pop((name, "value"), None)
    sources = np.array([places.get(key, -1) for key in encoding.input_keys(*after)])
    return Preparation(columns, encoding), parsed._replace(encoding=encoding), sources if sources.min() < 0 else None


def _is_dormant(column: Column) -> bool:
    return column.kind == "ignored" and column.detail in _DORMANT


def _holds_nothing_new(encoding: Encoding, numbers: np.ndarray) -> bool:
    if not encoding.ranges:
        return False
    low, high = encoding.range_array
    inside = (numbers >= low) & (numbers <= high)
    if encoding.flagged:
        inside[:, encoding.flagged] |= np.isnan(numbers[:, encoding.flagged])
    return bool(inside.all())


def _names(columns: Columns | None, encoding: Encoding) -> tuple[Sequence[Hashable], Sequence[Hashable]]:
    """Of the numbers, and of the categories. They are told apart by their columns' places."""
    if not columns:
        return range(len(encoding.centres)), []
    numbers = [(k, name) for k, column in enumerate(columns.columns) for name in column.number_names]
    return numbers, [k for k, column in enumerate(columns.columns) if column.kind == "category"]


def _grown_columns(
    columns: Columns, frame: pd.DataFrame, codes: np.ndarray, categorical: Sequence[Hashable]
) -> Columns:
    unknown, found = iter((codes < 0).T), []
    for column in columns.columns:
        if column.kind == "category" and (rows := next(unknown)).any():
            column = _with_levels(column, frame[find_column(frame, column.name)][rows])
        elif _is_dormant(column):
            with suppress(ValueError):  # these rows lack the column too, or it is still of no use
                label = find_column(frame, column.name)
                asked = [label] * any(str(name) == column.name for name in categorical)
                column = replace(Columns.fit(frame[[label]], categorical=asked).columns[0], name=column.name)
        found.append(column)
    return Columns(found)


def _with_levels(column: Column, cells: pd.Series) -> Column:
    known = Levels(column.levels)
    new = [label for label, _ in count_labels(as_text(cells)).counts.most_common() if known.code(label) < 0]
    levels = (column.levels + new)[: max(limits.MAX_LEVELS, len(column.levels))]
    if levels == column.levels:
        return column
    named = [level[:20] for level in levels if level]
    return replace(
        column, levels=levels, detail=f"{len(named)} values: {', '.join(named[:3] + ['...'] * (len(named) > 3))}"
    )


def _grown_encoding(
    old: Encoding, before: Sequence[Hashable], after: Sequence[Hashable], numbers: np.ndarray
) -> tuple[Encoding, list[Hashable]]:
    """Also the numbers that are scaled anew. They had never varied, so a net has learned nothing about them."""
    places, ranges = {name: k for k, name in enumerate(before)}, np.array(number_ranges(numbers))
    centres, spreads, edges, refitted = [], [], [], []
    for k, (name, (low, high)) in enumerate(zip(after, ranges.T.tolist(), strict=True)):
        place = places.get(name)
        seen = (np.nan, np.nan) if place is None or not old.ranges else (old.ranges[0][place], old.ranges[1][place])
        ranges[:, k] = low, high = np.fmin(low, seen[0]), np.fmax(high, seen[1])
        source = old
        if place is None or (old.ranges and not seen[0] < seen[1] and low <= high and (low, high) != seen):
            source, place = Encoding.fit(np.append(numbers[:, k], seen[0])[:, None], []).thinned(0), 0
            refitted.append(name)
        centres.append(source.centres[place])
        spreads.append(source.spreads[place])
        edges.append(_edges_reaching(source.edges[place], centres[-1], spreads[-1], float(low), float(high)))
    flagged = [after.index(before[place]) for place in old.flagged]
    flagged += [k for k in np.flatnonzero(np.isnan(numbers).any(0)).tolist() if k not in flagged]
    return Encoding(centres, spreads, flagged, [], edges, ranges.tolist() if old.ranges else []), refitted


def _edges_reaching(edges: list[float], centre: float, spread: float, low: float, high: float) -> list[float]:
    """With one more ramp on each side where values lie beyond all inputs' reach. It at least doubles that reach."""
    first, last = min([*edges[:1], centre - _REACH * spread]), max([*edges[-1:], centre + _REACH * spread])
    below = [min(low, 2 * first - centre)] if -_FARTHEST_EDGE < low < first else []
    above = [max(high, 2 * last - centre)] if last < high < _FARTHEST_EDGE else []
    return below + (edges or [centre]) + above if below or above else edges
