"""The net and the rows that `retroprop explain` works on: an example's, a file's, or an exam problem's."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from retroprop.book import datasets, mazur
from retroprop.book.contents import EXPERIMENTS
from retroprop.networks.architecture import sizes_text
from retroprop.networks.inspection import inspect
from retroprop.networks.mlp import MLP
from retroprop.networks.notation import layer_number
from retroprop.networks.perceptron import Perceptron
from retroprop.training.data import check_finite

Matrix = list[list[float]]
Rows = datasets.Rows | None

_OF_A_PERCEPTRON = ("coding", "fires_above", "convention")
_OF_ANY_NET = ("weights", "thresholds", "seed")
_OF_AN_MLP = ("layers", "activation", "output")
_OPEN_TO_CHOICE = {"mazur": (), "perceptron": _OF_ANY_NET + _OF_A_PERCEPTRON}


def saved(path: Path) -> tuple[nn.Module, Rows]:
    from retroprop.storage.saving import load
    from retroprop.training.run import Run

    thing = load(path)
    return thing.net if isinstance(thing, Run) else thing, None


def built(example: str | None, options: dict[str, Any], x: Matrix | None) -> tuple[nn.Module, Rows]:
    """A net with the given weights, or else one that starts as the book's do; and the example's rows."""
    _check_options(example, options)
    net: Any
    if example == "mazur":
        net, *rows = mazur()
        return net, (rows[0], rows[1])
    options = {"seed": 0, "init": "book", "dtype": torch.float64, "device": "cpu", **options}
    weights, thresholds = options.pop("weights", None), options.pop("thresholds", None)
    table, usual = _table(example, options.get("coding", (1, 0)))
    sizes = options.pop("layers", None)
    if weights:
        sizes = _sizes_of(weights, sizes, sizes[0] if sizes else len(x[0]) if x else usual[0] if usual else None)
    sizes = sizes or ([len(x[0]), 1] if x and example == "perceptron" else usual)
    if example == "perceptron":
        if len(sizes) != 2:
            raise ValueError("a perceptron has one layer of weights, so give --weights once")
        net = Perceptron(*sizes, **options)
        if weights and not thresholds:
            net.layers[0].bias = None
    else:
        net = MLP(sizes, bias=bool(thresholds or not weights), **options)
    _set(net, weights, thresholds, -1 if options.get("convention") == "note" else 1)
    return net, table


def _check_options(example: str | None, options: dict[str, Any]) -> None:
    for name in options:
        flag = f"--{name.replace('_', '-')}"
        if name not in _OPEN_TO_CHOICE.get(example or "", _OF_ANY_NET + _OF_AN_MLP):
            if name in _OF_A_PERCEPTRON:
                raise ValueError(f"{flag} is for `retroprop explain perceptron`")
            raise ValueError(
                f"the {example} example takes no {flag}; for a net of your own, give --layers or --weights"
            )
    if "weights" in options and "seed" in options:
        raise ValueError("--seed draws the weights, so give it or --weights, not both")
    if len(options.get("coding", (1, 0))) != 2:
        raise ValueError("--coding is two numbers, for true and for false, like 1,-1")


def _table(example: str | None, coding: tuple[float, float]) -> tuple[Rows, list[int]]:
    """An example's rows and its layer sizes."""
    if example is None:
        return None, []
    if example == "perceptron":
        return datasets.and_(coding), [2, 1]
    if example == "4-3-3-2":
        from retroprop.book.chapters.black_box import Scale

        x, y = (Scale(part)(part) for part in datasets.black_box())
        return (x, y), [4, 3, 3, 2]
    return getattr(datasets, example)(), list(EXPERIMENTS[example].layers or ())


def _sizes_of(weights: list[Matrix], asked: list[int] | None, inputs: int | None) -> list[int]:
    """A matrix may be written as one long row, since the size of the layer before it says where to cut."""
    sizes = [inputs or len(weights[0])]
    for k, matrix in enumerate(weights, 1):
        count, senders = len(matrix) * len(matrix[0]), sizes[-1]
        if len(matrix) not in (1, senders) or count % senders:
            raise ValueError(
                f"layer {k} has {senders} neurons, so its --weights need {senders} rows of equal length, one for each "
                f"neuron that sends; they have {len(matrix)} of {len(matrix[0])} numbers"
            )
        sizes.append(count // senders)
    if asked and asked != sizes:
        raise ValueError(f"--weights make a {sizes_text(sizes)} net, and --layers asks for {sizes_text(asked)}")
    return sizes


@torch.no_grad()
def _set(net: Any, weights: list[Matrix] | None, thresholds: Matrix | None, sign: int) -> None:
    for linear, matrix in zip(net.layers, weights or (), strict=False):
        linear.weight.copy_(_numbers(matrix, "--weights").view(linear.in_features, -1).T)
    if thresholds and len(thresholds) != len(net.layers):
        raise ValueError(f"give --thresholds once for each layer after the input: {len(net.layers)} times")
    for index, (linear, values) in enumerate(zip(net.layers, thresholds or (), strict=False)):
        if len(values) not in (1, linear.out_features):
            raise ValueError(
                f"layer {layer_number(index)} has {linear.out_features} neurons, and {len(values)} --thresholds"
            )
        linear.bias.copy_(sign * _numbers(values, "--thresholds"))


def _numbers(values: Any, option: str) -> Tensor:
    check_finite(tensor := torch.tensor(values, dtype=torch.float64, device="cpu"), option)
    return tensor


def fix_thresholds(net: nn.Module) -> None:
    for parameter in inspect(net).parameters.values():
        if parameter.ndim == 1:
            parameter.requires_grad_(False)


def with_own_rows(
    net: nn.Module, rows: Rows, x: Matrix | None, y: Matrix | None, row: int | None
) -> tuple[Any, Any, int | None]:
    """The inputs, the targets and the first row. A single row of the user's replaces the example's `row`."""
    sizes = inspect(net).plain_architecture.sizes
    if y and sizes[-1] == 1 and len(y) == 1:
        y = [[target] for target in y[0]]
    count = max(len(x or ()), len(y or ()))
    inputs, targets = rows or (torch.ones(max(count, 1), size) for size in (sizes[0], sizes[-1]))
    if count == 1 and not (x and y):
        if not 0 <= (first := row or 0) < len(inputs):
            raise ValueError(f"row runs from 0 to {len(inputs) - 1}, not {row}")
        inputs, targets = inputs[first : first + 1], targets[first : first + 1]
    return x or inputs, y or targets, 0 if count == 1 and row else row
