"""Learning-rate schedules: the factor on the rate in each epoch, counting from 0."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from retroprop.formulas.catalogue import plain_number

SHAPES: dict[str, Callable[[np.ndarray, float], np.ndarray]] = {
    "cosine": lambda spans, factor: factor + (1 - factor) * (1 + np.cos(np.pi * np.minimum(spans, 1))) / 2,
    "linear": lambda spans, factor: 1 - (1 - factor) * np.minimum(spans, 1),
    "exponential": lambda spans, factor: factor**spans,
    "step": lambda spans, factor: factor ** np.floor(spans),
}


@dataclass(frozen=True)
class Schedule:
    """Takes the rate to `factor` times its first value over `epochs`, after a linear rise over `warmup` epochs.

    "cosine" and "linear" then stay there; "exponential" and "step" fall again in each further span.
    The schedule begins at the epoch `start`, and before that the factor is 1.

    >>> Schedule("step", epochs=2, factor=0.5)(np.arange(5))
    array([1.  , 1.  , 0.5 , 0.5 , 0.25])
    """

    shape: str
    epochs: int
    factor: float = 0.0
    warmup: int = 0
    start: int = 0

    def __post_init__(self) -> None:
        if self.shape not in SHAPES:
            raise ValueError(f"unknown schedule {self.shape!r}: use one of {', '.join(SHAPES)}")
        for name in ("epochs", "factor", "warmup", "start"):
            object.__setattr__(self, name, plain_number(getattr(self, name), f"a schedule's {name}"))
        if self.epochs < 1 or self.warmup < 0 or self.start < 0 or not 0 <= self.factor < np.inf:
            raise ValueError(f"a schedule needs epochs ≥ 1, warmup ≥ 0, start ≥ 0 and a finite factor ≥ 0, not {self}")
        if self.factor == 0 and self.shape in ("exponential", "step"):
            raise ValueError(f"the {self.shape} schedule needs a factor above 0")

    @classmethod
    def over(cls, shape: str, epochs: int, start: int = 0) -> "Schedule":
        """What a schedule's bare name means in a run of this many epochs, the first of which is `start`."""
        span, factor = {"exponential": (epochs, 0.01), "step": (math.ceil(epochs / 3), 0.1)}.get(shape, (epochs, 0))
        return cls(shape, max(span, 1), factor, start=start)

    def __call__(self, epoch: np.ndarray) -> np.ndarray:
        since = epoch - self.start
        falling = SHAPES[self.shape](np.maximum(since - self.warmup, 0) / self.epochs, self.factor)
        rising = np.where(since < 0, 1, np.minimum((since + 1) / (self.warmup + 1), 1))
        return falling * rising


def rate_factors(schedule: Callable | None, epochs: range) -> np.ndarray:
    if schedule is None:
        return np.ones(len(epochs))
    if isinstance(schedule, Schedule):
        return schedule(np.arange(epochs.start, epochs.stop))
    factors = np.array([schedule(epoch) for epoch in epochs], dtype=np.float64)
    if not (np.isfinite(factors) & (factors >= 0)).all():
        raise ValueError("the schedule must return a finite factor, 0 or more, for every epoch")
    return factors
