"""The two engines that take one update at a time in torch: the matrix form, and eager autograd."""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from retroprop.backprop import autograd, delta
from retroprop.formulas.batching import Piece
from retroprop.formulas.stopping import COLUMN
from retroprop.formulas.updates import SGD, Settings
from retroprop.networks.architecture import unflatten
from retroprop.training.engines.tensors import TensorEngine, apply_rule, row_losses
from retroprop.training.job import Job
from retroprop.training.population import Population

MOST_WEIGHTS_SIDE_BY_SIDE = 512
# Whole groups of members keep torch's loops free of scalar tails, which round differently.
MEMBERS_PER_GROUP = 64


class StepwiseEngine(TensorEngine):
    @abstractmethod
    def backpropagate(self, x: Tensor, y: Tensor, share: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        """The loss terms, and the gradients of the trainable parameters."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        narrow = job.architecture.weight_count <= MOST_WEIGHTS_SIDE_BY_SIDE
        self.side_by_side = job.population and narrow
        if job.population and job.padded:
            self.lanes = MEMBERS_PER_GROUP if narrow else MEMBERS_PER_GROUP // 2
        # Plain SGD only subtracts, so its rate can ride in the rows' shares, which saves several passes.
        self._subtracts = job.rule == SGD

    def load(self, population: Population) -> None:
        super().load(population)
        self.gradient = torch.zeros_like(self.weights)
        self._parameters, self._gradients = (
            list(compress(unflatten(flat, self.job.shapes), self.job.trainable))
            for flat in (self.weights, self.gradient)
        )
        self._settings = Settings(*map(self._setting, ("lr", "momentum", "weight_decay", "updates")))
        self._shares: dict[Any, Tensor] = {}

    def _setting(self, name: str, factor: float = 1.0) -> Tensor:
        values = torch.tensor(self.entries[..., getattr(COLUMN, name)] * factor, dtype=self.job.dtype)
        return (values[:, None] if self.job.population else values).to(self.job.device)

    def train(self, x: Tensor, y: Tensor, weights: Tensor | None, pieces: list[Piece], factor: float) -> None:
        if self._shares.get("factor") != factor:
            self._shares = {"factor": factor}  # type: ignore[dict-item]
            self._settings = self._settings._replace(lr=self._setting("lr", factor))
        whole_batches = self.batching.pieces_per_batch == 1
        sizes = [piece.last - piece.first for piece in pieces]
        parts: list[Any] = [[x], [y], [weights]]
        if len(sizes) > 1:
            parts = [
                x.split(sizes),
                y.split(sizes),
                weights.split(sizes, -1) if weights is not None else [None] * len(sizes),
            ]
        step = self._whole_batch if whole_batches and weights is None else self._piece
        terms = [step(*arguments) for arguments in zip(*parts, pieces, strict=True)]
        self.book_losses(row_losses(torch.cat(terms, -2) if len(terms) > 1 else terms[0], weights), pieces)

    def _whole_batch(self, x: Tensor, y: Tensor, weights: None, piece: Piece) -> Tensor:
        rows = piece.last - piece.first
        if rows not in self._shares:
            share = self._settings.lr / rows if self._subtracts else y.new_tensor(1 / rows)
            members = self.weights.shape[:-1]
            self._shares[rows] = share.unsqueeze(-1).expand(*members, *y.shape)
        terms, gradients = self.backpropagate(x, y, self._shares[rows])
        if self._subtracts:
            torch._foreach_sub_(self._parameters, gradients)  # type: ignore[arg-type]
            self.entries[..., COLUMN.updates] += 1
        else:
            torch._foreach_copy_(self._gradients, gradients)  # type: ignore[arg-type]
            self._update(self.gradient, None)
        return terms

    def _piece(self, x: Tensor, y: Tensor, weights: Tensor | None, piece: Piece) -> Tensor:
        """The general case: rows with weights, or one of several pieces of a batch."""
        weights = x.new_ones(len(x)) if weights is None else weights
        if piece.opens_batch:
            self.gradient.zero_()
            self._rows_met, self._weight_met = x.new_zeros(1), x.new_zeros(1)
        share = weights.clamp(min=0)
        terms, gradients = self.backpropagate(x, y, share.unsqueeze(-1))
        torch._foreach_add_(self._gradients, gradients)  # type: ignore[arg-type]
        self._rows_met = self._rows_met + (weights >= 0).sum(-1, keepdim=True)
        self._weight_met = self._weight_met + share.sum(-1, keepdim=True)
        if piece.closes_batch:
            self._update(self.gradient / self._rows_met, self._weight_met > 0)
        return terms

    def _update(self, gradient: Tensor, live: Tensor | None) -> None:
        self.entries[..., COLUMN.updates] += 1 if live is None else np.asarray(live[..., 0].cpu())
        settings = self._settings._replace(t=self._setting("updates"))
        state = apply_rule(self.job, [self.weights, *self.memory], gradient, settings, live, self.trainable)
        # The rule may hand back the very tensors that it was given, which later updates overwrite.
        self.memory = [
            part.clone() if part is self.weights or part is self.gradient else part for part in state[1:]
        ]
        self.weights.copy_(state[0])


class MatrixEngine(StepwiseEngine):
    name = "matrix"

    def backpropagate(self, x: Tensor, y: Tensor, share: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        terms, gradients = delta.backpropagate(self.layers, self.job.loss, x, y, share)
        return terms, list(compress(gradients, self.job.trainable))


class EagerEngine(StepwiseEngine):
    name = "eager"

    def own(self, part: Tensor) -> Tensor:
        if self.side_by_side:
            return part.T.clone(memory_format=torch.contiguous_format).T
        return super().own(part)

    def load(self, population: Population) -> None:
        super().load(population)
        job = self.job
        if job.module:
            leaves: list[Any] = list(job.module.parameters.values())
        else:
            parts = zip(unflatten(self.weights, job.shapes), job.trainable, strict=True)
            leaves = [part.detach().requires_grad_(trains) for part, trains in parts]
            self.layers = job.architecture.with_parameters(leaves)
        self._leaves = list(compress(leaves, job.trainable))

    def backpropagate(self, x: Tensor, y: Tensor, share: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        return autograd.backpropagate(self._leaves, self.job.loss, *self.forward(x), y, share)
