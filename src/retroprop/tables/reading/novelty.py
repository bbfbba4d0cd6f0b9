"""Telling the user when new rows are unlike those that a model learned from."""

import warnings
from collections.abc import Sequence

import numpy as np

from retroprop.tables.reading import limits
from retroprop.tables.reading.columns import Column, Columns

_MARGIN = 0.05  # of a range's width: a value this near the range counts as inside it
_MOST_NAMED = 5
_SAMPLE_ROWS = 2000


def number_ranges(numbers: np.ndarray) -> list[list[float]]:
    """The lowest and the highest value of each column of `numbers`, as two lists. An empty column gets NaN."""
    return [np.fmin.reduce(numbers, 0).tolist(), np.fmax.reduce(numbers, 0).tolist()]


def warn_of_novelty(
    columns: Columns | None, ranges: Sequence[Sequence[float]] | np.ndarray, numbers: np.ndarray, codes: np.ndarray
) -> None:
    """Warns of each column where at least half of the values are unknown, or outside the training range.

    `columns` is None for an array. `ranges` comes from `number_ranges`, and is empty if they were not kept.
    """
    findings = _unknown_levels(columns, codes) if columns else []
    findings += _outside_ranges(columns, np.asarray(ranges), numbers) if len(ranges) else []
    if len(findings) > _MOST_NAMED:
        findings[_MOST_NAMED:] = [f"{len(findings) - _MOST_NAMED:,} more columns are unlike the training rows."]
    for finding in findings:
        warnings.warn(finding, stacklevel=4)


def _unknown_levels(columns: Columns, codes: np.ndarray) -> list[str]:
    findings = []
    for column, unknown in zip(columns.of_kind("category"), (codes < 0).sum(0), strict=True):
        pooled = len(column.levels) >= limits.MAX_LEVELS  # then the model has learned from such values too
        if unknown and 2 * unknown >= len(codes) and not pooled:
            known = [repr(level) for level in column.levels if level]
            findings.append(
                f"Column {column.name!r}: {unknown:,} of {len(codes):,} values are unknown to the model, so it cannot "
                f"use them. It knows {', '.join(known[:10])}{f' and {len(known) - 10} more' * (len(known) > 10)}."
            )
    return findings


def _outside_ranges(columns: Columns | None, ranges: np.ndarray, numbers: np.ndarray) -> list[str]:
    low, high = ranges
    margin = _MARGIN * (high - low)
    least, most = low - margin, high + margin
    if len(numbers) > 4 * _SAMPLE_ROWS:  # looking at every cell would take as long as predicting does
        sample = numbers[:: len(numbers) // _SAMPLE_ROWS | 1]
        if (((sample >= least) & (sample <= most)).mean(0) > 0.75).all():
            return []
    outside = (numbers < least) | (numbers > most)
    if not np.count_nonzero(outside):
        return []
    counts, present = outside.sum(0), (~np.isnan(numbers)).sum(0)
    findings = []
    for k in np.flatnonzero((counts > 0) & (2 * counts >= present)).tolist():
        column = columns.by_first_number.get(k) if columns else Column(str(k), "number", "")
        if column:  # a date or a time is judged by its first number, which counts the days or the hours
            findings.append(
                f"Column {repr(column.name) if columns else k}: {counts[k]:,} of {present[k]:,} values lie outside the "
                f"training range, {column.span(low[k], high[k])}. Predictions for those rows may be far off."
            )
    return findings
