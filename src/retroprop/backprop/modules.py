"""Both ways for a module that runs its own forward.

A `simple` pass builds the compound layers from simple operations, as the delta way and the compiler need.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from retroprop.backprop import tape
from retroprop.formulas.by_hand import with_backward
from retroprop.formulas.losses import Loss, Objective
from retroprop.layers.draws import DROPOUT, Draws, Noise
from retroprop.layers.running import Layers, running
from retroprop.networks.inspection import Network


class Pass(NamedTuple):
    """Both losses are summed over the rows. They differ only for a perceptron, which reports its mistakes."""

    lowered: Tensor
    reported: Tensor
    outputs: Any


def forward(
    network: Network,
    loss: Loss | Objective,
    x: Tensor,
    y: Tensor,
    row_weights: Tensor | None,
    simple: bool = False,
    noise: Noise | None = None,
) -> Pass:
    with running(simple, draws_for(x, noise)) as layers:
        return _through_the_loss(network, loss, x, y, row_weights, layers)


def gradients(
    network: Network,
    loss: Loss | Objective,
    x: Tensor,
    y: Tensor,
    row_weights: Tensor | None,
    method: str,
    simple: bool = False,
    noise: Noise | None = None,
) -> tuple[Sequence[Tensor | None], Tensor]:
    """Of the trainable parameters, with None for one that the loss does not use; and the reported loss."""
    leaves, passes = [part for part in network.parameters.values() if part.requires_grad], []
    with running(simple or method == "delta", draws_for(x, noise)) as layers:

        def lowered() -> Tensor:
            passes.append(_through_the_loss(network, loss, x, y, row_weights, layers))
            return passes[0].lowered

        if method == "delta":
            network.require_delta_rule()
            return tape.gradients(lowered, leaves), passes[0].reported.detach()
        with torch.enable_grad():
            total = lowered()
    found = torch.autograd.grad(total, leaves, allow_unused=True) if total.requires_grad else [None] * len(leaves)
    return found, passes[0].reported.detach()


def draws_for(x: Tensor, noise: Noise | None, stream: int = DROPOUT) -> Draws:
    seed, update = noise or torch.zeros(2, dtype=torch.int32, device=x.device).unbind()
    return Draws((seed, update), len(x), stream, x.dtype == torch.float64)


def _through_the_loss(
    network: Network, loss: Loss | Objective, x: Tensor, y: Tensor, row_weights: Tensor | None, layers: Layers
) -> Pass:
    if isinstance(loss, Objective):
        total = loss.function(a := network.module(x), y).reshape(()) * len(x)
        return Pass(total, total, a)
    s, a = _sums_and_outputs(network, loss, x, layers)
    share = 1.0 if row_weights is None else row_weights.clamp(min=0).reshape(-1, *[1] * (a.ndim - 1))
    at = s if loss.paired_with else a
    lowered = with_backward(
        loss, lambda at: (loss.value(at, y) * share).sum(), lambda e, _, at: [e * share * loss.slope(at, y)], at
    )
    with torch.no_grad():
        reported = loss.summed(s, a, y, row_weights) if loss.reported or row_weights is not None else lowered
        outputs = loss.paired_with.value(a) if loss.paired_with and s is a else a
    return Pass(lowered, reported, outputs)


def _sums_and_outputs(network: Network, loss: Loss, x: Tensor, layers: Layers) -> tuple[Tensor, Tensor]:
    """A loss that is paired with an activation takes that activation's sums. Without one, the outputs are the sums."""
    paired, architecture, sums = loss.paired_with, network.architecture, list[Tensor]()
    last = network.last_linear if paired and architecture and architecture.step else None
    with last.register_forward_hook(lambda _, inputs, s: sums.append(s)) if last else nullcontext():
        a = network.module(x)
    if paired and layers.last_squashed and layers.last_squashed[0] == paired.name and layers.last_squashed[2] is a:
        return layers.last_squashed[1], a
    if paired and not last and architecture and architecture.output == paired:
        raise ValueError(f"{loss.name} needs the net's answer to be the {paired.name} of its last layer's sums")
    return sums[-1] if sums else a, a
