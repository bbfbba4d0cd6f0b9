"""The delta rule in matrix form. It never calls autograd.

This is the code that trains: the compiler turns these very lines into the delta way's kernel.

Tensors hold one row an example: [rows, neurons].
Lists have one entry a layer of weights, so `outputs[k]` feeds `layers[k]`, and `outputs[0]` is the input.
"""

from collections.abc import Callable

from torch import Tensor

from retroprop.formulas.losses import Loss
from retroprop.networks.architecture import Dense


def forward(layers: list[Dense], x: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Every layer's sums s and outputs a."""
    sums, outputs = [], [x]
    for w, u, f in layers:
        s = outputs[-1] @ w.mT  # s_i = Σ_j a_j·w_ji
        s = s if u is None else s + u.unsqueeze(-2)  # + u_i
        a = f.value(s)  # a_i = f(s_i)
        sums.append(s)
        outputs.append(a)
    return sums, outputs


def backward(layers: list[Dense], sums: list[Tensor], outputs: list[Tensor], delta: Tensor) -> list[Tensor]:
    """Every layer's deltas δ = ∂E/∂s, from the last layer's."""
    deltas = [delta]
    for k in reversed(range(1, len(layers))):
        error = deltas[0] @ layers[k].weight  # e_j = Σ_i w_ji·δ_i
        delta = layers[k - 1].activation.pass_back(sums[k - 1], outputs[k], error)  # δ_j = e_j·f′(s_j)
        deltas.insert(0, delta)
    return deltas


def slopes(layers: list[Dense], outputs: list[Tensor], deltas: list[Tensor]) -> list[Tensor]:
    """The gradient of each weight matrix and each vector of thresholds, summed over the rows."""
    gradients = []
    for layer, a, delta in zip(layers, outputs, deltas, strict=False):
        gradients.append(delta.mT @ a)  # ∂E/∂w_ji = a_j·δ_i
        if layer.bias is not None:
            gradients.append(delta.sum(-2))  # ∂E/∂u_i = δ_i
    return gradients


def backpropagate(
    layers: list[Dense], loss: Loss, x: Tensor, y: Tensor, share: Tensor | float, backward: Callable = backward
) -> tuple[list[Tensor], Tensor, Tensor]:
    """The gradients of the loss, in which each row counts by its `share`; then the last sums and outputs."""
    sums, outputs = forward(layers, x)
    delta = share * loss.output_delta(layers[-1].activation, sums[-1], outputs[-1], y)
    deltas = backward(layers, sums, outputs, delta)
    return slopes(layers, outputs, deltas), sums[-1], outputs[-1]
