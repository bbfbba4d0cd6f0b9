"""What the checker found."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

PASS, KINK, INCONCLUSIVE, FAIL = "pass", "kink", "inconclusive", "fail"


class Entry(NamedTuple):
    """One parameter's verdict, and its entry where the three gradients lie furthest apart."""

    parameter: str
    verdict: str
    gap: float  # as a share of the parameter's largest gradient
    place: tuple[int, ...]
    delta: float  # by hand: the delta rule's, or the user's own
    autograd: float
    numeric: float
    symbol: str = ""  # in a dense net, the book's name for that entry


class Diagnosis(NamedTuple):
    """A slip's short name, such as "reversed sign", and a sentence or two on it."""

    slip: str
    text: str


def slips_in(diagnoses: tuple[Diagnosis, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(slip for slip, _ in diagnoses))


@dataclass(frozen=True, repr=False)
class Outcome:
    """`verdict` is "pass", "kink" (a pass, at a point with no derivative), "inconclusive" or "fail"."""

    verdict: str
    entries: list[Entry]
    culprit: str | None = None  # the formula at fault
    remarks: tuple[str, ...] = ()
    diagnoses: tuple[Diagnosis, ...] = ()
    # For each parameter, [2, some entries]: by autograd, and by hand.
    samples: dict[str, np.ndarray] = field(default_factory=dict, compare=False)

    @property
    def ok(self) -> bool:
        return self.verdict in (PASS, KINK)

    @property
    def worst(self) -> Entry:
        return max(self.entries, key=lambda entry: (entry.verdict == FAIL, entry.gap))

    @property
    def slips(self) -> tuple[str, ...]:
        """The names of the slips that were diagnosed."""
        return slips_in(self.diagnoses)

    def __bool__(self) -> bool:
        return self.ok
