"""From a user's targets to a net's, and back to the original labels and units."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import issparse
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array

from retroprop.tables.estimators.encoding import mean_and_deviation
from retroprop.tables.reading import limits
from retroprop.tables.reading.cells import masked_as_missing
from retroprop.training.config import check_number


class Targets(NamedTuple):
    values: np.ndarray  # [rows, outputs]
    output: str
    loss: str
    strata: np.ndarray  # the folds are balanced along this


def checked_targets(y: Any, numeric: bool) -> np.ndarray:
    """[rows], or [rows, targets]."""
    if type(y) is np.ndarray and y.ndim in (1, 2) and y.size and y.dtype.kind in "fiub" and np.isfinite(y).all():
        return y.astype(np.float64, copy=False) if numeric else y
    y = masked_as_missing(y.toarray() if issparse(y) else y)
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
    def declared(cls, classes: Any, targets: int = 1) -> "ClassCoding":
        """From a list of labels for each target, or one list for all.

        As in scikit-learn, 0 to n − 1 for n targets numbers the columns of a multilabel y, which holds 0s and 1s.
        """
        if not (len(classes) and np.ndim(next(iter(classes))) > 0):
            multilabel = len(classes) == targets > 1 and list(classes) == list(range(targets))
            classes = [[0, 1] if multilabel else list(classes)] * targets
        coding = cls([np.unique(np.asarray(labels)) for labels in classes])
        limits.check_limit(coding.width, limits.MAX_CLASSES, "classes")
        if coding.width < 2:
            raise ValueError("y has only one class, so there is nothing to learn")
        return coding

    @property
    def width(self) -> int:
        return sum(map(len, self.classes))

    @cached_property
    def _codes(self) -> list[dict[Any, int]]:
        return [{label: code for code, label in enumerate(labels.tolist())} for labels in self.classes]

    def codes(self, y: np.ndarray) -> list[np.ndarray]:
        """For each target, each row's place among its classes."""
        _check_target_count(y, len(self.classes))
        found = []
        for codes, labels, column in zip(self._codes, self.classes, _columns(y), strict=True):
            column = column.astype(labels.dtype) if labels.dtype.kind == column.dtype.kind in "mM" else column
            try:
                found.append(np.array([codes[label] for label in column.tolist()], np.int64))
            except KeyError as label:
                raise ValueError(f"y holds the label {label}, which is not among the classes {[*codes]!r}") from None
        return found

    def row_weights(self, class_weight: Any, y: np.ndarray) -> np.ndarray:
        """`class_weight` is a dict, or a list with one for each target. A class that it leaves out has weight 1."""
        given = [class_weight] if isinstance(class_weight, Mapping) else class_weight
        if not isinstance(given, list | tuple) or [isinstance(w, Mapping) for w in given] != [True] * len(self.classes):
            raise ValueError(f"class_weight is 'balanced', or one dict for each target, not {class_weight!r}")
        product = np.ones(len(y))
        for weights, labels, codes in zip(given, self._codes, self.codes(y), strict=True):
            # A fold may lack a rare class, so a key too many is a slip only if some class has none.
            if (unknown := weights.keys() - labels.keys()) and labels.keys() - weights.keys():
                raise ValueError(f"class_weight names {unknown.pop()!r}, which is not among the classes {[*labels]!r}")
            for label, weight in weights.items():
                check_number(f"class_weight[{label!r}]", weight, "that is 0 or more", lambda weight: weight >= 0)
            product *= np.array([weights.get(label, 1) for label in labels], float)[codes]
        return product

    def same_as(self, other: "ClassCoding") -> bool:
        return [labels.tolist() for labels in self.classes] == [labels.tolist() for labels in other.classes]

    def encode(self, y: np.ndarray) -> Targets:
        limits.check_limit(len(y) * self.width, limits.MAX_ENCODED, "rows times classes")
        values, start = np.zeros((len(y), self.width), np.float32), 0
        for labels, codes in zip(self.classes, self.codes(y), strict=True):
            values[np.arange(len(y)), start + codes] = 1
            start += len(labels)
        if len(self.classes) == 1:
            return Targets(values, "softmax", "cross_entropy", codes)
        return Targets(values, "sigmoid", "binary_cross_entropy", codes)

    def _parts(self, outputs: np.ndarray) -> list[np.ndarray]:
        return [outputs[:, first:last] for first, last in pairwise(accumulate(map(len, self.classes), initial=0))]

    def probabilities(self, outputs: np.ndarray) -> list[np.ndarray]:
        return [part / np.einsum("ij->i", part)[:, None] for part in self._parts(np.maximum(outputs, 1e-300))]

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        answers = [labels[part.argmax(1)] for labels, part in zip(self.classes, self._parts(outputs), strict=True)]
        return np.column_stack(answers) if len(answers) > 1 else answers[0]


Coding = NumberCoding | ClassCoding
