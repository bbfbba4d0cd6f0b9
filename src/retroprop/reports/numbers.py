"""Numbers as text, and the choice of a few among many."""

from typing import Any

import numpy as np


def listed(values: Any, form: str = "g") -> str:
    """A number, or all those of an array or a tensor.

    >>> listed(np.array([[-0.0, 1 / 3]]))
    '0, 0.333333'
    """
    return ", ".join(f"{number + 0:{form}}" for number in flat(values))  # adding 0 turns −0 into 0


def flat(values: Any) -> list[float]:
    return np.ravel(values.tolist() if hasattr(values, "tolist") else values).astype(float).tolist()


def with_minus(text: str) -> str:
    """For a figure, where a hyphen would pass for a piece of a dashed line."""
    return text.replace("-", "−")


def evenly_spaced(count: int, most: int) -> np.ndarray:
    """Up to `most` of `count` places, from the first to the last.

    >>> evenly_spaced(11, 3).tolist()
    [0, 5, 10]
    """
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)
