"""Matt Mazur's worked step."""

from typing import Any

import torch
from torch import Tensor

from retroprop.networks.inputs import checked_device, float64_device
from retroprop.networks.mlp import MLP

MAZUR_RATE = 0.5
_MAZUR_WEIGHTS = {
    "layers.0.weight": [[0.15, 0.20], [0.25, 0.30]],
    "layers.0.bias": [0.35, 0.35],
    "layers.1.weight": [[0.40, 0.45], [0.50, 0.55]],
    "layers.1.bias": [0.60, 0.60],
}


def mazur(device: Any = None) -> tuple[MLP, Tensor, Tensor]:
    """The 2-2-2 net, input and target of Matt Mazur's worked step, whose rate is 0.5."""
    net = MLP([2, 2, 2], seed=0, dtype=torch.float64, device=float64_device(checked_device(device)))
    like = next(net.parameters())
    net.load_state_dict({name: like.new_tensor(values) for name, values in _MAZUR_WEIGHTS.items()})
    return net, like.new_tensor([[0.05, 0.10]]), like.new_tensor([[0.01, 0.99]])
