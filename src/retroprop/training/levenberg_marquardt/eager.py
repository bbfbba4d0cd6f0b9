"""Levenberg–Marquardt in plain torch: the kernel's reference, and the engine for large nets and other devices."""

import math
from collections.abc import Callable, Iterator
from itertools import compress
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from retroprop.backprop.rows import JACOBIANS
from retroprop.formulas.losses import SQUARED
from retroprop.formulas.updates import Settings
from retroprop.layers.draws import Noise
from retroprop.networks.inputs import float64_device, widened
from retroprop.training.engines.eager import EagerEngine
from retroprop.training.levenberg_marquardt.damping import Descent, descend
from retroprop.training.problem import Problem

_JACOBIAN_ENTRIES = 2**20


class EagerDescent(EagerEngine, Descent):
    """JᵀJ is summed a micro-batch at a time, in float64, so memory does not grow with the rows."""

    micro_batches_per_second = 10

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.name, count = "lm", problem.weight_count
        places = torch.arange(count, device=problem.device)
        self._moving = places if self.trains is None else places[self.trains]
        self._identity = torch.eye(len(self._moving), dtype=torch.float64, device=float64_device(problem.device))
        self._micro_rows = max(1, _JACOBIAN_ENTRIES // (count * problem.layers.sizes[-1]))

    def train_batch(
        self, rows: Tensor, row_weights: Tensor | None, settings: Settings, noise: Noise
    ) -> tuple[Tensor, bool]:
        problem, layers = self.problem, self.problem.layers.with_parameters(self.parameters)
        products: Any = 0
        loss: Any = 0
        for x, y, weights in self.micro_batches(rows, row_weights, self._micro_rows):
            a, jacobian = JACOBIANS[problem.config.method](layers, x)
            loss = loss + widened(SQUARED.summed(a, a, y, weights))
            system = torch.cat([p.reshape(y.numel(), -1) for p in (*compress(jacobian, problem.trainable), y - a)], 1)
            system = widened(system)
            if weights is not None:
                system *= widened(weights).clamp(min=0).sqrt().repeat_interleave(y.shape[1])[:, None]
            products = products + system.T @ system  # JᵀJ, bordered by Jᵀ·miss
        self.stalled, self._products = False, products
        if math.isfinite(total := float(loss)):
            [last_damping], counters = self.optimizer_state, self.counters
            has_moved, damping = descend(self, total, float(last_damping[0] if counters.updates[0] else counters.lr[0]))
            self.stalled = not has_moved
            if has_moved:
                last_damping.fill_(damping)
        return loss, not self.stalled

    def variable(self, initial: float) -> SimpleNamespace:
        return SimpleNamespace(value=initial)

    def repeat(self, condition: Callable[[], bool]) -> Iterator[None]:
        while condition():
            yield

    def try_step(self, damping: float, loss: float) -> tuple[float, float]:
        curvature, descent = self._products[:-1, :-1], self._products[:-1, -1:]
        factor, failed = torch.linalg.cholesky_ex(curvature.add(self._identity, alpha=damping))
        if failed:
            return math.nan, math.nan
        move = torch.cholesky_solve(descent, factor)
        trial = self.weights.index_add(0, self._moving, move.view(-1).to(self.problem.dtype).to(self.problem.device))
        if (gain := loss - float(self.loss_on(*self.tables["training"], trial[None])[0])) > 0:
            self.weights.copy_(trial)
        return gain, float(move.T @ descent.add(move, alpha=damping)) / 2
