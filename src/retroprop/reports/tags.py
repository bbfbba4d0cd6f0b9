"""What a net's parameters are called in TensorBoard, and which are followed number by number."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from retroprop.networks.inspection import Network
from retroprop.networks.mlp import Layered
from retroprop.networks.notation import entry_symbol, layer_number, layer_title, parameter_symbols

_MOST_SINGLE_WEIGHTS = 150  # in a net whose weights each get a curve
_TOO_FEW_FOR_A_HISTOGRAM = 4  # numbers in a parameter of a larger net


class ParameterTags:
    """The book's nets show both the book's symbols and torch's names. Any other module keeps torch's."""

    def __init__(self, network: Network) -> None:
        parameters = network.parameters
        self._in_book_notation = isinstance(network.module, Layered) and not network.obstacle
        self._titles = {name: name for name in parameters}
        is_small = sum(part.numel() for part in parameters.values()) <= _MOST_SINGLE_WEIGHTS
        few = {name: part for name, part in parameters.items() if is_small or part.numel() <= _TOO_FEW_FOR_A_HISTOGRAM}
        self._singles = {name: entry_names(name, part.shape) for name, part in few.items()}
        if self._in_book_notation:
            self._name_as_the_book(network)

    def _name_as_the_book(self, network: Network) -> None:
        architecture = network.plain_architecture
        indices = [index for index, layer in enumerate(architecture.layers) for _ in range(1 + layer.has_bias)]
        named = zip(network.parameters.items(), parameter_symbols(architecture), indices, strict=True)
        for (name, part), symbol, index in named:
            self._titles[name] = f"{symbol} ({name})"
            if name in self._singles:
                symbols = (entry_symbol(symbol, place) for place in np.ndindex(*part.shape))
                self._singles[name] = [f"{layer_title(index)}/{symbol}" for symbol in symbols]

    def layer(self, index: int) -> str:
        return layer_title(index) if self._in_book_notation else f"layer {layer_number(index)}"

    def singles(self, group: str, tensors: Mapping[str, Tensor]) -> dict[str, float]:
        """Each number of the small parameters."""
        return {
            f"{group}/{tag}": value
            for name, tensor in tensors.items()
            if name in self._singles
            for tag, value in zip(self._singles[name], _array(tensor).ravel().tolist(), strict=True)
        }

    def many(self, group: str, tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
        """The other parameters, for histograms."""
        large = (name for name in tensors if name not in self._singles)
        return {f"{group}/{self._titles[name]}": _array(tensors[name]) for name in large}

    def norms(self, group: str, tensors: Mapping[str, Tensor]) -> dict[str, float]:
        with np.errstate(over="ignore", invalid="ignore"):
            squares = {name: np.square(_array(tensor)).sum() for name, tensor in tensors.items()}
        return {f"{group}/{self._titles[name]}": float(np.sqrt(square)) for name, square in squares.items()}


def entry_names(name: str, shape: Sequence[int]) -> list[str]:
    """
    >>> entry_names("loss", ()), entry_names("w", (1, 2))
    (['loss'], ['w[0, 0]', 'w[0, 1]'])
    """
    return [f"{name}{list(place) or ''}" for place in np.ndindex(*shape)]


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy()
