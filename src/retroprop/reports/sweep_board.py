"""Logs a sweep as a few TensorBoard runs, since TensorBoard slows down at a few hundred."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from retroprop.reports.events import EventFile, describe
from retroprop.training.sweeps.curves import curve_of, quantile_curves, quantiles_of
from retroprop.training.sweeps.running import Harvest

MOST_SETTING_RUNS = 48
_BAND = {"loss_band/10%": 0.1, "loss_band/50%": 0.5, "loss_band/90%": 0.9}


def log_sweep(folder: Path, harvest: Harvest, table: pd.DataFrame, best: Iterable[int]) -> None:
    """One run for all members, one for each of the best settings, and one for each of the best members."""
    grid, count, quantiles = harvest.grid, harvest.grid.replicates.size, list(_BAND.values())
    with EventFile(folder / "all") as file:
        file.band("loss", *_BAND)
        _log_curves(
            file, grid.curve_epochs, dict(zip(_BAND, quantiles_of(harvest.curves.values(), quantiles), strict=True))
        )
    bands = quantile_curves(harvest, quantiles)
    for number in sorted(sorted(bands, key=lambda number: bands[number][1, -1])[:MOST_SETTING_RUNS]):
        curves = dict(zip(_BAND, bands[number], strict=True)) | {"loss": bands[number][1]}
        rows = table.iloc[number * count : (number + 1) * count]
        _log_run(folder / f"setting-{number}", harvest, number, rows, curves, {"kind": "setting"})
    for rank, member in enumerate(best, 1):
        facts = {"kind": "member", "seed": table["seed"][member]}
        curves = {"loss": curve_of(harvest, member)}
        _log_run(folder / f"best-{rank}", harvest, member // count, table.loc[[member]], curves, facts)


def _log_run(
    folder: Path, harvest: Harvest, number: int, rows: pd.DataFrame, curves: dict, facts: dict[str, Any]
) -> None:
    setting, epochs = harvest.grid.settings[number], harvest.grid.curve_epochs
    settings = describe(setting.job.architecture, setting.recipe, setting.job.rows)
    finals = {name: rows[name].median() for name in ("validation_loss", "accuracy", "r2") if name in rows}
    with EventFile(folder) as file:
        file.hyperparameters(settings | facts | {"init_scale": setting.labels["init_scale"]})
        _log_curves(file, epochs, curves)
        file.scalars(int(epochs[-1]), finals | {"converged": (rows["status"] == "converged").mean()})


def _log_curves(file: EventFile, epochs: np.ndarray, curves: dict[str, np.ndarray]) -> None:
    for point, epoch in enumerate(epochs.tolist()):
        file.scalars(epoch, {tag: float(curve[point]) for tag, curve in curves.items()})
