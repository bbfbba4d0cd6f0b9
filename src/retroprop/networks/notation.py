"""The book's names for a net's parts. It counts neurons from 1, and layers from 1, the input layer."""

from retroprop.networks.architecture import Architecture


def layer_number(index: int) -> int:
    """The book's number for the neurons that `net.layers[index]` computes."""
    return index + 2


def layer_title(index: int, name: str | None = None) -> str:
    """Both names of one layer: the book's number, and its `name` in torch, which is an MLP's unless given.

    >>> layer_title(0)
    'layer 2 (layers.0)'
    """
    name = f"layers.{index}" if name is None else name
    return f"layer {layer_number(index)}" + (f" ({name})" if name else "")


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


def entry_symbol(parameter: str, place: tuple[int, ...]) -> str:
    """One number of a parameter, at torch's index, which names the receiving neuron first.

    >>> entry_symbol("w^(1)", (2, 0)), entry_symbol("u^(2)", (2,))
    ('w_{1,3}^(1)', 'u_3^(2)')
    """
    letter, k = parameter[0], int(parameter[3:-1])
    return weight_symbol(k, place[1] + 1, place[0] + 1) if letter == "w" else neuron_symbol(letter, k, place[0] + 1)
