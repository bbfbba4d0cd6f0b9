"""Trains a few candidate settings on the folds of a table, as one population, and blends the best."""

from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from retroprop.api.sweep_options import make_grid
from retroprop.api.sweep_result import SweepResult
from retroprop.api.sweep_shapes import Shape
from retroprop.api.sweeping import run_sweep
from retroprop.networks.architecture import Architecture
from retroprop.networks.building import build
from retroprop.networks.ensemble import Ensemble
from retroprop.networks.inspection import inspect
from retroprop.networks.mlp import Layered
from retroprop.tables.estimators.candidates import Candidate
from retroprop.tables.estimators.coding import Targets
from retroprop.tables.estimators.preparation import Parsed
from retroprop.training.problem import Problem
from retroprop.training.sweeps.grid import Grid, Setting

_BLENDING_ROUNDS = 10
_MOST_BLENDING_VALUES = 2**18


@dataclass
class Contest:
    """`options` is the part of the recipe that the candidates share."""

    parsed: Parsed
    targets: Targets
    weights: np.ndarray | None
    candidates: list[Candidate]
    members: int
    validates: bool
    seed: int
    like: Tensor
    options: dict[str, Any]

    def run(self, n_jobs: int | None, log_dir: Any, progress: bool | None) -> tuple[Ensemble, pd.DataFrame]:
        """The blended ensemble, and a table with one row a trained net."""
        masks = self._folds() if self.validates else None
        result = run_sweep(grid := self._grid(masks), n_jobs, log_dir, progress)
        table = result.table
        sound = (table["status"] != "diverged").to_numpy().reshape(len(self.candidates), -1).all(1)
        if not sound.any():
            raise ValueError("training diverged; leave lr at its default, or lower it")
        shares = sound * 1.0 if masks is None else self._blend(result, grid, masks, sound)
        table["ramps"] = np.repeat([candidate.ramps for candidate in self.candidates], self.members)
        table["share"] = np.repeat(shares / shares.sum() / self.members, self.members)
        chosen = np.flatnonzero(table["share"]).tolist()
        width = self.parsed.encoding.width_with(table["ramps"][chosen].any())
        nets = [self._widened(result.net(k), self.candidates[k // self.members], width) for k in chosen]
        return Ensemble(nets, table["share"][chosen].tolist()), table

    def _folds(self) -> np.ndarray:
        """[members, rows]: True on the rows that stop a member. Few members still hold out only a fifth each."""
        rows, folds = len(self.targets.values), min(max(self.members, 5), len(self.targets.values))
        shuffled = np.random.default_rng(self.seed).permutation(rows)
        fold = np.empty(rows, np.int64)
        fold[shuffled[np.argsort(self.targets.strata[shuffled], kind="stable")]] = np.arange(rows) % folds
        return fold == np.arange(self.members)[:, None] % folds

    def _grid(self, masks: np.ndarray | None) -> Grid:
        own: dict[str, Any] = {"starts": None, "row_weights": self.weights, "validation_masks": masks}
        own["seeds"] = self.seed * self.members + np.arange(self.members)
        inputs, y = cache(self._inputs), torch.from_numpy(self.targets.values).to(self.like)
        problems: dict[tuple, Problem] = {}
        settings: list[Setting] = []
        for candidate in self.candidates:
            x = inputs(candidate.ramps)
            sizes = [x.shape[1], *candidate.hidden_layers, y.shape[1]]
            shape = Architecture.of(sizes, candidate.activation, self.targets.output)
            options = self.options | candidate.recipe() | {"loss": self.targets.loss, "shuffle_seed": self.seed}
            grid = make_grid([Shape(shape)], (x, y, None), self.like, own, None, candidate.init_scale, options)
            [setting] = grid.settings
            problem = problems.setdefault((candidate.ramps, shape, setting.config.rule), setting.problem)
            settings.append(setting._replace(problem=problem))
        return replace(grid, settings=settings, scored=False)

    def _inputs(self, ramps: bool) -> Tensor:
        """Padded with zeros to one of a few widths, so that most tables find their kernel already compiled."""
        width = self.parsed.encoding.width_with(ramps)
        step = max(32, 1 << max(width.bit_length() - 2, 0))
        dtype = str(self.like.dtype).removeprefix("torch.")
        return torch.from_numpy(self.parsed.inputs(dtype, ramps, padding=-width % step)).to(self.like)

    def _blend(self, result: SweepResult, grid: Grid, masks: np.ndarray, sound: np.ndarray) -> np.ndarray:
        """Picks candidates, with repeats, that most lower the held-out loss (Caruana and others 2004)."""
        rows = np.flatnonzero(masks.any(0))
        rows = rows[:: rows.size * self.targets.values.shape[1] // _MOST_BLENDING_VALUES | 1]
        y, usable = self.targets.values[rows], np.flatnonzero(sound).tolist()
        answers = np.zeros((len(usable), *y.shape))
        for place, number in enumerate(usable):
            x = grid.settings[number].problem.training.x
            for member, mask in enumerate(masks[:, rows]):
                with torch.no_grad():
                    answers[place, mask] = result.net(number * self.members + member)(x[rows[mask]]).cpu().numpy()
        error = partial(_error, y=y, weights=None if self.weights is None else self.weights[rows])
        counts, total = np.zeros(len(sound)), np.zeros(y.shape)
        for picked in range(1, _BLENDING_ROUNDS + 1):
            best = int(np.argmin([error((total + candidate) / picked) for candidate in answers]))
            counts[usable[best]] += 1
            total += answers[best]
        return counts

    def _widened(self, net: Any, candidate: Candidate, width: int) -> Layered:
        """The same net without its padding, and with weights of 0 on any ramps that it did not see."""
        architecture, used = inspect(net).plain_architecture, self.parsed.encoding.width_with(candidate.ramps)
        first, *rest = (parameter.detach() for parameter in net.parameters())
        first = functional.pad(first[:, :used], (0, width - used))
        layers = (replace(architecture.layers[0], inputs=width), *architecture.layers[1:])
        return build(Architecture(layers), torch.cat([part.flatten() for part in (first, *rest)]), net.seed)


def _error(answers: np.ndarray, y: np.ndarray, weights: np.ndarray | None) -> float:
    # For classes this is the Brier score, which a few confident mistakes sway less than the log loss.
    return float(np.average(((answers - y) ** 2).sum(1), weights=weights))
