"""Logs a sweep as a few TensorBoard runs, since TensorBoard slows down at a few hundred."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from retroprop.reports.events import EventFile, describe
from retroprop.reports.numbers import evenly_spaced
from retroprop.reports.record_board import MOST_MOMENTS, small_records, without_nan
from retroprop.training.records.history import History
from retroprop.training.sweeps.results import Results, quantiles_of

MOST_SETTING_RUNS = 48
_MOST_BANDS = 12
_QUANTILES = [0.1, 0.5, 0.9]
_BAND = [f"running_loss_band/{quantile:.0%}" for quantile in _QUANTILES]


def log_sweep(folder: Path, results: Results, table: pd.DataFrame, best: Iterable[int], history: History) -> None:
    """One run for all members, one for each of the best settings, and one for each of the best members."""
    grid, count, log = results.grid, results.grid.replicates.size, _SweepLog(results, table, history)
    with EventFile(folder / "all") as file:
        file.bands({"running loss": _BAND} | {tag: _band_of(tag) for tag in islice(log.records, _MOST_BANDS)})
        band = quantiles_of(results.curves.values(), _QUANTILES)
        _log_curves(file, grid.curve_epochs, dict(zip(_BAND, band, strict=True)))
    bands = results.quantile_curves(_QUANTILES)
    ended = table[results.ended]
    by_setting = ended.groupby(ended.index // count)
    losses = by_setting["validation_loss" if "validation_loss" in table else "loss"].median()
    for number in sorted(losses[list(bands)].sort_values().index[:MOST_SETTING_RUNS]):
        curves = dict(zip(_BAND, bands[number], strict=True)) | {"running_loss": bands[number][1]}
        log.run(folder / f"setting-{number}", by_setting.get_group(number), curves, {"kind": "setting"})
    for rank, member in enumerate((member for member in best if results.ended[member]), 1):
        facts = {"kind": "member", "seed": table["seed"][member]}
        log.run(folder / f"best-{rank}", table.loc[[member]], {"running_loss": results.curve_of(member)}, facts)


class _SweepLog:
    def __init__(self, results: Results, table: pd.DataFrame, history: History) -> None:
        self.grid = grid = results.grid
        self.axes = [name for name in grid.settings[0].labels if table[name][:: grid.replicates.size].nunique() > 1]
        moments = evenly_spaced(len(history.updates), MOST_MOMENTS)
        # Neurons play other parts in each member, so a weight's median would say nothing.
        parameters = {name for setting in grid.settings for name in setting.problem.parameter_names}
        self.updates, self.records = history.updates.numpy()[moments], small_records(history, parameters, moments)

    def run(self, folder: Path, rows: pd.DataFrame, curves: dict, facts: dict[str, Any]) -> None:
        """`rows` are the table's rows of one setting's members, or of one member."""
        setting, epochs = self.grid.settings[rows.index[0] // self.grid.replicates.size], self.grid.curve_epochs
        labels, settings = setting.labels, describe(setting.problem, setting.config)
        if "#" in labels["activation"]:  # only its number tells it from another of that name
            settings["activation"] = labels["activation"]
        settings |= {name: value for name, value in labels.items() if name not in ("layers", "activation")}
        # The schema is fixed, so one column names all that the sweep varies, such as "init book, lr 0.4".
        settings["axes"] = ", ".join(f"{name} {labels[name]}" for name in self.axes) or None
        finals = {name: rows[name].median() for name in ("loss", "validation_loss", "accuracy", "r2") if name in rows}
        with EventFile(folder) as file:
            file.hyperparameters(settings | facts)
            _log_curves(file, epochs, curves)
            file.scalars(int(epochs[-1]), finals | {"converged": (rows["status"] == "converged").mean()})
            self._log_records(file, rows.index.to_numpy())

    def _log_records(self, file: EventFile, members: np.ndarray) -> None:
        curves = {}
        for tag, record in self.records.items():
            values = pd.DataFrame(record.numpy()[members], dtype=float)
            band = values.quantile(_QUANTILES, interpolation="nearest").to_numpy()
            curves[tag] = band[1]
            curves |= zip(_band_of(tag), band, strict=True) if len(members) > 1 else ()
        for moment, update in enumerate(self.updates.tolist()):
            file.scalars(update, without_nan({tag: curve[moment] for tag, curve in curves.items()}))


def _band_of(tag: str) -> list[str]:
    return [f"{tag.replace('/', '_band/', 1)}/{quantile:.0%}" for quantile in _QUANTILES]


def _log_curves(file: EventFile, epochs: np.ndarray, curves: dict[str, np.ndarray]) -> None:
    for point, epoch in enumerate(epochs.tolist()):
        file.scalars(epoch, {tag: float(curve[point]) for tag, curve in curves.items()})
