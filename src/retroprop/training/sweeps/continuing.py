"""What it takes for a sweep's members to go on where they ended."""

from typing import NamedTuple

import numpy as np
import torch

from retroprop.training.state import COLUMN, DIVERGED, RUNNING, State

_PROGRESS = slice(COLUMN.status, COLUMN.epoch_loss + 1)
PROGRESS_BYTES = 8 * (_PROGRESS.stop - _PROGRESS.start)


def progress_of(state: State, keeps_best: bool) -> dict[str, np.ndarray]:
    """Beside the weights that the members end with."""
    found = {"counters": state.table[:, _PROGRESS], "optimizer_state": state.optimizer_state.cpu().numpy()}
    return found | ({"last_weights": state.weights.cpu().numpy()} if keeps_best else {})


class Earlier(NamedTuple):
    """A block's members as an earlier sweep left them."""

    weights: np.ndarray
    progress: dict[str, np.ndarray]
    curves: np.ndarray
    same_goal: bool  # whether the rows, the loss and the conditions to stop are what they were
    same_batches: bool

    def carry_into(self, state: State, epoch: int) -> None:
        """A member that had stopped stays so, unless the goal is new. One that diverged always does."""
        state.table[:, _PROGRESS], counters = self.progress["counters"], state.counters
        stopped = counters.status != RUNNING
        if self.progress["optimizer_state"].shape == state.optimizer_state.shape:  # not when SGD gains momentum
            state.optimizer_state.copy_(torch.from_numpy(self.progress["optimizer_state"]))
            state.optimizer_state[torch.from_numpy(stopped)] = 0  # in a block's lanes, it went on moving
        if not self.same_batches:
            counters.epoch_loss[:] = 0
        if not self.same_goal:
            goes_on = counters.status != DIVERGED
            counters.status[goes_on], counters.epochs[goes_on] = RUNNING, epoch
            counters.best_loss[:], counters.best_epoch[:] = np.inf, 0
        elif "last_weights" in self.progress:
            state.weights.copy_(torch.from_numpy(self.progress["last_weights"]))
