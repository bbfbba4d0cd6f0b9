"""What the training loop asks of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from retroprop.formulas.batching import Batching
from retroprop.training.job import Job
from retroprop.training.population import Population


class Stretch(NamedTuple):
    """Pieces `first` up to `last`, counted from the start of the stretch's first epoch."""

    first: int
    last: int
    order: np.ndarray  # [epochs, rows], or [1, rows] for all epochs alike
    rate_factors: np.ndarray  # [epochs]

    def epochs(self, pieces: int) -> Iterator[tuple[np.ndarray, float, range]]:
        """For each epoch of this many pieces: its order of rows, its rate factor and the pieces to train."""
        for epoch, factor in enumerate(self.rate_factors.tolist()):
            span = range(0 if epoch else self.first, min(pieces, self.last - epoch * pieces))
            yield self.order[epoch % len(self.order)], factor, span


class Engine(ABC):
    """Advances a population. It works on its own copy, from `load` until `store`."""

    name: str
    batching: Batching
    lanes = 1  # members come and go in groups of this many
    most_epochs = 2**18  # in one stretch
    updates_per_second = 1e3  # a cautious guess for one member, which sizes the first stretch

    def __init__(self, job: Job) -> None:
        self.job = job

    @abstractmethod
    def load(self, population: Population) -> None: ...

    @abstractmethod
    def advance(self, stretch: Stretch) -> np.ndarray:
        """Trains, and closes each epoch whose end it reaches. It may return early once every member has stopped.

        For a single net it returns the loss and the validation loss of each closed epoch: [epochs, 2].
        """

    @abstractmethod
    def column(self, name: str) -> np.ndarray:
        """One entry of each member's ledger, perhaps followed by padding."""

    @abstractmethod
    def store(self) -> Population:
        """The members as they are now, perhaps followed by padding."""
