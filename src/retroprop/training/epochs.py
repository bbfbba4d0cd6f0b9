"""How an epoch's rows fall into batches, and what happens at its end: when a net stops, and which weights it keeps.

This code uses only operators and its `Runner`. The eager engine runs it on arrays, and the compiled engine
runs it once on stand-ins, which builds it into the kernel. So an epoch of four rows never returns to Python.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple

from retroprop.compiler.layout import ceil_div
from retroprop.compiler.values import smaller, where
from retroprop.training.state import CONVERGED, DIVERGED, RUNNING, STOPPED, Counters


class MicroBatch(NamedTuple):
    """Positions `first` to `last` in the epoch's order of rows, and its place in its batch."""

    first: Any
    last: Any
    opens_batch: Any
    closes_batch: Any


class Batching(NamedTuple):
    """A long batch is cut into micro-batches, which bounds an engine's memory and its reply to Ctrl-C."""

    rows: Any
    batch_rows: Any
    micro_rows: Any
    per_batch: Any
    per_epoch: Any

    @classmethod
    def of(cls, rows: int, batch_rows: int, most_rows: int) -> "Batching":
        micro_rows = min(batch_rows, most_rows)
        per_batch, (whole_batches, rest) = ceil_div(batch_rows, micro_rows), divmod(rows, batch_rows)
        return cls(rows, batch_rows, micro_rows, per_batch, whole_batches * per_batch + ceil_div(rest, micro_rows))

    @property
    def batches(self) -> int:
        return ceil_div(self.per_epoch, self.per_batch)

    def batches_before(self, position: int) -> int:
        """How many whole batches this many micro-batches make, from an epoch's start."""
        epochs, rest = divmod(position, self.per_epoch)
        return epochs * self.batches + rest // self.per_batch

    def position_of(self, batch: int) -> int:
        epochs, rest = divmod(batch, self.batches)
        return epochs * self.per_epoch + rest * self.per_batch

    def micro_batch(self, number: Any) -> MicroBatch:
        batch = number // self.per_batch
        batch_first = batch * self.batch_rows
        batch_last = smaller(batch_first + self.batch_rows, self.rows)
        first = batch_first + (number - batch * self.per_batch) * self.micro_rows
        last = smaller(first + self.micro_rows, batch_last)
        return MicroBatch(first, last, first == batch_first, last == batch_last)


class Runner(ABC):
    """What the epochs need of an engine. Epochs count from the start of the chunk, and values are one a member."""

    batching: Batching
    counters: Counters
    validates: bool
    measures: bool  # whether any epoch may measure the training loss
    confirms_target: bool  # whether the measured loss must reach the target too
    table_share: Any  # the training table's rows over an epoch's; they differ only for a stream
    stalled: Any = False  # a search sets it when no step lowers the loss

    @abstractmethod
    def loop(self, start: Any, stop: Any) -> Iterable[Any]: ...

    @abstractmethod
    def when_any(self, condition: Any) -> Iterable[None]:
        """One turn if the condition holds for any member, and otherwise none."""

    @abstractmethod
    def where(self, condition: Any, yes: Any, no: Any) -> Any: ...

    @abstractmethod
    def set_counters(self, **values: Any) -> None: ...

    @abstractmethod
    def train(self, epoch: Any, first: Any, last: Any) -> None:
        """On these micro-batches of an epoch. It adds to `updates` and `epoch_loss`."""

    @abstractmethod
    def is_measured(self, epoch: Any) -> Any:
        """Whether this epoch must measure the training loss."""

    @abstractmethod
    def training_loss(self, wanted: Any) -> Any:
        """The sum over all rows at the present weights, or NaN if no member wants it."""

    @abstractmethod
    def validation_loss(self) -> Any: ...

    @abstractmethod
    def weights_are_finite(self) -> Any: ...

    @abstractmethod
    def finish_epoch(self, epoch: Any, keep: Any, losses: tuple) -> None:
        """Copies the weights to the kept ones where `keep` says so, and records one net's losses."""


def train_chunk(runner: Runner, first: Any, last: Any) -> None:
    """Trains on micro-batches `first` up to `last`, and closes each epoch whose end it reaches."""
    per_epoch = runner.batching.per_epoch
    for epoch in runner.loop(0, ceil_div(last, per_epoch)):
        for _ in runner.when_any(runner.counters.status == RUNNING):
            end = smaller(per_epoch, last - epoch * per_epoch)
            runner.train(epoch, where(epoch == 0, first, 0), end)
            for _ in runner.when_any(end == per_epoch):
                _close_epoch(runner, epoch)


def _close_epoch(runner: Runner, epoch: Any) -> None:
    before, where = runner.counters, runner.where
    running, epochs = before.status == RUNNING, before.epochs + 1
    running_loss = before.epoch_loss * before.training_share * runner.table_share
    sound = runner.weights_are_finite() & (abs(running_loss) < math.inf)
    after = {"epochs": epochs, "running_loss": running_loss}
    status, keep, converged = before.status, sound, running_loss <= before.target_loss
    loss = validation_loss = math.nan
    if runner.measures:
        # The running loss is met while the weights move, and may flatter them. It only says when to measure.
        loss = runner.training_loss(running & (converged | runner.is_measured(epoch))) * before.training_share
        converged = converged & (loss <= before.target_loss) if runner.confirms_target else converged
    if runner.validates:
        validation_loss = runner.validation_loss() * before.validation_share
    converged = converged | runner.stalled
    if runner.validates or runner.measures:
        watched = validation_loss if runner.validates else where(before.keeps_best > 0, loss, math.nan)
        improved = sound & (watched < before.best_loss)
        after["best_epoch"] = where(improved, epochs, before.best_epoch)
        after["best_loss"] = where(improved, watched, before.best_loss)
        status = where(epochs - after["best_epoch"] >= before.patience, STOPPED, status)
        keep = improved | (sound & (converged | (before.keeps_best == 0)))
    after["status"] = where(sound, where(converged, CONVERGED, status), DIVERGED)
    after = {name: where(running, value, getattr(before, name)) for name, value in after.items()}
    runner.set_counters(**after, epoch_loss=0.0)
    runner.finish_epoch(epoch, running & keep, (running_loss, loss, validation_loss))
