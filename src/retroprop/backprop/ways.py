"""One interface to both ways, and the measure of the gap between them."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import compress

import torch
from torch import Tensor

from retroprop.backprop import autograd, delta
from retroprop.formulas.losses import Loss
from retroprop.networks.inspection import Network

METHODS = ("delta", "autograd")


@contextmanager
def mode_for(method: str) -> Iterator[None]:
    """Whatever mode the caller is in, results are ordinary tensors, and only autograd records a graph."""
    with torch.inference_mode(False), torch.set_grad_enabled(method == "autograd"):
        yield


def gradient(
    network: Network, loss: Loss, x: Tensor, y: Tensor, row_weights: Tensor | None, method: str
) -> dict[str, Tensor]:
    """The gradient of the rows' mean loss, for each trainable parameter."""
    names = list(compress(network.parameters, network.trainable))
    share = x.new_full((1, 1), 1 / len(x)) if row_weights is None else row_weights.unsqueeze(-1) / len(x)
    with mode_for(method):
        if method == "delta":
            network.require_delta_rule()
            return network.named(network.masked(delta.backpropagate(network.layers(), loss, x, y, share)[0]))
        if not names:
            return {}
        if network.special:
            leaves: list = list(network.parameters.values())
            s, a = autograd.module_forward(network, loss, x)
        else:
            leaves = [parameter.detach().clone().requires_grad_() for parameter in network.parameters.values()]
            s, a = autograd.forward(network.architecture.with_parameters(leaves), x)
        gradients = autograd.gradients((loss.terms(s, a, y) * share).sum(), list(compress(leaves, network.trainable)))
    return dict(zip(names, gradients, strict=True))


def relative_gap(first: Iterable[Tensor], second: Iterable[Tensor]) -> float:
    """The largest difference within any pair of tensors, as a share of that pair's largest entry."""
    gaps = [0.0]
    for a, b in zip(first, second, strict=True):
        largest = torch.maximum(a.abs().max(), b.abs().max()).item()
        gaps.append((a - b).abs().max().item() / largest if largest else 0.0)
    return math.nan if any(map(math.isnan, gaps)) else max(gaps)
