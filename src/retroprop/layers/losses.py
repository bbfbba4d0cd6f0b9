"""Torch's usual losses, from simple operations."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from retroprop.layers.rules import backward_of, stands_for

_OLD_OPTIONS = ("size_average", "reduce")
_MEAN = 1  # ATen's number for reduction="mean"
_LEAST_DIVISOR = float(np.float32(1e-12))


def _reduced(terms: Tensor, reduction: str, count: Any = None) -> Tensor:
    if reduction == "none":
        return terms
    return terms.sum() if reduction == "sum" else terms.mean() if count is None else terms.sum() / count


def _by_entry(function: Callable) -> Callable:
    """For a loss with one term for each output. Torch passes every option by its name."""

    def register(terms: Callable) -> Callable:
        @wraps(terms)
        def loss(a: Tensor, y: Tensor, reduction: str = "mean", **options: Any) -> Tensor:
            given = {name: value for name, value in options.items() if value is not None}
            if a.shape != y.shape or not given.keys() <= set(
                terms.__code__.co_varnames[2 : terms.__code__.co_argcount]
            ):
                return NotImplemented
            return _reduced(terms(a, y, **given), reduction)

        return stands_for(function)(loss)

    return register


@_by_entry(functional.mse_loss)
def squared(a: Tensor, y: Tensor) -> Tensor:
    return (a - y) ** 2


@_by_entry(functional.l1_loss)
def absolute(a: Tensor, y: Tensor) -> Tensor:
    return (a - y).abs()


@_by_entry(functional.huber_loss)
def huber(a: Tensor, y: Tensor, delta: float = 1) -> Tensor:
    miss = (a - y).abs()
    return torch.where(miss < delta, 0.5 * miss * miss, delta * (miss - 0.5 * delta))


@_by_entry(functional.smooth_l1_loss)
def smooth_absolute(a: Tensor, y: Tensor, beta: float = 1) -> Tensor:
    return huber(a, y, "none", delta=beta) / beta if beta else (a - y).abs()


def _of_probability(
    e: Tensor, loss: Tensor, a: Tensor, y: Tensor, weight: Any = None, reduction: int = _MEAN
) -> Tensor:
    """E = −y·ln a − (1 − y)·ln(1 − a), so ∂E/∂a = (a − y)/(a·(1 − a)). Torch keeps that divisor above 0."""
    error = e * (a - y) / (a * (1 - a)).clamp(min=_LEAST_DIVISOR)
    return error * (1 if weight is None else weight) / (a.numel() if reduction == _MEAN else 1)


backward_of("binary_cross_entropy", _of_probability)


@_by_entry(functional.binary_cross_entropy_with_logits)
def binary_cross_entropy_of_sums(s: Tensor, y: Tensor, weight: Any = 1, pos_weight: Any = 1) -> Tensor:
    return weight * ((1 - y) * s - (1 + (pos_weight - 1) * y) * functional.logsigmoid(s))


@stands_for(functional.nll_loss)
def negative_log_likelihood(
    logs: Tensor,
    y: Tensor,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0,
    **old: Any,
) -> Tensor:
    """The classes lie along dimension 1. `y` holds class numbers, or a share for each class."""
    if logs.ndim < 2 or any(old.get(name) is not None for name in _OLD_OPTIONS):
        return NotImplemented
    classes, by_class = logs.shape[1], (-1, *[1] * (logs.ndim - 2))
    weights = 1 if weight is None else weight.reshape(by_class)
    if y.is_floating_point():
        return _reduced(-(logs * weights * (y * (1 - label_smoothing) + label_smoothing / classes)).sum(1), reduction)
    counted, numbers = (y != ignore_index).unsqueeze(1), torch.arange(classes, dtype=torch.int32, device=y.device)
    is_target = (y.to(torch.int32).unsqueeze(1) == numbers.reshape(by_class)) & counted
    terms = -torch.where(is_target, logs * weights, 0).sum(1)
    if label_smoothing:
        of_all = -torch.where(counted, logs * weights, 0).sum(1)
        terms = (1 - label_smoothing) * terms + label_smoothing / classes * of_all
    return _reduced(terms, reduction, (is_target.to(logs.dtype) * weights).sum())


@stands_for(functional.cross_entropy)
def cross_entropy(sums: Tensor, y: Tensor, **options: Any) -> Tensor:
    return negative_log_likelihood(torch.log_softmax(sums, 1), y, **options) if sums.ndim > 1 else NotImplemented
