"""The multilayer perceptron."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from retroprop.display import repr_html
from retroprop.networks.architecture import ActivationChoice, Architecture, Layer, sizes_text, unflatten
from retroprop.networks.initialisation import Init, check_init, checked_seed, starting_weights
from retroprop.networks.inputs import as_tensor, checked_device, checked_dtype


class Layered(nn.Module):
    """Linear layers, each followed by its activation, with the book's notation for their weights.

    The book counts layers from 1, the input layer, and neurons from 1.
    """

    def __init__(
        self,
        architecture: Architecture,
        init: Init,
        init_scale: float,
        seed: int | None,
        dtype: torch.dtype | None,
        device: torch.device | str | None,
    ) -> None:
        super().__init__()
        check_init(init, init_scale)
        self.seed = checked_seed(seed)
        self.sizes = architecture.sizes
        self.activations = tuple(layer.activation for layer in architecture.layers)
        flat = starting_weights(architecture, np.array([self.seed]), init, init_scale)[0]
        flat = flat.to(checked_device(device), checked_dtype(dtype))
        parameters = [nn.Parameter(part.clone()) for part in unflatten(flat, architecture.shapes)]
        self.layers = nn.ModuleList(map(_empty_linear, architecture.layers))
        for linear, dense in zip(self.layers, architecture.with_parameters(parameters), strict=True):
            linear.weight, linear.bias = dense.weight, dense.bias  # type: ignore[assignment]

    def forward(self, x: Any) -> Tensor:
        """The outputs for rows x, which may be a tensor, an array, a frame or a list."""
        # ModuleList's __iter__ and Module's __getattr__ would cost as much as a small layer.
        layers: Any = self._modules["layers"]._modules.values()  # type: ignore[union-attr]
        first = next(iter(layers))
        a, weight = x, first._parameters["weight"] if "weight" in first._parameters else first.weight  # noqa: SIM401
        ready = isinstance(x, Tensor) and x.dtype is weight.dtype and x.get_device() == weight.get_device()
        if not (ready or isinstance(x, torch.fx.Proxy)):
            a = as_tensor(x, weight.dtype, weight.device, "x")
        for layer, activation in zip(layers, self.activations):  # noqa: B905
            a = activation(layer(a))
        return a

    def w(self, k: int, j: int, i: int) -> float:
        """w_{j,i}^(k): the weight from neuron j of layer k to neuron i of layer k + 1."""
        return self._weight(k, j, i).item()

    def u(self, k: int, i: int) -> float:
        """u_i^(k): the threshold of neuron i of layer k, which is added to its sum."""
        return self._threshold(k, i).item()

    def set_w(self, k: int, j: int, i: int, value: float) -> None:
        self._weight(k, j, i).fill_(value)

    def set_u(self, k: int, i: int, value: float) -> None:
        self._threshold(k, i).fill_(value)

    def _weight(self, k: int, j: int, i: int) -> Tensor:
        _check_range("the layer k of a weight", k, 1, len(self.layers))
        _check_range(f"neuron j of layer {k}", j, 1, self.sizes[k - 1])
        _check_range(f"neuron i of layer {k + 1}", i, 1, self.sizes[k])
        return self.get_parameter(f"layers.{k - 1}.weight").detach()[i - 1, j - 1]

    def _threshold(self, k: int, i: int) -> Tensor:
        _check_range("the layer k of a threshold", k, 2, len(self.sizes))
        _check_range(f"neuron i of layer {k}", i, 1, self.sizes[k - 1])
        if self.layers[k - 2].bias is None:
            raise ValueError(f"layer {k} has no thresholds")
        return self.get_parameter(f"layers.{k - 2}.bias").detach()[i - 1]

    _repr_html_ = repr_html

    def extra_repr(self) -> str:
        return f"{sizes_text(self.sizes)}, {', '.join(f.name for f in self.activations)}"


class MLP(Layered):
    """A multilayer perceptron: `net.layers[k]` is an `nn.Linear`, followed by `net.activations[k]`.

    `activation` is one for all hidden layers, or a list with one a layer. `output` defaults to a sigmoid
    after sigmoids, and to the identity otherwise. `init` is "scaled" (to each layer's size), "he", "book"
    (uniform in [0, 1)), "normal", "zeros", or a function that fills a layer's weights, such as
    `nn.init.orthogonal_`; `init_scale` multiplies it. Without a `seed` a fresh one is drawn and kept as `net.seed`.
    Torch's global generator is left as it was.

    >>> net = MLP([2, 4, 4, 1], seed=0)
    >>> net.set_w(1, 2, 3, 0.5)
    >>> net.layers[0].weight[2, 1].item(), net([[1, 0]]).shape
    (0.5, torch.Size([1, 1]))
    """

    def __init__(
        self,
        sizes: Sequence[int],
        *,
        activation: ActivationChoice | Sequence[ActivationChoice] = "sigmoid",
        output: ActivationChoice | None = None,
        bias: bool | Sequence[bool] = True,
        init: Init = "scaled",
        init_scale: float = 1.0,
        seed: int | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        architecture = Architecture.of(sizes, activation, output, bias)
        super().__init__(architecture, init, init_scale, seed, dtype, device)


def _empty_linear(layer: Layer) -> nn.Linear:
    # On the meta device, nn.Linear draws nothing from torch's global generator.
    return nn.Linear(layer.inputs, layer.outputs, layer.has_bias, device="meta")


def _check_range(what: str, number: int, first: int, last: int) -> None:
    if not first <= number <= last:
        raise IndexError(f"{what} runs from {first} to {last}, not {number}")
