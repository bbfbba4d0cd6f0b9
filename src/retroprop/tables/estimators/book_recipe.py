"""A table through the book's recipe: everything scaled to [0, 1], sigmoids, and one update for each row."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from retroprop.api.single import train
from retroprop.networks.architecture import sizes_text
from retroprop.networks.inputs import checked_device, float64_device
from retroprop.networks.mlp import MLP
from retroprop.tables.estimators.mixed import Answer, stacked
from retroprop.tables.reading import limits
from retroprop.tables.reading.columns import Columns
from retroprop.tables.reading.novelty import number_ranges, warn_of_novelty
from retroprop.tables.reading.target import Target, Task

# The settings of the book's series, which is the one table of measurements that it learns.
HIDDEN, RATE = (5, 5), 0.4
_UPDATES = 361 * 10_000  # its rows times its epochs
_FEWEST_EPOCHS, _MOST_EPOCHS = 10, 64_000
# A sigmoid only ever nears 0 and 1. In a short table the rows at those ends drag the others there, where learning
# stalls: with targets in [0, 1], the book's opening table answers 18 for 21.
_SHORT_TABLE, _MARGIN = 20, 0.1


def _scaled(values: np.ndarray, low: Any, high: Any) -> np.ndarray:
    return (values - low) / np.where(high > low, high - low, 1)


@dataclass(frozen=True)
class Output:
    """How one target becomes a net's outputs, and back. It has either a range or labels."""

    name: str
    low: float = 0.0
    high: float = 1.0
    margin: float = 0.0  # low and high become this and 1 less this
    labels: Sequence[str] = ()

    @classmethod
    def fit(cls, target: Target) -> "Output":
        if target.task == "classes":
            return cls(target.name, labels=np.unique(target.values).tolist())
        margin = _MARGIN if len(target.values) < _SHORT_TABLE else 0.0
        return cls(target.name, float(target.values.min()), float(target.values.max()), margin)

    @property
    def width(self) -> int:
        return len(self.labels) if len(self.labels) > 2 else 1

    def encode(self, values: np.ndarray) -> np.ndarray:
        if self.labels:
            return (values[:, None] == np.array(self.labels, object))[:, -self.width :].astype(np.float64)
        return self.margin + (1 - 2 * self.margin) * _scaled(values, self.low, self.high)[:, None]

    def describe(self) -> str:
        if self.labels:
            return f"one output, 1 for {self.labels[1]!r}" if len(self.labels) == 2 else "one output a class"
        return f"{self.low:g} to {self.high:g} becomes {self.margin:g} to {1 - self.margin:g}"

    def decode(self, outputs: np.ndarray) -> Answer:
        if not self.labels:
            share = (outputs[:, 0] - self.margin) / (1 - 2 * self.margin)
            return Answer(self.low + share * (self.high - self.low), {})
        # With two classes, an output above 0.5 reads as the second.
        shares = np.hstack([1 - outputs, outputs]) if len(self.labels) == 2 else np.maximum(outputs, 1e-300)
        return Answer.of_classes(np.array(self.labels, object), shares / shares.sum(1, keepdims=True))


@dataclass(frozen=True)
class BookScaling:
    columns: Columns
    ranges: list[list[float]]  # the lowest and the highest of each number
    means: list[float]  # which stand in for missing numbers
    outputs: list[Output]

    @classmethod
    def fit_transform(
        cls, frame: pd.DataFrame, targets: Sequence[Target], categorical: Sequence[Hashable], ignore: Sequence[Hashable]
    ) -> tuple["BookScaling", np.ndarray, np.ndarray]:
        """The scaling, and the rows as a net's x and y."""
        columns, outputs = Columns.fit(frame, categorical=categorical, ignore=ignore), list(map(Output.fit, targets))
        numbers, codes = columns.transform(frame)
        scaling = cls(columns, number_ranges(numbers), np.nanmean(numbers, 0).tolist(), outputs)
        y = np.hstack([output.encode(target.values) for output, target in zip(outputs, targets, strict=True)])
        return scaling, scaling.inputs(numbers, codes), y

    @property
    def widths(self) -> tuple[int, int]:
        """Of a net's first layer, and of its last."""
        return len(self.means) + sum(self.columns.level_counts), sum(output.width for output in self.outputs)

    def describe(self) -> str:
        levels = " A category has one input a level." * bool(self.columns.level_counts)
        targets = "".join(f"\nTarget {output.name!r}: {output.describe()}." for output in self.outputs)
        return f"Inputs: each number is scaled to [0, 1] by its column's minimum and maximum.{levels}{targets}"

    def inputs(self, numbers: np.ndarray, codes: np.ndarray) -> np.ndarray:
        limits.check_limit(
            len(numbers) * self.widths[0], limits.MAX_ENCODED, "input values, once its columns are encoded"
        )
        scaled = _scaled(np.where(np.isnan(numbers), self.means, numbers), *np.array(self.ranges))
        levels = zip(codes.T, self.columns.level_counts, strict=True)
        return np.hstack([scaled, *(column[:, None] == np.arange(count) for column, count in levels)])

    def answers(self, outputs: np.ndarray) -> list[Answer]:
        parts = np.split(outputs, np.cumsum([output.width for output in self.outputs])[:-1], axis=1)
        return [output.decode(part) for output, part in zip(self.outputs, parts, strict=True)]


@dataclass
class BookModel:
    """One of the book's nets, asked and answering in a table's own units. An option left at None is the book's.

    After `fit`, `net_` is the `MLP`, and `inputs(X)` scales rows for it.
    """

    hidden_layers: Sequence[int] | None = None
    lr: float | None = None
    epochs: int | None = None
    categorical: Sequence[Hashable] = ()
    ignore: Sequence[Hashable] = ()
    random_state: int = 0
    method: str = "delta"
    device: str | None = None
    log_dir: str | Path | None = None
    progress: bool | None = False

    def fit(self, inputs: pd.DataFrame, targets: Sequence[Target]) -> Self:
        scaling, x, y = BookScaling.fit_transform(inputs, targets, self.categorical, self.ignore)
        sizes = [x.shape[1], *(self.hidden_layers or HIDDEN), y.shape[1]]
        device = float64_device(checked_device(self.device))
        net = MLP(sizes, init="book", seed=self.random_state, dtype=torch.float64, device=device)
        lr = RATE if self.lr is None else self.lr
        epochs = min(max(_UPDATES // len(x), _FEWEST_EPOCHS), _MOST_EPOCHS) if self.epochs is None else self.epochs
        reporting: dict[str, Any] = {"log_dir": self.log_dir, "progress": self.progress}
        run = train(net, x, y, method=self.method, lr=lr, epochs=epochs, batch_size=1, shuffle=False, **reporting)
        if run.status == "diverged":
            raise ValueError("training diverged; lower --lr")
        self.scaling_, self.net_, self.lr_, self.epochs_ = scaling, net, lr, epochs
        return self

    @property
    def columns_(self) -> Columns:
        return self.scaling_.columns

    @property
    def tasks_(self) -> list[Task]:
        return ["classes" if output.labels else "numbers" for output in self.scaling_.outputs]

    def inputs(self, X: Any) -> np.ndarray:
        """The rows as `net_` takes them. A frame's columns are matched by name, and an array's by place."""
        columns = self.columns_
        frame = X if isinstance(X, pd.DataFrame) else pd.DataFrame(X, columns=[c.name for c in columns.columns])
        numbers, codes = columns.transform(frame)
        warn_of_novelty(columns, self.scaling_.ranges, numbers, codes)
        return self.scaling_.inputs(numbers, codes)

    @torch.no_grad()
    def answers(self, X: Any) -> list[Answer]:
        return self.scaling_.answers(self.net_(self.inputs(X)).cpu().numpy())

    def predict(self, X: Any) -> np.ndarray:
        """One answer for each row, in the original labels or units; for several targets, one column each."""
        return stacked([answer.values for answer in self.answers(X)])

    def describe(self) -> str:
        return (
            f"The book's recipe: a {sizes_text(self.net_.sizes)} net of sigmoids, with starting weights in [0, 1) from "
            f"seed {self.random_state}. It trains on the squared error for {self.epochs_:,} epochs at the rate "
            f"{self.lr_:g}, with one update for each row, in the table's order.\n{self.scaling_.describe()}"
        )
