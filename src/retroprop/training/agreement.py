"""Observers that hold the two ways against each other while they train."""

import math
import threading
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from retroprop.backprop import ways
from retroprop.backprop.rows import JACOBIANS
from retroprop.formulas.stopping import Ledger
from retroprop.formulas.updates import Settings, UpdateRule
from retroprop.networks.architecture import unflatten
from retroprop.training.engines.choice import choose_engine
from retroprop.training.job import LEVENBERG_MARQUARDT, Examples, Search
from retroprop.training.loop import Training
from retroprop.training.measures import sampled, sampled_gradient
from retroprop.training.observers import Observer
from retroprop.training.population import Population
from retroprop.training.solo import Solo

_AUDIT_ALARM = {torch.float32: 1e-3, torch.float64: 1e-8}
_AUDITED_BATCHES = 8


class Gaps(Observer):
    """By epoch: the gap between the two ways' gradients at one set of weights, and between their weights."""

    def __init__(self, by_delta: Solo, by_autograd: Solo, every: int) -> None:
        self.by_delta, self.by_autograd, self.every = by_delta, by_autograd, every
        self.gradients: dict[int, float] = {}
        self.weights: dict[int, float] = {}

    def start(self) -> None:
        self.look()

    def look(self) -> None:
        first, second = self.by_delta, self.by_autograd
        gradients = [sampled_gradient(first, method).values() for method in ways.METHODS]
        self.gradients[first.run.epochs] = ways.relative_gap(*gradients)
        self.weights[first.run.epochs] = (first.network.read() - second.network.read()).abs().max().item()


def _remember_gradient(w: Tensor, g: Tensor, settings: Settings, remembered: Tensor) -> tuple[Tensor, Tensor]:
    return w, g


_PROBE = UpdateRule(_remember_gradient, "probe", memory=1)


class Audit(Observer):
    """Reads gradients out of the engine that trains, and measures their gap to eager autograd's.

    The engine runs its own schedule and formulas on a copy of the weights, under a rule that only remembers
    the gradient.
    """

    def __init__(self, solo: Solo, every: int) -> None:
        self.solo, self.every = solo, every
        self._alarmed = False

    def look(self) -> None:
        solo, run = self.solo, self.solo.run
        if run.epochs in run.audit:
            return
        with ways.mode_for(solo.job.method):
            gap = self._search_gap() if isinstance(solo.job.rule, Search) else self._engine_gap()
        run.audit[run.epochs] = gap
        if gap > _AUDIT_ALARM[solo.job.dtype] and not self._alarmed:
            self._alarmed = True
            solo.note(
                f"the audit in epoch {run.epochs:,} found a gap of {gap:.2g} between the {run.engine} engine's "
                "gradient and autograd's; rp.check_gradients names the formula at fault"
            )

    def _engine_gap(self) -> float:
        solo, job, network = self.solo, self.solo.job, self.solo.network
        weights, found, expected = network.read(), [], []
        count = min(_AUDITED_BATCHES, job.rows // job.batch_rows)
        for first in np.linspace(0, job.rows - job.batch_rows, count).astype(int).tolist():
            rows = slice(first, first + job.batch_rows)
            batch = Examples(job.training.x[rows], job.training.y[rows])
            row_weights = None if solo.population.row_weights is None else solo.population.row_weights[:, rows]
            probing = replace(job, rule=_PROBE, training=batch, validation=None, shuffle=False, schedule=None)
            copy = Population.starting(weights[None].clone(), 1, Ledger(), row_weights)
            training = Training(choose_engine(probing, copy, solo.run.engine, 1).engine, copy)
            training.advance_to(1, threading.Event())
            by_engine = network.named(unflatten(training.population().memory[0, 0], job.shapes))
            found.append(torch.cat([g.flatten() for g in by_engine.values()]))
            by_autograd = ways.gradient(
                network, job.loss, *batch, None if row_weights is None else row_weights[0], "autograd"
            )
            expected.append(torch.cat([g.flatten() for g in by_autograd.values()]))
        return _gap_beyond_rounding(torch.stack(found), torch.stack(expected))

    def _search_gap(self) -> float:
        job, layers = self.solo.job, self.solo.network.layers()
        if job.rule != LEVENBERG_MARQUARDT:
            return math.nan  # random search uses no derivative
        x = sampled(job, job.training).x[:256]
        return ways.relative_gap(*(JACOBIANS[way](layers, x)[1] for way in (job.method, "autograd")))


def _gap_beyond_rounding(found: Tensor, expected: Tensor) -> float:
    """Relative to the largest entry; but a converged net's gradient is mostly rounding, so it has a floor."""
    floor = torch.finfo(found.dtype).eps * 10 / _AUDIT_ALARM[found.dtype]
    return (found - expected).abs().max().item() / max(expected.abs().max().item(), floor)
