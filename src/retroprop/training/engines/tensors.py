"""What the engines that work on torch tensors share. Tensors have a leading axis of members, or none."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from retroprop.backprop import autograd
from retroprop.formulas.batching import Batching, Piece
from retroprop.formulas.stopping import COLUMN, RUNNING, Ledger, judge
from retroprop.formulas.updates import Settings
from retroprop.training.engines.base import Engine, Stretch
from retroprop.training.job import Examples, Job
from retroprop.training.population import Population

_VALUES_PER_PIECE = 2**21  # neuron outputs of one member, which bounds the memory that a long batch takes


def piece_limit(job: Job) -> int:
    return max(1, _VALUES_PER_PIECE // (64 if job.population else 1) // sum(job.architecture.sizes))


def trainable_mask(job: Job) -> Tensor | None:
    """Which entries of the flat weights train, or None if all do."""
    if all(job.trainable):
        return None
    return torch.from_numpy(np.repeat(job.trainable, [math.prod(shape) for shape in job.shapes])).to(
        job.device
    )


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


def summed_loss(job: Job, forward: Callable, examples: Examples, weights: Tensor | None) -> Tensor:
    """The rows' total loss, where forward(x) gives the last layer's sums and outputs."""
    total: Any = 0.0
    for first in range(0, len(examples.x), limit := piece_limit(job)):
        rows = slice(first, first + limit)
        terms = job.loss.reported_terms(*forward(examples.x[rows]), examples.y[rows])
        losses = row_losses(terms, None if weights is None else weights[..., rows])
        total = total + losses.to("cpu", torch.float64).cumsum(-1)[..., -1]  # in order, whatever the layout
    return total


class TensorEngine(Engine):
    """Walks through a stretch piece by piece in Python, and closes the epochs."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.batching = Batching.of(job.rows, job.batch_rows, piece_limit(job))
        self.trainable = trainable_mask(job)

    def load(self, population: Population) -> None:
        self.population = population = population.padded(self.lanes)
        self.table = population.ledger.clone()
        self.entries = self.table.numpy() if self.job.population else self.table.numpy()[0]
        self.weights, self.kept = self.own(population.weights), self.own(population.kept)
        self.memory = [self.own(part) for part in population.memory.unbind(1)]
        self.row_weights, self.validation_weights = (
            part if part is None or self.job.population else part[0]
            for part in (population.row_weights, population.validation_weights)
        )
        if not self.job.module:
            self.layers = self.job.architecture.with_weights(self.weights)

    def own(self, part: Tensor) -> Tensor:
        """The engine's copy of a [members, weights] tensor."""
        return (part if self.job.population else part[0]).clone(memory_format=torch.contiguous_format)

    @abstractmethod
    def train(self, x: Tensor, y: Tensor, weights: Tensor | None, pieces: list[Piece], factor: float) -> None:
        """Trains on these consecutive pieces of one epoch, whose rows x and y hold, and books their loss."""

    def advance(self, stretch: Stretch) -> np.ndarray:
        history = []
        for order, factor, numbers in stretch.epochs(self.batching.pieces):
            pieces = [self.batching.piece(number) for number in numbers]
            self.train(*self._rows(order, pieces[0].first, pieces[-1].last), pieces, factor)
            if numbers.stop == self.batching.pieces:
                running = self._close_epoch()
                if not self.job.population:
                    history.append((self.entries[COLUMN.loss], self.entries[COLUMN.validation_loss]))
                if not running:
                    break
        return np.array(history).reshape(-1, 2)

    def _rows(self, order: np.ndarray, first: int, last: int) -> tuple[Tensor, Tensor, Tensor | None]:
        x, y, weights = *self.job.training, self.row_weights
        if self.job.shuffle:
            index = torch.from_numpy(order[first:last]).to(x.device)
            x, y = x.index_select(0, index), y.index_select(0, index)
            return x, y, None if weights is None else weights.index_select(-1, index)
        if last - first == len(order):
            return x, y, weights
        return x[first:last], y[first:last], None if weights is None else weights[..., first:last]

    def book_losses(self, losses: Tensor, pieces: list[Piece]) -> None:
        """Adds the rows' losses in order, so that the sum does not depend on where a stretch ends."""
        entries, first = self.entries, pieces[0]
        # batch_loss runs ahead of epoch_loss by the rows of the batch that is still open.
        start = entries[..., COLUMN.epoch_loss if first.opens_batch else COLUMN.batch_loss]
        with np.errstate(all="ignore"):
            totals = np.concatenate([start[..., None], losses.cpu().numpy()], -1).cumsum(-1)
        entries[..., COLUMN.batch_loss] = totals[..., -1]
        if closed := next((piece for piece in reversed(pieces) if piece.closes_batch), None):
            entries[..., COLUMN.epoch_loss] = totals[..., closed.last - first.first]

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self.job.module:
            self.job.module.write(self.weights)
            return autograd.module_forward(self.job.module, self.job.loss, x)
        return autograd.forward(self.layers, x)

    def _close_epoch(self) -> bool:
        """Returns whether any member still runs."""
        job, largest, validation_sum = self.job, self.weights.abs().amax(-1), None
        if job.validation:
            with torch.no_grad():
                validation_sum = summed_loss(
                    job, self.forward, job.validation, self.validation_weights
                ).numpy()
        if job.population:
            with np.errstate(all="ignore"):
                finite = largest.cpu().numpy() < math.inf
                entries, keep = judge(Ledger(*self.entries.T), finite, validation_sum, np.where)
            torch.where(
                torch.from_numpy(keep).to(job.device)[:, None], self.weights, self.kept, out=self.kept
            )
        else:  # Python's floats are many times quicker than tensors of one number
            ledger, finite = Ledger(*self.entries.tolist()), largest.item() < math.inf
            validation_sum = None if validation_sum is None else float(validation_sum)
            entries, keep = judge(ledger, finite, validation_sum, lambda test, yes, no: yes if test else no)
            if keep:
                self.kept.copy_(self.weights)
        for name, value in entries.items():
            self.entries[..., getattr(COLUMN, name)] = value
        return bool(np.any(entries["status"] == RUNNING))

    def column(self, name: str) -> np.ndarray:
        return self.table.numpy()[:, getattr(COLUMN, name)]

    def store(self) -> Population:
        shape = self.population.weights.shape
        weights, kept, *memory = (part.reshape(shape) for part in (self.weights, self.kept, *self.memory))
        stacked = torch.stack(memory, 1) if memory else self.population.memory
        return replace(
            self.population,
            weights=weights.clone(),
            memory=stacked,
            kept=kept.clone(),
            ledger=self.table.clone(),
        )
