"""The forward pass that training differentiates. Its weights are views, turned as the products need them.

Turning them inside the pass would put a node for each into autograd's graph, at every update.
"""

import torch
from torch import Tensor

from retroprop.backprop import autograd
from retroprop.networks.architecture import Dense


def lay_out(parameters: list[Tensor], population: bool, side_by_side: bool) -> list[Tensor]:
    """One net's weights as [inputs, outputs]; or, for members `side_by_side`, with the members last.

    Each product then runs along the members: bmm is slow on thousands of tiny matrices.
    """
    if side_by_side:
        return [part.movedim(0, -1).unsqueeze(0) for part in parameters]
    return parameters if population else [part.T if part.ndim == 2 else part[None] for part in parameters]


def forward(layers: list[Dense], x: Tensor, side_by_side: bool) -> tuple[Tensor, Tensor]:
    """The last layer's sums and outputs: [rows, outputs], or [members, rows, outputs]."""
    if side_by_side:
        return _forward_side_by_side(layers, x)
    if layers[0].weight.ndim == 3:
        return autograd.forward(layers, x)
    s = a = x
    for weight, bias, activation in layers:
        s = a.mm(weight) if bias is None else torch.addmm(bias, a, weight)
        a = activation.value(s)
    return s, a


def _forward_side_by_side(layers: list[Dense], x: Tensor) -> tuple[Tensor, Tensor]:
    s = a = x.unsqueeze(-1)  # [rows, neurons, members]
    for k, (weight, bias, activation) in enumerate(layers, 1):
        s = (weight * a.unsqueeze(1)).sum(2)
        s = s if bias is None else s + bias
        s = s.permute(2, 0, 1) if k == len(layers) else s  # a softmax or a loss wants the outputs last
        a = activation.value(s)
    return s, a
