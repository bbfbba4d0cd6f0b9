"""A sweep's loss curves."""

from collections.abc import Iterable, Sequence

import numpy as np

from retroprop.training.sweeps.blocks import Halt
from retroprop.training.sweeps.running import Harvest


def quantiles_of(curves: Iterable[np.ndarray], quantiles: Sequence[float]) -> np.ndarray:
    """[quantiles, curve epochs]. A diverged member counts as the worst."""
    losses = np.nan_to_num(np.stack(list(curves)), nan=np.inf, posinf=np.inf)
    return np.quantile(losses, quantiles, axis=0, method="nearest")


def quantile_curves(harvest: Harvest, quantiles: Sequence[float]) -> dict[int, np.ndarray]:
    """By the number of the setting."""
    by_setting: dict[int, list[np.ndarray]] = {}
    for member, curve in harvest.curves.items():
        by_setting.setdefault(member // harvest.grid.replicates.size, []).append(curve)
    return {number: quantiles_of(by_setting[number], quantiles) for number in sorted(by_setting)}


def curve_of(harvest: Harvest, member: int) -> np.ndarray:
    """A member outside the sample is trained again, which gives the very same run."""
    if member in harvest.curves:
        return harvest.curves[member]
    return harvest.grid.block(np.array([member]), has_curve=np.array([True])).train(Halt()).curves[0]
