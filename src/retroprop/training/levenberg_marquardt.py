"""Levenberg–Marquardt: each epoch solves (JᵀJ + λ·I)·step = Jᵀ·miss, and raises λ until the loss falls."""

import math
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from retroprop.backprop import ways
from retroprop.backprop.rows import JACOBIANS
from retroprop.formulas.losses import SQUARED
from retroprop.formulas.updates import Settings
from retroprop.layers.draws import Noise
from retroprop.networks.inspection import Network
from retroprop.training.engines.eager import EagerEngine
from retroprop.training.problem import Problem, Search

MOST_WEIGHTS = 4096  # the normal equations take memory as the square of this, and time as its cube
_JACOBIAN_ENTRIES = 2**20
_DAMPING_RANGE = (1e-15, 1e12)
_AUDITED_ROWS = 256


@dataclass(frozen=True)
class LevenbergMarquardt(Search):
    def check(self, problem: Problem) -> None:
        if (loss := problem.config.loss) != SQUARED:
            raise ValueError(f"optimizer='lm' lowers the squared loss only, not {loss.name!r}")
        if problem.batch_rows < problem.rows:
            raise ValueError("optimizer='lm' works on the full batch; leave batch_size out")
        if (count := problem.weight_count) > MOST_WEIGHTS:
            raise ValueError(
                f"optimizer='lm' takes nets of up to {MOST_WEIGHTS:,} weights, and this one has {count:,}; "
                "try optimizer='adam'"
            )

    def engine(self, problem: Problem) -> EagerEngine:
        return _Engine(problem)

    def derivative_gap(self, problem: Problem, network: Network) -> float:
        x, methods = problem.training.x[:_AUDITED_ROWS], (problem.config.method, "autograd")
        return ways.relative_gap(*(JACOBIANS[method](network.layers(), x)[1] for method in methods))


LEVENBERG_MARQUARDT = LevenbergMarquardt("lm", lr=0.01, memory=1)  # its rate is the first damping


class _Engine(EagerEngine):
    """JᵀJ is summed a micro-batch at a time, in float64, so memory does not grow with the rows."""

    micro_batches_per_second = 10

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.name, count = "lm", problem.weight_count
        places = torch.arange(count, device=problem.device)
        self._moving = places if self.trains is None else places[self.trains]
        self._identity = torch.eye(len(self._moving), dtype=torch.float64, device=problem.device)
        self._micro_rows = max(1, _JACOBIAN_ENTRIES // (count * problem.layers.sizes[-1]))

    def train_batch(
        self, rows: Tensor, row_weights: Tensor | None, settings: Settings, noise: Noise
    ) -> tuple[Tensor, bool]:
        problem, layers = self.problem, self.problem.layers.with_parameters(self.parameters)
        products: Any = 0
        loss: Any = 0
        for x, y, weights in self.micro_batches(rows, row_weights, self._micro_rows):
            a, jacobian = JACOBIANS[problem.config.method](layers, x)
            loss = loss + SQUARED.summed(a, a, y, weights).double()
            system = torch.cat([p.reshape(y.numel(), -1) for p in (*compress(jacobian, problem.trainable), y - a)], 1)
            system = system.double()
            if weights is not None:
                system *= weights.clamp(min=0).double().sqrt().repeat_interleave(y.shape[1])[:, None]
            products = products + system.T @ system  # JᵀJ, bordered by Jᵀ·miss
        self.stalled = math.isfinite(loss) and not self._descend(products[:-1, :-1], products[:-1, -1:], float(loss))
        return loss, not self.stalled

    def _descend(self, curvature: Tensor, descent: Tensor, loss: float) -> bool:
        """False if no step lowers the loss, however short: this is then a minimum, to the dtype's precision."""
        [last_damping], growth = self.optimizer_state, 2.0
        damping = float(last_damping[0] if self.counters.updates[0] else self.counters.lr[0])
        while damping < _DAMPING_RANGE[1]:
            factor, failed = torch.linalg.cholesky_ex(curvature.add(self._identity, alpha=damping))
            if not failed:
                move = torch.cholesky_solve(descent, factor)
                trial = self.weights.index_add(0, self._moving, move.view(-1).to(self.problem.dtype))
                if (gain := loss - self.loss_on(self.problem.training, self.state.row_weights, trial[None])[0]) > 0:
                    # Nielsen's (1999) rule: trust the linear model as far as it foretold the gain.
                    foretold = float(move.T @ descent.add(move, alpha=damping)) / 2
                    damping *= max(1 / 3, 1 - (2 * min(gain / foretold, 1) - 1) ** 3) if foretold > 0 else 1
                    self.weights.copy_(trial)
                    last_damping.fill_(max(damping, _DAMPING_RANGE[0]))
                    return True
            damping, growth = damping * growth, growth * 2
        return False
