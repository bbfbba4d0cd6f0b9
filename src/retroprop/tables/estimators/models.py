"""scikit-learn estimators that take raw tables."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from pandas.api.types import is_list_like
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data

from retroprop.formulas.activations import Activation
from retroprop.formulas.updates import UpdateRule
from retroprop.networks.ensemble import Ensemble
from retroprop.networks.inputs import check_unmasked, checked_device, float64_device
from retroprop.tables.estimators import candidates
from retroprop.tables.estimators.answering import ensemble_outputs
from retroprop.tables.estimators.blend import Contest
from retroprop.tables.estimators.coding import ClassCoding, Coding, NumberCoding, checked_targets
from retroprop.tables.estimators.preparation import Parsed, Preparation, Table
from retroprop.tables.estimators.stream import STREAM_BATCH_ROWS, Stream
from retroprop.tables.reading import limits
from retroprop.tables.reading.cells import masked_as_missing
from retroprop.tables.reading.novelty import warn_of_novelty
from retroprop.training.config import check_count, find_optimizer
from retroprop.training.data import checked_row_weights

_OVERRIDES = ("hidden_layers", "activation", "optimizer", "lr", "weight_decay")


class _Estimator(MultiOutputMixin, BaseEstimator, ABC):
    net_: Ensemble
    preparation_: Preparation
    coding_: Coding

    def __init__(
        self,
        hidden_layers: Sequence[int] | None = None,
        *,
        activation: str | Activation | None = None,
        optimizer: str | UpdateRule | None = None,
        lr: float | None = None,
        weight_decay: float | None = None,
        epochs: int | None = None,
        batch_size: int | str | None = "auto",
        members: int | None = None,
        early_stopping: bool = True,
        categorical: Sequence[Hashable] = (),
        ignore: Sequence[Hashable] = (),
        random_state: Any = None,
        method: str = "delta",
        device: str | None = None,
        n_jobs: int | None = None,
        log_dir: str | Path | None = None,
        progress: bool | None = False,
    ) -> None:
        self.hidden_layers, self.activation, self.optimizer = hidden_layers, activation, optimizer
        self.lr, self.weight_decay, self.epochs, self.batch_size = lr, weight_decay, epochs, batch_size
        self.members, self.early_stopping = members, early_stopping
        self.categorical, self.ignore, self.random_state = categorical, ignore, random_state
        self.method, self.device, self.n_jobs = method, device, n_jobs
        self.log_dir, self.progress = log_dir, progress

    @abstractmethod
    def _coding(self, y: np.ndarray, weights: np.ndarray | None) -> Coding: ...

    def _weights(self, y: np.ndarray, weights: np.ndarray | None) -> np.ndarray | None:
        return weights

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Trains on a frame, an array or a sparse matrix X. A fit that fails leaves the estimator as it was."""
        fresh = copy.copy(self)
        for stale in ("stream_", "origin_"):
            fresh.__dict__.pop(stale, None)
        table, y, weights = fresh._rows(X, y, sample_weight, reset=True)
        fresh.coding_ = fresh._coding(y, weights)
        weights = fresh._weights(y, weights)
        if weights is not None and not weights.any():
            raise ValueError("every row has a weight of 0, which leaves no row to learn from")
        fresh._search(*_without_idle_rows(table, y, weights))
        self.__dict__ = fresh.__dict__
        return self

    def _search(self, table: Table, y: np.ndarray, weights: np.ndarray | None) -> None:
        check_count("members", self.members, optional=True)
        self.preparation_, parsed = Preparation.fit_transform(table, weights, *self._column_choices())
        validates = self.early_stopping and len(y) >= candidates.FEWEST_ROWS_TO_VALIDATE
        inputs = parsed.encoding.plain_width
        chosen = self._candidates(candidates.for_table(inputs) if validates else (candidates.LONE_CANDIDATE,))
        optimizer = find_optimizer(chosen[0].optimizer)
        automatic = [candidates.automatic_batch_size(len(y), candidate.short_batches) for candidate in chosen]
        batch_sizes = [self._batch_size(None if optimizer.full_batch else size) for size in automatic]
        batch_size = batch_sizes[0]
        epochs = self.epochs
        if epochs is None:
            epochs = candidates.automatic_epochs(len(y), batch_size or len(y), inputs)
        check_count("epochs", epochs)
        options: dict[str, Any] = {"method": self.method, "epochs": epochs}
        options |= {"schedule": "cosine"} if "schedule" in optimizer.reads else {}
        options |= {"patience": max(10, epochs // 2)} if validates else {}
        # Without the noise of batches or folds, a fit is a function of its rows, and float64 keeps it so.
        exact = not validates and (batch_size is None or batch_size >= len(y))
        device = checked_device(self.device)
        dtype, device = (torch.float64, float64_device(device)) if exact else (torch.float32, device)
        like = torch.empty(0, dtype=dtype, device=device)
        targets, members = self.coding_.encode(y), self.members or candidates.automatic_members(len(y))
        contest = Contest(
            parsed, targets, weights, chosen, members, validates, batch_sizes, self._seed(), like, options
        )
        self.net_, encoding, self.members_ = contest.run(self.n_jobs, self.log_dir, self.progress)
        self.preparation_ = Preparation(self.preparation_.columns, encoding)

    def _learn_more(self, table: Table, y: np.ndarray, weights: np.ndarray | None) -> Self:
        table, y, weights = _without_idle_rows(table, y, self._weights(y, weights))
        if not hasattr(self, "stream_"):
            [candidate] = self._candidates((candidates.LONE_CANDIDATE,))
            batch_size = self._batch_size(STREAM_BATCH_ROWS)
            self.stream_ = Stream(candidate, batch_size, self._seed(), follows_fit=hasattr(self, "net_"))
        if len(y):
            self.stream_.learn(self, table, y, weights)
        return self

    def inputs(self, X: Any) -> torch.Tensor:
        """The rows as `net_` takes them."""
        return torch.from_numpy(self._parsed(X).inputs(np.float64)).to(self.net_.shares)

    def outputs(self, X: Any) -> np.ndarray:
        """The outputs of `net_`, in float64. It warns of columns that are unlike those that it learned from."""
        parsed = self._parsed(X)
        warn_of_novelty(self.preparation_.columns, parsed.encoding.range_array, parsed.numbers, parsed.codes)
        return ensemble_outputs(self.net_, parsed, self.n_jobs)

    def _parsed(self, X: Any) -> Parsed:
        if not hasattr(self, "net_"):  # the check itself takes as long as one row's answer
            check_is_fitted(self)
        return self.preparation_.parse(self._table(X, reset=False))

    def predict(self, X: Any) -> np.ndarray:
        """One answer for each row, in the original labels or units. A frame's columns are matched by name."""
        outputs = self.outputs(X)
        return self.coding_.decode(outputs)

    def _rows(self, X: Any, y: Any, sample_weight: Any, reset: bool) -> tuple[Table, np.ndarray, np.ndarray | None]:
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        table, y = self._table(X, reset), checked_targets(y, numeric=isinstance(self, RegressorMixin))
        if len(table) != len(y):
            check_consistent_length(table, y)
        if getattr(sample_weight, "ndim", 1) > 1:
            raise ValueError(f"sample_weight needs one number a row, not shape {sample_weight.shape}")
        weights = checked_row_weights(sample_weight, len(y), name="sample_weight")
        return table, y, None if weights is None else weights[0].numpy()

    def _table(self, X: Any, reset: bool) -> Table:
        """A frame, where columns are read one by one, or else an array of numbers."""
        columns = None if reset else self.preparation_.columns
        if not (reset or columns) and _is_ready(X, self.n_features_in_):
            return X
        if issparse(X):
            limits.check_shape(X.shape[0], math.prod(X.shape[1:]))
            X = X.toarray()
        X = masked_as_missing(X)
        if isinstance(X, pd.DataFrame) and (reset or columns):
            return validate_data(self, X, skip_check_array=True) if reset else X
        if columns or (reset and (any(self._column_choices()) or _holds_text(X))):
            cells = np.asarray(X, object) if isinstance(X, list) else X
            cells = validate_data(self, cells, reset=reset, dtype=None, ensure_all_finite=False)
            return pd.DataFrame(cells, columns=[column.name for column in columns.columns] if columns else None)
        return validate_data(self, X, reset=reset, dtype=np.float64, ensure_all_finite="allow-nan")

    def _column_choices(self) -> tuple[Sequence[Hashable], Sequence[Hashable]]:
        return _listed(self.categorical), _listed(self.ignore)

    def _batch_size(self, automatic: int | None) -> int | None:
        """None is the full batch."""
        size: Any = automatic if self.batch_size == "auto" else None if self.batch_size == "full" else self.batch_size
        check_count("batch_size", size, optional=True)
        return size

    def _candidates(self, defaults: tuple[candidates.Candidate, ...]) -> list[candidates.Candidate]:
        chosen = {name: getattr(self, name) for name in _OVERRIDES}
        return candidates.overridden(defaults, chosen, full_batch=self._batch_size(1) is None)

    def _seed(self) -> int:
        return int(check_random_state(self.random_state).randint(2**31))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "net_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags


class Regressor(RegressorMixin, _Estimator):
    """Predicts one or several numbers from a raw table, with an ensemble of small nets.

    A few candidate settings each train `members` nets, every net stopped on its own fold of the rows, and
    the candidates are blended by their held-out loss. An option left at None is the candidates' own choice.
    `early_stopping=False` trains one setting on all the rows. `categorical` and `ignore` name columns.

    After `fit`, `net_` is the `nn.Module`, `inputs(X)` prepares rows for it, and `members_` lists the nets.

    >>> x = np.linspace(1, 100, 50)[:, None]
    >>> Regressor(random_state=0).fit(x, x[:, 0] ** 2).score(x, x[:, 0] ** 2) > 0.99
    True
    """

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² on these rows."""
        check_unmasked(y, "y")
        check_unmasked(sample_weight, "sample_weight")
        return super().score(X, y, sample_weight)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """One more pass over these rows, which may be a single one."""
        return self._learn_more(*self._rows(X, y, sample_weight, reset=not hasattr(self, "net_")))

    def _coding(self, y: np.ndarray, weights: np.ndarray | None) -> Coding:
        return NumberCoding.fit(y, weights)


class Classifier(ClassifierMixin, _Estimator):
    """Predicts one or several labels from a raw table. It has `Regressor`'s options, and `class_weight`.

    >>> Classifier(random_state=0).fit([[0, 0], [0, 1], [1, 0], [1, 1]], list("abba")).predict([[1, 0]]).tolist()
    ['b']
    """

    coding_: ClassCoding

    def __init__(
        self,
        hidden_layers: Sequence[int] | None = None,
        *,
        activation: str | Activation | None = None,
        optimizer: str | UpdateRule | None = None,
        lr: float | None = None,
        weight_decay: float | None = None,
        epochs: int | None = None,
        batch_size: int | str | None = "auto",
        members: int | None = None,
        early_stopping: bool = True,
        class_weight: Any = None,
        categorical: Sequence[Hashable] = (),
        ignore: Sequence[Hashable] = (),
        random_state: Any = None,
        method: str = "delta",
        device: str | None = None,
        n_jobs: int | None = None,
        log_dir: str | Path | None = None,
        progress: bool | None = False,
    ) -> None:
        # scikit-learn reads the options from the signature, so it has to spell them all out.
        self.__dict__.update({name: value for name, value in locals().items() if name not in ("self", "__class__")})

    @property
    def classes_(self) -> np.ndarray | list[np.ndarray]:
        classes = self.coding_.classes
        return classes if len(classes) > 1 else classes[0]

    def predict_proba(self, X: Any) -> np.ndarray | list[np.ndarray]:
        """[rows, classes], in the order of `classes_`; for several targets, a list of those."""
        outputs = self.outputs(X)
        probabilities = self.coding_.probabilities(outputs)
        return probabilities if len(probabilities) > 1 else probabilities[0]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of these rows that it labels correctly."""
        check_unmasked(y, "y")
        check_unmasked(sample_weight, "sample_weight")
        return super().score(X, y, sample_weight)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """One more pass over these rows, which may be a single one. The first call declares the `classes`."""
        if isinstance(self.class_weight, str):
            raise ValueError("class_weight='balanced' needs all the rows; give partial_fit a dict of weights")
        table, y, weights = self._rows(X, y, sample_weight, reset=not hasattr(self, "net_"))
        declared = None if classes is None else ClassCoding.declared(classes, y.size // len(y))
        if not hasattr(self, "net_"):
            if declared is None:
                raise ValueError("classes must be passed on the first call to partial_fit")
            self.coding_ = declared
        elif declared and not declared.same_as(self.coding_):
            raise ValueError(f"classes={classes!r} differs from the earlier classes, {self.classes_!r}")
        return self._learn_more(table, y, weights)

    def _coding(self, y: np.ndarray, weights: np.ndarray | None) -> Coding:
        return self.coding_ if hasattr(self, "stream_") else ClassCoding.fit(y)

    def _weights(self, y: np.ndarray, weights: np.ndarray | None) -> np.ndarray | None:
        if self.class_weight is None:
            return weights
        weights = np.ones(len(y)) if weights is None else weights
        if not (isinstance(self.class_weight, str) and self.class_weight == "balanced"):
            return weights * self.coding_.row_weights(self.class_weight, y)
        shares = [np.bincount(codes, weights / weights.sum())[codes] for codes in self.coding_.codes(y)]
        return weights / np.prod(shares, 0).clip(min=1e-300)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


def _listed(names: Any) -> list[Hashable]:
    return [] if names is None else list(names) if is_list_like(names) else [names]


def _is_ready(X: Any, columns: int) -> bool:
    """Whether scikit-learn's slower checks would pass these numbers."""
    is_table = type(X) is np.ndarray and X.shape[1:] == (columns,) and len(X) > 0
    return is_table and X.dtype.kind in "fiub" and not np.count_nonzero(np.isinf(X))


def _holds_text(X: Any) -> bool:
    array = np.asarray(X) if isinstance(X, list | tuple) or hasattr(X, "__array__") else np.empty(0)
    return array.dtype.kind in "UT" or (array.dtype == object and any(isinstance(cell, str) for cell in array.flat))


def _without_idle_rows(
    table: Table, y: np.ndarray, weights: np.ndarray | None
) -> tuple[Table, np.ndarray, np.ndarray | None]:
    """A row of weight 0 is absent, also from the columns' preparation."""
    if weights is None or weights.all():
        return table, y, weights
    return table[weights > 0], y[weights > 0], weights[weights > 0]
