"""A run's length and its recorded moments, counted in updates."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor


@dataclass
class Course:
    """Here each batch is an update, even one whose rows all weigh nothing, so all members count alike."""

    done: int = 0
    last: float = math.inf
    first_epoch: int = 0
    moments: deque[int] = field(default_factory=deque)  # those still ahead
    record: Callable[[int, Tensor], None] = lambda update, weights: None
    curve_epochs: np.ndarray | None = None  # after these, the engine adds a point to the state's curves

    @property
    def is_over(self) -> bool:
        return self.done >= self.last

    @property
    def until_pause(self) -> float:
        return min(self.last, self.moments[0] if self.moments else math.inf) - self.done

    def record_if_due(self, weights: Callable[[], Tensor]) -> None:
        if self.moments and self.moments[0] == self.done:
            self.record(self.moments.popleft(), weights())
