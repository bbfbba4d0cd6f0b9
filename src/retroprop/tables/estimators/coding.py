"""From a user's targets to a net's, and back to the original labels and units."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array

from retroprop.tables.estimators.encoding import mean_and_deviation
from retroprop.tables.reading import limits
from retroprop.tables.reading.cells import masked_as_missing


class Targets(NamedTuple):
    values: np.ndarray  # [rows, outputs]
    output: str
    loss: str
    strata: np.ndarray  # the folds are balanced along this


def checked_targets(y: Any, numeric: bool) -> np.ndarray:
    """[rows], or [rows, targets]."""
    y = masked_as_missing(y)
    if isinstance(y, pd.Series | pd.DataFrame):
        y = y.astype(object).infer_objects().to_numpy() if not numeric and not y.isna().to_numpy().any() else y
    if (missing := np.asarray(pd.isna(np.asarray(y)))).any():
        raise ValueError(f"Input y contains NaN: {missing.sum()} targets are missing; leave their rows out")
    return check_array(y, ensure_2d=False, dtype=np.float64 if numeric else None, input_name="y")


def _columns(y: np.ndarray) -> np.ndarray:
    return y.reshape(len(y), -1).T


def _check_target_count(y: np.ndarray, count: int) -> None:
    if len(_columns(y)) != count:
        raise ValueError(f"y has {len(_columns(y))} targets, and this estimator has {count}")


@dataclass(frozen=True)
class NumberCoding:
    means: list[float]
    deviations: list[float]
    flat: bool  # whether y came as [rows]

    @classmethod
    def fit(cls, y: np.ndarray, weights: np.ndarray | None) -> "NumberCoding":
        if weights is not None:
            y, weights = y[weights > 0], weights[weights > 0]
        means, deviations = zip(*(mean_and_deviation(column, weights) for column in _columns(y)), strict=True)
        return cls(list(means), list(deviations), y.ndim == 1)

    @property
    def width(self) -> int:
        return len(self.means)

    def encode(self, y: np.ndarray) -> Targets:
        _check_target_count(y, self.width)
        values = (_columns(y).T - self.means) / self.deviations
        return Targets(values, "identity", "squared", values[:, 0])

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        answers = outputs * self.deviations + self.means
        return answers[:, 0] if self.flat else answers


@dataclass(frozen=True, eq=False)
class ClassCoding:
    """One output a class. One target takes a softmax; several take a sigmoid each, scaled to sum to 1."""

    classes: list[np.ndarray]  # for each target

    @classmethod
    def fit(cls, y: np.ndarray) -> "ClassCoding":
        check_classification_targets(y)
        return cls.declared(list(_columns(y)))

    @classmethod
    def declared(cls, classes: Any) -> "ClassCoding":
        several = len(classes) and np.ndim(next(iter(classes))) > 0
        coding = cls([np.unique(np.asarray(labels)) for labels in (classes if several else [list(classes)])])
        limits.check_limit(coding.width, limits.MAX_CLASSES, "classes")
        if coding.width < 2:
            raise ValueError("y has only one class, so there is nothing to learn")
        return coding

    @property
    def width(self) -> int:
        return sum(map(len, self.classes))

    @cached_property
    def _indexes(self) -> list[pd.Index]:
        return list(map(pd.Index, self.classes))

    def same_as(self, other: "ClassCoding") -> bool:
        return [labels.tolist() for labels in self.classes] == [labels.tolist() for labels in other.classes]

    def encode(self, y: np.ndarray) -> Targets:
        _check_target_count(y, len(self.classes))
        limits.check_limit(len(y) * self.width, limits.MAX_ENCODED, "rows times classes")
        values, start = np.zeros((len(y), self.width), np.float32), 0
        for labels, column in zip(self._indexes, _columns(y), strict=True):
            codes = labels.get_indexer(column)
            if (codes < 0).any():
                raise ValueError(
                    f"y holds the label {column[codes < 0][0]!r}, which is not among the classes {labels.tolist()!r}"
                )
            values[np.arange(len(y)), start + codes] = 1
            start += len(labels)
        if len(self.classes) == 1:
            return Targets(values, "softmax", "cross_entropy", codes)
        return Targets(values, "sigmoid", "binary_cross_entropy", codes)

    def probabilities(self, outputs: np.ndarray) -> list[np.ndarray]:
        parts = np.split(
            np.maximum(outputs, 1e-300), np.cumsum([len(labels) for labels in self.classes[:-1]], dtype=int), 1
        )
        return [part / part.sum(1, keepdims=True) for part in parts]

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        answers = [labels[p.argmax(1)] for labels, p in zip(self.classes, self.probabilities(outputs), strict=True)]
        return np.column_stack(answers) if len(answers) > 1 else answers[0]


Coding = NumberCoding | ClassCoding
