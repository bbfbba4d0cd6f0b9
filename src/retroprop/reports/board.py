"""Logs a run to TensorBoard. Both ways use the same tags, so that their curves overlay."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from retroprop.reports.events import EventFile, describe
from retroprop.training import measures
from retroprop.training.agreement import Gaps
from retroprop.training.observers import Observer, thinned
from retroprop.training.solo import Solo
from retroprop.training.threads import torch_on_this_thread

LOOKS = 10  # at the weights, the gradients and the score, after the one at the start
_LOSS_POINTS = 200
_FREE_SECONDS, _TIME_SHARE = 0.025, 0.03  # past both, a look at the net is skipped


class Board(Observer):
    def __init__(self, solo: Solo, folder: Path, every: int | None, gaps: Gaps | None = None) -> None:
        self.solo, self.gaps = solo, gaps
        self.every = thinned(solo.recipe.epochs, LOOKS, every)
        self._loss_every = every or thinned(solo.last_epoch, _LOSS_POINTS)
        self._file: EventFile | None = None
        self._losses_logged, self._looked_at = 0, -1
        self._started, self._seconds = time.perf_counter(), 0.0
        self._others_logged: set[tuple[str, int]] = set()
        self._coding = measures.class_coding(solo.job.architecture, measures.sampled(solo.job, solo.job.training).y)
        solo.run.log_dir = self.folder = folder

    def start(self) -> None:
        solo = self.solo
        with self._guarded():
            self._file = file = EventFile(self.folder)
            settings = describe(solo.job.architecture, solo.recipe, solo.job.rows)
            settings |= {"kind": "run", "seed": getattr(solo.network.module, "seed", None)}
            file.hyperparameters(settings)
            file.graph(solo.job.architecture)
        self._log(self._log_net)

    def look(self) -> None:
        if self.solo.running:  # the last look waits for the weights that the run leaves
            affordable = self._seconds < max(_FREE_SECONDS, _TIME_SHARE * (time.perf_counter() - self._started))
            self._log(self._log_curves, *[self._log_net] * affordable)

    def finish(self) -> None:
        self._log(self._log_curves, self._log_net)
        if self._file:
            with self._guarded():
                self._file.close()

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
            self.solo.note(f"logging to {self.folder} stopped ({error}), and training went on")

    def _log_curves(self, file: EventFile) -> None:
        run, every, done = self.solo.run, self._loss_every, self._losses_logged
        if not self.solo.running and run.epochs < self.solo.last_epoch and not done:
            every = min(every, thinned(run.epochs, _LOSS_POINTS))  # a run that ends early still draws a curve
        epochs = {*range((done // every + 1) * every, run.epochs + 1, every), 1, run.epochs}
        for epoch in sorted(epoch for epoch in epochs if done < epoch <= run.epochs):
            values = {"loss": run.losses[epoch - 1]}
            if run.validation_losses is not None:
                values["validation_loss"] = run.validation_losses[epoch - 1]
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
        solo, network, job = self.solo, self.solo.network, self.solo.job
        if solo.run.epochs == self._looked_at:
            return
        self._looked_at = solo.run.epochs
        training = measures.sampled(job, job.training)
        name, value = measures.score(network, job.loss, training, self._coding)
        scalars = {name: value}
        if validation := solo.data.validation:
            scalars[f"validation_{name}"] = measures.score(
                network, job.loss, measures.sampled(job, validation), self._coding
            ).value
        scalars |= {f"saturated/layers.{k}": share for k, share in enumerate(measures.saturation(network, training.x))}
        histograms = {}
        for kind, tensors in (
            ("weight", network.parameters),
            ("gradient", measures.sampled_gradient(solo, job.method)),
        ):
            for parameter, tensor in tensors.items():
                histograms[f"{kind}s/{parameter}"] = values = tensor.detach().cpu().numpy()
                with np.errstate(over="ignore", invalid="ignore"):
                    scalars[f"{kind}_norm/{parameter}"] = float(np.sqrt(np.square(values).sum()))
        file.scalars(self._looked_at, scalars)
        file.histograms(self._looked_at, histograms)
