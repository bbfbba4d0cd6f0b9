"""The module for an architecture and its flat weights: the inverse of `inspect`."""

from torch import Tensor

from retroprop.networks.architecture import Architecture
from retroprop.networks.inspection import inspect
from retroprop.networks.mlp import MLP, Layered
from retroprop.networks.perceptron import Perceptron


def build(architecture: Architecture, flat: Tensor, seed: int | None) -> Layered:
    step, layers = architecture.step, architecture.layers
    common: dict = {"init": "zeros", "seed": seed, "dtype": flat.dtype, "device": flat.device}
    net: Layered
    if step and len(layers) == 1 and layers[0].has_bias:
        convention = "note" if step.fires_on_tie else "book"
        options: dict = {"coding": (step.true, step.false), "fires_above": step.fires_above, "convention": convention}
        net = Perceptron(*architecture.sizes, **options | common)
    else:
        options = {"activation": [layer.activation for layer in layers], "bias": [layer.has_bias for layer in layers]}
        net = MLP(architecture.sizes, **options | common)
    inspect(net).write(flat)
    for parameter, trains in zip(net.parameters(), architecture.trainable, strict=True):
        parameter.requires_grad_(trains)
    return net
