"""The one training loop. It hands an engine chunks of updates, short enough to answer Ctrl-C between."""

import math
import threading
import time
from collections.abc import Callable

import numpy as np
from torch import Tensor

from retroprop.compiler.layout import ceil_div
from retroprop.formulas.schedules import rate_factors
from retroprop.training.course import Course
from retroprop.training.engines.base import Chunk, Engine
from retroprop.training.order import Orders
from retroprop.training.state import RUNNING, State
from retroprop.training.streams.base import Batches

_CHUNK_SECONDS = 0.1
_MOST_EPOCHS = 2**18  # in one chunk
_MOST_ORDER_ENTRIES = 2**18  # so that the order of the rows is still in the cache when it is read
_MOST_ORDER_ENTRIES_FOR_A_GPU = 2**24


class Loop:
    """A population on its way through the epochs. It stands before batch `batch` of epoch `epoch`."""

    def __init__(
        self, engine: Engine, state: State, epoch: int = 0, batch: int = 0, course: Course | None = None
    ) -> None:
        self.course = course or Course()
        self.engine, self.problem, self.epoch = engine, engine.problem, epoch
        self.history: list[np.ndarray] = []
        self.seconds = 0.0
        self._read: tuple[int, Batches | None] = -1, None
        self._position = batch * engine.batching.per_batch  # in micro-batches
        self._pace = max(1, int(engine.micro_batches_per_second * _CHUNK_SECONDS / 4 / len(state)))
        self.reload(state)

    def reload(self, state: State) -> None:
        self._everyone, self._active = state, np.arange(len(state))
        running = state.counters.status == RUNNING
        self.running, self._all_run = bool(running.any()), bool(running.all())
        self._load(state)

    def _load(self, state: State) -> None:
        self.engine.load(state)
        seeds = state.shuffle_seeds
        seeds = np.pad(seeds, (0, -len(seeds) % self.engine.lanes), "edge") if self.problem.own_orders else seeds[:1]
        self._orders = Orders(seeds if self.problem.shuffles else None, self.problem.rows)

    @property
    def batch(self) -> int:
        return self._position // self.engine.batching.per_batch

    @property
    def progress(self) -> float:
        """Epochs done, with the part of the present one."""
        return self.epoch + self._position / self.engine.batching.per_epoch

    def advance_to(self, epoch: int, halt: threading.Event, tick: Callable[[], None] | None = None) -> None:
        """Trains until this many epochs are done, the course is over, every member has stopped, or `halt` is set."""
        course, batching = self.course, self.engine.batching
        course.record_if_due(self._weights)
        while self.running and self.epoch < epoch and not course.is_over and not halt.is_set():
            started = time.perf_counter()
            chunk = self._next_chunk(epoch)
            if len(history := self.engine.advance(chunk)):
                self.history.append(history)
            self._drop_stopped()
            last = chunk.last
            if not self.running and not self.problem.population:  # the engine left the rest of the chunk undone
                last = (int(self.engine.counter("epochs", 0)) - self.epoch) * batching.per_epoch
            course.done += batching.batches_before(last) - self.batch
            closed, self._position = divmod(last, batching.per_epoch)
            self.epoch += closed
            self.seconds += (seconds := time.perf_counter() - started)
            rate = (chunk.last - chunk.first) / max(seconds, 1e-9)
            self._pace = max(1, min(8 * self._pace, int(rate * _CHUNK_SECONDS)))
            course.record_if_due(self._weights)
            if tick:
                tick()

    def _next_chunk(self, last_epoch: int) -> Chunk:
        problem, per_epoch = self.problem, self.engine.batching.per_epoch
        most_epochs = min(last_epoch - self.epoch, _MOST_EPOCHS)
        if problem.shuffles:
            entries = _MOST_ORDER_ENTRIES if problem.like.is_cpu else _MOST_ORDER_ENTRIES_FOR_A_GPU
            most_epochs = min(most_epochs, max(1, entries // (problem.rows * self._orders.members)))
        stream, first_update = problem.stream, self.course.done - self.batch
        resamples = bool(stream and stream.drifts and problem.measures)
        last = min(self._position + self._pace, per_epoch * (1 if problem.reads_rows or resamples else most_epochs))
        if last > per_epoch:
            last -= last % per_epoch
        if math.isfinite(ahead := self.course.until_pause):
            last = min(last, self.engine.batching.position_of(self.batch + int(ahead)))
        epochs = range(self.epoch, self.epoch + ceil_div(last, per_epoch))
        measured = np.zeros(len(epochs))
        if every := 1 if problem.keeps_least_loss else problem.measure_every:
            measured[(-1 - self.epoch) % every :: every] = 1
            measured[0] += self.epoch == 0
        chunk = Chunk(
            self._position, last, self._orders(epochs), rate_factors(problem.config.schedule, epochs), measured
        )
        if (marked := self.course.curve_epochs) is not None:
            points, closing = np.full(len(epochs), -1, np.int32), marked - 1 - self.epoch
            [inside] = np.nonzero((closing >= 0) & (closing < len(epochs)))
            points[closing[inside]] = inside
            chunk = chunk._replace(curve_points=points)
        if stream and problem.reads_rows:
            if self._read[0] != self.epoch:  # an epoch may take many chunks
                seed = int(self._everyone.shuffle_seeds[0])
                self._read = self.epoch, stream.batches(self.epoch - self.course.first_epoch, first_update, seed)
            chunk = chunk._replace(batches=self._read[1])
        if resamples and last == per_epoch:
            chunk = chunk._replace(sample=problem.at_update(first_update + problem.batches_per_epoch).training)
        return chunk

    def _weights(self) -> Tensor:
        count = len(self._everyone)
        if len(self._active) == count and (self._all_run or not self.problem.population):
            return self.engine.copy_of_weights()[:count]
        return self.state().as_recorded()

    def _drop_stopped(self) -> None:
        """Packs the running members into fewer lanes, so that finished ones cost no more time."""
        loaded, lanes = len(self._active), self.engine.lanes
        count = self.engine.count_running(loaded)
        self.running, self._all_run = count > 0, count == loaded
        if self.running and ceil_div(count, lanes) <= 0.85 * ceil_div(loaded, lanes):
            everyone = self.state()
            self._active = self._active[everyone.counters.status[self._active] == RUNNING]
            self._load(everyone.take(self._active))

    def state(self) -> State:
        """Every member as it is now."""
        stored = self.engine.store()
        if len(stored) > len(self._active):
            stored = stored.take(np.arange(len(self._active)))
        if len(stored) == len(self._everyone):
            self._everyone = stored
        else:
            self._everyone.put(self._active, stored)
        return self._everyone
