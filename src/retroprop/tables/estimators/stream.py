"""`partial_fit`: learning from rows that come a few at a time."""

import math
from typing import Any

import numpy as np
import pandas as pd
import torch

from retroprop.compiler.layout import ceil_div
from retroprop.networks.building import build
from retroprop.networks.ensemble import Ensemble
from retroprop.networks.inspection import inspect
from retroprop.networks.mlp import MLP
from retroprop.tables.estimators.candidates import Candidate
from retroprop.tables.estimators.coding import Targets
from retroprop.tables.estimators.growth import grown
from retroprop.tables.estimators.learner import Learner
from retroprop.tables.estimators.preparation import Parsed, Preparation, Table
from retroprop.tables.estimators.widths import padded_width, rewired, with_inputs
from retroprop.training.config import find_optimizer
from retroprop.training.problem import Search

STREAM_BATCH_ROWS = 32
_ROWS_THAT_SETTLE = 1000
_RATE_SHARE = 0.3  # of the candidate's rate, which in a whole fit falls along a schedule
_WARM_UP_ROWS = 3000
_LONGEST_GRADIENT = 10.0


class Stream:
    """The first few rows say little about a column's scale. So until it has seen 1,000, a stream keeps its rows, and
    each time they double it prepares the columns anew and learns them again. After that the preparation only grows.

    Three things keep a few rows from undoing what many have taught. A short batch takes a shorter step, a long gradient
    is clipped, and a stream that `follows_fit` starts at a low rate, since its optimiser knows nothing yet.
    """

    def __init__(self, candidate: Candidate, batch_size: int | None, seed: int, follows_fit: bool) -> None:
        self.candidate, self.batch_size, self.seed, self.follows_fit = candidate, batch_size, seed, follows_fit
        self.settled, self.draw = follows_fit, np.random.default_rng(seed)
        self.learners: list[Learner] = []
        self.kept: list[tuple[Table, np.ndarray, np.ndarray]] = []
        self.rows = self.updates = self.prepared_on = 0
        self.total_weight = 0.0

    def learn(self, estimator: Any, table: Table, y: np.ndarray, weights: np.ndarray | None) -> None:
        weights = np.ones(len(y)) if weights is None else weights
        rows, total_weight = self.rows + len(y), self.total_weight + float(weights.sum())
        updates = self.updates + self._batches(len(y))
        kept = [] if self.settled else [*self.kept, (table.copy(), y.copy(), weights.copy())]
        if kept and rows >= 2 * self.prepared_on:
            self._start_anew(estimator, kept, updates)
            self.prepared_on, self.settled = rows, rows >= _ROWS_THAT_SETTLE
        else:
            rate = math.sqrt(min(1, len(y) / (self.batch_size or STREAM_BATCH_ROWS)))
            rate *= min(1, rows / _WARM_UP_ROWS) if self.follows_fit else 1
            targets = estimator.coding_.encode(y)
            self._train(estimator, self._grow(estimator, table), targets, weights * (rows / total_weight), 1, rate)
        self.rows, self.total_weight, self.updates = rows, total_weight, updates
        self.kept = [] if self.settled else kept

    def _batches(self, rows: int) -> int:
        return ceil_div(rows, self.batch_size or rows)

    def _start_anew(self, estimator: Any, kept: list[tuple[Table, np.ndarray, np.ndarray]], updates: int) -> None:
        """The new net makes as many updates as the old one would have by now, so that it is no worse."""
        tables, ys, all_weights = zip(*kept, strict=True)
        table = pd.concat(tables) if isinstance(tables[0], pd.DataFrame) else np.concatenate(tables)
        y, weights = np.concatenate(ys), np.concatenate(all_weights)
        preparation, _ = Preparation.fit_transform(table, weights, *estimator._column_choices())
        preparation, parsed, _ = grown(preparation.thinned(0), table, estimator._column_choices()[0])
        coding = estimator._coding(y, weights)
        targets, candidate = coding.encode(y), self.candidate
        net = MLP(
            [preparation.encoding.width, *candidate.hidden_layers, coding.width],
            activation=candidate.activation,
            output=targets.output,
            init_scale=candidate.init_scale,
            seed=self.seed,
            dtype=torch.float32,
            device=estimator.device,
        )
        estimator.preparation_, estimator.coding_, estimator.net_ = preparation, coding, Ensemble([net])
        self._train(estimator, parsed, targets, weights / weights.mean(), round(updates / self._batches(len(y))), 1.0)

    def _grow(self, estimator: Any, table: Table) -> Parsed:
        preparation, parsed, sources = grown(estimator.preparation_, table, estimator._column_choices()[0])
        if sources is not None:
            members = estimator.net_.members
            wider = {net: _with_inputs(net, sources) for net in members}
            for learner in (learner for learner in self.learners if learner.net in wider):
                learner.follow(wider[learner.net], sources)
            estimator.net_.members = torch.nn.ModuleList(wider[net] for net in members)
        estimator.preparation_ = preparation
        return parsed

    def _train(
        self, estimator: Any, parsed: Parsed, targets: Targets, weights: np.ndarray, epochs: int, rate: float
    ) -> None:
        members, width = list(estimator.net_.members), parsed.encoding.width
        if [learner.net for learner in self.learners] != members:
            self.learners = [Learner(net, self._options(estimator, targets)) for net in members]
        if any(net.sizes[0] != width or net.sizes[-1] != targets.values.shape[1] for net in members):
            raise ValueError("net_ was changed, and no longer fits the table's columns")
        dtype = np.float64 if members[0].layers[0].weight.dtype == torch.float64 else np.float32
        x = parsed.inputs(dtype, padding=(0, padded_width(width) - width))
        with np.errstate(over="ignore"):  # training then diverges, and says so
            y, weights = np.ascontiguousarray(targets.values, dtype), weights.astype(dtype)
        order = np.array([self.draw.permutation(len(x)) for _ in range(epochs)], np.int32)
        if not all(learner.learn(x, y, weights, order, rate) for learner in self.learners):
            self.learners = []
            raise ValueError("training diverged, so these rows were not learned; look for a huge target, or lower lr")
        for learner in self.learners:
            learner.keep()

    def _options(self, estimator: Any, targets: Targets) -> dict[str, Any]:
        options: dict[str, Any] = self.candidate.recipe() | {"method": estimator.method, "loss": targets.loss}
        if options["lr"] and not estimator.lr:
            options["lr"] *= _RATE_SHARE
        if not isinstance(find_optimizer(options["optimizer"]), Search):
            options["clip_norm"] = _LONGEST_GRADIENT
        return options | {"batch_size": self.batch_size}


def _with_inputs(net: Any, sources: np.ndarray) -> torch.nn.Module:
    network = inspect(net)
    network.require_plain("partial_fit")
    weights = rewired(network.plain_architecture, network.read(), sources)
    return build(with_inputs(network.plain_architecture, len(sources)), weights, net.seed)
