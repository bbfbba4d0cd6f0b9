"""How λ changes. Like the epochs' logic, it uses only operators, so it runs in Python and is built into the kernel."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

from retroprop.compiler.values import larger, smaller, where

LEAST_DAMPING, MOST_DAMPING = 1e-15, 1e12


class Descent(ABC):
    """What the search for a step needs of an engine, which has already summed JᵀJ and Jᵀ·miss."""

    @abstractmethod
    def variable(self, initial: Any) -> Any:
        """It holds a float64 as its `value`."""

    @abstractmethod
    def repeat(self, condition: Callable[[], Any]) -> Iterable[None]:
        """A while loop."""

    @abstractmethod
    def try_step(self, damping: Any, loss: Any) -> tuple[Any, Any]:
        """Takes the step if it lowers the loss. Returns that gain, or NaN, and the one that J foretold."""


def descend(engine: Descent, loss: Any, first_damping: Any) -> tuple[Any, Any]:
    """Whether a step lowered the loss, and the next damping. If none did, this is a minimum, up to rounding."""
    damping, growth, gain = map(engine.variable, (first_damping, 2.0, 0.0))
    for _ in engine.repeat(lambda: (gain.value == 0) & (damping.value < MOST_DAMPING)):
        found, foretold = engine.try_step(damping.value, loss)
        gain.value = where(found > 0, found, 0.0)
        # Nielsen's (1999) rule: trust the linear model as far as it foretold the gain.
        trust = 2 * smaller(gain.value / where(foretold > 0, foretold, 1.0), 1.0) - 1
        factor = where(foretold > 0, larger(1 - trust * trust * trust, 1 / 3), 1.0)
        damping.value = damping.value * where(found > 0, factor, growth.value)
        growth.value = growth.value * 2
    return gain.value > 0, larger(damping.value, LEAST_DAMPING)
