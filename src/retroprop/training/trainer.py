"""One net's run: it keeps the user's module and the `Run` in step with the training loop."""

import math
import threading
import time
import warnings
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from retroprop.networks.architecture import unflatten
from retroprop.networks.inspection import Network, inspect
from retroprop.training import resuming, step
from retroprop.training.config import Config
from retroprop.training.engines.base import HISTORY
from retroprop.training.engines.choice import choose_engine
from retroprop.training.engines.compiled.engine import CompiledEngine
from retroprop.training.loop import Loop
from retroprop.training.measures import Scoring, measure
from retroprop.training.perceptron.separability import question_of
from retroprop.training.perceptron.ties import reopen_near_ties
from retroprop.training.problem import Data, Problem, Search
from retroprop.training.run import Checkpoint, Run
from retroprop.training.state import CONVERGED, DIVERGED, RUNNING, STATUS_NAMES, State
from retroprop.training.threads import torch_on_this_thread


class Trainer:
    """`read_data` checks the user's rows. It runs again after a callback, which may have changed them."""

    def __init__(
        self, network: Network, config: Config, read_data: Callable[[Network], Data], earlier: Run | None = None
    ) -> None:
        """Checks everything, and changes nothing."""
        self.config, self._read_data, self._earlier = config, read_data, earlier
        self.measure_every = 0
        self.state = self._set_up(network, self._data(network))
        if not math.isfinite(self.state.weights.sum()) and not self.state.weights.isfinite().all():
            raise ValueError("the net's own weights hold NaN or infinity; start from a new net")
        self.run = run = Run(network.module, config)
        self.history, self._batch = np.empty((0, len(HISTORY))), 0
        if earlier:
            resuming.check_rate_goes_on(config, earlier.epochs)
            self._batch = resuming.take_over(earlier, self.problem, self.state, self._digests[0])
            run.updates, run.seconds, run.audit = earlier.updates, earlier.seconds, dict(earlier.audit)
            curves = (earlier.losses, earlier.training_losses, earlier.validation_losses)
            self._record(np.column_stack([np.full(earlier.epochs, math.nan) if c is None else c for c in curves]))
        self.first_epoch, self.last_epoch = run.epochs, run.epochs + config.epochs
        self.loop: Loop | None = None
        self._stop_requested = False

    def _data(self, network: Network) -> Data:
        data = self._read_data(network)
        return resuming.with_earlier_row_weights(data, self._earlier) if self._earlier else data

    def _set_up(self, network: Network, data: Data) -> State:
        """Takes up this net and these rows, and returns a fresh state for them."""
        config = self.config
        if isinstance(config.optimizer, Search):
            network.require_plain(config.optimizer.name)
        elif config.method == "delta" and network.obstacle:
            network.require_plain("the delta way")
        module = network if network.obstacle else None
        self.problem = Problem.of(network.architecture, config, data, masks=network.masks, module=module)
        self.network, self.data = network, data
        weighted = data.row_weights is not None and bool((data.row_weights != 1).any())
        self._digests = resuming.digest(data.validation), resuming.digest(data.training if weighted else None)
        self._row_weights = data.row_weights.clone() if weighted else None  # type: ignore[union-attr]
        given = data._replace(row_weights=self._row_weights)
        return self.problem.starting_state(
            network.read()[None], given, config.settings(data.validates), config.shuffle_seed
        )

    def start(self) -> None:
        """Builds the engine, which may take compiling."""
        started, run = time.perf_counter(), self.run
        # Beside a validation curve, the training curve must be measured as that one is.
        self.problem = replace(self.problem, measure_every=1 if self.data.validates else self.measure_every)
        engine, note = choose_engine(self.problem, self.state)
        self._formulas = step.own_formulas(self.problem) if isinstance(engine, CompiledEngine) else None
        self.loop = Loop(engine, self.state, run.epochs, self._batch)
        run.engine, run.measured = engine.name, self._measure_as_edited
        run.compile_seconds += time.perf_counter() - started
        if note and note not in run.notes:
            self.note(note)

    def note(self, note: str) -> None:
        self.run.notes.append(note)
        warnings.warn(note, RuntimeWarning, stacklevel=5)

    @property
    def running(self) -> bool:
        return bool(self.loop and self.loop.running and self.loop.epoch < self.last_epoch and not self._stop_requested)

    def request_stop(self) -> None:
        self._stop_requested = True

    def advance_to(self, epoch: int, halt: threading.Event, tick: Callable[[], None] | None) -> None:
        """Trains on, and then shows the net and the run as they stand."""
        loop, run = self.loop, self.run
        assert loop
        loop.seconds = 0.0
        loop.advance_to(min(epoch, self.last_epoch), halt, tick)
        self.state, self._batch = loop.state(), loop.batch
        self._record(*loop.history)
        loop.history.clear()
        counters = self.state.counters
        run.updates, run.seconds = int(counters.updates[0]), run.seconds + loop.seconds
        if not loop.running and len(reopen_near_ties(self.problem, self.state)):
            run.losses[-1], self._batch = counters.running_loss[0], 0
            self.loop = Loop(loop.engine, self.state, run.epochs)
        self._show((self.state.kept if counters.status[0] == DIVERGED else self.state.weights)[0])

    def _show(self, weights: Tensor) -> None:
        with torch_on_this_thread():
            self.network.write(weights)
        self._shown, running = weights, self.state.counters.status[0] == RUNNING
        self.run.checkpoint = Checkpoint(
            replace(self.state, row_weights=None, validation_weights=None),
            self._batch if running else 0,
            (self.problem.rows, self.problem.batch_rows),
            self._digests[0],
            self._row_weights,
            self._digests[1],
        )

    def measure(self, scoring: Scoring | None = None) -> dict[str, float]:
        """The losses, and perhaps the scores, of the net as it stands."""
        found = measure(self.problem, self.run.engine, self.state, self.network.read()[None], scoring)
        return {name: float(values[0]) for name, values in found.items()}

    def _measure_as_edited(self) -> dict[str, float]:
        self.adopt_edits()
        return self.measure()

    def adopt_edits(self) -> None:
        """A callback may have changed the weights, frozen or pruned a layer, or changed the rows or a formula."""
        assert self.loop
        before, old_data, old_names = self.state, self.data, list(self.network.parameters)
        old_form = _form(self.network), self._digests[0]
        network = inspect(self.run.net)
        data = self._data(network)
        moved = not torch.equal(network.read(), self._shown.to(network.device, network.dtype))
        rebuilt = _form(network) != old_form[0] or not _same_rows(
            data, old_data._replace(row_weights=self._row_weights)
        )
        rebuilt |= resuming.digest(data.validation) != old_form[1] or bool(network.masks)
        if self._formulas and not rebuilt:
            rebuilt = step.own_formulas(self.problem) != self._formulas
        if rebuilt:
            old_shapes, same_net = self.problem.shapes, _form(network)[1:] == old_form[0][1:]
            self.state = self._set_up(network, data)
            _carry(before, self.state, dict(zip(old_names, old_shapes, strict=True)), network, same_net)
            if not same_net or self._digests[0] != old_form[1]:  # the best so far was another net's, or on other rows
                self.state.counters.best_loss[:] = math.inf
        elif moved:
            self.state = replace(before, weights=network.read()[None], kept=before.kept.clone())
        else:
            return
        if rebuilt:
            self.start() if any(network.trainable) else self.request_stop()
        self._judge_again()
        self.loop.reload(self.state)
        self._show(self.state.weights[0])

    def _judge_again(self) -> None:
        """The edited net takes the place of the one that closed this epoch."""
        state, counters = self.state, self.state.counters
        keeps = not counters.keeps_best[0] or counters.status[0] == CONVERGED
        if self.data.validates or counters.keeps_best[0] or counters.status[0] == CONVERGED:
            found = self.measure()
            self.history[self.run.epochs - 1, 1:] = found["loss"], found.get("validation_loss", math.nan)
            watched = found.get("validation_loss", found["loss"])
            if counters.best_epoch[0] == counters.epochs[0] or watched < counters.best_loss[0]:
                counters.best_epoch[:], counters.best_loss[:], keeps = counters.epochs, watched, True
            if counters.status[0] == CONVERGED and self.config.target_loss is not None:
                counters.status[:] = CONVERGED if found["loss"] <= self.config.target_loss else RUNNING
        if keeps and state.weights.isfinite().all():
            state.kept.copy_(state.weights)

    def finish(self) -> None:
        run, counters = self.run, self.state.counters
        self._show(self.state.final_weights())
        run.measured = {"loss": math.nan}  # in case that measuring fails, as it may after an error
        status = counters.status[0]
        if status != RUNNING:
            run.status = STATUS_NAMES[int(status)]
        elif run.epochs < self.last_epoch:
            run.status = "stopped" if self._stop_requested else "interrupted"
        else:
            run.status = "finished"
        run.best_epoch = int(counters.best_epoch[0]) if self.state.has_best[0] else None

    def conclude(self) -> None:
        """Measures the net that the run leaves."""
        run = self.run
        run.measured = self.measure()
        if run.status == "finished" and run.epochs and run.loss <= self.state.counters.target_loss[0]:
            run.status = "converged"
        run._separability = question_of(self.problem, self.data.row_weights, run.loss) if run.epochs else None
        if (
            self.config.patience
            and run.epochs > self.first_epoch
            and run.status in ("stopped", "finished")
            and not run.best_epoch
        ):
            raise ValueError(NO_FINITE_VALIDATION_LOSS + ". The net keeps the weights that it had.")

    def _record(self, *parts: np.ndarray) -> None:
        done = self.run.epochs
        needed = done + sum(map(len, parts))
        if needed > len(self.history):  # room to spare, so that a callback in every epoch copies nothing
            room = max(needed, min(16 * needed, done + self.config.epochs))
            earlier, self.history = self.history[:done], np.empty((room, len(HISTORY)))
            self.history[:done] = earlier
        if parts:
            np.concatenate(parts, out=self.history[done:needed])
        self.run.losses = self.history[:needed, 0]
        if self.data.validates:
            self.run.training_losses, self.run.validation_losses = self.history[:needed, 1:].T


NO_FINITE_VALIDATION_LOSS = (
    "the validation loss was never a finite number, so patience had nothing to watch. Look for a huge value among "
    "the validation rows, such as a code for a missing one"
)


def _form(network: Network) -> tuple:
    """All that an engine takes from a net, but for its weights. Only the first entry tells what is frozen."""
    layers = [(layer.inputs, layer.outputs, layer.activation) for layer in network.architecture.layers]
    masks = {place: mask.cpu().numpy().tobytes() for place, mask in network.masks.items()}
    return network.trainable, layers, list(network.parameters), network.dtype, network.device, network.obstacle, masks


def _same_rows(first: Data, second: Data) -> bool:
    """Rows that an engine reads straight from the user's memory are always the present ones."""
    weights = [torch.ones(1, 1) if data.row_weights is None else data.row_weights for data in (first, second)]
    pairs = zip(
        (*first.training, *(first.validation or ())), (*second.training, *(second.validation or ())), strict=True
    )
    same = all(a.shape == b.shape and (a.data_ptr() == b.data_ptr() or torch.equal(a, b)) for a, b in pairs)
    return same and bool((weights[0] == weights[1]).all())


def _carry(before: State, after: State, old_shapes: dict[str, tuple], network: Network, same_net: bool) -> None:
    """The counters go on, and so does the optimiser's state of each parameter that is still there."""
    shares = after.counters.training_share.copy(), after.counters.validation_share.copy()
    after.table[:] = before.table
    after.counters.training_share[:], after.counters.validation_share[:] = shares
    if same_net:
        after.kept.copy_(before.kept)
    names = (name.removesuffix("_orig") for name in old_shapes)  # pruning renames a parameter
    earlier = dict(zip(names, unflatten(before.optimizer_state, list(old_shapes.values())), strict=True))
    for name, part in zip(network.parameters, unflatten(after.optimizer_state, network.shapes), strict=True):
        if (old := earlier.get(name.removesuffix("_orig"))) is not None and old.shape == part.shape:
            part.copy_(old)
