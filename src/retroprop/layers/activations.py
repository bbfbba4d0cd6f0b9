"""Activations, a = f(s): ∂E/∂s = e·f′(s). Those of `formulas` bring their own slopes."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from retroprop.formulas.activations import ACTIVATIONS, leaky_relu
from retroprop.layers.rules import backward_of, stands_for

for _name, _own in {"sigmoid": "sigmoid", "tanh": "tanh", "relu": "relu", "silu": "silu", "sin": "sine"}.items():
    backward_of(_name, lambda e, a, s, f=ACTIVATIONS.find(_own): f.pass_back(s, a, e))  # noqa: B008


def _gelu(e: Tensor, a: Tensor, s: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "none":
        return ACTIVATIONS.find("gelu").pass_back(s, a, e)
    # a = ½·s·(1 + t), with t = tanh(c·(s + 0.044715·s³))
    c = math.sqrt(2 / math.pi)
    t = torch.tanh(c * (s + 0.044715 * s**3))
    return e * 0.5 * (1 + t + s * (1 - t * t) * c * (1 + 3 * 0.044715 * s * s))


def _elu(e: Tensor, a: Tensor, s: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return e * torch.where(s > 0, scale, (a + alpha * scale) * input_scale)


def _softplus(e: Tensor, a: Tensor, s: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return e * torch.where(s * beta > threshold, 1.0, torch.sigmoid(s * beta))


def _mish(e: Tensor, a: Tensor, s: Tensor) -> Tensor:
    """a = s·t, with t = tanh(ln(1 + eˢ))"""
    t = torch.tanh(functional.softplus(s, threshold=40))
    return e * (t + s * (1 - t * t) * torch.sigmoid(s))


backward_of("gelu", _gelu)
backward_of("mish", _mish)
backward_of("hardswish", lambda e, a, s: e * torch.where(s <= -3, 0, torch.where(s < 3, s / 3 + 0.5, 1)))
backward_of("elu", _elu)
backward_of("softplus", _softplus)
backward_of("leaky_relu", lambda e, a, s, leak=0.01: leaky_relu(leak).pass_back(s, a, e))
backward_of("hardtanh", lambda e, a, s, low=-1, high=1: e * ((s > low) & (s < high)))
backward_of("log_sigmoid_forward", lambda e, a, s: e[0] * torch.sigmoid(-s))
# A softmax mixes its neurons: ∂E/∂s_i = a_i·(e_i − Σ_j e_j·a_j)
backward_of("_softmax", lambda e, a, s, dim, _: a * (e - (e * a).sum(dim, keepdim=True)))
backward_of("_log_softmax", lambda e, a, s, dim, _: e - a.exp() * e.sum(dim, keepdim=True))


@stands_for(functional.celu)
def celu(input: Tensor, alpha: float = 1, inplace: bool = False) -> Tensor:
    return NotImplemented if inplace or not alpha else torch.ops.aten.elu(input, alpha, 1, 1 / alpha)


@stands_for(functional.prelu)
def learned_leaky_relu(input: Tensor, weight: Tensor) -> Tensor:
    """There is one leak in all, or one for each channel."""
    return torch.where(input > 0, input, input * weight.reshape(-1, *[1] * (input.ndim - 2)))


@stands_for(functional.glu)
def gated(input: Tensor, dim: int = -1) -> Tensor:
    """One half of the sums is the gate of the other."""
    if input.shape[dim] % 2:
        return NotImplemented
    values, gates = input.chunk(2, dim)
    return values * torch.sigmoid(gates)
