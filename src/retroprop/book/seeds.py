"""One seed may be lucky, so an experiment also trains its net from many, and says how they did."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import nn

from retroprop.api.sweep_result import SweepResult

# By layers, what an independent implementation gave with the book's rate and epochs.
References = dict[tuple[int, ...], str]

_COUNTS = (1000, 100, 32, 8)
_AFFORDABLE_WORK = 6e9  # updates × weights × seeds: about a second on one core


def affordable_count(updates: int, weights: int) -> int:
    return next((count for count in _COUNTS if count * updates * weights <= _AFFORDABLE_WORK), _COUNTS[-1])


def nets_of(sweep: SweepResult) -> Iterator[nn.Module]:
    return map(sweep.net, range(len(sweep)))


def share_of(sweep: SweepResult, succeeded: Any) -> str:
    """Such as "94.0% of 1,000 seeds (92.4% to 95.3%, with 95% confidence)"."""
    [rate] = sweep.success(np.asarray(succeeded)).itertuples()
    return f"{rate.rate:.1%} of {rate.members:,} seeds ({rate.low:.1%} to {rate.high:.1%}, with 95% confidence)"


def spread_of(values: Any, form: str = ".2f") -> str:
    """Such as "0.37 to 0.97, with a median of 0.87"."""
    low, median, high = np.quantile(values, [0, 0.5, 1])
    return f"{low:{form}} to {high:{form}}, with a median of {median:{form}}"
