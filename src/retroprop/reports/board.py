"""Logs a run to TensorBoard. Both ways use the same tags, so that their curves overlay."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torch import Tensor

from retroprop.backprop import delta
from retroprop.networks.inspection import Network
from retroprop.reports.events import EventFile, describe
from retroprop.reports.record_board import RunRecords
from retroprop.reports.tags import ParameterTags
from retroprop.training.agreement import Gaps, sample_of, sampled_gradient
from retroprop.training.measures import Scoring
from retroprop.training.observers import Observer, thinned
from retroprop.training.threads import torch_on_this_thread
from retroprop.training.trainer import Trainer

_POINTS = 100  # of the score and of single weights. With fewer, TensorBoard's smoothing leaves a curve far behind.
_POINTS_PER_DOUBLING = 16  # of the epochs, at the start of a run that may stop long before its last one
_SNAPSHOTS = 10  # of the norms, histograms, gradients and saturation, after the one at the start
_LOSS_POINTS = 200
_FREE_SECONDS, _TIME_SHARE = 0.025, 0.03  # past both, a snapshot is skipped
# Measuring takes a third of an epoch. Past this many multiply-adds in a run, it is done in few epochs.
_FREE_LOSS_WORK, _FREE_SCORE_WORK, _EPOCHS_PER_MEASUREMENT = 2**27, 2**30, 10
_SATURATED = 0.01  # of a bounded activation's range, from either end


class Board(Observer):
    def __init__(self, trainer: Trainer, folder: Path, every: int | None, gaps: Gaps | None = None) -> None:
        self.trainer, self.gaps = trainer, gaps
        config, problem = trainer.config, trainer.problem
        work = problem.rows * problem.weight_count
        points = min(_POINTS, config.epochs, max(_FREE_SCORE_WORK // work, config.epochs // _EPOCHS_PER_MEASUREMENT))
        self._scores_at_each_point = points >= min(_SNAPSHOTS, config.epochs)
        self._interval = thinned(config.epochs, max(points, _SNAPSHOTS), every)
        self._points_per_snapshot = thinned(config.epochs // self._interval, _SNAPSHOTS)
        may_stop_early = config.target_loss is not None or config.patience
        self.every: int = (every or 1) if may_stop_early and points == _POINTS else self._interval
        self._loss_every = every or thinned(trainer.last_epoch, _LOSS_POINTS)
        is_cheap = config.epochs * work <= _FREE_LOSS_WORK
        trainer.measure_every = self._loss_every * (
            1 if is_cheap else math.ceil(_EPOCHS_PER_MEASUREMENT / self._loss_every)
        )
        self._file: EventFile | None = None
        self._points_logged, self._losses_logged, self._ended = 0, 0, False
        self._others_logged: set[tuple[str, int]] = set()
        self._scoring, self._tags = Scoring.of(problem), ParameterTags(trainer.network)
        self._records = RunRecords(trainer, self._tags)
        trainer.run.log_dir = self.folder = folder

    def start(self) -> None:
        trainer = self.trainer
        with self._guarded():
            self._file = file = EventFile(self.folder)
            settings = describe(trainer.problem, trainer.config)
            settings |= {"kind": "run", "seed": getattr(trainer.network.module, "seed", None)}
            file.hyperparameters(settings)
            file.graph(trainer.problem)
        self._log(self._log_point, self._log_snapshot)
        self._started, self._snapshot_seconds = time.perf_counter(), 0.0

    def observe(self) -> None:
        if not self.trainer.running:  # the last point waits for the weights that the run leaves
            return
        self._points_logged += 1
        allowed = max(_FREE_SECONDS, _TIME_SHARE * (time.perf_counter() - self._started))
        snapshot = self._points_logged % self._points_per_snapshot == 0 and self._snapshot_seconds < allowed
        self._log(self._log_curves, *[self._log_point] * self._scores_at_each_point)
        if snapshot:
            started = time.perf_counter()
            self._log(*[self._log_point] * (not self._scores_at_each_point), self._log_snapshot)
            self._snapshot_seconds += time.perf_counter() - started
        if self.trainer.run.epochs - self.trainer.first_epoch >= 2 * _POINTS_PER_DOUBLING * self.every:
            self.every = min(2 * self.every, self._interval)

    def finish(self) -> None:
        self._ended = True
        self._log(self._log_curves, *[self._log_point, self._log_snapshot] * bool(self.trainer.config.epochs))
        if self._file:
            with self._guarded():
                self._file.close()
        else:
            with suppress(OSError):  # a run that never began leaves no empty folder
                self.folder.rmdir()

    def _log(self, *parts: Callable[[EventFile], None]) -> None:
        if file := self._file:
            with self._guarded(), torch_on_this_thread():
                for part in parts:
                    part(file)
                file.flush()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a full disk, say: the run matters more than its log
            file, self._file = self._file, None
            if file:
                with suppress(OSError):
                    file.close()
            self.trainer.note(f"logging to {self.folder} stopped ({error}), and training went on")

    def _log_curves(self, file: EventFile) -> None:
        run, every, done = self.trainer.run, self._loss_every, self._losses_logged
        if self.every < self._interval:
            every = min(every, math.ceil(self.every / 4))
        if self._ended and run.epochs < self.trainer.last_epoch and not done:
            every = min(every, thinned(run.epochs, _LOSS_POINTS))  # a run that ends early still draws a curve
        epochs = {*range((done // every + 1) * every, run.epochs + 1, every), 1, run.epochs}
        for epoch in sorted(epoch for epoch in epochs if done < epoch <= run.epochs):
            running_loss, *measured = self.trainer.curves[epoch - 1]
            values = {"running_loss": running_loss}
            if not self._ended or epoch < run.epochs:  # the last point is that of the net which the run leaves
                values |= {
                    tag: v for tag, v in zip(("loss", "validation_loss"), measured, strict=True) if not math.isnan(v)
                }
            file.scalars(epoch, values)
        self._losses_logged = run.epochs
        curves = {"gap/audit": run.audit}
        if self.gaps:
            curves |= {"gap/gradients": self.gaps.gradients, "gap/weights": self.gaps.weights}
        for tag, curve in curves.items():
            for epoch, value in curve.items():
                if (tag, epoch) not in self._others_logged and epoch <= run.epochs:
                    self._others_logged.add((tag, epoch))
                    file.scalars(epoch, {tag: value})
        self._records.log(file, self._ended)

    def _log_point(self, file: EventFile) -> None:
        trainer, epoch = self.trainer, self.trainer.run.epochs
        scalars = trainer.measure(self._scoring) if self._scoring or self._ended or not epoch else {}
        if not self._ended and epoch > trainer.first_epoch and not math.isnan(trainer.curves[epoch - 1, 1]):
            # The curves have these losses already.
            scalars = {tag: value for tag, value in scalars.items() if not tag.endswith("loss")}
        file.scalars(epoch, scalars | self._tags.singles("weights", trainer.network.parameters))

    def _log_snapshot(self, file: EventFile) -> None:
        trainer, network, problem, tags = self.trainer, self.trainer.network, self.trainer.problem, self._tags
        gradient = sampled_gradient(trainer, problem.config.method)
        shares = [] if problem.module else _saturation(network, problem.training.x[sample_of(problem)])
        scalars = {f"saturated/{tags.layer(index)}": share for index, share in enumerate(shares)}
        scalars |= tags.norms("weight_norm", network.parameters) | tags.norms("gradient_norm", gradient)
        file.scalars(trainer.run.epochs, scalars | tags.singles("gradients", gradient))
        file.histograms(trainer.run.epochs, tags.many("weights", network.parameters) | tags.many("gradients", gradient))


def _saturation(network: Network, x: Tensor) -> list[float]:
    """For each layer, the share of outputs pressed against a bound of the activation, or dead at 0."""
    layers, shares = network.layers(), []
    for layer, a in zip(layers, delta.forward(layers, x)[1][1:], strict=True):
        low, high = layer.activation.bounds
        margin = _SATURATED * (high - low if high - low < math.inf else 0)
        shares.append(((a <= low + margin) | (a >= high - margin)).sum().item() / a.numel())
    return shares
