"""What the engines that work on torch tensors share. Tensors have a leading axis of members, or none."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from retroprop.formulas.batching import Batching
from retroprop.formulas.stopping import COLUMN
from retroprop.formulas.updates import Settings
from retroprop.training.engines.base import Engine
from retroprop.training.job import Examples, Job
from retroprop.training.population import Population

_VALUES_PER_PIECE = 2**21  # neuron outputs of one member, which bounds the memory that a long batch takes
_PRODUCTS_PER_PIECE = 2**12  # the same, where each product is written out


def piece_limit(job: Job) -> int:
    if job.writes_out_products:
        return max(1, _PRODUCTS_PER_PIECE // job.architecture.weight_count)
    return max(1, _VALUES_PER_PIECE // (64 if job.population else 1) // sum(job.architecture.sizes))


def trainable_mask(job: Job) -> Tensor | None:
    """Which entries of the flat weights train, or None if all do."""
    if all(job.trainable):
        return None
    sizes = [math.prod(shape) for shape in job.shapes]
    return torch.from_numpy(np.repeat(job.trainable, sizes)).to(job.device)


def apply_rule(
    job: Job, state: Sequence[Tensor], gradient: Tensor, settings: Settings, *masks: Tensor | None
) -> list[Tensor]:
    """The new weights and memory. Where a mask is False, they stay as they were."""
    updated = list(job.update_rule.apply(state[0], gradient, settings, *state[1:]))
    for mask in masks:
        if mask is not None:
            updated = [torch.where(mask, new, old) for new, old in zip(updated, state, strict=True)]
    return updated


def row_losses(terms: Tensor, weights: Tensor | None) -> Tensor:
    losses = terms.sum(-1)
    return losses if weights is None else torch.where(weights > 0, weights * losses, 0)


def summed_loss(job: Job, forward: Callable, examples: Examples, weights: Tensor | None) -> np.ndarray:
    """The rows' total loss, where forward(x) gives the last layer's sums and outputs."""
    total: Any = 0.0
    rows, limit = len(examples.x), piece_limit(job)
    for first in range(0, rows, limit):
        x, y = examples if rows <= limit else (part[first : first + limit] for part in examples)
        s, a = forward(x)
        terms = job.loss.reported_terms(s, a, y)
        losses = row_losses(terms, None if weights is None else weights[..., first : first + limit])
        with np.errstate(all="ignore"):
            total = total + losses.cpu().numpy().cumsum(-1, np.float64)[..., -1]  # in order, whatever the layout
    return total


class TensorEngine(Engine):
    """Holds a population as torch tensors, and its ledger as `entries`.

    Each entry is an array over the members or, for a single net, a Python float, which is many times quicker.
    """

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.batching = Batching.of(job.rows, job.batch_rows, piece_limit(job))
        self.trainable = trainable_mask(job)

    def load(self, population: Population) -> None:
        self.population = population = population.padded(self.lanes)
        ledger = population.ledger.numpy()
        self.entries: list[Any] = list(ledger.T.copy()) if self.job.population else ledger[0].tolist()
        self.weights, self.kept = self.own(population.weights), self.own(population.kept)
        self.memory = [self.own(part) for part in population.memory.unbind(1)]
        self.row_weights, self.validation_weights = (
            part if part is None or self.job.population else part[0]
            for part in (population.row_weights, population.validation_weights)
        )

    def own(self, part: Tensor) -> Tensor:
        """The engine's copy of a [members, weights] tensor."""
        return (part if self.job.population else part[0]).clone(memory_format=torch.contiguous_format)

    def column(self, name: str) -> np.ndarray:
        return np.atleast_1d(self.entries[getattr(COLUMN, name)])

    def store(self) -> Population:
        shape = self.population.weights.shape
        weights, kept, *memory = (part.reshape(shape) for part in (self.weights, self.kept, *self.memory))
        stacked = torch.stack(memory, 1) if memory else self.population.memory
        ledger = torch.from_numpy(np.column_stack(self.entries))
        return replace(self.population, weights=weights.clone(), memory=stacked, kept=kept.clone(), ledger=ledger)
