"""Every member's results, in the grid's order."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from retroprop.training.sweeps.blocks import Halt, Outcome
from retroprop.training.sweeps.grid import Grid


@dataclass
class Results:
    grid: Grid
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    weights: dict[int, np.ndarray] = field(default_factory=dict)  # by setting: [replicates, weights]
    curves: dict[int, np.ndarray] = field(default_factory=dict)  # by member
    engines: set[str] = field(default_factory=set)
    notes: set[str] = field(default_factory=set)
    done: int = 0
    interrupted: bool = False

    def __post_init__(self) -> None:
        # Whether a member's whole block ended. Those that end first in a block that is cut short are no fair sample.
        self.ended = np.zeros(len(self.grid), bool)

    def add(self, outcome: Outcome) -> None:
        members, count = outcome.members, self.grid.replicates.size
        for name, values in outcome.columns.items():
            if name not in self.columns:
                self.columns[name] = np.full(len(self.grid), np.nan if values.dtype.kind == "f" else 0, values.dtype)
            self.columns[name][members] = values
        settings, firsts = np.unique(members // count, return_index=True)
        for setting, first, last in zip(settings.tolist(), firsts, [*firsts[1:], len(members)], strict=True):
            if setting not in self.weights:
                self.weights[setting] = np.empty((count, outcome.weights.shape[1]), outcome.weights.dtype)
            self.weights[setting][members[first:last] % count] = outcome.weights[first:last]
        if outcome.complete:
            self.curves.update(zip(members[self.grid.has_curve(members)].tolist(), outcome.curves, strict=True))
            self.ended[members] = True
        self.engines |= {outcome.engine} - {""}
        self.notes |= {outcome.note} - {""}
        self.done += len(members)

    def quantile_curves(self, quantiles: Sequence[float]) -> dict[int, np.ndarray]:
        """By the number of the setting."""
        by_setting: dict[int, list[np.ndarray]] = {}
        for member, curve in self.curves.items():
            by_setting.setdefault(member // self.grid.replicates.size, []).append(curve)
        return {number: quantiles_of(by_setting[number], quantiles) for number in sorted(by_setting)}

    def curve_of(self, member: int) -> np.ndarray:
        """A member outside the sample is trained again, which gives the very same run."""
        if member in self.curves:
            return self.curves[member]
        return self.grid.block(np.array([member]), has_curve=np.array([True])).train(Halt()).curves[0]


def quantiles_of(curves: Iterable[np.ndarray], quantiles: Sequence[float]) -> np.ndarray:
    """[quantiles, curve epochs]. A diverged member counts as the worst."""
    losses = np.nan_to_num(np.stack(list(curves)), nan=np.inf, posinf=np.inf)
    return np.quantile(losses, quantiles, axis=0, method="nearest")
