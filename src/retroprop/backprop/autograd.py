"""The same gradients by torch's autograd. It sees each formula's value, and never its slope."""

from collections.abc import Sequence

import torch
from torch import Tensor

from retroprop.backprop.delta import forward as every_layer
from retroprop.formulas.losses import Loss
from retroprop.networks.architecture import Dense
from retroprop.networks.inspection import Network


def forward(layers: list[Dense], x: Tensor) -> tuple[Tensor, Tensor]:
    """The last layer's sums and outputs."""
    sums, outputs = every_layer(layers, x)
    return sums[-1], outputs[-1]


def module_forward(network: Network, loss: Loss, x: Tensor) -> tuple[Tensor, Tensor]:
    """The same through the module's own `forward`, hooks and all."""
    if not loss.paired_with:
        a = network.module(x)
        return a, a
    sums: list[Tensor] = []
    with network.last_linear.register_forward_hook(lambda _, inputs, s: sums.append(s)):
        a = network.module(x)
    output = network.architecture.output
    if output != loss.paired_with:  # the net's own outputs are the logits
        return a, a
    if not sums or not torch.allclose(output.value(sums[-1]), a, equal_nan=True):
        raise ValueError(f"{loss.name} needs the net's answer to be the {output.name} of its last layer's sums")
    return sums[-1], a


def gradients(total: Tensor, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
    """A parameter that the total does not depend on gets zeros."""
    return torch.autograd.grad(total, parameters, materialize_grads=True)
