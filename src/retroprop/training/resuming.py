"""Going on from an earlier run."""

import zlib

import numpy as np
import torch

from retroprop.formulas.schedules import Schedule, rate_factors
from retroprop.training.config import Config
from retroprop.training.problem import Data, Examples, Problem
from retroprop.training.run import Checkpoint, Run
from retroprop.training.state import State


def digest(examples: Examples | None) -> int:
    if not examples:
        return 0
    x, y = (part.cpu().contiguous().numpy() for part in examples)
    return zlib.crc32(x.data, zlib.crc32(y.data))


def checkpoint_of(earlier: Run) -> Checkpoint:
    if earlier.checkpoint is None:
        raise ValueError("resume= takes a run that has begun to train")
    return earlier.checkpoint


def earlier_row_weights(earlier: Run, data: Data) -> torch.Tensor | None:
    """Those to go on with, where the call gives none."""
    checkpoint = checkpoint_of(earlier)
    if data.row_weights is not None or checkpoint.row_weights is None:
        return None
    if checkpoint.training_digest != digest(data.training):
        raise ValueError("this run had row_weights, and these are other rows; give row_weights for them, or all ones")
    return checkpoint.row_weights


def check_rate_goes_on(config: Config, done: int) -> None:
    """A schedule that has fallen to 0 for good would spend the further epochs on nothing."""
    end = done + config.epochs
    last_epochs = range(max(done, end - (1 if isinstance(config.schedule, Schedule) else 2)), end)
    if config.schedule and last_epochs and not rate_factors(config.schedule, last_epochs).any():
        raise ValueError(
            f"this run's schedule has fallen to a rate of 0 by epoch {end:,}; to go on, give a new one, such as "
            "schedule='cosine', which then spans the further epochs, or schedule=None"
        )


def take_over(earlier: Run, problem: Problem, fresh: State, watched_digest: int) -> int:
    """Carries into the fresh state all that still holds. Returns the batch to go on from."""
    checkpoint, batch = checkpoint_of(earlier), 0
    before = checkpoint.state
    if before.weights.shape != fresh.weights.shape:
        raise ValueError(
            f"resume= is a run of a net with {before.weights.shape[1]} weights, not {fresh.weights.shape[1]}"
        )
    carried = ["epochs"]
    if earlier.status != "diverged":
        carried.append("updates")
        if before.optimizer_state.shape == fresh.optimizer_state.shape:  # not when SGD gains or loses its momentum
            fresh.optimizer_state.copy_(before.optimizer_state)
        as_left = (before.weights[0], before.kept[0])
        if any(torch.equal(weights.to(fresh.weights), fresh.weights[0]) for weights in as_left):
            fresh.weights.copy_(before.weights)
            same_goal = earlier.recipe.loss == problem.config.loss and checkpoint.watched_digest == watched_digest
            if same_goal and np.all(before.has_best):
                fresh.kept.copy_(before.kept)
                carried += ["best_loss", "best_epoch"]
            if checkpoint.batch and checkpoint.batching == (problem.rows, problem.batch_rows):
                batch = checkpoint.batch
                carried.append("epoch_loss")
    for name in carried:
        getattr(fresh.counters, name)[:] = getattr(before.counters, name)
    return batch
