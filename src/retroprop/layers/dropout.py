"""Dropout: a = x·m/(1 − p), with a mask m that is 0 with probability p. So ∂E/∂x = e·m/(1 − p).

A mask is a hash of the seed, the update's number, the call's place in the pass and the entry. So both ways and all
engines see the same masks, a resumed run stays exact, and torch's own generator is left alone.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from retroprop.formulas.by_hand import current, with_backward
from retroprop.layers.rules import stands_for

_GOLDEN_STEP = 0x9E3779B9
_BITS = 24


class Masks:
    """For one forward pass over this many rows. The seed and the update's number are int32 tensors."""

    def __init__(self, seed: Tensor, update: Tensor, rows: int) -> None:
        self._seed, self._update, self._rows, self._calls = seed, update, rows, 0

    def kept(self, shape: Sequence[int], p: float) -> Tensor:
        self._calls += 1
        count = _mixed(_mixed(self._seed + _as_int32(self._calls * _GOLDEN_STEP)) ^ self._update)
        # The rows come last, so that no earlier sum runs along them.
        for dim in sorted(range(len(shape)), key=lambda dim: shape[dim] == self._rows):
            places = torch.arange(shape[dim], dtype=torch.int32, device=count.device)
            step = _as_int32(math.prod(shape[dim + 1 :]) * _GOLDEN_STEP)
            count = count + (places * step).reshape(-1, *[1] * (len(shape) - 1 - dim))
        return _shifted(_mixed(count), 32 - _BITS) >= round(p * 2**_BITS)


def _as_int32(number: int) -> int:
    return (number + 2**31) % 2**32 - 2**31


def _shifted(bits: Tensor, places: int) -> Tensor:
    return (bits >> places) & (2 ** (32 - places) - 1)


def _mixed(bits: Tensor) -> Tensor:
    """MurmurHash3's last step, in which each bit affects all the others."""
    for places, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ _shifted(bits, places)) * _as_int32(multiplier)
    return bits ^ _shifted(bits, 16)


def dropped(x: Tensor, scale: Tensor) -> Tensor:
    return x * scale


def dropped_backward(e: Tensor, a: Tensor, x: Tensor, scale: Tensor) -> list[Tensor]:
    return [e * scale]


def _drop(x: Tensor, p: float, training: bool, in_place: bool, shape: Sequence[int]) -> Tensor:
    if not 0 <= p <= 1 or current.masks is None:
        return NotImplemented
    if not (training and p):
        return x
    scale = current.masks.kept(shape, p).to(x.dtype) * (1 / (1 - p) if p < 1 else 0)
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
