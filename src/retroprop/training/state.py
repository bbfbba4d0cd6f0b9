"""Everything that differs between the members of a population. A single net is a population of one."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from retroprop.training.examples import Examples

RUNNING, CONVERGED, STOPPED, DIVERGED = 0.0, 1.0, 2.0, 3.0
STATUS_NAMES = ("finished", "converged", "stopped", "diverged")
MASKED = -1.0  # as a row weight: the row is not this member's, and does not count toward a batch's size


class Counters(NamedTuple):
    """One member's numbers, all in float64."""

    # Settings.
    lr: Any = 0.0
    momentum: Any = 0.0
    weight_decay: Any = 0.0
    target_loss: Any = -math.inf
    patience: Any = math.inf
    keeps_best: Any = 0.0
    training_share: Any = 1.0  # 1 over the number of training rows
    validation_share: Any = 1.0  # 1 over the validation rows' total weight
    # Progress.
    status: Any = RUNNING
    epochs: Any = 0.0
    updates: Any = 0.0
    running_loss: Any = math.nan  # the mean of the rows' losses as the last epoch met them
    best_loss: Any = math.inf
    best_epoch: Any = 0.0
    # Sums over the epoch and the batch under way.
    epoch_loss: Any = 0.0
    batch_loss: Any = 0.0
    batch_rows: Any = 0.0
    batch_weight: Any = 0.0


COLUMN = Counters(*range(len(Counters._fields)))


@dataclass
class State:
    weights: Tensor  # [members, weights]
    optimizer_state: Tensor  # [members, numbers that the update rule keeps for each weight, weights]
    kept: Tensor  # [members, weights]: the best weights, or the last finite ones
    table: np.ndarray  # [members, the fields of Counters]
    shuffle_seeds: np.ndarray  # [members]
    row_weights: Tensor | None = None  # [members, rows]
    validation_weights: Tensor | None = None  # [members, validation rows]
    own_training: Examples | None = None  # a table for each member
    own_validation: Examples | None = None
    curves: np.ndarray | None = None  # [members, points] in float32: the running loss after chosen epochs

    def __len__(self) -> int:
        return len(self.table)

    @property
    def counters(self) -> Counters:
        """Views of the table's columns."""
        return Counters(*self.table.T)

    @property
    def noise_seeds(self) -> np.ndarray:
        """The shuffle's seeds, folded into 32 bits."""
        return (self.shuffle_seeds ^ self.shuffle_seeds >> 32).astype(np.int32)

    @property
    def has_best(self) -> np.ndarray:
        """Whether a member ends with the weights of its `best_epoch`."""
        counters = self.counters
        return (counters.keeps_best > 0) & (counters.best_epoch > 0) & (counters.status != CONVERGED)

    @property
    def is_finite(self) -> bool:
        """The sum is quicker, but finite weights can overflow it."""
        return math.isfinite(self.weights.sum()) or bool(self.weights.isfinite().all())

    @property
    def numbers_for_rows(self) -> int:
        """How many each member holds for its tables."""
        parts = (self.row_weights, self.validation_weights, *(self.own_training or ()), *(self.own_validation or ()))
        return sum(part[0].numel() for part in parts if part is not None)

    def status_at(self, losses: np.ndarray) -> np.ndarray:
        """How the members ended, given their final nets' losses. With a target, "converged" means that it is met."""
        counters = self.counters
        status, reached = counters.status.copy(), (losses <= counters.target_loss) & (counters.epochs > 0)
        status[(status == RUNNING) & reached] = CONVERGED
        status[(status == CONVERGED) & ~reached & np.isfinite(counters.target_loss)] = STOPPED  # a search got stuck
        return status

    def take(self, members: Any) -> "State":
        """A copy of these members."""
        index = np.asarray(members)
        parts: dict[str, Any] = {
            name: part.of(index) if isinstance(part, Examples) else part[index]
            for name, part in vars(self).items()
            if part is not None
        }
        return replace(self, **parts)

    def put(self, members: Any, source: "State") -> None:
        for name in ("weights", "optimizer_state", "kept", "table", "curves"):
            if (part := getattr(self, name)) is not None:
                part[np.asarray(members)] = getattr(source, name)

    def padded(self, multiple: int) -> "State":
        """Filled up with copies of the last member, which stop when it does."""
        spare = -len(self) % multiple
        return self.take(np.minimum(np.arange(len(self) + spare), len(self) - 1)) if spare else self

    def end_inside_an_epoch(self) -> None:
        """No epoch's end has looked at the last updates, so this does."""
        counters = self.counters
        sound = self.weights.isfinite().all(1).cpu().numpy() & np.isfinite(counters.epoch_loss)
        counters.status[(counters.status == RUNNING) & ~sound] = DIVERGED

    def final_weights(self) -> Tensor:
        """What the runs leave: the kept weights, or those inside an epoch if they are sound."""
        goes_on = (self.counters.status == RUNNING) & ~self.has_best
        if goes_on.all() and self.is_finite:
            return self.weights
        goes_on = torch.from_numpy(goes_on).to(self.weights.device) & self.weights.isfinite().all(1)
        return torch.where(goes_on[:, None], self.weights, self.kept) if goes_on.any() else self.kept

    def as_recorded(self) -> Tensor:
        """A member that has stopped stays as its run left it, and one that diverged is NaN."""
        status = torch.from_numpy(self.counters.status.astype(np.int8)).to(self.weights.device)[:, None]
        return torch.where(status == RUNNING, self.weights, self.kept.masked_fill(status == DIVERGED, math.nan))
