"""What training asks of a stream of rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from retroprop.layers.draws import Noise
from retroprop.training.examples import Examples

Check = Callable[[Any, Any, str], Examples]  # of x, y and the prefix of their names in a message


class Batches(NamedTuple):
    """One epoch's rows."""

    examples: Examples
    sizes: list[int] | None = None  # of the batches, if they are uneven


class Stream(ABC):
    """Beside a stream, a problem's training table is a sample of its rows, on which losses are measured."""

    epoch_rows: int
    is_drawn = False  # whether each update draws its own rows, which compiles; if not, each epoch is read in Python
    is_shared = True  # whether all members get the same rows
    is_even = True  # whether all batches but an epoch's last have one size
    note: str | None = None  # why it is not drawn, if it might have been
    drifts = False  # whether the sample depends on the update's number

    @abstractmethod
    def batches(self, epoch: int, first_update: int, seed: int) -> Batches:
        """`epoch` counts from the start of this call."""

    def draw(self, rows: int, noise: Noise) -> Examples:
        raise NotImplementedError

    def sample(self, update: int) -> Examples:
        raise NotImplementedError

    def nudged(self, nudge: Callable[[Tensor], Tensor]) -> "Stream":
        """With its draws changed in their last bits."""
        return self

    def fingerprint(self) -> str:
        """Of the user's code that is compiled."""
        return ""
