"""What each layer sees in one pass, and a user's own learning rule of that."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from retroprop.backprop import autograd, delta
from retroprop.backprop.feedback import Feedback
from retroprop.formulas.activations import Activation
from retroprop.formulas.losses import Loss
from retroprop.networks.architecture import Dense


class Signals(NamedTuple):
    """One layer's. The first four are [rows, neurons], and the deltas are those of each row's own loss."""

    inputs: Tensor
    sums: Tensor
    outputs: Tensor
    deltas: Tensor
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None
    activation: Activation
    feedback: Tensor | None  # the matrix that brought the error to this layer; the last layer has none


LearningRule = Callable[[list[Signals], Tensor], Sequence[Any]]


def signals(layers: list[Dense], loss: Loss, x: Tensor, y: Tensor, method: str, feedback: Feedback) -> list[Signals]:
    deltas: Sequence[Tensor]
    if method == "delta":
        sums, outputs = delta.forward(layers, x)
        last = loss.output_delta(layers[-1].activation, sums[-1], outputs[-1], y)
        deltas = feedback.backward(layers, sums, outputs, last)
    else:
        with torch.enable_grad():
            leaves = [layer._replace(weight=layer.weight.detach().requires_grad_()) for layer in layers]
            sums, outputs = feedback.forward(leaves, x)
            deltas = autograd.gradients(loss.terms(sums[-1], outputs[-1], y).sum(), sums)
        sums, outputs = ([part.detach() for part in parts] for parts in (sums, outputs))
    return by_layer(layers, sums, outputs, deltas, feedback)


def by_layer(
    layers: list[Dense], sums: list[Tensor], outputs: list[Tensor], deltas: Sequence[Tensor], feedback: Feedback
) -> list[Signals]:
    each = zip(outputs, sums, outputs[1:], deltas, layers, [*feedback.matrices(layers), None], strict=False)
    return [Signals(inputs, s, a, d, w, u, f, b) for inputs, s, a, d, (w, u, f), b in each]


def follow(rule: LearningRule, layers: list[Signals], y: Tensor) -> list[Tensor | None]:
    """What the rule puts in place of each parameter's gradient, or None for a parameter that it leaves alone."""
    answer = rule(layers, y)
    if not isinstance(answer, list | tuple) or len(answer) != len(layers):
        found = f"{len(answer)} entries" if isinstance(answer, list | tuple) else type(answer).__name__
        raise ValueError(f"a learning rule returns a list with an entry for each of {len(layers)} layers, not {found}")
    parts = []
    for k, (layer, entry) in enumerate(zip(layers, answer, strict=True)):
        pair = entry if isinstance(entry, list | tuple) and len(entry) == 2 else (entry, None)
        for name, part in zip(("weight", "bias"), pair, strict=True):
            if (parameter := getattr(layer, name)) is None:
                continue
            if part is not None and not (isinstance(part, Tensor) and part.shape == parameter.shape):
                found = f"has shape {tuple(part.shape)}" if isinstance(part, Tensor) else f"is a {type(part).__name__}"
                raise ValueError(
                    f"the learning rule's entry for layers[{k}].{name} {found}, "
                    f"and must be a tensor of shape {tuple(parameter.shape)}"
                )
            parts.append(None if part is None else part.to(parameter))
    return parts
