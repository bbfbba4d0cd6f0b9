"""The same gradients by torch's autograd. It sees each formula's value, and never its slope."""

from collections.abc import Sequence

import torch
from torch import Tensor

from retroprop.backprop.delta import forward as every_layer
from retroprop.networks.architecture import Dense


def forward(layers: list[Dense], x: Tensor) -> tuple[Tensor, Tensor]:
    """The last layer's sums and outputs."""
    sums, outputs = every_layer(layers, x)
    return sums[-1], outputs[-1]


def gradients(total: Tensor, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
    """A parameter that the total does not depend on gets zeros."""
    return torch.autograd.grad(total, parameters, materialize_grads=True)
