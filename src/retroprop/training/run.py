"""The record of a run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import nn

from retroprop.training.population import Population
from retroprop.training.recipe import Recipe


class Checkpoint(NamedTuple):
    """What it takes to go on exactly where a run ended."""

    population: Population
    batch: int  # the next batch of an interrupted epoch
    batching: tuple[int, int]  # the numbers of rows, and of rows in a batch
    validation_digest: int  # tells whether the best validation loss so far was on the same rows


@dataclass(eq=False, repr=False)
class Run:
    """What `train` returns, and what a callback is shown while its `status` is "running".

    A resumed run's `losses`, `epochs`, `updates` and `seconds` include the earlier run's.
    """

    net: nn.Module
    recipe: Recipe
    status: str = "running"  # then "finished", "converged", "stopped", "diverged" or "interrupted"
    engine: str = ""
    losses: np.ndarray = field(default_factory=lambda: np.empty(0))  # the mean row loss met in each epoch
    validation_losses: np.ndarray | None = None  # at the end of each epoch
    best_epoch: int | None = None  # where the best weights were restored, the epoch that they are from
    updates: int = 0
    seconds: float = 0.0  # of training alone
    compile_seconds: float = 0.0  # to build, or load, the engine
    notes: list[str] = field(default_factory=list)
    audit: dict[int, float] = field(default_factory=dict)  # by epoch, the engine's gradient gap to autograd
    log_dir: Path | None = None
    checkpoint: Checkpoint | None = None
    # Settles whether a line separates a perceptron's rows; it can take longer than the run, so it waits to be asked.
    _separability: Callable[[], bool | None] | None = None

    @property
    def epochs(self) -> int:
        return len(self.losses)

    @property
    def loss(self) -> float:
        """The last epoch's loss."""
        return float(self.losses[-1]) if self.epochs else float("nan")

    @property
    def updates_per_second(self) -> float:
        return self.updates / self.seconds if self.seconds else float("nan")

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
            return (
                f"Training diverged in epoch {self.epochs:,}: the loss or the weights left the finite numbers. "
                f"Try a smaller learning rate, such as lr={self.recipe.lr / 10:.2g}."
                + (best or " The net has its last finite weights.")
            )
        if self.status == "finished" and self._separability:
            cause = "The epochs ran out" if self.separable is not False else "The rows are not separable by a line"
            return f"{cause}: epoch {self.epochs:,} still met mistakes.{best}"
        verb = {"stopped": "Stopped early"}.get(self.status, self.status.capitalize())
        return f"{verb} after {self.epochs:,} epochs, at a loss of {self.loss:.4g}.{best}"

    def __repr__(self) -> str:
        return f"<Run, {self.recipe.method} way, {self.engine} engine: {self.message}>"
