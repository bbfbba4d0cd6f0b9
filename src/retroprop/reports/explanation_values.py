"""Every number of one training step, from the delta rule and from autograd."""

from typing import NamedTuple

import torch
from torch import Tensor

from retroprop.backprop import autograd, delta
from retroprop.formulas.losses import Loss
from retroprop.networks.architecture import Architecture, Dense, unflatten


class Values(NamedTuple):
    """For one row. `outputs[0]` is the input, as in the delta rule."""

    layers: list[Dense]
    # One tensor a layer.
    sums: list[Tensor]
    outputs: list[Tensor]
    deltas: list[Tensor]
    # One tensor a parameter.
    before: list[Tensor]
    changes: list[Tensor]
    after: list[Tensor]
    # Before the step, and after it.
    ends: list[tuple[Tensor, Tensor]]  # the last layer's sums and outputs
    errors: list[Tensor]


@torch.no_grad()
def by_delta(architecture: Architecture, loss: Loss, flat: Tensor, x: Tensor, y: Tensor, lr: float) -> Values:
    before = unflatten(flat, architecture.shapes)
    layers = architecture.with_parameters(before)
    sums, outputs = delta.forward(layers, x)
    deltas = delta.backward(layers, sums, outputs, loss.output_delta(architecture.output, sums[-1], outputs[-1], y))
    changes, after = _descend(architecture, before, delta.slopes(layers, outputs, deltas), lr)
    new_sums, new_outputs = delta.forward(architecture.with_parameters(after), x)
    ends = _ends(loss, y, (sums[-1], outputs[-1]), (new_sums[-1], new_outputs[-1]))
    return Values(layers, _row(sums), _row(outputs), _row(deltas), before, changes, after, *ends)


@torch.enable_grad()
def by_autograd(architecture: Architecture, loss: Loss, flat: Tensor, x: Tensor, y: Tensor, lr: float) -> Values:
    before = [part.clone().requires_grad_() for part in unflatten(flat, architecture.shapes)]
    layers, sums, outputs = architecture.with_parameters(before), [], [x]
    for layer in layers:
        s, a = autograd.forward([layer], outputs[-1])
        sums.append(s)
        outputs.append(a)
    error = loss.terms(s, a, y).sum()
    slopes = list(torch.autograd.grad(error, [*sums, *before], materialize_grads=True))
    deltas, gradients = slopes[: len(sums)], slopes[len(sums) :]
    changes, after = _descend(architecture, before, gradients, lr)
    ends = _ends(loss, y, (s, a), autograd.forward(architecture.with_parameters(after), x))
    return Values(layers, _row(sums), _row(outputs), _row(deltas), before, changes, after, *ends)


def _descend(
    architecture: Architecture, before: list[Tensor], gradients: list[Tensor], lr: float
) -> tuple[list[Tensor], list[Tensor]]:
    changes = [-lr * g * trains for g, trains in zip(gradients, architecture.trainable, strict=True)]
    return changes, [w + change for w, change in zip(before, changes, strict=True)]


def _ends(loss: Loss, y: Tensor, *ends: tuple[Tensor, Tensor]) -> tuple[list, list[Tensor]]:
    return [(s[0], a[0]) for s, a in ends], [loss.terms(s, a, y).sum() for s, a in ends]


def _row(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor[0] for tensor in tensors]
