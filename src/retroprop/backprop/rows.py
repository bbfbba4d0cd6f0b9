"""One gradient for each row, and the Jacobian of the outputs, both ways. Each is a list with one tensor a parameter."""

import torch
from torch import Tensor

from retroprop.backprop import delta
from retroprop.formulas.losses import Loss
from retroprop.networks.architecture import Dense


def delta_row_gradients(layers: list[Dense], loss: Loss, x: Tensor, y: Tensor) -> list[Tensor]:
    """[rows, *the parameter's shape]"""
    sums, outputs = delta.forward(layers, x)
    last_delta = loss.output_delta(layers[-1].activation, sums[-1], outputs[-1], y)
    return _row_slopes(layers, outputs, delta.backward(layers, sums, outputs, last_delta))


def delta_jacobian(layers: list[Dense], x: Tensor, picks: Tensor | None = None) -> tuple[Tensor, list[Tensor]]:
    """The outputs, and [rows, outputs, *the parameter's shape]: it passes back an error of 1 from each output.

    Those errors are the rows of an identity matrix. `picks` may hold fewer of them.
    """
    sums, outputs = delta.forward(layers, x)
    a = outputs[-1]
    sums, outputs = ([values.unsqueeze(1) for values in part] for part in (sums, outputs))
    last_delta = layers[-1].activation.pass_back(sums[-1], outputs[-1], _errors(layers, x, picks))
    return a, _row_slopes(layers, outputs, delta.backward(layers, sums, outputs, last_delta))


@torch.enable_grad()
def autograd_row_gradients(layers: list[Dense], loss: Loss, x: Tensor, y: Tensor) -> list[Tensor]:
    copies, s, a = _one_net_a_row(layers, x)
    return list(torch.autograd.grad(loss.terms(s, a, y).sum(), copies))


@torch.enable_grad()
def autograd_jacobian(layers: list[Dense], x: Tensor, picks: Tensor | None = None) -> tuple[Tensor, list[Tensor]]:
    """Each row stands once for each output, so one backward pass finds all the slopes."""
    errors = _errors(layers, x, picks)
    copies, _, a = _one_net_a_row(layers, x.unsqueeze(1).expand(-1, errors.shape[1], -1).flatten(0, 1))
    slopes = torch.autograd.grad(a, copies, errors.flatten(0, 1))
    return a.detach().view(errors.shape)[:, 0], [part.unflatten(0, errors.shape[:2]) for part in slopes]


def _errors(layers: list[Dense], x: Tensor, picks: Tensor | None) -> Tensor:
    """[rows, picks, outputs]"""
    picks = torch.eye(len(layers[-1].weight), dtype=x.dtype, device=x.device) if picks is None else picks
    return picks.expand(len(x), -1, -1)


def _row_slopes(layers: list[Dense], outputs: list[Tensor], deltas: list[Tensor]) -> list[Tensor]:
    """a_j·δ_i and δ_i, as in `delta.slopes`, but not summed over the rows."""
    parts = []
    for layer, a, d in zip(layers, outputs, deltas, strict=False):
        parts += [d.unsqueeze(-1) * a.unsqueeze(-2)] + [d] * (layer.bias is not None)
    return parts


def _one_net_a_row(layers: list[Dense], x: Tensor) -> tuple[list[Tensor], Tensor, Tensor]:
    """Gives each row its own copy of the weights, so that one backward pass keeps the rows apart."""
    copies: list[Tensor] = []

    def copied(part: Tensor) -> Tensor:
        copies.append(part.detach().expand(len(x), *part.shape).requires_grad_())
        return copies[-1]

    own = [Dense(copied(w), None if u is None else copied(u), f) for w, u, f in layers]
    sums, outputs = delta.forward(own, x.unsqueeze(1))
    return copies, sums[-1].squeeze(1), outputs[-1].squeeze(1)


ROW_GRADIENTS = {"delta": delta_row_gradients, "autograd": autograd_row_gradients}
JACOBIANS = {"delta": delta_jacobian, "autograd": autograd_jacobian}
