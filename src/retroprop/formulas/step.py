"""The perceptron's step, and the loss whose gradient descent is Rosenblatt's rule."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from retroprop.formulas.activations import Activation
from retroprop.formulas.losses import Loss


@dataclass(frozen=True)
class Step:
    """Answers `true` where the sum is above `fires_above`, and `false` elsewhere."""

    true: float = 1.0
    false: float = 0.0
    fires_above: float = 0.0
    fires_on_tie: bool = False

    def __call__(self, s: Tensor) -> Tensor:
        fires = s >= self.fires_above if self.fires_on_tie else s > self.fires_above
        return torch.where(fires, torch.full_like(s, self.true), self.false)

    def slope(self, s: Tensor, a: Tensor) -> float:
        return 0.0

    def criterion(self, s: Tensor, y: Tensor) -> Tensor:
        """(output − target)·sum, with the output held constant."""
        return (self(s).detach() - y) * (s - self.fires_above)

    def delta(self, s: Tensor, y: Tensor) -> Tensor:
        """Rosenblatt's rule: w += rate·(target − output)·x, so δ = output − target."""
        return self(s) - y

    def mistakes(self, s: Tensor, y: Tensor) -> Tensor:
        """The criterion is 0 for a wrong row that lies on the line, so runs record mistakes instead."""
        return (self(s) != y).to(s.dtype)


@cache
def step_activation(step: Step) -> Activation:
    low, high = sorted((step.false, step.true))
    return Activation(step, step.slope, "step", bounds=(low, high))


@cache
def perceptron_loss(step: Step) -> Loss:
    return Loss(step.criterion, step.delta, "perceptron", paired_with=step_activation(step), reported=step.mistakes)
