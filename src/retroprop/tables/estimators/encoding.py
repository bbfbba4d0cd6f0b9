"""From a table's numbers and category codes to a net's inputs, fitted on the training rows alone."""

from bisect import bisect_right
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from retroprop.tables.reading.novelty import number_ranges

_SOFT_LIMIT = 3.0  # in spreads: an outlier is bent toward this, so that it cannot swamp a layer
_LARGEST = 1e100  # so that a square is finite
_BINS = 32
_MOST_RAMPS, _RAMPS_OF_A_LONG_TABLE = 256, 64
_MOST_RAMP_VALUES = 2**25  # rows times ramps, beyond which a table gets fewer ramps to save memory
_FITTED_ROWS = 100_000


def mean_and_deviation(values: np.ndarray, weights: np.ndarray | None) -> tuple[float, float]:
    """The deviation of a constant counts as 1."""
    mean = float(np.average(values, weights=weights))
    if values.min() == values.max():
        return float(values[0]), 1.0
    reach = np.abs(values - mean).max()  # dividing by it keeps the squares from overflowing
    return mean, float(reach * np.sqrt(np.average(((values - mean) / reach) ** 2, weights=weights)))


@dataclass(frozen=True)
class Encoding:
    """The plain inputs come first: scaled numbers, flags for missing ones, and one flag a category level.

    Then come ramps, each rising from −½ to ½ across one quantile bin of a number (the piecewise linear
    encoding of Gorishniy, Rubachev and Babenko 2022), with which a net bends its answer sharply.
    """

    centres: list[float]
    spreads: list[float]
    flagged: list[int]  # the numbers that were missing in some training row
    level_counts: list[int]
    edges: list[list[float]]  # of each number's bins
    ranges: list[list[float]] = field(default_factory=list)  # the numbers' lowest values, and their highest

    @classmethod
    def fit(cls, numbers: np.ndarray, level_counts: list[int], weights: np.ndarray | None = None) -> "Encoding":
        """A row of weight 2 counts as that row twice."""
        ramps = min(_MOST_RAMPS, max(_RAMPS_OF_A_LONG_TABLE, _MOST_RAMP_VALUES // len(numbers)))
        bins = max(1, min(_BINS, ramps // max(1, numbers.shape[1])))
        weights = np.ones(len(numbers)) if weights is None else weights
        centres, spreads, edges = [], [], []
        for column in numbers.T:
            rows = np.flatnonzero(~np.isnan(column))
            rows = rows[:: len(rows) // _FITTED_ROWS | 1]
            present, shares = (column[rows], weights[rows]) if len(rows) else (np.zeros(1), np.ones(1))
            # Just under each level, so that rounding in the weights' running sum cannot tip a tie.
            levels = np.array([0.25, 0.5, 0.75, *np.linspace(0, 1, bins + 1)]) * (1 - 1e-12)
            low, centre, high, *cuts = np.quantile(present, levels, weights=shares, method="inverted_cdf")
            deviation = mean_and_deviation(present, shares)[1]
            centres.append(float(centre))
            # The quartiles ignore outliers; where they nearly meet, the outliers are all there is to see.
            spreads.append(float(high - low if high - low > 1e-6 * deviation else 2 * deviation))
            edges.append(np.unique(cuts).tolist() if len(set(cuts)) > 2 else [])
        flagged = np.flatnonzero(np.isnan(numbers).any(0)).tolist()
        return cls(centres, spreads, flagged, level_counts, edges, number_ranges(numbers))

    @cached_property
    def plain_width(self) -> int:
        return len(self.centres) + len(self.flagged) + sum(self.level_counts)

    @cached_property
    def width(self) -> int:
        return self.plain_width + sum(len(cuts) - 1 for cuts in self.edges if cuts)

    def width_with(self, ramps: bool) -> int:
        return self.width if ramps else self.plain_width

    def input_keys(self, numbers: Sequence[Hashable], categories: Sequence[Hashable]) -> list[tuple]:
        """For each input: the name of its number or category, and which of that column's inputs it is."""
        keys: list[tuple] = [(name, "value") for name in numbers] + [(numbers[k], "missing") for k in self.flagged]
        keys += [(name, k) for name, count in zip(categories, self.level_counts, strict=True) for k in range(count)]
        return keys + [(name, ends) for name, cuts in zip(numbers, self.edges, strict=True) for ends in pairwise(cuts)]

    @property
    def owners(self) -> np.ndarray:
        """The column of each input. The numbers are counted first."""
        columns, count = range(len(self.centres) + len(self.level_counts)), len(self.centres)
        return np.array([column for column, _ in self.input_keys(columns[:count], columns[count:])])

    def transform(self, numbers: np.ndarray, codes: np.ndarray, inputs: np.ndarray, ramps: bool = True) -> None:
        """Fills the first columns of `inputs`, which holds zeros."""
        width, (centres, spreads) = self.width_with(ramps), self._scales
        scaled = numbers - centres
        scaled /= spreads
        root = np.abs(scaled)
        if not root.max(initial=0) < _LARGEST:  # some cell is missing or huge
            missing = np.isnan(numbers)
            inputs[:, len(centres) : len(centres) + len(self.flagged)] = missing[:, self.flagged]
            numbers, scaled = (
                np.where(missing, centres, numbers),
                np.where(missing, 0, scaled).clip(-_LARGEST, _LARGEST),
            )
        np.multiply(scaled, scaled, out=root)
        root *= _SOFT_LIMIT**-2
        root += 1
        np.divide(scaled, np.sqrt(root, out=root), out=inputs[:, : len(centres)])
        starts = accumulate(self.level_counts, initial=len(self.centres) + len(self.flagged))
        for start, column in zip(starts, codes.T, strict=False):
            known = np.flatnonzero(column >= 0)  # an unseen level raises no flag
            inputs[known, start + column[known]] = 1
        if width > self.plain_width:
            columns, low, high = self._bins
            risen = numbers.take(columns, 1)
            risen -= low
            risen /= high - low
            np.subtract(risen.clip(0, 1, out=risen), 0.5, out=inputs[:, self.plain_width : width])

    def thinned(self, step: int) -> "Encoding":
        """With every `step` neighbouring ramps joined into one, or at a step of 0, with none."""
        edges = [cuts[:-1:step] + cuts[-1:] if step and len(cuts) > step else [] for cuts in self.edges]
        return replace(self, edges=edges)

    def parts_of(self, thinned: "Encoding") -> tuple[np.ndarray, np.ndarray]:
        """Each of its inputs is a weighted sum of ours. So for each of ours: the one that it adds to, or −1, and by
        what factor."""
        places, factors, start = list(range(self.plain_width)), [1.0] * self.plain_width, self.plain_width
        for own, wider in zip(self.edges, thinned.edges, strict=True):
            for low, high in pairwise(own):
                k = bisect_right(wider, low) - 1
                places.append(start + k if wider else -1)
                factors.append((high - low) / (wider[k + 1] - wider[k]) if wider else 0.0)
            start += len(wider[1:])
        return np.array(places), np.array(factors)

    @cached_property
    def range_array(self) -> np.ndarray:
        return np.array(self.ranges)

    @cached_property
    def _scales(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.centres), np.array(self.spreads)

    @cached_property
    def _bins(self) -> list[np.ndarray]:
        """Each ramp's number, and the two ends of its bin."""
        bins = [(k, *ends) for k, cuts in enumerate(self.edges) for ends in pairwise(cuts)]
        return list(map(np.array, zip(*bins, strict=True)))
