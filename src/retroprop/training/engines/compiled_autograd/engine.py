"""Feeds the compiled loops."""

import numpy as np
import torch
from torch import Tensor

from retroprop.formulas.batching import Batching
from retroprop.formulas.stopping import COLUMN
from retroprop.training.engines.base import Stretch
from retroprop.training.engines.compiled_autograd.building import compiled_loops
from retroprop.training.engines.compiled_autograd.graph import HISTORY
from retroprop.training.engines.tensors import TensorEngine
from retroprop.training.job import Examples, Job
from retroprop.training.population import MASKED, Population


def compiled_members(job: Job) -> int:
    """The loops are compiled for this many members: enough to fill the vectors, and to stay in the cache."""
    return 1 if not job.population else 256 if job.side_by_side and job.narrow else 16


class CompiledAutogradEngine(TensorEngine):
    name = "compiled"
    most_epochs = HISTORY

    def __init__(self, job: Job, sample: Population) -> None:
        super().__init__(job)
        self.batching = Batching.of(job.rows, job.batch_rows, job.batch_rows)
        self.lanes = compiled_members(job)
        self.updates_per_second = 1e4 * self.lanes
        self.load(sample)
        inputs = self._inputs(Stretch(0, 1, np.zeros((1, job.rows), np.int32), np.ones(1)))
        self._loops = compiled_loops(job, self.row_weights is not None, inputs)

    def load(self, population: Population) -> None:
        super().load(population)
        self._data = self._with_spare_rows(self.job.training, self.row_weights)
        if self.job.validation:
            self._data += self._with_spare_rows(self.job.validation, self.validation_weights)

    def _with_spare_rows(self, examples: Examples, weights: Tensor | None) -> list[Tensor]:
        """Two masked rows fill a short batch, and keep the sizes 0 and 1 from being compiled in."""
        members = self.weights.shape[:-1]
        weights = examples.x.new_ones(len(examples.x), *members) if weights is None else weights.movedim(-1, 0)
        spare = [*(torch.cat([part[:1]] * 2) for part in examples), weights.new_full((2, *members), MASKED)]
        return [torch.cat(pair).contiguous() for pair in zip((*examples, weights), spare, strict=True)]

    def _turned(self, weights: Tensor) -> Tensor:
        return weights.T if self.job.side_by_side else weights

    def _inputs(self, stretch: Stretch) -> tuple[Tensor, ...]:
        batches, rows = self.batching.batches, self.job.rows
        order = np.full((len(stretch.order) * batches + 2, self.job.batch_rows), rows, np.int32)
        order[:-2].reshape(len(stretch.order), -1)[:, :rows] = stretch.order
        factors = np.zeros(HISTORY)
        factors[: len(stretch.rate_factors)] = stretch.rate_factors
        counts = np.array([stretch.first, stretch.last, batches, batches * (len(stretch.order) > 1)])
        state = torch.stack([self._turned(part) for part in (self.weights, *self.memory)]).contiguous()
        arrays = map(torch.from_numpy, (np.array(self.entries), counts, factors, order))
        return (state, self._turned(self.kept).contiguous(), *arrays, *self._data)

    def advance(self, stretch: Stretch) -> np.ndarray:
        epochs_before = self.entries[COLUMN.epochs]
        state, kept, ledger, history = self._loops(*self._inputs(stretch))
        self.weights, *self.memory, self.kept = map(self._turned, (*state, kept))
        self.entries = list(ledger.numpy())
        return history[: 0 if self.job.population else int(self.entries[COLUMN.epochs] - epochs_before)].numpy()
