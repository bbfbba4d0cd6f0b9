"""Scores a model on rows that it never saw, beside a trivial answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn import metrics
from sklearn.model_selection import train_test_split

from retroprop.tables.reading.target import Target

_FEWEST_ROWS = 20
_MOST_HELD_OUT = 10_000
_ROWS_TO_SPARE = 50_000  # from here on, the held-out rows are not worth training again for


@dataclass(frozen=True)
class Scored:
    target: Target  # on the scored rows
    predicted: np.ndarray
    scores: dict[str, tuple[float, float]]  # the model's, and the trivial answer's

    def confusion(self) -> pd.DataFrame:
        labels = np.union1d(self.target.values, self.predicted)
        return pd.crosstab(self.target.values, self.predicted).reindex(index=labels, columns=labels, fill_value=0)


def fit_and_score(
    model: Any, inputs: pd.DataFrame, targets: Sequence[Target], share: float, seed: int
) -> tuple[list[Scored], int]:
    """Fits on some rows and scores on the rest. Then, unless rows abound, it fits again on all.

    Returns each target's scores, if any rows were held out, and the number of rows in the last fit.
    """
    held, scored = _held_out(targets, share, seed), []
    if held.any():
        training, test = ([replace(t, values=t.values[rows]) for t in targets] for rows in (~held, held))
        scored = score(model.fit(inputs[~held], training), inputs[held], test, training)
        if len(inputs) >= _ROWS_TO_SPARE:
            return scored, int((~held).sum())
    model.fit(inputs, targets)
    return scored, len(inputs)


def score(model: Any, inputs: pd.DataFrame, targets: Sequence[Target], training: Sequence[Target]) -> list[Scored]:
    """The trivial answer is the mean or the commonest class of `training`."""
    scored = []
    for target, seen, answer in zip(targets, training, model.answers(inputs), strict=True):
        truth, trivial = target.values, pd.Series(seen.values)
        measures: dict[str, Callable[..., float]] = {"R²": metrics.r2_score, "RMSE": metrics.root_mean_squared_error}
        if classes := target.task == "classes":
            mean_recall = partial(metrics.recall_score, labels=pd.unique(truth), average="macro")
            measures = {"accuracy": metrics.accuracy_score, "balanced accuracy": mean_recall}
        baseline = np.full(len(truth), trivial.mode()[0] if classes else trivial.mean(), truth.dtype)
        scores = {name: (measure(truth, answer.values), measure(truth, baseline)) for name, measure in measures.items()}
        scored.append(Scored(target, answer.values, scores))
    return scored


def _held_out(targets: Sequence[Target], share: float, seed: int) -> np.ndarray:
    """The same share of each class of the first target that has classes. Every class keeps a row to learn from."""
    held = np.zeros(len(targets[0].values), bool)
    labels = [pd.factorize(target.values)[0] for target in targets if target.task == "classes"]
    count = min(round(share * len(held)), _MOST_HELD_OUT)
    rows = np.flatnonzero(np.bincount(labels[0])[labels[0]] > 1) if labels else np.arange(len(held))
    if len(held) < _FEWEST_ROWS or not 2 <= count < len(rows):
        return held
    balanced = labels and len(set(labels[0][rows])) <= min(count, len(rows) - count)
    strata = labels[0][rows] if balanced else None
    held[train_test_split(rows, test_size=count, stratify=strata, random_state=seed)[1]] = True
    for codes in labels:
        _, first_rows = np.unique(codes, return_index=True)
        held[np.delete(first_rows, codes[~held])] = False
    return held if held.sum() >= 2 else np.zeros_like(held)
