"""When a net stops, and which of its weights are kept.

The rule uses only operators and the `where` that it is given, so the same lines judge a Python float,
a tensor with one entry a member, and the kernel's vector lanes.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

RUNNING, CONVERGED, STOPPED, DIVERGED = 0.0, 1.0, 2.0, 3.0
STATUS_NAMES = ("finished", "converged", "stopped", "diverged")


class Ledger(NamedTuple):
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
    loss: Any = math.nan
    validation_loss: Any = math.nan
    best_loss: Any = math.inf
    best_epoch: Any = 0.0
    # Sums over the epoch and the batch under way.
    epoch_loss: Any = 0.0
    batch_loss: Any = 0.0
    batch_rows: Any = 0.0
    batch_weight: Any = 0.0


COLUMN = Ledger(*range(len(Ledger._fields)))


def judge(ledger: Ledger, finite: Any, validation_sum: Any, where: Callable) -> tuple[dict[str, Any], Any]:
    """Closes an epoch. Returns the ledger's new entries, and whether to keep the present weights.

    `finite` says whether the weights are; `validation_sum` is None without a validation set.
    """
    running = ledger.status == RUNNING
    epochs = ledger.epochs + 1
    loss = ledger.epoch_loss * ledger.training_share
    sound = finite & (abs(loss) < math.inf)
    entries = {"epochs": epochs, "loss": loss}
    status, keep = ledger.status, sound
    if validation_sum is not None:
        validation_loss = validation_sum * ledger.validation_share
        improved = sound & (validation_loss < ledger.best_loss)
        best_epoch = where(improved, epochs, ledger.best_epoch)
        best_loss = where(improved, validation_loss, ledger.best_loss)
        entries |= {"validation_loss": validation_loss, "best_loss": best_loss, "best_epoch": best_epoch}
        status = where(epochs - best_epoch >= ledger.patience, STOPPED, status)
        keep = improved | (sound & (ledger.keeps_best == 0))
    status = where(loss <= ledger.target_loss, CONVERGED, status)
    entries["status"] = where(sound, status, DIVERGED)
    entries = {name: where(running, value, getattr(ledger, name)) for name, value in entries.items()}
    return entries | {"epoch_loss": ledger.epoch_loss * 0}, running & keep
