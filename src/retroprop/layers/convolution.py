"""A convolution is a dense layer on each window of its input.

So ∂E/∂W = Σ eᵀ·window over all the windows, and each window's error e·W is added back to where it was cut from.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from retroprop.layers.dense import dense
from retroprop.layers.rules import stands_for


def for_each_side(value: Any, count: int) -> list[int]:
    values = list(value) if isinstance(value, Sequence) else [value]
    return values * count if len(values) == 1 else values


def padded(x: Tensor, margins: Sequence[tuple[int, int]], value: float = 0) -> Tensor:
    """The margins are (before, after), for the last dimensions in their order."""
    widths = [width for margin in reversed(margins) for width in margin]
    return functional.pad(x, widths, value=value) if any(widths) else x


def windows(x: Tensor, sizes: Sequence[int], strides: Sequence[int], dilations: Sequence[int]) -> Tensor:
    """[…, *places, *sizes], cut from the last dimensions."""
    for size, stride, dilation in zip(sizes, strides, dilations, strict=True):
        x = x.unfold(-len(sizes), (size - 1) * dilation + 1, stride)
        x = x if dilation == 1 else x[..., ::dilation]
    return x


@stands_for(torch.conv1d, torch.conv2d, torch.conv3d)
def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    sizes = weight.shape[2:]
    sides, dilations = len(sizes), for_each_side(dilation, len(sizes))
    if isinstance(padding, str):
        totals = [(size - 1) * step * (padding == "same") for size, step in zip(sizes, dilations, strict=True)]
    else:
        totals = [2 * margin for margin in for_each_side(padding, sides)]
    x = padded(input, [(total // 2, total - total // 2) for total in totals])
    x = windows(x, sizes, for_each_side(stride, sides), dilations).movedim(-2 * sides - 1, -sides - 1)
    pairs = zip(x.chunk(groups, -sides - 1), weight.chunk(groups), strict=True) if groups > 1 else [(x, weight)]
    parts = [dense(part.flatten(-sides - 1), filters.flatten(1)) for part, filters in pairs]
    sums = torch.cat(parts, -1) if groups > 1 else parts[0]
    return (sums if bias is None else sums + bias).movedim(-1, -sides - 1).contiguous()
