"""Layer norm, and its kin. Each is a standardised x̂ = (x − μ)/σ, times a weight, plus a bias."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from retroprop.formulas.by_hand import with_backward
from retroprop.layers.rules import stands_for


def _inverse_deviation(x: Tensor, dims: list[int], eps: float) -> Tensor:
    """1/σ, with σ² = mean((x − μ)²) + ε"""
    centred = x - x.mean(dims, keepdim=True)
    return torch.rsqrt((centred * centred).mean(dims, keepdim=True) + eps)


def standardised(x: Tensor, dims: list[int], eps: float) -> Tensor:
    return (x - x.mean(dims, keepdim=True)) * _inverse_deviation(x, dims, eps)


def standardised_backward(e: Tensor, a: Tensor, x: Tensor, dims: list[int], eps: float) -> list[Tensor]:
    """∂E/∂x = (e − mean(e) − x̂·mean(e·x̂))/σ"""
    return [(e - e.mean(dims, keepdim=True) - a * (e * a).mean(dims, keepdim=True)) * _inverse_deviation(x, dims, eps)]


def _scaled(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int]) -> Tensor:
    x = x if weight is None else x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


@stands_for(functional.layer_norm)
def layer_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    dims = list(range(-len(normalized_shape), 0))
    if tuple(input.shape[dims[0] :]) != tuple(normalized_shape):
        return NotImplemented
    return _scaled(
        with_backward("layer_norm", standardised, standardised_backward, input, dims, eps),
        weight,
        bias,
        normalized_shape,
    )


@stands_for(functional.group_norm)
def group_norm(input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor:
    groups = input.reshape(len(input), num_groups, -1)
    return _scaled(
        layer_norm(groups, groups.shape[-1:], eps=eps).reshape(input.shape), weight, bias, _by_channel(input)
    )


@stands_for(functional.rms_norm)
def rms_norm(input: Tensor, normalized_shape: Sequence[int], weight: Any = None, eps: float | None = None) -> Tensor:
    square = (input * input).mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    return _scaled(
        input * torch.rsqrt(square + (torch.finfo(input.dtype).eps if eps is None else eps)),
        weight,
        None,
        normalized_shape,
    )


@stands_for(functional.batch_norm)
def batch_norm(
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """In training, μ and σ are the batch's own. In eval mode they are the running ones."""
    shape = _by_channel(input)
    if training:
        if running_mean is not None or input.numel() == input.shape[1]:
            # Torch moves the running statistics, and refuses a lone value.
            functional.batch_norm(input.detach(), running_mean, running_var, None, None, True, momentum, eps)
        dims = [0, *range(2, input.ndim)]
        return _scaled(
            with_backward("batch_norm", standardised, standardised_backward, input, dims, eps), weight, bias, shape
        )
    return _scaled(
        (input - running_mean.reshape(shape)) * torch.rsqrt(running_var + eps).reshape(shape), weight, bias, shape
    )


def _by_channel(x: Tensor) -> tuple[int, ...]:
    return -1, *[1] * (x.ndim - 2)
