"""`signals`."""

from typing import Any

import numpy as np
import torch
from torch import nn

from retroprop.api.derivatives import checked_problem
from retroprop.backprop import signals as of_layers
from retroprop.backprop.feedback import Feedback, check_feedback, draw_feedback
from retroprop.backprop.signals import Signals
from retroprop.formulas.losses import Loss
from retroprop.networks.initialisation import checked_seed
from retroprop.training.config import check_method


@torch.inference_mode(False)
def signals(
    net: nn.Module,
    x: Any,
    y: Any,
    *,
    method: str = "delta",
    loss: Any = None,
    feedback: str = "exact",
    shuffle_seed: int = 0,
) -> list[Signals]:
    """Each dense layer's inputs, sums, outputs and deltas for these rows: what a `learning_rule` is given.

    A run with this `feedback` and `shuffle_seed` uses the same feedback matrices.

    >>> import retroprop as rp
    >>> [layer] = rp.signals(rp.MLP([1, 1], init="zeros"), [[2.0]], [[1.0]])
    >>> layer.outputs, layer.deltas
    (tensor([[0.5000]]), tensor([[-0.1250]]))
    """
    check_method(method)
    check_feedback(feedback)
    network, found, examples, _ = checked_problem(net, x, y, loss)
    network.require_plain("signals", remedy="; it takes a plain stack of dense layers")
    if not isinstance(found, Loss):
        raise ValueError(f"signals takes a named loss or an rp.Loss, not {found!r}")
    seeds = np.array([checked_seed(shuffle_seed, "shuffle_seed")])
    drawn = [matrices[0] for matrices in draw_feedback(feedback, network.architecture, seeds, examples.x)]
    layers = network.plain_architecture.with_weights(network.read())
    return of_layers.signals(layers, found, *examples, method, Feedback(feedback, drawn))
