"""One net's run: it keeps the user's module and the `Run` in step with the training loop."""

import math
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from retroprop.formulas.losses import Objective
from retroprop.networks.inspection import Network
from retroprop.training import resuming
from retroprop.training.config import Config
from retroprop.training.course import Course
from retroprop.training.engines.base import HISTORY
from retroprop.training.engines.choice import choose_engine
from retroprop.training.loop import Loop
from retroprop.training.measures import NO_FINITE_VALIDATION_LOSS, Scoring, measure
from retroprop.training.perceptron.separability import question_of
from retroprop.training.perceptron.ties import reopen_near_ties
from retroprop.training.problem import Data, Problem, Search
from retroprop.training.records.recording import Recording
from retroprop.training.run import Checkpoint, Run
from retroprop.training.state import DIVERGED, RUNNING, STATUS_NAMES, State
from retroprop.training.threads import TORCH_GRAIN, torch_on_this_thread


class Digests(NamedTuple):
    """They tell later whether rows are still the same. Each is 0 where there are no such rows."""

    watched: int  # the rows whose loss picks the best weights
    weighted: int  # the training rows, if they have row weights


class Trainer:
    """read_data(network, updates so far) checks the user's rows. It runs again after each callback."""

    def __init__(
        self,
        network: Network,
        config: Config,
        read_data: Callable[[Network, int], Data],
        earlier: Run | None = None,
        record: Any = None,
        at: Any = None,
    ) -> None:
        """Checks everything, and changes nothing."""
        done, first_epoch = (resuming.checkpoint_of(earlier).steps, earlier.epochs) if earlier else (0, 0)
        self.course, self._read_data = Course(done, first_epoch=first_epoch), read_data
        self.measure_every = 0
        self.keeps_previous = False  # whether each pause also keeps the state of one epoch before, as `previous`
        self.previous: State | None = None
        self.loop: Loop | None = None
        self._stop_requested = False
        data = read_data(network, done)
        self.config = config = config.spanning(data.epoch_rows, first_epoch)
        self._earlier_row_weights = resuming.earlier_row_weights(earlier, data) if earlier else None
        self.set_up(network, self._with_row_weights(data))
        if not self.state.is_finite:
            raise ValueError("the net's own weights hold NaN or infinity; start from a new net")
        self.run = run = Run(network.module, config, measured=self.measure)
        self.curves, self._batch = np.empty((0, len(HISTORY))), 0
        if earlier:
            resuming.check_rate_goes_on(config, earlier.epochs)
            self._batch = resuming.take_over(earlier, self.problem, self.state, self.digests.watched)
            run.updates, run.seconds, run.audit = earlier.updates, earlier.seconds, dict(earlier.audit)
            curves = (earlier.losses, earlier.training_losses, earlier.validation_losses)
            self._extend_curves(
                np.column_stack([np.full(earlier.epochs, math.nan) if c is None else c for c in curves])
            )
        self.first_epoch, self.last_epoch = run.epochs, run.epochs + config.epochs
        end = done + self.problem.update_count(self._batch)
        if config.updates is not None:  # a run that begins inside an epoch may touch one more
            self.course.last, self.last_epoch = end, self.last_epoch + bool(self._batch)
        run.history = earlier.history if earlier else run.history
        self.recording = Recording(self, record, at, end)

    def data_for(self, network: Network) -> Data:
        """The user's rows as they are now."""
        return self._with_row_weights(self._read_data(network, self.course.done))

    def _with_row_weights(self, data: Data) -> Data:
        """A copy of the given weights, or the earlier run's. Weights that are all 1 are none."""
        if data.row_weights is None:
            return data._replace(row_weights=self._earlier_row_weights)
        return data._replace(row_weights=data.row_weights.clone() if (data.row_weights != 1).any() else None)

    def digests_of(self, data: Data) -> Digests:
        watched = data.validation or (data.training if self.config.keeps_best else None)
        return Digests(resuming.digest(watched), resuming.digest(None if data.row_weights is None else data.training))

    def set_up(self, network: Network, data: Data) -> None:
        """Takes up this net and these rows, with a fresh state."""
        config = self.config
        if isinstance(config.optimizer, Search):
            network.require_plain(f"optimizer={config.optimizer.name!r}", remedy="; an update rule such as 'adam' can")
        elif config.method == "delta":
            network.require_delta_rule()
        module = network if network.obstacle or isinstance(config.loss, Objective) else None
        self.problem = Problem.of(network.architecture, config, data, module=module, names=tuple(network.parameters))
        self.network, self.data, self.digests = network, data, self.digests_of(data)
        self.trains = any(network.trainable)
        settings = config.settings(data.validates)
        self.state = self.problem.starting_state(network.read()[None], data, settings, config.shuffle_seed)

    def build_engine(self) -> None:
        """It may take compiling."""
        started, run = time.perf_counter(), self.run
        # Beside a validation curve, the training curve must be measured as that one is.
        self.problem = replace(self.problem, measure_every=1 if self.data.validates else self.measure_every)
        engine, note = choose_engine(self.problem, self.state)
        self.loop, run.engine = Loop(engine, self.state, run.epochs, self._batch, self.course), engine.name
        self.recording.start()
        run.compile_seconds += time.perf_counter() - started
        if note and note not in run.notes:
            self.note(note)

    def reload(self) -> None:
        """Goes on from `state`, which has been changed."""
        assert self.loop
        if self.trains:
            self.loop = Loop(self.loop.engine, self.state, self.run.epochs, self._batch, self.course)
        self._show(self.state.weights[0])

    def note(self, note: str) -> None:
        self.run.notes.append(note)
        warnings.warn(note, RuntimeWarning, stacklevel=6)

    @property
    def running(self) -> bool:
        has_epochs_left = self.loop is not None and self.loop.running and self.loop.epoch < self.last_epoch
        return has_epochs_left and not self.course.is_over and self.trains and not self._stop_requested

    def request_stop(self) -> None:
        self._stop_requested = True

    def advance_to(self, epoch: int, halt: threading.Event, tick: Callable[[], None] | None) -> None:
        """Trains on. The net stays behind until `show` or `finish`."""
        loop, run, epoch = self.loop, self.run, min(epoch, self.last_epoch)
        assert loop
        loop.seconds = 0.0
        if self.keeps_previous:
            loop.advance_to(epoch - 1, halt, tick)
            self.previous = loop.state()
        loop.advance_to(epoch, halt, tick)
        self.state, self._batch = loop.state(), loop.batch if loop.running else 0
        if self.course.is_over and self._batch:
            self.state.end_inside_an_epoch()
        self._extend_curves(*loop.history)
        loop.history.clear()
        counters = self.state.counters
        run.updates, run.seconds = int(counters.updates[0]), run.seconds + loop.seconds
        if not loop.running and len(reopen_near_ties(self.problem, self.state)):
            run.losses[-1] = counters.running_loss[0]
            self.reload()

    def show(self) -> None:
        state = self.state
        self.recording.publish()
        self._show((state.kept if state.counters.status[0] == DIVERGED else state.weights)[0])

    def _show(self, weights: Tensor) -> None:
        with torch_on_this_thread() if weights.numel() >= TORCH_GRAIN else nullcontext():
            self.network.write(weights)
        self.shown = weights
        self.run.checkpoint = Checkpoint(
            replace(self.state, row_weights=None, validation_weights=None),
            self._batch,
            (self.problem.rows, self.problem.batch_rows),
            self.digests.watched,
            self.data.row_weights,
            self.digests.weighted,
            self.course.done,
        )

    def measure(self, scoring: Scoring | None = None) -> dict[str, float]:
        """The losses, and perhaps the scores, of the net as it stands."""
        return self._measured(self.network.read(), scoring)

    def _measured(self, weights: Tensor, scoring: Scoring | None = None) -> dict[str, float]:
        found = measure(self.problem.at_update(self.course.done), self.run.engine, self.state, weights[None], scoring)
        return {name: float(values[0]) for name, values in found.items()}

    def finish(self) -> None:
        """Gives the net its final weights, however the run ended."""
        run, counters = self.run, self.state.counters
        self._show(self.state.final_weights()[0])
        run.measured = {"loss": math.nan}  # in case that measuring fails, as it may after an error
        if counters.status[0] != RUNNING or run.epochs == self.last_epoch or self.course.is_over:
            run.status = STATUS_NAMES[int(counters.status[0])]
        else:
            run.status = "stopped" if self._stop_requested or not self.trains else "interrupted"
        run.best_epoch = int(counters.best_epoch[0]) if self.state.has_best[0] else None

    def conclude(self) -> None:
        """Measures the net that the run leaves."""
        run = self.run
        self.recording.finish()
        run.measured = self._measured(self.shown)
        if run.status in ("finished", "converged") and self.config.target_loss is not None:
            run.status = STATUS_NAMES[int(self.state.status_at(np.array([run.loss]))[0])]
        if not self.trains and run.status == "stopped":
            self.note("the callback froze every parameter, which left nothing to train")
        run._separability = question_of(self.problem, self.data.row_weights, run.loss) if run.epochs else None
        never_watched = self.config.patience and run.epochs > self.first_epoch and not self.state.counters.best_epoch[0]
        if never_watched and run.status in ("stopped", "finished"):
            raise ValueError(NO_FINITE_VALIDATION_LOSS)

    def _extend_curves(self, *parts: np.ndarray) -> None:
        done = self.run.epochs
        needed = done + sum(map(len, parts))
        if needed > len(self.curves):  # room to spare, so that a callback in every epoch copies nothing
            room = max(needed, min(16 * needed, done + self.config.epochs))
            earlier, self.curves = self.curves[:done], np.empty((room, len(HISTORY)))
            self.curves[:done] = earlier
        if parts:
            np.concatenate(parts, out=self.curves[done:needed])
        self.run.losses = self.curves[:needed, 0]
        if self.data.validates:
            self.run.training_losses, self.run.validation_losses = self.curves[:needed, 1:].T
