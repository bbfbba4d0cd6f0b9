"""The record of a run."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from retroprop.display import repr_html
from retroprop.training.config import Config
from retroprop.training.records.history import History
from retroprop.training.state import State


class Checkpoint(NamedTuple):
    """What it takes to go on exactly where a run ended."""

    state: State
    batch: int  # the next batch of an interrupted epoch
    batching: tuple[int, int]  # the numbers of rows, and of rows in a batch
    watched_digest: int  # tells whether the best loss so far was on the same rows
    row_weights: Tensor | None = None  # as they were given
    training_digest: int = 0  # of the rows that those weights are for
    steps: int = 0  # the batches so far, which `at` counts


@dataclass(eq=False, repr=False)
class Run:
    """What `train` returns, and what a callback is shown while its `status` is "running".

    A resumed run's curves, `epochs`, `updates` and `seconds` include the earlier run's.
    """

    net: nn.Module
    recipe: Config
    status: str = "running"  # then "finished", "converged", "stopped", "diverged" or "interrupted"
    engine: str = ""
    # The running loss of each epoch: the mean of the rows' losses as they were met, while the weights moved.
    losses: np.ndarray = field(default_factory=lambda: np.empty(0))
    # With validation rows, the loss on all the training rows and on those, at the end of each epoch.
    training_losses: np.ndarray | None = None
    validation_losses: np.ndarray | None = None
    best_epoch: int | None = None  # where the best weights were restored, the epoch that they are from
    updates: int = 0
    seconds: float = 0.0  # of training alone
    compile_seconds: float = 0.0  # to build, or load, the engine
    notes: list[str] = field(default_factory=list)
    audit: dict[int, float] = field(default_factory=dict)  # by epoch, the gap between the engine's updates and torch's
    history: History = field(default_factory=History)  # what `record=` asked for
    log_dir: Path | None = None
    checkpoint: Checkpoint | None = None
    # The net's losses by name or, while it trains, a function that measures them.
    measured: dict[str, float] | Callable[[], dict[str, float]] = field(default_factory=dict)
    # Settles whether a line separates a perceptron's rows; it can take longer than the run, so it waits to be asked.
    _separability: Callable[[], bool | None] | None = None

    @property
    def epochs(self) -> int:
        return len(self.losses)

    @property
    def loss(self) -> float:
        """The mean loss of the net that the run holds, on all its training rows."""
        return self._measured().get("loss", math.nan)

    @property
    def validation_loss(self) -> float:
        """The same on the validation rows, or NaN without any."""
        return self._measured().get("validation_loss", math.nan)

    def _measured(self) -> dict[str, float]:
        return self.measured() if callable(self.measured) else self.measured

    @property
    def updates_per_second(self) -> float:
        return self.updates / self.seconds if self.seconds else math.nan

    @property
    def separable(self) -> bool | None:
        """For a perceptron, whether any weights get every row right, where a linear program settles it."""
        return self._separability() if self._separability else None

    @property
    def message(self) -> str:
        """How the run ended, in a sentence or two."""
        return " ".join([self._ending(), *(f"Note: {note}." for note in self.notes)])

    def _ending(self) -> str:
        best = "" if self.best_epoch is None else f" The net has the best weights, from epoch {self.best_epoch:,}."
        if self.status == "diverged":
            example = "" if isinstance(self.recipe.lr, dict) else f", such as lr={self.recipe.lr / 10:.2g}"
            return (
                f"Training diverged in epoch {self.epochs:,}: the loss or the weights left the finite numbers. "
                f"Try a smaller learning rate{example}." + (best or " The net has its last finite weights.")
            )
        if self.status == "finished" and self._separability and self.loss:
            cause = "The epochs ran out" if self.separable is not False else "The rows are not separable by a line"
            return f"{cause}: epoch {self.epochs:,} still met mistakes.{best}"
        verb = {"stopped": "Stopped early"}.get(self.status, self.status.capitalize())
        # A file of version 1 holds only the running losses.
        loss = (
            f"a loss of {self.loss:.4g}"
            if self.measured or not self.epochs
            else f"a running loss of {self.losses[-1]:.4g}"
        )
        count, unit = (self.epochs, "epoch") if self.recipe.updates is None else (self.updates, "update")
        length = f"{count:,} {unit}{'s' * (count != 1)}"
        return f"{verb} after {length}, at {loss}.{best}"

    _repr_html_ = repr_html

    def __repr__(self) -> str:
        return f"<Run, {self.recipe.method} way, {self.engine} engine: {self.message}>"
