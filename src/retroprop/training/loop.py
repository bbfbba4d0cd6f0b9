"""The one training loop. It hands an engine stretches of updates, short enough to answer Ctrl-C between."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from retroprop.formulas.schedules import rate_factors
from retroprop.formulas.stopping import RUNNING
from retroprop.training.engines.base import Engine, Stretch
from retroprop.training.order import row_orders
from retroprop.training.population import Population

_STRETCH_SECONDS = 0.1
_MOST_ORDER_ENTRIES = 2**18  # so that the order of the rows is still in the cache when it is read


class Training:
    """A population on its way through the epochs. It stands before batch `batch` of epoch `epoch`."""

    def __init__(self, engine: Engine, population: Population, epoch: int = 0, batch: int = 0) -> None:
        self.engine, self.job, self.epoch = engine, engine.job, epoch
        self.history: list[np.ndarray] = []
        self.seconds = 0.0
        self._piece = batch * engine.batching.pieces_per_batch
        self._pace = max(1, int(engine.updates_per_second * _STRETCH_SECONDS / 4 / len(population)))
        self._order = (range(0), np.empty(0))
        self.reload(population)

    def reload(self, population: Population) -> None:
        self._everyone, self._active = population, np.arange(len(population))
        self.engine.load(population)
        self.running = True

    @property
    def batch(self) -> int:
        return self._piece // self.engine.batching.pieces_per_batch

    @property
    def progress(self) -> float:
        """Epochs done, with the part of the present one."""
        return self.epoch + self._piece / self.engine.batching.pieces

    def advance_to(self, epoch: int, halt: threading.Event, tick: Callable[[], None] | None = None) -> None:
        """Trains until this many epochs are done, every member has stopped, or `halt` is set."""
        pieces = self.engine.batching.pieces
        while self.running and self.epoch < epoch and not halt.is_set():
            started = time.perf_counter()
            stretch = self._next_stretch(epoch)
            if len(history := self.engine.advance(stretch)):
                self.history.append(history)
            closed, self._piece = divmod(stretch.last, pieces)
            self.epoch += closed
            self._drop_stopped()
            self.seconds += (seconds := time.perf_counter() - started)
            rate = (stretch.last - stretch.first) / max(seconds, 1e-9)
            self._pace = max(1, min(8 * self._pace, int(rate * _STRETCH_SECONDS)))
            if tick:
                tick()

    def _next_stretch(self, last_epoch: int) -> Stretch:
        job, pieces = self.job, self.engine.batching.pieces
        most_epochs = min(last_epoch - self.epoch, self.engine.most_epochs)
        if job.shuffle:
            most_epochs = min(most_epochs, max(1, _MOST_ORDER_ENTRIES // job.rows))
        last = min(self._piece + self._pace, most_epochs * pieces)
        if last > pieces:
            last -= last % pieces
        epochs = range(self.epoch, self.epoch - (-last // pieces))
        return Stretch(self._piece, last, self._rows(epochs), rate_factors(job.schedule, epochs))

    def _rows(self, epochs: range) -> np.ndarray:
        job = self.job
        if not job.shuffle:
            epochs = range(1)
        if self._order[0] != epochs:  # a long epoch spans many stretches
            seed = job.shuffle_seed if job.shuffle else None
            self._order = (epochs, row_orders(seed, job.rows, epochs))
        return self._order[1]

    def _drop_stopped(self) -> None:
        """Packs the running members into fewer lanes, so that finished ones cost no more time."""
        running = self.engine.column("status")[: len(self._active)] == RUNNING
        count, lanes = int(np.count_nonzero(running)), self.engine.lanes
        self.running = count > 0
        if self.running and -(-count // lanes) <= 0.85 * -(-len(running) // lanes):
            everyone = self.population()
            self._active = self._active[running]
            self.engine.load(everyone.take(self._active))

    def population(self) -> Population:
        """Every member as it is now."""
        stored = self.engine.store()
        if len(stored) > len(self._active):
            stored = stored.take(np.arange(len(self._active)))
        if len(stored) == len(self._everyone):
            self._everyone = stored
        else:
            self._everyone.put(self._active, stored)
        return self._everyone

    def column(self, name: str) -> np.ndarray:
        """One entry of every member's ledger."""
        values = self._everyone.column(name).copy()
        values[self._active] = self.engine.column(name)[: len(self._active)]
        return values


@contextmanager
def ctrl_c_sets(halt: threading.Event) -> Iterator[None]:
    """Turns the first Ctrl-C into a flag, so that it never lands in the middle of an update."""
    in_charge = threading.current_thread() is threading.main_thread()
    if not in_charge or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return

    def on_signal(*_: object) -> None:
        if halt.is_set():
            raise KeyboardInterrupt
        halt.set()

    signal.signal(signal.SIGINT, on_signal)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
