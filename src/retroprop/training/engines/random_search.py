"""The book's first learner: at each wrong row, it draws all the weights anew."""

import zlib

import numpy as np
import torch
from torch import Tensor

from retroprop.formulas.batching import Batching, Piece
from retroprop.formulas.stopping import COLUMN
from retroprop.networks.initialisation import uniform_draws
from retroprop.training.engines.tensors import row_losses
from retroprop.training.engines.walking import WalkingEngine
from retroprop.training.job import Job


class RandomSearchEngine(WalkingEngine):
    name = "random"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.batching = Batching.of(job.rows, 1, 1)

    def train(self, x: Tensor, y: Tensor, weights: Tensor | None, pieces: list[Piece], factor: float) -> None:
        losses = []
        for row in range(len(x)):
            terms = self.job.loss.reported_terms(*self.forward(x[row : row + 1]), y[row : row + 1])
            losses.append(row_losses(terms, None if weights is None else weights[row : row + 1]))
            if losses[-1].item() > 0:
                self._redraw()
        self.book_losses(torch.cat(losses), pieces)

    def _redraw(self) -> None:
        self.entries[COLUMN.updates] += 1
        # Seeded by the weights that it replaces, each start follows a search of its own, and can resume it.
        seed = zlib.crc32(self.weights.cpu().numpy().tobytes()) << 31 ^ self.job.shuffle_seed
        seed ^= int(self.entries[COLUMN.updates])
        first, second = uniform_draws(np.array([seed]), 2 * len(self.weights)).reshape(2, -1)
        drawn = torch.from_numpy(first - second).to(self.weights)
        self.weights.copy_(drawn if self.trainable is None else torch.where(self.trainable, drawn, self.weights))
