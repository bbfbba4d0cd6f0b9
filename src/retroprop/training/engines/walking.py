"""The engines that take their steps from Python share this walk through the epochs."""

from abc import abstractmethod
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from retroprop.backprop import autograd
from retroprop.formulas.batching import Piece
from retroprop.formulas.stopping import COLUMN, RUNNING, Ledger, judge
from retroprop.training.engines.base import Stretch
from retroprop.training.engines.tensors import TensorEngine, summed_loss
from retroprop.training.population import Population


class WalkingEngine(TensorEngine):
    def load(self, population: Population) -> None:
        super().load(population)
        self._zeros = self.weights.new_zeros(self.weights.shape[-1])
        if not self.job.module:
            self.layers = self.job.architecture.with_weights(self.weights)

    @abstractmethod
    def train(self, x: Tensor, y: Tensor, weights: Tensor | None, pieces: list[Piece], factor: float) -> None:
        """Trains on these consecutive pieces of one epoch, whose rows x and y hold, and books their loss."""

    def advance(self, stretch: Stretch) -> np.ndarray:
        history, count, pieces, listed = [], self.batching.pieces, [], range(0)
        for order, factor, numbers in stretch.epochs(count):
            if numbers != listed:
                pieces, listed = [self.batching.piece(number) for number in numbers], numbers
            self.train(*self._rows(order, pieces[0].first, pieces[-1].last), pieces, factor)
            if numbers.stop == count:
                running = self._close_members_epoch() if self.job.population else self._close_epoch()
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
        start = entries[COLUMN.epoch_loss if first.opens_batch else COLUMN.batch_loss]
        if self.job.population or losses.shape[0] > 256:
            with np.errstate(all="ignore"):
                totals: Any = np.concatenate([[start], losses.cpu().numpy().T], dtype=np.float64).cumsum(0)
        else:
            totals = list(accumulate(losses.tolist(), initial=start))
        entries[COLUMN.batch_loss] = totals[-1]
        for piece in reversed(pieces):
            if piece.closes_batch:
                entries[COLUMN.epoch_loss] = totals[piece.last - first.first]
                break

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self.job.module:
            self.job.module.write(self.weights)
            return autograd.module_forward(self.job.module, self.job.loss, x)
        return autograd.forward(self.layers, x)

    def _close_epoch(self) -> bool:
        """Returns whether the net still runs."""
        finite = self.weights.dot(self._zeros).item() == 0
        validation_sum = self._validation_sum().item() if self.job.validation else None
        if self._judge(finite, validation_sum, _choose):
            self.kept.copy_(self.weights)
        return self.entries[COLUMN.status] == RUNNING

    def _close_members_epoch(self) -> bool:
        finite = (self.weights * 0).sum(-1).cpu().numpy() == 0
        with np.errstate(all="ignore"):
            keep = self._judge(finite, self._validation_sum() if self.job.validation else None, np.where)
        torch.where(torch.from_numpy(keep).to(self.job.device)[:, None], self.weights, self.kept, out=self.kept)
        return bool((self.entries[COLUMN.status] == RUNNING).any())

    def _judge(self, finite: Any, validation_sum: Any, where: Callable) -> Any:
        entries, keep = judge(Ledger(*self.entries), finite, validation_sum, where)
        for name, value in entries.items():
            self.entries[getattr(COLUMN, name)] = value
        return keep

    @torch.no_grad()
    def _validation_sum(self) -> np.ndarray:
        assert self.job.validation
        return summed_loss(self.job, self.forward, self.job.validation, self.validation_weights)


def _choose(condition: bool, yes: float, no: float) -> float:
    return yes if condition else no
