"""The book's names for a net's parts. It counts neurons from 1, and layers from 1, the input layer."""

from retroprop.networks.architecture import Architecture


def layer_number(index: int) -> int:
    """The book's number for the neurons that `net.layers[index]` computes."""
    return index + 2


def layer_title(index: int) -> str:
    """Both names of one layer.

    >>> layer_title(0)
    'layer 2 (layers.0)'
    """
    return f"layer {layer_number(index)} (layers.{index})"


def weight_symbol(k: int, j: int, i: int) -> str:
    """The weight from neuron j of layer k to neuron i of layer k + 1."""
    return f"w_{{{j},{i}}}^({k})"


def neuron_symbol(letter: str, k: int, i: int) -> str:
    """What neuron i of layer k has: its threshold u, sum s, output a or δ."""
    return f"{letter}_{i}^({k})"


def parameter_symbols(architecture: Architecture) -> list[str]:
    """One for each parameter, in the module's order.

    >>> parameter_symbols(Architecture.of([2, 2, 1]))
    ['w^(1)', 'u^(2)', 'w^(2)', 'u^(3)']
    """
    symbols = []
    for index, layer in enumerate(architecture.layers):
        k = layer_number(index)
        symbols += [f"w^({k - 1})"] + [f"u^({k})"] * layer.has_bias
    return symbols
