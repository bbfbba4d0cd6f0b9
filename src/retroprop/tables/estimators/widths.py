"""Changing which inputs a net has, and padding them so that tables of many widths share one kernel."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from retroprop.compiler.layout import ceil_div
from retroprop.networks.architecture import Architecture


def padded_width(width: int, least_step: int = 32) -> int:
    """The next of 32, 64, 96, 128, 192, 256, 384 and so on."""
    step = max(least_step, 1 << max(width.bit_length() - 2, 0))
    return ceil_div(width, step) * step


def with_inputs(architecture: Architecture, inputs: int) -> Architecture:
    return Architecture((replace(architecture.layers[0], inputs=inputs), *architecture.layers[1:]))


def first_of(kept: int, inputs: int) -> np.ndarray:
    """The sources for `rewired` that keep the first few inputs, and fill up with new ones."""
    places = np.arange(inputs)
    return np.where(places < kept, places, -1)


def rewired(architecture: Architecture, flat: Tensor, sources: np.ndarray, factors: np.ndarray | None = None) -> Tensor:
    """The flat weights of a net whose input j is this net's input sources[j]. A source of −1 gives weights of 0.

    Each input's weights are then multiplied by its entry of `factors`.
    """
    outputs, inputs = architecture.shapes[0]
    first = functional.pad(flat[..., : outputs * inputs].unflatten(-1, (outputs, inputs)), (0, 1))
    first = first[..., sources] if factors is None else first[..., sources] * torch.from_numpy(factors).to(flat)
    return torch.cat([first.flatten(-2), flat[..., outputs * inputs :]], -1)
