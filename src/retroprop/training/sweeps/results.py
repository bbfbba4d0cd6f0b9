"""Every member's results, in the grid's order."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor

from retroprop.training.records.recorder import by_name
from retroprop.training.sweeps.blocks import HISTORY, Halt, Outcome
from retroprop.training.sweeps.grid import Grid


@dataclass
class Results:
    grid: Grid
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    engines: set[str] = field(default_factory=set)
    notes: set[str] = field(default_factory=set)
    done: int = 0
    interrupted: bool = False

    def __post_init__(self) -> None:
        # Whether a member's whole block ended. Those that end first in a block that is cut short are no fair sample.
        self.ended = np.zeros(len(self.grid), bool)
        # For each of the grid's kinds, [its members, …] of the weights and of each of the outcomes' arrays.
        self.arrays: list[dict[str, np.ndarray]] = [{} for _ in self.grid.kinds]
        self._curves: list[tuple[np.ndarray, np.ndarray]] = []
        self._filled: dict[tuple[int, str], np.ndarray] = {}

    def add(self, outcome: Outcome) -> None:
        members = outcome.members
        for name, values in outcome.columns.items():
            if name not in self.columns:
                self.columns[name] = np.full(len(self.grid), np.nan if values.dtype.kind == "f" else 0, values.dtype)
            self.columns[name][members] = values
        kind, places = self.grid.locate(members)
        count, arrays = len(self.grid.settings_of_kinds[kind]) * self.grid.replicates.size, self.arrays[kind]
        for name, values in (outcome.arrays | {"weights": outcome.weights}).items():
            if name not in arrays:
                arrays[name] = np.empty((count, *values.shape[1:]), values.dtype)
                self._filled[kind, name] = np.zeros(count, bool)
            arrays[name][places], self._filled[kind, name][places] = values, True
        if outcome.complete:
            self._curves.append((members, outcome.curves))
            self.ended[members] = True
        self.engines |= {outcome.engine} - {""}
        self.notes |= {outcome.note} - {""}
        self.done += len(members)

    @cached_property
    def curves(self) -> dict[int, np.ndarray]:
        """By member, once the sweep is over."""
        blocks = (zip(own[self.grid.has_curve(own)].tolist(), curves, strict=True) for own, curves in self._curves)
        return dict(chain.from_iterable(blocks))

    @property
    def can_go_on(self) -> bool:
        return all(self._filled.get((kind, "counters"), np.False_).all() for kind in range(len(self.arrays)))

    def weights_of(self, member: int) -> np.ndarray:
        kind, [place] = self.grid.locate(np.array([member]))
        return self.arrays[kind]["weights"][place]

    def stacked(self, by_kind: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
        """From each kind's [its members, …] to all members' in the grid's order, filled up with NaN."""
        if len(by_kind) == 1:
            return by_kind[0]
        found = {}
        for name in dict.fromkeys(name for own in by_kind for name in own):
            parts = [own[name] for own in by_kind if name in own]
            if len({part.ndim for part in parts}) > 1:
                raise ValueError(
                    f"{name!r} has different numbers of axes in this sweep's nets, so it cannot be stacked"
                )
            shape = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
            found[name] = whole = parts[0].new_full((len(self.grid), *shape), math.nan)
            for members, own in zip(self.grid.members_of_kinds(), by_kind, strict=True):
                if name in own:
                    place: Any = members, *map(slice, own[name].shape[1:])
                    whole.numpy()[place] = own[name].numpy()
        return found

    def records(self) -> dict[str, Tensor]:
        """A block that never started has NaN."""
        by_kind: list[dict[str, np.ndarray]] = [{} for _ in self.arrays]
        for (kind, name), filled in self._filled.items():
            if name.startswith(HISTORY):
                self.arrays[kind][name][~filled] = np.nan
                by_kind[kind][name.removeprefix(HISTORY)] = self.arrays[kind][name]
        return self.stacked([by_name(own, kind.problem) for own, kind in zip(by_kind, self.grid.kinds, strict=True)])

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
