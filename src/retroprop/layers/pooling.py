"""Pooling. The error goes to a window's first largest entry, or in equal shares to all its entries."""

import math
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from retroprop.layers.convolution import for_each_side, padded, windows
from retroprop.layers.reductions import first_largest
from retroprop.layers.rules import stands_for

_MOST_ENTRIES_COMPARED_IN_TURN = 16


def _geometry(x: Tensor, sides: int, size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> tuple:
    """The windows' sizes, strides and dilations; the padding; and what `ceil_mode` adds after it."""
    sizes, strides, margins, dilations = (for_each_side(v, sides) for v in (size, stride or size, padding, dilation))
    extra = []
    for length, own, step, margin, gap in zip(x.shape[-sides:], sizes, strides, margins, dilations, strict=True):
        room = length + 2 * margin - (own - 1) * gap - 1
        starts_inside = (room // step + 1) * step < length + margin
        extra.append((0, -room % step * (ceil_mode and starts_inside)))
    return sizes, strides, dilations, [(margin, margin) for margin in margins], extra


def max_pool(
    sides: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    if return_indices:
        return NotImplemented
    sizes, strides, dilations, margins, extra = _geometry(
        input, sides, kernel_size, stride, padding, dilation, ceil_mode
    )
    x = padded(
        input, [(before, after + more) for (before, after), (_, more) in zip(margins, extra, strict=True)], -math.inf
    )
    if math.prod(sizes) > _MOST_ENTRIES_COMPARED_IN_TURN:
        return first_largest(windows(x, sizes, strides, dilations).flatten(-sides), -1)[0].squeeze(-1)
    slices: list[list[Any]] = [
        [slice(k * gap, length - (size - 1 - k) * gap, step) for k in range(size)]
        for length, size, step, gap in zip(x.shape[-sides:], sizes, strides, dilations, strict=True)
    ]
    largest, *others = (x[..., *own] for own in product(*slices))
    for other in others:
        largest = torch.where((other > largest) | other.isnan(), other, largest)
    return largest.contiguous()


def average_pool(
    sides: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    sizes, strides, dilations, margins, extra = _geometry(input, sides, kernel_size, stride, padding, 1, ceil_mode)

    def sums(x: Tensor, margin: float) -> Tensor:
        return windows(padded(padded(x, margins, margin), extra), sizes, strides, dilations).sum(list(range(-sides, 0)))

    if divisor_override or not (ceil_mode or (any(map(any, margins)) and not count_include_pad)):
        return sums(input, 0) / (divisor_override or math.prod(sizes))
    return sums(input, 0) / sums(input.new_ones(input.shape[-sides:]), count_include_pad)


def adaptive(pool: Callable, sides: int, input: Tensor, output_size: Any, return_indices: bool = False) -> Tensor:
    """Only where the windows are all of one size."""
    pairs = [
        (length, wanted or length)
        for length, wanted in zip(input.shape[-sides:], for_each_side(output_size, sides), strict=True)
    ]
    if return_indices or any(length % wanted for length, wanted in pairs):
        return NotImplemented
    return pool(sides, input, [length // wanted for length, wanted in pairs])


for _sides in (1, 2, 3):
    for _kind, _pool in (("max", max_pool), ("avg", average_pool)):
        stands_for(getattr(functional, f"{_kind}_pool{_sides}d"))(partial(_pool, _sides))
        stands_for(getattr(functional, f"adaptive_{_kind}_pool{_sides}d"))(partial(adaptive, _pool, _sides))
    stands_for(getattr(torch, f"max_pool{_sides}d"))(partial(max_pool, _sides))
