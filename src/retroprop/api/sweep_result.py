"""What `sweep` returns."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from retroprop.api.sweep_axes import LOSS_COLUMN
from retroprop.display import repr_html
from retroprop.files import write_atomically
from retroprop.networks.architecture import unflatten
from retroprop.networks.building import build
from retroprop.networks.ensemble import Ensemble
from retroprop.networks.inspection import inspect
from retroprop.reports.spreadsheet import csv_bytes
from retroprop.training.records.history import History
from retroprop.training.sweeps.blocks import STATUSES
from retroprop.training.sweeps.results import Results

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class SweepResult:
    """`table` has one row a member. Its index is the number that `net` takes, also once it is sorted."""

    def __init__(self, results: Results, call: dict[str, Any], earlier_history: History) -> None:
        self._results, self._grid = results, results.grid
        self.log_dir: Path | None = None
        self._call = call  # the options that a resumed sweep keeps
        self._earlier_history = earlier_history

    @cached_property
    def table(self) -> pd.DataFrame:
        grid, replicates = self._grid, self._grid.replicates
        columns: dict[str, Any] = {}
        for name in grid.settings[0].labels:
            values = [setting.labels[name] for setting in grid.settings]
            is_named = any(isinstance(value, str) for value in values)
            in_order = pd.Categorical(values, list(dict.fromkeys(values))) if is_named else np.array(values)
            columns[name] = in_order.repeat(replicates.size)
        columns["seed"] = np.resize(replicates.seeds, len(grid))
        columns["shuffle_seed"] = np.resize(replicates.shuffle_seeds, len(grid))
        if any(part is not None and len(part) > 1 for part in replicates[3:]) or grid.own_rows:
            columns["replicate"] = np.resize(np.arange(replicates.size), len(grid))
        measured = self._results.columns
        columns |= {name: measured[name] for name in _MEASURED if name in measured}
        columns["status"] = pd.Categorical.from_codes(measured["status"], STATUSES)
        return pd.DataFrame(columns, copy=False)

    @property
    def axes(self) -> list[str]:
        """The table's columns of settings that vary."""
        settings = self._grid.settings
        return [name for name in settings[0].labels if len({setting.labels[name] for setting in settings}) > 1]

    @property
    def engine(self) -> str:
        return ", ".join(sorted(self._results.engines))

    @property
    def notes(self) -> list[str]:
        return sorted(self._results.notes)

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        """[members, *the parameter's shape] by name, with no module built. NaN fills up the smaller nets."""
        by_kind = []
        for kind, arrays in zip(self._grid.kinds, self._results.arrays, strict=True):
            parts = unflatten(torch.from_numpy(arrays["weights"]), kind.problem.shapes)
            by_kind.append(dict(zip(kind.problem.parameter_names, parts, strict=True)))
        return self._results.stacked(by_kind)

    @cached_property
    def history(self) -> History:
        """What `record=` asked for: [members, moments, …]. A member that has stopped stays as its run left it."""
        request, members = self._grid.request, self.table.filter([*self.axes, "seed", "replicate"])
        own = History(request.moments if request else (), self._results.records(), members)
        return self._earlier_history.followed_by(own)

    def net(self, member: int) -> nn.Module:
        """That row of the table as an ordinary module, with the weights that its run left."""
        if not -len(self) <= member < len(self):
            raise IndexError(f"this sweep has members 0 to {len(self) - 1}, not {member}")
        number, replicate = divmod(int(member) % len(self), self._grid.replicates.size)
        problem, seeds = self._grid.settings[number].problem, self._grid.replicates.seeds
        weights = torch.from_numpy(self._results.weights_of(int(member) % len(self))).to(problem.device)
        seed, factory = int(seeds[replicate % len(seeds)]), self._grid.settings[number].origin.factory
        if not factory:
            return build(problem.layers, weights, seed)
        inspect(module := factory(seed)).write(weights)
        return module

    def best(self, count: int = 5) -> pd.DataFrame:
        """The rows of least validation loss, or of least loss, among the members that ended and did not diverge.

        The values of different loss functions cannot be compared, so a sweep over them is ranked by its score.
        """
        table, prefix = self.table, "validation_" if "validation_loss" in self.table else ""
        losses = table[f"{prefix}loss"][table["status"] != "diverged"].dropna()
        if LOSS_COLUMN not in self.axes:
            return table.loc[losses.nsmallest(count).index]
        ranks = losses.groupby(table[LOSS_COLUMN], observed=True).rank()
        scores = table.loc[losses.index].filter([f"{prefix}accuracy", f"{prefix}r2"])
        keys = (-scores).assign(rank=ranks)
        return table.loc[keys.sort_values(list(keys)).index[:count]]

    def ensemble(self, count: int = 5) -> Ensemble:
        """The best few members, as one module that averages their outputs."""
        return Ensemble(map(self.net, self.best(count).index))

    def success(
        self, succeeded: Any = None, by: Sequence[str] | str | None = None, confidence: float = 0.95
    ) -> pd.DataFrame:
        """For each setting, the share of members that succeeded, with its Wilson interval from `low` to `high`.

        `succeeded` has one truth value a member, such as `result.table.loss < 0.01`. By default a member
        succeeds if it reaches the `target_loss` or, without one, if it gets every training row right. After Ctrl-C,
        only the blocks of members that ended count.
        """
        table = self.table
        if succeeded is None and all(kind.config.target_loss is not None for kind in self._grid.kinds):
            succeeded = table["status"] == "converged"
        elif succeeded is None and ("accuracy" in table or not self._results.ended.any()):
            succeeded = table.get("accuracy") == 1
        elif succeeded is None:
            raise ValueError("say what success is, such as result.success(result.table.r2 > 0.99), or set target_loss")
        keys = [by] if isinstance(by, str) else list(self.axes if by is None else by)
        outcomes = pd.Series(succeeded, table.index, bool).astype(float).where(self._results.ended)
        groups = outcomes.groupby([table[key] for key in keys] or np.zeros(len(table)), observed=True)
        rates = groups.agg(members="count", successes="sum", rate="mean").astype({"successes": int})
        z, n, p = NormalDist().inv_cdf((1 + confidence) / 2), rates["members"], rates["rate"]
        centre, reach = p + z * z / (2 * n), z * np.sqrt(p * (1 - p) / n + (z / (2 * n)) ** 2)
        rates["low"], rates["high"] = (((centre + sign * reach) / (1 + z * z / n)).clip(0, 1) for sign in (-1, 1))
        return rates.reset_index(drop=not keys)

    def curves(self, quantiles: Sequence[float] = (0.1, 0.5, 0.9)) -> pd.DataFrame:
        """Quantiles of the running loss, for each setting and recorded epoch. A stopped member keeps its last one."""
        frames = [
            pd.DataFrame(
                {name: self._grid.settings[number].labels[name] for name in self.axes}
                | {"epoch": self._grid.curve_epochs}
                | dict(zip(quantiles, values, strict=True))
            )
            for number, values in self._results.quantile_curves(quantiles).items()
        ]
        if not frames:
            raise ValueError("no block of members ended, so there are no curves")
        return pd.concat(frames, ignore_index=True)

    def plot_curves(self) -> "Figure":
        """Each setting's median running loss, in a band from the 10th to the 90th percentile."""
        from retroprop.reports.figures import quantile_bands

        return quantile_bands(self.curves(), self.axes)

    def plot_heat_map(self, across: str, down: str, value: str = "loss") -> "Figure":
        """A column's median, or the "success" rate, over two of the settings."""
        from retroprop.reports.figures import heat_map

        if unknown := {across, down, value} - {*self.table, "success"}:
            raise ValueError(f"the table has no column {unknown.pop()!r}; it has {', '.join(self.table)}")
        if value == "success":
            return heat_map(
                self.success(by=[down, across]).pivot(index=down, columns=across, values="rate"), "success rate"
            )
        cells = self.table[self._results.ended].groupby([down, across], observed=True)[value].median().unstack()
        return heat_map(cells, f"median {value}")

    def to_csv(self, path: str | Path) -> None:
        """After Ctrl-C the table is partial, and never replaces a file."""
        if not self._results.ended.all() and Path(path).expanduser().exists():
            raise FileExistsError(f"this sweep was interrupted, and its partial table must not replace {str(path)!r}")
        write_atomically(path, csv_bytes(self.table))

    def __len__(self) -> int:
        return len(self._grid)

    _repr_html_ = repr_html

    def __repr__(self) -> str:
        counts = self.table["status"].value_counts()
        endings = ", ".join(f"{count:,} {status}" for status, count in counts.items() if count)
        return f"<SweepResult of {len(self):,} nets, {self.engine} engine: {endings}>"


_MEASURED = (
    "epochs",
    "loss",
    "accuracy",
    "r2",
    "validation_loss",
    "validation_accuracy",
    "validation_r2",
    "best_epoch",
)
