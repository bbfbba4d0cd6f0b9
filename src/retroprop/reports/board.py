"""Logs a run to TensorBoard. Both ways use the same tags, so that their curves overlay."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from torch import Tensor

from retroprop.backprop import delta
from retroprop.networks.inspection import Network
from retroprop.reports.events import EventFile, describe
from retroprop.training.agreement import Gaps, sample_of, sampled_gradient
from retroprop.training.measures import Scoring
from retroprop.training.observers import Observer, thinned
from retroprop.training.threads import torch_on_this_thread
from retroprop.training.trainer import Trainer

SNAPSHOTS = 10  # of the weights, the gradients and the score, after the one at the start
_LOSS_POINTS = 200
_FREE_SECONDS, _TIME_SHARE = 0.025, 0.03  # past both, a snapshot is skipped
# Measuring the loss takes a third of an epoch. Past this many multiply-adds in a run, it is done in few epochs.
_FREE_WORK, _EPOCHS_PER_MEASUREMENT = 2**27, 10
_SATURATED = 0.01  # of a bounded activation's range, from either end


class Board(Observer):
    def __init__(self, trainer: Trainer, folder: Path, every: int | None, gaps: Gaps | None = None) -> None:
        self.trainer, self.gaps = trainer, gaps
        self.every = thinned(trainer.config.epochs, SNAPSHOTS, every)
        self._loss_every = every or thinned(trainer.last_epoch, _LOSS_POINTS)
        self._file: EventFile | None = None
        self._losses_logged, self._ended = 0, False
        self._started, self._seconds = time.perf_counter(), 0.0
        self._others_logged: set[tuple[str, int]] = set()
        self._scoring, problem = Scoring.of(trainer.problem), trainer.problem
        is_cheap = trainer.config.epochs * problem.rows * problem.weight_count <= _FREE_WORK
        trainer.measure_every = self._loss_every * (
            1 if is_cheap else math.ceil(_EPOCHS_PER_MEASUREMENT / self._loss_every)
        )
        trainer.run.log_dir = self.folder = folder

    def start(self) -> None:
        trainer = self.trainer
        with self._guarded():
            self._file = file = EventFile(self.folder)
            settings = describe(trainer.problem, trainer.config)
            settings |= {"kind": "run", "seed": getattr(trainer.network.module, "seed", None)}
            file.hyperparameters(settings)
            file.graph(trainer.problem)
        self._log(self._log_net)

    def observe(self) -> None:
        if self.trainer.running:  # the last snapshot waits for the weights that the run leaves
            affordable = self._seconds < max(_FREE_SECONDS, _TIME_SHARE * (time.perf_counter() - self._started))
            self._log(self._log_curves, *[self._log_net] * affordable)

    def finish(self) -> None:
        self._ended = True
        self._log(self._log_curves, self._log_net)
        if self._file:
            with self._guarded():
                self._file.close()
        else:
            with suppress(OSError):  # a run that never began leaves no empty folder
                self.folder.rmdir()

    def _log(self, *parts: Callable[[EventFile], None]) -> None:
        started = time.perf_counter()
        if file := self._file:
            with self._guarded(), torch_on_this_thread():
                for part in parts:
                    part(file)
                file.flush()
        self._seconds += time.perf_counter() - started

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

    def _log_net(self, file: EventFile) -> None:
        trainer, network, problem = self.trainer, self.trainer.network, self.trainer.problem
        if self._ended and not trainer.config.epochs:  # the first snapshot still holds
            return
        epoch = trainer.run.epochs
        scalars = trainer.measure(self._scoring)
        if trainer.running and not self._ended and epoch:  # the curves have the losses
            scalars = {tag: value for tag, value in scalars.items() if not tag.endswith("loss")}
        shares = [] if problem.module else _saturation(network, problem.training.x[sample_of(problem)])
        scalars |= {f"saturated/layers.{k}": share for k, share in enumerate(shares)}
        histograms = {}
        for kind, tensors in (
            ("weight", network.parameters),
            ("gradient", sampled_gradient(trainer, problem.config.method)),
        ):
            for parameter, tensor in tensors.items():
                histograms[f"{kind}s/{parameter}"] = values = tensor.detach().cpu().numpy()
                with np.errstate(over="ignore", invalid="ignore"):
                    scalars[f"{kind}_norm/{parameter}"] = float(np.sqrt(np.square(values).sum()))
        file.scalars(epoch, scalars)
        file.histograms(epoch, histograms)


def _saturation(network: Network, x: Tensor) -> list[float]:
    """For each layer, the share of outputs pressed against a bound of the activation, or dead at 0."""
    layers, shares = network.layers(), []
    for layer, a in zip(layers, delta.forward(layers, x)[1][1:], strict=True):
        low, high = layer.activation.bounds
        margin = _SATURATED * (high - low if high - low < math.inf else 0)
        shares.append(((a <= low + margin) | (a >= high - margin)).sum().item() / a.numel())
    return shares
