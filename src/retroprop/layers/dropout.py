"""Dropout: a = x·m/(1 − p), with a mask m that is 0 with probability p. So ∂E/∂x = e·m/(1 − p)."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional

from retroprop.formulas.by_hand import current, with_backward
from retroprop.layers.rules import stands_for

_BITS = 24


def dropped(x: Tensor, scale: Tensor) -> Tensor:
    return x * scale


def dropped_backward(e: Tensor, a: Tensor, x: Tensor, scale: Tensor) -> list[Tensor]:
    return [e * scale]


def _drop(x: Tensor, p: float, training: bool, in_place: bool, shape: Sequence[int]) -> Tensor:
    if not 0 <= p <= 1 or current.draws is None:
        return NotImplemented
    if not (training and p):
        return x
    scale = (current.draws.bits(shape, _BITS) >= round(p * 2**_BITS)).to(x.dtype) * (1 / (1 - p) if p < 1 else 0)
    return x.mul_(scale) if in_place else with_backward("dropout", dropped, dropped_backward, x, scale)


def _always(*_: Any, **__: Any) -> bool:
    return True


@stands_for(functional.dropout, draws=_always)
def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return _drop(input, p, training, inplace, input.shape)


@stands_for(functional.dropout1d, functional.dropout2d, draws=_always)
def channel_dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if input.ndim < 3:
        return NotImplemented
    return _drop(input, p, training, inplace, (*input.shape[:2], *[1] * (input.ndim - 2)))
