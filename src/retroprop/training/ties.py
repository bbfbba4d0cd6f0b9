"""A perceptron's near ties.

An engine and the module add a sum up in different orders, so a sum within rounding of the tie may be right
for one and wrong for the other. That is a mistake like any other: the rule corrects it, and the run goes on.
"""

import math

import numpy as np
import torch
from torch import Tensor

from retroprop.backprop import autograd
from retroprop.backprop.ways import gradient
from retroprop.formulas.stopping import CONVERGED, RUNNING
from retroprop.networks.architecture import unflatten
from retroprop.networks.building import build
from retroprop.networks.inspection import inspect
from retroprop.training.job import Job
from retroprop.training.population import Population

_SUMS_AT_ONCE = 2**20


def correct_near_ties(job: Job, population: Population) -> np.ndarray:
    """Sets running again the members that met no mistake, but whose module makes one. Returns their numbers."""
    if not job.architecture.step:
        return np.empty(0, np.int64)
    faultless = np.flatnonzero((population.column("status") == CONVERGED) & (population.column("loss") == 0))
    groups = np.array_split(faultless, len(faultless) * job.training.y.numel() // _SUMS_AT_ONCE + 1)
    near = [m for group in groups if len(group) for m in group[_near_a_tie(job, population.weights[group])]]
    return np.array([member for member in near if _correct(job, population, member)], np.int64)


@torch.no_grad()
def _near_a_tie(job: Job, weights: Tensor) -> np.ndarray:
    x, layers, step = job.training.x, job.architecture.with_weights, job.architecture.step
    assert step
    sums, sizes = autograd.forward(layers(weights), x)[0], autograd.forward(layers(weights.abs()), x.abs())[0]
    rounding = 2 * (x.shape[1] + 1) * torch.finfo(job.dtype).eps * sizes
    return ((sums - step.fires_above).abs() <= rounding).flatten(1).any(1).cpu().numpy()


def _correct(job: Job, population: Population, member: int) -> bool:
    weights, row_weights = population.weights[member], population.row_weights
    network = job.module or inspect(build(job.architecture, weights, 0))
    shares = None if row_weights is None else row_weights[member].clamp(min=0)
    gradients = gradient(network, job.loss, *job.training, shares, job.method)
    if not any(part.any() for part in gradients.values()):
        return False
    for name, part in network.named(unflatten(weights, job.shapes)).items():
        part -= population.column("lr")[member] * job.rows * gradients[name]
    mistake = population.column("training_share")[member]
    for name, value in {"status": RUNNING, "loss": mistake, "best_loss": math.inf}.items():
        population.column(name)[member] = value
    return True
