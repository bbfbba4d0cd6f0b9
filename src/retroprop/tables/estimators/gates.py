"""A net that learns which columns matter."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from retroprop.networks.inspection import Network, inspect
from retroprop.networks.mlp import MLP
from retroprop.tables.estimators.widths import padded_width
from retroprop.training.sweeps.building import Factory

_GATE_SPEED = 2.0  # a gate is this many times its parameter, so that it moves faster than a weight
_MOST_COLUMN_GATES = 256  # columns beyond these have only their inputs' gates


class Gates(NamedTuple):
    """The L1 penalties that close the gates, and how far a ramp's gate is open at the start."""

    column_l1: float
    input_l1: float
    ramp_scale: float

    def l1(self, rows: int) -> dict[str, float]:
        # A useless column's gradient is noise, which shrinks with the square root of the rows. Rounding that to a
        # power of 2 spares most later fits from tracing their step again.
        share = _GATE_SPEED / 2 ** round(math.log2(rows) / 2)
        return {"column_gates": share * self.column_l1, "input_gates": share * self.input_l1}


class Gated(nn.Module):
    """An MLP whose every input is multiplied by two learned gates: its own, and that of its column.

    `owners` gives each input's column, and `scales` a fixed factor. The gates multiply the first layer's weights
    rather than the rows. That is less work, and it leaves a plain MLP once they are learned.
    """

    membership: Tensor
    others: Tensor
    scales: Tensor

    def __init__(self, net: MLP, owners: np.ndarray, scales: np.ndarray) -> None:
        super().__init__()
        columns = min(padded_width(int(owners.max()) + 1), _MOST_COLUMN_GATES)
        membership = torch.from_numpy(owners == np.arange(columns)[:, None])
        self.net, like = net, next(net.parameters())
        self.column_gates = nn.Parameter(like.new_full((columns,), 1 / _GATE_SPEED))
        self.input_gates = nn.Parameter(like.new_full((len(owners),), 1 / _GATE_SPEED))
        self.register_buffer("membership", _GATE_SPEED * membership.to(like))
        self.register_buffer("others", (~membership.any(0)).to(like))
        self.register_buffer("scales", _GATE_SPEED * torch.from_numpy(scales).to(like))

    def first_weights(self) -> Tensor:
        of_columns = (self.column_gates[:, None] * self.membership).sum(0) + self.others
        return self.net.get_parameter("layers.0.weight") * (of_columns * self.input_gates * self.scales)

    def forward(self, x: Tensor) -> Tensor:
        first, *rest = self.net.activations
        x = first(functional.linear(x, self.first_weights(), self.net.get_parameter("layers.0.bias")))
        for layer, activation in zip(list(self.net.layers)[1:], rest, strict=True):
            x = activation(layer(x))
        return x

    @torch.no_grad()
    def folded(self) -> MLP:
        """The plain net that gives the same answers. It uses this module up."""
        self.net.get_parameter("layers.0.weight").copy_(self.first_weights())
        return self.net


@dataclass(frozen=True)
class SeededFactory(Factory):
    """`build` takes the seed. Torch's global generator is left alone, so threads can fit side by side."""

    def __call__(self, seed: int) -> nn.Module:
        return self.build(seed)  # type: ignore[call-arg]

    def with_generator(self, seed: int) -> tuple[nn.Module, Tensor]:
        return self(seed), torch.get_rng_state()

    def starts(self, seeds: np.ndarray, first: Network) -> tuple[Tensor, bool]:
        return torch.stack([inspect(self(seed)).read() for seed in seeds.tolist()]).cpu(), True
