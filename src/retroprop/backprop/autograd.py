"""The same gradients by torch's autograd. It sees each formula's value, and never its slope."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from retroprop.formulas.losses import Loss
from retroprop.networks.architecture import Dense
from retroprop.networks.inspection import Network


def forward(layers: list[Dense], x: Tensor) -> tuple[Tensor, Tensor]:
    """The last layer's sums and outputs."""
    s = a = x
    for weight, bias, activation in layers:
        s = functional.linear(a, weight, bias) if weight.ndim == 2 else _members_linear(a, weight, bias)
        a = activation.value(s)
    return s, a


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
        raise ValueError(
            f"{loss.name} needs the net's answer to be the {output.name} of its last layer's sums"
        )
    return sums[-1], a


def backpropagate(
    parameters: Sequence[Tensor], loss: Loss, s: Tensor, a: Tensor, y: Tensor, share: Tensor
) -> tuple[Tensor, Sequence[Tensor]]:
    """The loss terms, and the gradients of their sum, in which each row counts by its `share`."""
    terms = loss.terms(s, a, y)
    weights = share if share.shape == terms.shape else share.expand_as(terms)
    gradients = torch.autograd.grad(terms, parameters, weights, materialize_grads=True)
    return (loss.reported_terms(s, a, y) if loss.reported else terms).detach(), gradients


def _members_linear(a: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """[members, rows, outputs], from shared inputs [rows, inputs] or the members' own."""
    if weight.stride(0) == 1:
        # Narrow nets lie side by side in memory, so that a product runs along the members: bmm is slow on
        # thousands of tiny matrices.
        inputs = a.permute(2, 1, 0) if a.ndim == 3 else a.T.unsqueeze(-1)
        s = (inputs.unsqueeze(2) * weight.permute(2, 1, 0).unsqueeze(1)).sum(0)
        return (s if bias is None else s + bias.T).permute(2, 0, 1)
    s = torch.bmm(a.expand(len(weight), -1, -1), weight.mT)
    return s if bias is None else s + bias.unsqueeze(1)
