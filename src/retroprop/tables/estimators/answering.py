"""An ensemble's outputs for a table's rows, a chunk at a time."""

from typing import Any

import numpy as np
import torch

from retroprop.backprop import autograd
from retroprop.networks.architecture import Dense
from retroprop.networks.ensemble import Ensemble
from retroprop.networks.inputs import widened
from retroprop.tables.estimators.preparation import Parsed


@torch.inference_mode()
def ensemble_outputs(ensemble: Ensemble, parsed: Parsed, width: int) -> np.ndarray:
    """[rows, width], in float64."""
    shares, members = widened(ensemble.shares), list(map(_in_float64, ensemble.members))
    outputs = np.empty((len(parsed.numbers), width))
    for rows, inputs in parsed.chunks(np.float64):
        x = torch.from_numpy(inputs).to(shares.device)
        answers = torch.stack([autograd.forward(layers, x)[1] for layers in members], -1)
        outputs[rows] = (answers @ shares / shares.sum()).cpu().numpy()
    return outputs


def _in_float64(net: Any) -> list[Dense]:
    pairs = zip(net.layers, net.activations, strict=True)
    return [Dense(widened(layer.weight), widened(layer.bias), activation) for layer, activation in pairs]
