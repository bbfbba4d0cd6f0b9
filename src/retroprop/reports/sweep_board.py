"""Logs a sweep as a few TensorBoard runs, since TensorBoard slows down at a few hundred."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from retroprop.reports.events import EventFile, describe
from retroprop.training.sweeps.results import Results, quantiles_of

MOST_SETTING_RUNS = 48
_BAND = {"running_loss_band/10%": 0.1, "running_loss_band/50%": 0.5, "running_loss_band/90%": 0.9}


def log_sweep(folder: Path, results: Results, table: pd.DataFrame, best: Iterable[int]) -> None:
    """One run for all members, one for each of the best settings, and one for each of the best members."""
    grid, count, quantiles = results.grid, results.grid.replicates.size, list(_BAND.values())
    with EventFile(folder / "all") as file:
        file.band("running loss", *_BAND)
        _log_curves(
            file, grid.curve_epochs, dict(zip(_BAND, quantiles_of(results.curves.values(), quantiles), strict=True))
        )
    axes = [name for name in grid.settings[0].labels if table[name][::count].nunique() > 1]
    bands = results.quantile_curves(quantiles)
    ended = table[results.ended]
    by_setting = ended.groupby(ended.index // count)
    losses = by_setting["validation_loss" if "validation_loss" in table else "loss"].median()
    for number in sorted(losses[list(bands)].sort_values().index[:MOST_SETTING_RUNS]):
        curves = dict(zip(_BAND, bands[number], strict=True)) | {"running_loss": bands[number][1]}
        rows = by_setting.get_group(number)
        _log_run(folder / f"setting-{number}", results, axes, number, rows, curves, {"kind": "setting"})
    for rank, member in enumerate((member for member in best if results.ended[member]), 1):
        facts = {"kind": "member", "seed": table["seed"][member]}
        curves = {"running_loss": results.curve_of(member)}
        _log_run(folder / f"best-{rank}", results, axes, member // count, table.loc[[member]], curves, facts)


def _log_run(
    folder: Path,
    results: Results,
    axes: list[str],
    number: int,
    rows: pd.DataFrame,
    curves: dict,
    facts: dict[str, Any],
) -> None:
    setting, epochs = results.grid.settings[number], results.grid.curve_epochs
    settings = describe(setting.problem, setting.config)
    if "#" in setting.labels["activation"]:  # only its number tells it from another of that name
        settings["activation"] = setting.labels["activation"]
    # The schema is fixed, so one column names whatever else the sweep varies, such as "init book, schedule cosine".
    settings["axes"] = ", ".join(f"{name} {setting.labels[name]}" for name in axes) or None
    finals = {name: rows[name].median() for name in ("loss", "validation_loss", "accuracy", "r2") if name in rows}
    with EventFile(folder) as file:
        file.hyperparameters(settings | facts | {name: setting.labels[name] for name in ("init_scale", "optimizer")})
        _log_curves(file, epochs, curves)
        file.scalars(int(epochs[-1]), finals | {"converged": (rows["status"] == "converged").mean()})


def _log_curves(file: EventFile, epochs: np.ndarray, curves: dict[str, np.ndarray]) -> None:
    for point, epoch in enumerate(epochs.tolist()):
        file.scalars(epoch, {tag: float(curve[point]) for tag, curve in curves.items()})
