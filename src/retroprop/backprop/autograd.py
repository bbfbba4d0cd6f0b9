"""The same gradients by torch's autograd. It sees each formula's value, and never its slope."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from retroprop.backprop.aligned import members_product
from retroprop.formulas.losses import SQUARED, Loss
from retroprop.networks.architecture import Dense
from retroprop.networks.inspection import Network

_NO_REDUCTION = 0


def forward(layers: list[Dense], x: Tensor) -> tuple[Tensor, Tensor]:
    """The last layer's sums and outputs, for one net or a population."""
    s = a = x
    for weight, bias, activation in layers:
        if weight.ndim == 2:
            s = functional.linear(a, weight, bias)
        else:
            s = _members_product(a, weight) + (0 if bias is None else bias.unsqueeze(1))
        a = activation.value(s)
    return s, a


def _members_product(a: Tensor, weight: Tensor) -> Tensor:
    if a.shape[-2] == 1:  # bmm's backward is slow on a single row
        return (weight * a).sum(-1).unsqueeze(1)
    return members_product(a, weight.mT)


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


def backpropagate(
    parameters: Sequence[Tensor], loss: Loss, s: Tensor, a: Tensor, y: Tensor, share: Tensor, some_unused: bool
) -> tuple[Tensor, Sequence[Tensor]]:
    """The loss terms, and the gradients of their sum, in which each row counts by its `share`."""
    if loss is SQUARED and a.is_contiguous():  # torch's own ½(a − y)² is one node of the graph, not three
        y = y if a.shape == y.shape else y.expand_as(a)
        terms = torch.ops.aten.huber_loss.default(a, y, _NO_REDUCTION, math.inf)
    else:
        terms = loss.terms(s, a, y)
    if not terms.is_contiguous():  # the whole backward pass takes its order in memory from this tensor
        share = torch.empty_like(terms).copy_(share)
    elif share.shape != terms.shape:
        share = share.expand_as(terms)
    gradients = torch.autograd.grad(terms, parameters, share, materialize_grads=some_unused)
    return (loss.reported_terms(s, a, y) if loss.reported else terms).detach(), gradients
