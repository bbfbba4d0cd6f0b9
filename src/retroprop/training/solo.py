"""One net's run: it keeps the user's module and the `Run` in step with the training loop."""

import math
import threading
import time
import warnings
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from retroprop.backprop.ways import mode_for
from retroprop.formulas.stopping import COLUMN, DIVERGED, RUNNING, STATUS_NAMES, Ledger
from retroprop.networks.inspection import Network
from retroprop.training.engines.choice import choose_engine
from retroprop.training.job import Data, Search
from retroprop.training.loop import Training
from retroprop.training.population import Population
from retroprop.training.recipe import Recipe
from retroprop.training.run import Checkpoint, Run
from retroprop.training.separability import Question
from retroprop.training.setup import make_job, make_population
from retroprop.training.threads import torch_on_this_thread
from retroprop.training.ties import correct_near_ties


class Solo:
    def __init__(self, network: Network, recipe: Recipe, data: Data, earlier: Run | None = None) -> None:
        """Checks everything, and changes nothing."""
        self.network, self.recipe, self.data = network, recipe, data
        if recipe.method == "delta" or isinstance(recipe.optimizer, Search):
            network.require_plain("the delta way" if recipe.method == "delta" else recipe.optimizer.name)
        network.require_trainable()
        weights = network.read()
        if not weights.isfinite().all():
            raise ValueError("the net's own weights hold NaN or infinity; start from a new net")
        self.job = make_job(network.architecture, recipe, data)
        if network.obstacle:
            self.job = replace(self.job, module=network)
        self.population = make_population(self.job, weights[None], recipe.settings(), data)
        self.run = Run(network.module, recipe)
        self._history, self._batch = np.empty((0, 2)), 0
        if earlier:
            self._take_over(earlier)
        self._earlier_seconds = self.run.seconds
        self.first_epoch, self.last_epoch = self.run.epochs, self.run.epochs + recipe.epochs
        self.training: Training | None = None
        self._stop_requested = False

    def start(self) -> None:
        """Builds the engine, which may take compiling."""
        started, run = time.perf_counter(), self.run
        with mode_for(self.recipe.method):
            engine, note = choose_engine(self.job, self.population, self.recipe.engine, self.recipe.epochs)
            self.training = Training(engine, self.population, self.first_epoch, self._batch)
        run.engine, run.compile_seconds = engine.name, time.perf_counter() - started
        if note:
            self.note(note)

    def note(self, note: str) -> None:
        self.run.notes.append(note)
        warnings.warn(note, RuntimeWarning, stacklevel=5)

    @property
    def running(self) -> bool:
        training = self.training
        return bool(training and training.running and training.epoch < self.last_epoch and not self._stop_requested)

    def request_stop(self) -> None:
        self._stop_requested = True

    def advance_to(self, epoch: int, halt: threading.Event, tick: Callable[[], None] | None) -> None:
        """Trains on, and then shows the net and the run as they stand."""
        assert self.training
        with mode_for(self.recipe.method):
            self.training.advance_to(min(epoch, self.last_epoch), halt, tick)
            self.population, self._batch = self.training.population(), self.training.batch
        self._record(*self.training.history)
        self.training.history.clear()
        self.run.updates = int(self.population.column("updates")[0])
        self.run.seconds = self._earlier_seconds + self.training.seconds
        diverged = self.population.column("status")[0] == DIVERGED
        with torch_on_this_thread():
            self.network.write((self.population.kept if diverged else self.population.weights)[0])
        self._mark_checkpoint()
        if not self.training.running and len(correct_near_ties(self.job, self.population)):
            self.run.losses[-1] = self.population.column("loss")[0]
            self._earlier_seconds, self._batch = self.run.seconds, 0
            self.training = Training(self.training.engine, self.population, self.run.epochs)
            self.network.write(self.population.weights[0])

    def _mark_checkpoint(self) -> None:
        running = self.population.column("status")[0] == RUNNING
        self.run.checkpoint = Checkpoint(
            replace(self.population, row_weights=None, validation_weights=None),
            self._batch if running else 0,
            (self.job.rows, self.job.batch_rows),
            self._validation_digest,
        )

    def adopt_changed_weights(self) -> None:
        """A callback may have clipped or pruned the net."""
        if (
            self.running
            and self.training
            and not torch.equal(weights := self.network.read(), self.population.weights[0])
        ):
            self.population = replace(self.population, weights=weights[None])
            self.training.reload(self.population)

    def finish(self) -> None:
        run, ledger = self.run, Ledger(*self.population.ledger[0].tolist())
        if ledger.status != RUNNING:
            run.status = STATUS_NAMES[int(ledger.status)]
        elif run.epochs < self.last_epoch:
            run.status = "stopped" if self._stop_requested else "interrupted"
        else:
            run.status = "finished"
        if ledger.keeps_best and ledger.best_epoch and run.loss != 0:
            run.best_epoch = int(ledger.best_epoch)
        self.network.write(final_weights(self.population))
        self._mark_checkpoint()
        if (step := self.job.architecture.step) and run.epochs:
            run._separability = self._separability(step.true)

    def _separability(self, true: float) -> Callable[[], bool | None]:
        if self.run.loss == 0:
            return partial(bool, True)
        weights = self.data.row_weights
        x, y = (part.cpu() if weights is None else part.cpu()[weights[0] > 0] for part in self.job.training)
        return Question(x.numpy().copy(), (y == true).numpy())

    def _record(self, *parts: np.ndarray) -> None:
        done = self.run.epochs
        needed = done + sum(map(len, parts))
        if needed > len(self._history):  # room to spare, so that a callback in every epoch copies nothing
            room = max(needed, min(16 * needed, done + self.recipe.epochs))
            earlier, self._history = self._history[:done], np.empty((room, 2))
            self._history[:done] = earlier
        if parts:
            np.concatenate(parts, out=self._history[done:needed])
        self.run.losses = self._history[:needed, 0]
        if self.data.validates:
            self.run.validation_losses = self._history[:needed, 1]

    def _take_over(self, earlier: Run) -> None:
        checkpoint, fresh, run = earlier.checkpoint, self.population, self.run
        if checkpoint is None:
            raise ValueError("resume= takes a run that has begun to train")
        before = checkpoint.population
        if before.weights.shape != fresh.weights.shape:
            raise ValueError(
                f"resume= is a run of a net with {before.weights.shape[1]} weights, not {fresh.weights.shape[1]}"
            )
        run.updates, run.seconds, run.audit = earlier.updates, earlier.seconds, dict(earlier.audit)
        missing = np.full(earlier.epochs, math.nan)
        validation = missing if earlier.validation_losses is None else earlier.validation_losses
        self._record(np.column_stack([earlier.losses, validation]))
        carried = ["epochs"]
        if earlier.status != "diverged":
            carried.append("updates")
            if before.memory.shape == fresh.memory.shape:  # it is not, when SGD gains or loses its momentum
                fresh.memory.copy_(before.memory)
            as_left = (final_weights(before), before.weights[0])
            if any(torch.equal(weights.to(fresh.weights), fresh.weights[0]) for weights in as_left):
                fresh.weights.copy_(before.weights)
                same_goal = (
                    earlier.recipe.loss == self.recipe.loss and checkpoint.validation_digest == self._validation_digest
                )
                if same_goal and before.column("keeps_best")[0]:
                    fresh.kept.copy_(before.kept)
                    carried += ["best_loss", "best_epoch"]
                if checkpoint.batch and checkpoint.batching == (self.job.rows, self.job.batch_rows):
                    self._batch = checkpoint.batch
                    carried.append("epoch_loss")
        for name in carried:
            fresh.ledger[0, getattr(COLUMN, name)] = before.ledger[0, getattr(COLUMN, name)]

    @cached_property
    def _validation_digest(self) -> int:
        if not self.data.validation:
            return 0
        x, y = (part.cpu().numpy() for part in self.data.validation)
        return zlib.crc32(x.data, zlib.crc32(y.data))


def final_weights(population: Population) -> Tensor:
    """What a run leaves in its net: the kept weights, or an interrupted epoch's if they are sound."""
    ledger, weights = Ledger(*population.ledger[0].tolist()), population.weights[0]
    has_best = ledger.keeps_best and ledger.best_epoch
    return weights if ledger.status == RUNNING and not has_best and weights.isfinite().all() else population.kept[0]
