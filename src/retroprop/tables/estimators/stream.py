"""`partial_fit`: learning from rows that come a few at a time."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch

from retroprop.api.single import train
from retroprop.networks.ensemble import Ensemble
from retroprop.networks.mlp import MLP
from retroprop.tables.estimators.candidates import Candidate
from retroprop.tables.estimators.preparation import Preparation, Table
from retroprop.training.run import Run

_ROWS_THAT_SETTLE = 1000
_BATCH_ROWS = 32
_RATE_SHARE = 0.3  # of the candidate's rate, which in a whole fit falls along a schedule


@dataclass
class Stream:
    """The first few rows say little about a column's scale or its categories. So until it has seen 1,000,
    a stream keeps its rows, and each time they double it prepares the columns anew and learns them again.
    """

    candidate: Candidate
    seed: int
    settled: bool
    runs: list[Run] = field(default_factory=list)
    kept: list[tuple[Table, np.ndarray, np.ndarray]] = field(default_factory=list)
    prepared_on: int = 0

    def learn(self, estimator: Any, table: Table, y: np.ndarray, weights: np.ndarray | None) -> None:
        weights = np.ones(len(y)) if weights is None else weights
        kept = [] if self.settled else [*self.kept, (table.copy(), y.copy(), weights.copy())]
        seen = sum(len(part[1]) for part in kept)
        if kept and seen >= 2 * self.prepared_on:
            self._start_anew(estimator, kept)
            self.prepared_on, self.settled = seen, seen >= _ROWS_THAT_SETTLE
        else:
            self._train(estimator, estimator.preparation_.parse(table).inputs(np.float32), y, weights)
        self.kept = [] if self.settled else kept

    def _start_anew(self, estimator: Any, kept: list[tuple[Table, np.ndarray, np.ndarray]]) -> None:
        tables, ys, all_weights = zip(*kept, strict=True)
        table = pd.concat(tables) if isinstance(tables[0], pd.DataFrame) else np.concatenate(tables)
        y, weights = np.concatenate(ys), np.concatenate(all_weights)
        preparation, parsed = Preparation.fit_transform(table, weights, *estimator._column_choices())
        preparation = preparation.without_ramps()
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
        estimator.preparation_, estimator.coding_ = preparation, coding
        estimator.net_, self.runs = Ensemble([net]), []
        self._train(estimator, parsed.inputs(np.float32, ramps=False), y, weights)

    def _train(self, estimator: Any, x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> None:
        targets, options = estimator.coding_.encode(y), self.candidate.recipe()
        if options["lr"] and not estimator.lr:
            options["lr"] *= _RATE_SHARE
        options |= {"method": estimator.method, "loss": targets.loss, "epochs": 1, "shuffle_seed": self.seed}
        options["batch_size"] = _BATCH_ROWS if estimator.batch_size == "auto" else estimator.batch_size
        options["row_weights"] = weights  # or the run would go on with the last rows' weights
        earlier: list[Any] = self.runs or [None] * len(estimator.net_.members)
        pairs = zip(estimator.net_.members, earlier, strict=True)
        self.runs = [train(net, x, targets.values, resume=run, progress=False, **options) for net, run in pairs]
