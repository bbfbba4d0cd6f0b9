"""One model for any targets of a table: a regressor for those that hold numbers, and a classifier for the rest."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from retroprop.tables.estimators.models import Classifier, Regressor
from retroprop.tables.reading.columns import Columns
from retroprop.tables.reading.target import Target, Task

_ESTIMATORS = {"numbers": Regressor, "classes": Classifier}


class Answer(NamedTuple):
    """One target's predictions."""

    values: np.ndarray
    probabilities: dict[Any, np.ndarray]  # by label; empty for numbers

    @classmethod
    def of_classes(cls, labels: np.ndarray, shares: np.ndarray) -> "Answer":
        return cls(labels[shares.argmax(1)], dict(zip(labels, shares.T, strict=True)))


def stacked(columns: Sequence[np.ndarray]) -> np.ndarray:
    """[rows] for one target, and [rows, targets] for several, as scikit-learn has it."""
    return columns[0] if len(columns) == 1 else np.column_stack(columns)


class MixedModel:
    """It takes `Regressor`'s options. After `fit`, `estimators_` holds one estimator for each kind of target."""

    estimators_: list[Any]
    tasks_: list[Task]  # of each target

    def __init__(self, **options: Any) -> None:
        self.options = options

    @classmethod
    def of(cls, estimators: list[Any], tasks: list[Task] | None = None) -> Self:
        """From fitted estimators. `tasks` gives the order of their targets, if there are two of them."""
        model = cls()
        model.estimators_, model.tasks_ = estimators, tasks or _tasks(*estimators)
        return model

    @property
    def columns_(self) -> Columns | None:
        return self.estimators_[0].preparation_.columns

    def fit(self, inputs: pd.DataFrame, targets: Sequence[Target]) -> Self:
        self.tasks_ = [target.task for target in targets]
        self.estimators_ = [
            kind(**self.options).fit(inputs, stacked([target.values for target in targets if target.task == task]))
            for task, kind in _ESTIMATORS.items()
            if task in self.tasks_
        ]
        return self

    def answers(self, X: Any) -> list[Answer]:
        by_task = {_tasks(estimator)[0]: iter(_answers(estimator, X)) for estimator in self.estimators_}
        return [next(by_task[task]) for task in self.tasks_]

    def predict(self, X: Any) -> np.ndarray:
        """One column for each target, in the original labels or units."""
        return stacked([answer.values for answer in self.answers(X)])


def _tasks(estimator: Any) -> list[Task]:
    coding = estimator.coding_
    return ["classes"] * len(coding.classes) if isinstance(estimator, Classifier) else ["numbers"] * coding.width


def _answers(estimator: Any, X: Any) -> list[Answer]:
    if isinstance(estimator, Classifier):
        shares = estimator.predict_proba(X)
        return list(map(Answer.of_classes, estimator.coding_.classes, shares if isinstance(shares, list) else [shares]))
    predicted = estimator.predict(X)
    return [Answer(values, {}) for values in predicted.reshape(len(predicted), -1).T]
