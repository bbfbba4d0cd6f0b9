"""Scores an estimator on rows that it never saw, beside a trivial answer."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn import metrics
from sklearn.base import is_classifier

_FEWEST_ROWS = 20
_MOST_HELD_OUT = 10_000
_ROWS_TO_SPARE = 50_000  # from here on, the held-out rows are not worth training again for


@dataclass(frozen=True)
class HeldOut:
    truth: np.ndarray
    predicted: np.ndarray
    scores: dict[str, tuple[float, float]]  # the model's, and the trivial answer's
    refitted: bool

    def confusion(self) -> pd.DataFrame:
        labels = np.union1d(self.truth, self.predicted)
        return pd.crosstab(self.truth, self.predicted).reindex(index=labels, columns=labels, fill_value=0)


def fit_and_score(model: Any, inputs: pd.DataFrame, y: np.ndarray, share: float, seed: int) -> HeldOut | None:
    """Fits on some rows and scores on the rest. Then, unless rows abound, it fits again on all."""
    held = _held_out(y, is_classifier(model), share, seed)
    if held.sum() < 2:
        model.fit(inputs, y)
        return None
    predicted, truth = model.fit(inputs[~held], y[~held]).predict(inputs[held]), y[held]
    if is_classifier(model):
        trivial = np.full(len(truth), pd.Series(y[~held]).mode()[0], object)
        measures = {"accuracy": metrics.accuracy_score, "balanced accuracy": _mean_recall}
    else:
        trivial = np.full(len(truth), y[~held].mean())
        measures = {"R²": metrics.r2_score, "RMSE": metrics.root_mean_squared_error}
    scores = {name: (measure(truth, predicted), measure(truth, trivial)) for name, measure in measures.items()}
    if refitted := len(y) < _ROWS_TO_SPARE:
        model.fit(inputs, y)
    return HeldOut(truth, predicted, scores, bool(refitted))


def _mean_recall(truth: np.ndarray, predicted: np.ndarray) -> float:
    return float(pd.Series(truth == predicted).groupby(truth).mean().mean())


def _held_out(y: np.ndarray, classes: bool, share: float, seed: int) -> np.ndarray:
    """The same share of each class, which always leaves it a row to learn from."""
    share = min(share, _MOST_HELD_OUT / len(y)) if len(y) >= _FEWEST_ROWS else 0
    draws = pd.Series(np.random.default_rng(seed).random(len(y))).groupby(pd.factorize(y)[0] * classes)
    counts = draws.transform("size")
    return (draws.rank(method="first") <= np.minimum((counts * share).round(), counts - 1)).to_numpy()
