"""The two engines that take one update at a time in torch: the matrix form, and eager autograd."""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from itertools import compress, repeat
from typing import Any

import torch
from torch import Tensor

from retroprop.backprop import autograd, delta
from retroprop.backprop.aligned import AlignedProducts
from retroprop.formulas.batching import Piece
from retroprop.formulas.losses import SQUARED
from retroprop.formulas.stopping import COLUMN
from retroprop.formulas.updates import SGD, Settings
from retroprop.networks.architecture import unflatten
from retroprop.training.engines.tensors import apply_rule, row_losses
from retroprop.training.engines.walking import WalkingEngine
from retroprop.training.job import Job
from retroprop.training.population import Population

# Whole groups of members keep torch's loops free of scalar tails, which round differently.
MEMBERS_PER_GROUP = 64


class StepwiseEngine(WalkingEngine):
    @abstractmethod
    def backpropagate(self, x: Tensor, y: Tensor, share: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        """The loss terms, and the gradients of the trainable parameters."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        if job.population and job.padded:
            self.lanes = MEMBERS_PER_GROUP if job.side_by_side else MEMBERS_PER_GROUP // 2
        # Plain SGD only subtracts, so its rate can ride in the rows' shares, which saves several passes.
        self._subtracts = job.rule == SGD

    def load(self, population: Population) -> None:
        super().load(population)
        self.gradient = torch.zeros_like(self.weights)
        self._parameters, self._gradients = (self._trained_parts(flat) for flat in (self.weights, self.gradient))
        self._settings = Settings(*map(self._setting, ("lr", "momentum", "weight_decay", "updates")))
        self._factor = 1.0
        self._shares: dict[int, Tensor] = {}

    def _trained_parts(self, flat: Tensor) -> list[Tensor]:
        return list(compress(unflatten(flat, self.job.shapes), self.job.trainable))

    def _setting(self, name: str, factor: float = 1.0) -> Tensor:
        values = self.weights.new_tensor(self.entries[getattr(COLUMN, name)] * factor)
        return values[:, None] if self.job.population else values

    def train(self, x: Tensor, y: Tensor, weights: Tensor | None, pieces: list[Piece], factor: float) -> None:
        if factor != self._factor:
            self._factor, self._shares = factor, {}
            self._settings = self._settings._replace(lr=self._setting("lr", factor))
        step: Any = self._whole_batch if self.batching.pieces_per_batch == 1 and weights is None else self._piece
        # Steps take copies of x: MKL's rounding depends on its address, and so on where the stretch began.
        if len(pieces) == 1:
            terms = step(self._all_x if x is self.job.training.x else x.clone(), y, weights, pieces[0])
        else:
            sizes = [piece.last - piece.first for piece in pieces]
            split_weights = repeat(None) if weights is None else weights.split_with_sizes(sizes, -1)
            copies: Any = torch.split_with_sizes_copy(x, sizes)  # type: ignore[func-returns-value]
            steps = map(step, copies, y.split_with_sizes(sizes), split_weights, pieces)
            terms = torch.cat(list(steps), -2)
        self.book_losses(row_losses(terms, weights), pieces)

    @cached_property
    def _all_x(self) -> Tensor:
        return self.job.training.x.clone()

    def _whole_batch(self, x: Tensor, y: Tensor, weights: None, piece: Piece) -> Tensor:
        rows = piece.last - piece.first
        if rows not in self._shares:
            share = self._settings.lr / rows if self._subtracts else y.new_tensor(1 / rows)
            self._shares[rows] = share.unsqueeze(-1).expand(*self.weights.shape[:-1], *y.shape)
        terms, gradients = self.backpropagate(x, y, self._shares[rows])
        if self._subtracts:
            torch._foreach_sub_(self._parameters, gradients)  # type: ignore[arg-type]
            self.entries[COLUMN.updates] += 1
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
        self.entries[COLUMN.updates] += 1 if live is None else live.cpu().numpy()[..., 0]
        settings = self._settings._replace(t=self._setting("updates"))
        state = apply_rule(self.job, [self.weights, *self.memory], gradient, settings, live, self.trainable)
        # The rule may hand back the very tensors that it was given, which later updates overwrite.
        self.memory = [m.clone() if m is self.weights or m is self.gradient else m for m in state[1:]]
        self.weights.copy_(state[0])


class MatrixEngine(StepwiseEngine):
    name = "matrix"

    def backpropagate(self, x: Tensor, y: Tensor, share: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        with AlignedProducts() if self.job.on_one_thread else nullcontext():
            gradients, s, a = delta.backpropagate(self.layers, self.job.loss, x, y, share)
        return self.job.loss.reported_terms(s, a, y), list(compress(gradients, self.job.trainable))


class EagerEngine(StepwiseEngine):
    name = "eager"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.layout = job.layout
        # The squared loss treats each output alone, so the order of the axes is nothing to it.
        self._stays_laid_out = job.population and job.loss is SQUARED and not job.architecture.output.row_wise

    def own(self, part: Tensor) -> Tensor:
        if self.job.side_by_side:
            return part.T.clone(memory_format=torch.contiguous_format).T
        return super().own(part)

    def load(self, population: Population) -> None:
        super().load(population)
        job = self.job
        if job.module:
            self._leaves: list[Any] = list(compress(job.module.parameters.values(), job.trainable))
            return
        parts = zip(map(self.layout.parameter, unflatten(self.weights, job.shapes)), job.trainable, strict=True)
        leaves = [part.detach().requires_grad_(trains) for part, trains in parts]
        self._leaves, self.layers = (list(compress(leaves, job.trainable)), job.architecture.with_parameters(leaves))

    def _trained_parts(self, flat: Tensor) -> list[Tensor]:
        parts = super()._trained_parts(flat)
        return parts if self.job.module else list(map(self.layout.parameter, parts))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self.job.module:
            return super().forward(x)
        return self.layout.forward(self.layers, x)

    def backpropagate(self, x: Tensor, y: Tensor, share: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        job, layout = self.job, self.layout
        if not self._stays_laid_out:
            s, a = self.forward(x)
            return autograd.backpropagate(self._leaves, job.loss, s, a, y, share, some_unused=bool(job.module))
        a = job.architecture.output.value(s := layout.last_sums(self.layers, x))
        y, share = layout.inward(y), layout.inward(share)
        terms, gradients = autograd.backpropagate(self._leaves, job.loss, s, a, y, share, some_unused=False)
        return layout.outward(terms), gradients
