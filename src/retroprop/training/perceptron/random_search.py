"""The book's first learner: at each wrong row, it draws all the weights anew."""

import math
import zlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from retroprop.formulas.updates import Settings
from retroprop.layers.draws import Noise
from retroprop.networks.initialisation import uniform_draws
from retroprop.networks.inspection import Network
from retroprop.training import step
from retroprop.training.engines.eager import EagerEngine
from retroprop.training.problem import Problem, Search


@dataclass(frozen=True)
class RandomSearch(Search):
    def check(self, problem: Problem) -> None:
        if not problem.step:
            raise ValueError("optimizer='random' is for an rp.Perceptron")

    def batch_rows(self, asked: int) -> int:
        return 1

    def engine(self, problem: Problem) -> EagerEngine:
        return _Engine(problem)

    def derivative_gap(self, problem: Problem, network: Network) -> float:
        return math.nan  # it uses no derivative


RANDOM_SEARCH = RandomSearch("random", lr=1.0)


class _Engine(EagerEngine):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.name = "random"

    def train_batch(
        self, rows: Tensor, row_weights: Tensor | None, settings: Settings, noise: Noise
    ) -> tuple[Tensor, bool]:
        [(x, y, weights)] = self.micro_batches(rows, row_weights)
        mistakes = step.evaluate(self.problem, self.parameters, x, y, weights).loss
        if is_wrong := mistakes.item() > 0:
            # Seeded by the weights that it replaces, each start follows a search of its own, and can resume it.
            seed = zlib.crc32(self.weights.cpu().numpy().tobytes()) << 31 ^ int(self.state.shuffle_seeds[0])
            first, second = uniform_draws(np.array([seed ^ int(settings.t)]), 2 * len(self.weights)).reshape(2, -1)
            drawn = torch.from_numpy(first - second).to(self.weights)
            self.weights.copy_(drawn if self.trains is None else torch.where(self.trains, drawn, self.weights))
        return mistakes, is_wrong
