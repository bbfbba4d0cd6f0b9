"""Levenberg–Marquardt: each epoch solves (JᵀJ + λ·I)·step = Jᵀ·miss, and raises λ until the loss falls."""

import math
from functools import partial
from itertools import compress

import torch
from torch import Tensor

from retroprop.backprop import autograd
from retroprop.backprop.rows import JACOBIANS
from retroprop.formulas.batching import Batching, Piece
from retroprop.formulas.stopping import COLUMN
from retroprop.training.engines.tensors import row_losses, summed_loss
from retroprop.training.engines.walking import WalkingEngine
from retroprop.training.job import Job
from retroprop.training.population import Population

MOST_WEIGHTS = 4096  # the normal equations take memory as the square of this, and time as its cube
_JACOBIAN_ENTRIES = 2**20
_DAMPING_RANGE = (1e-15, 1e12)


class LevenbergMarquardtEngine(WalkingEngine):
    """JᵀJ is summed a piece of rows at a time, in float64, so memory does not grow with the rows."""

    name = "lm"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        entries_per_row = job.architecture.weight_count * job.architecture.sizes[-1]
        self.batching = Batching.of(job.rows, job.rows, max(1, _JACOBIAN_ENTRIES // entries_per_row))
        self.updates_per_second = 10

    def load(self, population: Population) -> None:
        super().load(population)
        places = torch.arange(len(self.weights), device=self.job.device)
        self._moving = places if self.trainable is None else places[self.trainable]
        self._identity = torch.eye(len(self._moving), dtype=torch.float64, device=self.job.device)
        self._trial = self.weights.clone()
        self._forward_of_trial = partial(autograd.forward, self.job.architecture.with_weights(self._trial))

    def train(self, x: Tensor, y: Tensor, weights: Tensor | None, pieces: list[Piece], factor: float) -> None:
        for piece in pieces:
            rows = slice(piece.first - pieces[0].first, piece.last - pieces[0].first)
            self._add(x[rows], y[rows], None if weights is None else weights[rows], piece)
            if piece.closes_batch:
                self._step()

    def _add(self, x: Tensor, y: Tensor, weights: Tensor | None, piece: Piece) -> None:
        job = self.job
        a, jacobian = JACOBIANS[job.method](self.layers, x)
        self.book_losses(row_losses(job.loss.value(a, y), weights), [piece])
        system = torch.cat([part.reshape(y.numel(), -1) for part in (*compress(jacobian, job.trainable), y - a)], 1)
        system = system.double()
        if weights is not None:
            system *= weights.clamp(min=0).double().sqrt().repeat_interleave(y.shape[1])[:, None]
        products = system.T @ system  # JᵀJ, bordered by Jᵀ·miss
        self._products: Tensor = products if piece.opens_batch else self._products + products

    def _step(self) -> None:
        entries, job = self.entries, self.job
        loss = entries[COLUMN.epoch_loss]
        if not math.isfinite(loss):
            return
        curvature, descent = self._products[:-1, :-1], self._products[:-1, -1:]
        damping = float(self.memory[0][0] if entries[COLUMN.updates] else entries[COLUMN.lr])
        growth = 2.0
        while damping < _DAMPING_RANGE[1]:
            factor, failed = torch.linalg.cholesky_ex(curvature.add(self._identity, alpha=damping))
            if not failed:
                step = torch.cholesky_solve(descent, factor)
                torch.index_add(self.weights, 0, self._moving, step.view(-1).to(job.dtype), out=self._trial)
                gain = loss - float(summed_loss(job, self._forward_of_trial, job.training, self.row_weights))
                if gain > 0:
                    # Nielsen's (1999) rule: trust the linear model as far as it foretold the gain.
                    foretold = float(step.T @ descent.add(step, alpha=damping)) / 2
                    damping *= max(1 / 3, 1 - (2 * min(gain / foretold, 1) - 1) ** 3) if foretold > 0 else 1
                    self.weights.copy_(self._trial)
                    self.memory[0].fill_(max(damping, _DAMPING_RANGE[0]))
                    entries[COLUMN.updates] += 1
                    return
            damping, growth = damping * growth, growth * 2
        # No step lowers the loss, however short: this is a minimum, to the dtype's precision.
        entries[COLUMN.target_loss] = math.inf
