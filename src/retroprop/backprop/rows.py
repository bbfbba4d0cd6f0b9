"""One gradient for each row, and the Jacobian of the outputs, both ways."""

import torch
from torch import Tensor

from retroprop.backprop import autograd, delta
from retroprop.formulas.losses import Loss
from retroprop.networks.architecture import Architecture, Dense


def delta_row_gradients(architecture: Architecture, loss: Loss, flat: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """[rows, weights]"""
    layers = architecture.with_weights(flat)
    sums, outputs = delta.forward(layers, x)
    last_delta = loss.output_delta(architecture.output, sums[-1], outputs[-1], y)
    return _row_slopes(layers, outputs, delta.backward(layers, sums, outputs, last_delta))


def delta_jacobian(architecture: Architecture, flat: Tensor, x: Tensor) -> Tensor:
    """[rows, outputs, weights]: the delta rule, passing back an error of 1 from each output in turn."""
    layers = architecture.with_weights(flat)
    sums, outputs = delta.forward(layers, x)
    errors = torch.eye(architecture.sizes[-1], dtype=x.dtype, device=x.device).unsqueeze(1)
    last_delta = architecture.output.pass_back(sums[-1], outputs[-1], errors.expand(-1, len(x), -1))
    return _row_slopes(layers, outputs, delta.backward(layers, sums, outputs, last_delta)).transpose(0, 1)


def autograd_row_gradients(architecture: Architecture, loss: Loss, flat: Tensor, x: Tensor, y: Tensor) -> Tensor:
    with torch.enable_grad():
        copies, s, a = _one_net_a_row(architecture, flat, x)
        return torch.autograd.grad(loss.terms(s, a, y).sum(), copies)[0]


def autograd_jacobian(architecture: Architecture, flat: Tensor, x: Tensor) -> Tensor:
    with torch.enable_grad():
        copies, _, a = _one_net_a_row(architecture, flat, x)
        columns = [torch.autograd.grad(total, copies, retain_graph=True)[0] for total in a.sum(0)]
    return torch.stack(columns, 1)


def _row_slopes(layers: list[Dense], outputs: list[Tensor], deltas: list[Tensor]) -> Tensor:
    # Each row becomes a batch of its own, so that nothing is summed across rows.
    parts = delta.slopes(layers, [a.unsqueeze(-2) for a in outputs], [d.unsqueeze(-2) for d in deltas])
    return torch.cat([part.flatten(deltas[-1].ndim - 1) for part in parts], -1)


def _one_net_a_row(architecture: Architecture, flat: Tensor, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Gives each row its own copy of the weights, so that one backward pass keeps the rows apart."""
    copies = flat.detach().expand(len(x), -1).requires_grad_()
    s, a = autograd.forward(architecture.with_weights(copies), x.unsqueeze(1))
    return copies, s.squeeze(1), a.squeeze(1)


ROW_GRADIENTS = {"delta": delta_row_gradients, "autograd": autograd_row_gradients}
JACOBIANS = {"delta": delta_jacobian, "autograd": autograd_jacobian}
