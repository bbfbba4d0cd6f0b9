"""A perceptron's near ties.

An engine and the module add a sum up in different orders, so a sum within rounding of the tie may be right
for one and wrong for the other. The module decides. Its mistake is like any other: the rule corrects it,
and the run goes on.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from retroprop.backprop import autograd
from retroprop.backprop.ways import gradient
from retroprop.compiler.layout import ceil_div
from retroprop.networks.architecture import unflatten
from retroprop.networks.building import build
from retroprop.networks.inspection import inspect
from retroprop.training.problem import Problem
from retroprop.training.state import CONVERGED, RUNNING, State

_SUMS_AT_ONCE = 2**20


def by_own_modules(problem: Problem, weights: Tensor, x: Tensor) -> Iterator[tuple[int, Problem]]:
    """Each member that has a sum near the tie, with a problem that runs its module."""
    if not problem.step or problem.module or not len(weights):
        return
    groups = weights.chunk(ceil_div(len(weights) * len(x) * problem.layers.sizes[-1], _SUMS_AT_ONCE))
    for member in np.flatnonzero(np.concatenate([_near_a_tie(problem, group, x) for group in groups])).tolist():
        yield member, replace(problem, module=inspect(build(problem.layers, weights[member], 0)))


def reopen_near_ties(problem: Problem, state: State) -> np.ndarray:
    """Sets running again the members that met no mistake, but whose module makes one. Returns their numbers."""
    if not problem.step:
        return np.empty(0, np.int64)
    faultless = np.flatnonzero((state.counters.status == CONVERGED) & (state.counters.running_loss == 0))
    near = by_own_modules(problem, state.weights[faultless], problem.training.x)
    return np.array([faultless[k] for k, alone in near if _correct(alone, state, faultless[k])], np.int64)


@torch.no_grad()
def _near_a_tie(problem: Problem, weights: Tensor, x: Tensor) -> np.ndarray:
    layers, step = problem.layers.with_weights, problem.step
    assert step
    sums, sizes = autograd.forward(layers(weights), x)[0], autograd.forward(layers(weights.abs()), x.abs())[0]
    rounding = 2 * (x.shape[1] + 1) * torch.finfo(problem.dtype).eps * sizes
    return ((sums - step.fires_above).abs() <= rounding).flatten(1).any(1).cpu().numpy()


def _correct(problem: Problem, state: State, member: int) -> bool:
    network, counters = problem.module, state.counters
    assert network
    x, y = problem.training
    shares = None if state.row_weights is None else state.row_weights[member].clamp(min=0)
    with torch.no_grad():
        wrong = (network.module(x) != y).any(1)
    if not (wrong if shares is None else wrong & (shares > 0)).any():
        return False
    gradients = gradient(network, problem.config.loss, x, y, shares, problem.config.method)
    for name, part in network.named(unflatten(state.weights[member], problem.shapes)).items():
        part -= counters.lr[member] * problem.rows * gradients[name]
    counters.status[member], counters.best_loss[member] = RUNNING, math.inf
    counters.running_loss[member] = counters.training_share[member]
    return True
