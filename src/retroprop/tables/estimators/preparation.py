"""Everything between a user's rows and a net's inputs."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from retroprop.tables.estimators.encoding import Encoding
from retroprop.tables.reading import limits
from retroprop.tables.reading.columns import Columns

Table: TypeAlias = pd.DataFrame | np.ndarray  # an array holds only numbers, with NaN for missing ones
_NUMBERS_AT_ONCE = 2**18  # so that they stay in the cache


@dataclass(frozen=True)
class Preparation:
    columns: Columns | None  # None for an array
    encoding: Encoding

    @classmethod
    def fit_transform(
        cls,
        table: Table,
        weights: np.ndarray | None = None,
        categorical: Iterable[Hashable] = (),
        ignore: Iterable[Hashable] = (),
    ) -> tuple["Preparation", "Parsed"]:
        columns = None
        if isinstance(table, pd.DataFrame):
            columns = Columns.fit(table, categorical=categorical, ignore=ignore)
        else:
            limits.check_shape(*table.shape)
        numbers, codes = _parse(columns, table)
        encoding = Encoding.fit(numbers, columns.level_counts if columns else [], weights)
        return cls(columns, encoding), Parsed(encoding, numbers, codes)

    def thinned(self, step: int) -> "Preparation":
        return replace(self, encoding=self.encoding.thinned(step))

    def parse(self, table: Table) -> "Parsed":
        if self._plain_names and list(table.columns) == self._plain_names:  # type: ignore[union-attr]
            cells = np.asarray(table)
            if cells.dtype.kind in "fi" and not np.isinf(cells).any():  # no cell needs reading
                return Parsed(self.encoding, *_parse(None, cells))
        return Parsed(self.encoding, *_parse(self.columns, table))

    @cached_property
    def _plain_names(self) -> list[str]:
        """The columns' names, if all hold numbers without a unit."""
        columns = self.columns.columns if self.columns else []
        return [column.name for column in columns] * all(c.kind == "number" and not c.unit for c in columns)


class Parsed(NamedTuple):
    """Rows as numbers and codes, which are far smaller than the inputs that they become."""

    encoding: Encoding
    numbers: np.ndarray
    codes: np.ndarray

    def chunks(self) -> list[slice]:
        step = max(1, _NUMBERS_AT_ONCE // max(self.encoding.width, 64))
        return [slice(first, first + step) for first in range(0, len(self.numbers), step)]

    def inputs(self, dtype: Any, ramps: bool = True, padding: tuple[int, int] = (0, 0)) -> np.ndarray:
        """[rows, inputs], followed by so many rows and columns of zeros as `padding` says."""
        count, width = len(self.numbers), self.encoding.width_with(ramps)
        limits.check_limit(count * width, limits.MAX_ENCODED, "input values, once its columns are encoded")
        inputs = np.zeros((count + padding[0], width + padding[1]), dtype)
        for rows in self.chunks():
            self.encoding.transform(self.numbers[rows], self.codes[rows], inputs[:count][rows], ramps)
        return inputs


def _parse(columns: Columns | None, table: Table) -> tuple[np.ndarray, np.ndarray]:
    if columns:
        return columns.transform(table)
    return np.asarray(table, np.float64), np.empty((len(table), 0), np.int32)
