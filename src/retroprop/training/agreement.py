"""Observers that compare the code that trains with eager autograd."""

import math

import numpy as np
from torch import Tensor

from retroprop.backprop import ways
from retroprop.training.observers import Observer
from retroprop.training.problem import Problem, Search
from retroprop.training.replay import TOLERANCE, Nudge, gap_beyond_rounding, replay_gap
from retroprop.training.threads import torch_on_this_thread
from retroprop.training.trainer import Trainer


def sample_of(problem: Problem) -> np.ndarray | slice:
    """Rows to sample the gradient on: all of them, or a random 4,096, and for a wide net as few as 256."""
    most = 256 if problem.module else min(4096, max(256, 2**25 // problem.weight_count))
    rows = problem.training.rows
    return slice(None) if rows <= most else np.random.default_rng(0).choice(rows, most, replace=False)


def sampled_gradient(trainer: Trainer, method: str, nudge: Nudge = lambda part: part) -> dict[str, Tensor]:
    rows, weights = sample_of(trainer.problem), trainer.state.row_weights
    x, y = (nudge(part[rows]) for part in trainer.problem.training)
    with torch_on_this_thread():
        return ways.gradient(
            trainer.network, trainer.config.loss, x, y, None if weights is None else weights[0, rows], method
        )


def formulas_gap(trainer: Trainer) -> float:
    """Between the two ways' gradients. One that has all but vanished is mostly rounding, which does not count."""
    by_delta, by_autograd = (sampled_gradient(trainer, method).values() for method in ("delta", "autograd"))
    gap, dtype = ways.relative_gap(by_delta, by_autograd), trainer.problem.dtype
    if not TOLERANCE[dtype] < gap < math.inf:
        return gap

    def reference(nudge: Nudge) -> list[np.ndarray]:
        return [part.cpu().numpy() for part in sampled_gradient(trainer, "autograd", nudge).values()]

    return min(gap, gap_beyond_rounding([[part.cpu().numpy() for part in by_delta]], reference, dtype))


def engine_gap(trainer: Trainer, *others: Trainer) -> float:
    """Replays updates from the trainer's state on its engine, on the others' and in eager autograd."""
    if isinstance(search := trainer.config.rule, Search):
        return search.derivative_gap(trainer.problem, trainer.network)
    return replay_gap([each.loop.engine for each in (trainer, *others) if each.loop], trainer.state)


class Gaps(Observer):
    """By epoch: the gap between the ways' gradients and updates at one set of weights, and between their weights."""

    def __init__(self, by_delta: Trainer, by_autograd: Trainer, every: int) -> None:
        self.by_delta, self.by_autograd, self.every = by_delta, by_autograd, every
        self.gradients: dict[int, float] = {}
        self.weights: dict[int, float] = {}

    def start(self) -> None:
        self.observe()

    def observe(self) -> None:
        first, second = self.by_delta, self.by_autograd
        alike = first.problem.architecture == second.problem.architecture and not first.problem.module
        replayed = [engine_gap(first, second)] if alike else [engine_gap(first), engine_gap(second)]
        # A replay of NaN tells nothing, and loses.
        self.gradients[first.run.epochs] = max(formulas_gap(first), *replayed)
        if first.run.epochs == second.run.epochs or not (first.running and second.running):
            self.weights[first.run.epochs] = (first.network.read() - second.network.read()).abs().max().item()


class Audit(Observer):
    def __init__(self, trainer: Trainer, every: int) -> None:
        self.trainer, self.every = trainer, every
        self._alarmed = False

    def observe(self) -> None:
        trainer, run = self.trainer, self.trainer.run
        if run.epochs in run.audit:
            return
        run.audit[run.epochs] = gap = engine_gap(trainer)
        if gap > TOLERANCE[trainer.problem.dtype] and not self._alarmed:
            self._alarmed = True
            trainer.note(
                f"the audit in epoch {run.epochs:,} found a gap of {gap:.2g} between the {run.engine} engine's "
                "updates and eager autograd's; rp.check_gradients tells whether a formula is at fault"
            )
