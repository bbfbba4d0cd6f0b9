"""What the training loop asks of an engine."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from retroprop.training.epochs import Batching
from retroprop.training.examples import Examples
from retroprop.training.problem import Problem
from retroprop.training.state import RUNNING, State
from retroprop.training.streams.base import Batches

HISTORY = ("running_loss", "training_loss", "validation_loss")


class Chunk(NamedTuple):
    """Micro-batches `first` up to `last`, counted from the start of the chunk's first epoch."""

    first: int
    last: int
    order: np.ndarray  # [members, epochs, rows]; one member or one epoch may stand for all
    rate_factors: np.ndarray  # [epochs]
    measured: np.ndarray  # [epochs]: 1 where the training loss must be measured, and else 0
    batches: Batches | None = None  # the rows of the chunk's one epoch, if Python reads them
    sample: Examples | None = None  # in place of the problem's, if its source drifts
    curve_points: np.ndarray | None = None  # [epochs] in int32: the point of the state's curves that each is, or -1


class Engine(ABC):
    """Advances a population. It works on its own copy, from `load` until `store`."""

    name: str
    batching: Batching
    lanes = 1  # members come and go in groups of this many
    micro_batches_per_second = 1e3  # a cautious guess for one member, which sizes the first chunk

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def for_problem(self, problem: Problem) -> "Engine":
        """An engine that runs this one's very code on other rows."""
        return type(self)(problem)

    @abstractmethod
    def load(self, state: State) -> None: ...

    @abstractmethod
    def advance(self, chunk: Chunk) -> np.ndarray:
        """Returns the first member's HISTORY for each epoch that it closed: [epochs, 3]."""

    @abstractmethod
    def counter(self, name: str, members: Any) -> Any:
        """One of the counters, of the members at this index. Only their numbers come back from a GPU."""

    def count_running(self, members: int) -> int:
        """Among this many of the first members."""
        return int(np.count_nonzero(self.counter("status", slice(members)) == RUNNING))

    @abstractmethod
    def copy_of_weights(self) -> Tensor:
        """[members, weights], perhaps followed by padding."""

    @abstractmethod
    def store(self) -> State:
        """The members as they are now, perhaps followed by padding."""
