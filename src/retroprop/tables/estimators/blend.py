"""Trains a few candidate settings on the folds of a table, as one population, and blends the best."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from retroprop.api.sweep_options import make_grid
from retroprop.api.sweep_shapes import Shape
from retroprop.api.sweeping import run_sweep
from retroprop.networks.architecture import Architecture
from retroprop.networks.building import build
from retroprop.networks.ensemble import Ensemble
from retroprop.networks.inspection import inspect
from retroprop.networks.mlp import MLP, Layered
from retroprop.tables.estimators.candidates import Candidate
from retroprop.tables.estimators.coding import Targets
from retroprop.tables.estimators.encoding import Encoding
from retroprop.tables.estimators.gates import Gated, SeededFactory
from retroprop.tables.estimators.preparation import Parsed
from retroprop.tables.estimators.widths import padded_width, rewired, with_inputs
from retroprop.training.sweeps.grid import Grid, Origin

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
    batch_sizes: list[int | None]  # one for each candidate
    seed: int
    like: Tensor
    options: dict[str, Any]

    def run(self, n_jobs: int | None, log_dir: Any, progress: bool | None) -> tuple[Ensemble, Encoding, pd.DataFrame]:
        """The blended ensemble, the encoding of its inputs, and a table with one row a trained net."""
        masks = self._folds() if self.validates else None
        result = run_sweep(grid := self._grid(masks), n_jobs, log_dir, progress)
        table, trained = result.table, cache(result.net)
        sound = (table["status"] != "diverged").to_numpy().reshape(len(self.candidates), -1).all(1)
        if not sound.any():
            raise ValueError("training diverged; leave lr at its default, or lower it")
        shares = sound * 1.0 if masks is None else self._blend(trained, grid, masks, sound)
        table["ramps"] = np.repeat([candidate.ramp_step > 0 for candidate in self.candidates], self.members)
        table["share"] = np.repeat(shares / shares.sum() / self.members, self.members)
        chosen = np.flatnonzero(table["share"]).tolist()
        encoding = self.parsed.encoding.thinned(
            math.gcd(*(self.candidates[k // self.members].ramp_step for k in chosen))
        )
        nets = [self._plain(trained(k), self.candidates[k // self.members], encoding) for k in chosen]
        return Ensemble(nets, table["share"][chosen].tolist()), encoding, table

    def _folds(self) -> np.ndarray:
        """[members, rows]: True on the rows that stop a member. Few members still hold out only a fifth each."""
        rows, folds = len(self.targets.values), min(max(self.members, 5), len(self.targets.values))
        shuffled = np.random.default_rng(self.seed).permutation(rows)
        fold = np.empty(rows, np.int64)
        fold[shuffled[np.argsort(self.targets.strata[shuffled], kind="stable")]] = np.arange(rows) % folds
        return fold == np.arange(self.members)[:, None] % folds

    @cached_property
    def _spare_rows(self) -> int:
        """Rows of no weight fill the last batch, since a gated net is compiled for each size of batch."""
        gated = (size for size, candidate in zip(self.batch_sizes, self.candidates, strict=True) if candidate.gates)
        rows, size = len(self.targets.values), next(gated, None) or 1
        return -rows % size if size < 2 * rows else 0

    def _filled(self, table: np.ndarray, mode: Any = "constant") -> np.ndarray:
        return np.pad(table, [(0, self._spare_rows)] + [(0, 0)] * (table.ndim - 1), mode)

    def _grid(self, masks: np.ndarray | None) -> Grid:
        rows = len(self.targets.values)
        weights = np.ones(rows) if self.weights is None and self._spare_rows else self.weights
        own: dict[str, Any] = {"starts": None, "seeds": self.seed * self.members + np.arange(self.members)}
        own["row_weights"] = None if weights is None else self._filled(weights)
        own["validation_masks"] = None if masks is None else self._filled(masks.T).T
        inputs, y = cache(self._inputs), torch.from_numpy(self._filled(self.targets.values, "edge")).to(self.like)
        settings = []
        for candidate, batch_size in zip(self.candidates, self.batch_sizes, strict=True):
            x = inputs(candidate.ramp_step, candidate.input_scale)
            sizes = [x.shape[1], *candidate.hidden_layers, y.shape[1]]
            plain = Shape(Architecture.of(sizes, candidate.activation, self.targets.output))
            options = self.options | candidate.recipe() | {"batch_size": batch_size}
            options |= {"loss": self.targets.loss, "shuffle_seed": self.seed}
            shape, scale = plain, candidate.init_scale
            if candidate.gates:
                shape, scale, options["l1"] = self._gated(sizes, candidate), 1.0, candidate.gates.l1(rows)
            grid = make_grid([shape], (x, y, None), self.like, own, None, scale, options)
            [setting] = grid.settings
            labels = dict(zip(("layers", "activation"), plain.labels, strict=True), init_scale=candidate.init_scale)
            settings.append(setting._replace(labels={"candidate": candidate.name} | setting.labels | labels))
        return replace(grid, settings=settings, scored=False)

    def _inputs(self, ramp_step: int, scale: float) -> Tensor:
        parsed = self.parsed._replace(encoding=self.parsed.encoding.thinned(ramp_step))
        width, dtype = parsed.encoding.width, str(self.like.dtype).removeprefix("torch.")
        padding = (self._spare_rows, padded_width(width) - width)
        return torch.from_numpy(parsed.inputs(dtype, padding=padding)).mul_(scale).to(self.like)

    def _gated(self, sizes: list[int], candidate: Candidate) -> Shape:
        assert candidate.gates
        encoding = self.parsed.encoding.thinned(candidate.ramp_step)
        owners = np.pad(encoding.owners, (0, sizes[0] - encoding.width))
        scales = np.where(np.arange(sizes[0]) < encoding.plain_width, 1.0, candidate.gates.ramp_scale)
        options: dict[str, Any] = {"activation": candidate.activation, "output": self.targets.output}
        options |= {"init_scale": candidate.init_scale, "dtype": self.like.dtype, "device": self.like.device}
        factory = SeededFactory(partial(_gated_net, sizes, options, owners, scales))
        return Shape(None, Origin(factory=factory), inspect(factory(0)))

    def _blend(self, trained: Callable, grid: Grid, masks: np.ndarray, sound: np.ndarray) -> np.ndarray:
        """Picks candidates, with repeats, that most lower the held-out loss (Caruana and others 2004)."""
        rows = np.flatnonzero(masks.any(0))
        rows = rows[:: rows.size * self.targets.values.shape[1] // _MOST_BLENDING_VALUES | 1]
        y, usable = self.targets.values[rows], np.flatnonzero(sound).tolist()
        answers = np.zeros((len(usable), *y.shape))
        for place, number in enumerate(usable):
            x = grid.settings[number].problem.training.x
            for member, mask in enumerate(masks[:, rows]):
                with torch.no_grad():
                    answers[place, mask] = trained(number * self.members + member)(x[rows[mask]]).cpu().numpy()
        error = partial(_error, y=y, weights=None if self.weights is None else self.weights[rows])
        counts, total = np.zeros(len(sound)), np.zeros(y.shape)
        for picked in range(1, _BLENDING_ROUNDS + 1):
            best = int(np.argmin([error((total + candidate) / picked) for candidate in answers]))
            counts[usable[best]] += 1
            total += answers[best]
        return counts

    def _plain(self, net: Any, candidate: Candidate, encoding: Encoding) -> Layered:
        """A net that gives the same answers, without gates or padding, on the inputs of this encoding."""
        net = net.folded() if candidate.gates else net
        network = inspect(net)
        places, factors = encoding.parts_of(self.parsed.encoding.thinned(candidate.ramp_step))
        weights = rewired(network.plain_architecture, network.read(), places, factors * candidate.input_scale)
        return build(with_inputs(network.plain_architecture, encoding.width), weights, net.seed)


def _gated_net(sizes: list[int], options: dict[str, Any], owners: np.ndarray, scales: np.ndarray, seed: int) -> Gated:
    return Gated(MLP(sizes, seed=seed, **options), owners, scales)


def _error(answers: np.ndarray, y: np.ndarray, weights: np.ndarray | None) -> float:
    # For classes this is the Brier score, which a few confident mistakes sway less than the log loss.
    return float(np.average(((answers - y) ** 2).sum(1), weights=weights))
