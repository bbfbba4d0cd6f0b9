"""Levenberg–Marquardt: each epoch solves (JᵀJ + λ·I)·step = Jᵀ·miss, and raises λ until the loss falls."""

from dataclasses import dataclass

from retroprop.backprop import ways
from retroprop.backprop.rows import JACOBIANS
from retroprop.formulas.losses import SQUARED
from retroprop.networks.inspection import Network
from retroprop.training.engines.base import Engine
from retroprop.training.levenberg_marquardt.compiled import compiled_engine, gap_to_eager
from retroprop.training.levenberg_marquardt.eager import EagerDescent
from retroprop.training.problem import Problem, Search

MOST_WEIGHTS = 4096  # the normal equations take memory as the square of this, and time as its cube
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

    def engine(self, problem: Problem) -> Engine:
        return compiled_engine(problem) or EagerDescent(problem)

    def derivative_gap(self, problem: Problem, network: Network) -> float:
        x, methods = problem.training.x[:_AUDITED_ROWS], (problem.config.method, "autograd")
        gap = ways.relative_gap(*(JACOBIANS[method](network.layers(), x)[1] for method in methods))
        engine = compiled_engine(problem)
        return max(gap, gap_to_eager(engine, "autograd")) if engine else gap


LEVENBERG_MARQUARDT = LevenbergMarquardt("lm", lr=0.01, memory=1)  # its rate is the first damping
