"""Everything that differs between the members of a population. A single net is a population of one."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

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
        return replace(self, **{name: part[index] for name, part in vars(self).items() if part is not None})

    def put(self, members: Any, source: "State") -> None:
        for name in ("weights", "optimizer_state", "kept", "table"):
            getattr(self, name)[np.asarray(members)] = getattr(source, name)

    def padded(self, multiple: int) -> "State":
        """Filled up with copies of the last member, which stop when it does."""
        spare = -len(self) % multiple
        return self.take(np.minimum(np.arange(len(self) + spare), len(self) - 1)) if spare else self

    def final_weights(self) -> Tensor:
        """What one net's run leaves: the kept weights, or an interrupted epoch's if they are sound."""
        goes_on = self.table[0, COLUMN.status] == RUNNING and not self.has_best[0]
        return self.weights[0] if goes_on and self.is_finite else self.kept[0]
