"""`retroprop explain`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from retroprop.book.contents import EXPERIMENTS
from retroprop.cli.options import parse_layers, parse_list

_TABLES = {"perceptron": "and_", "xor": "xor", "digits": "digits", "series": "series"}
_EXAMPLES = ", ".join(["mazur", *_TABLES])


def explain(
    example: Annotated[str | None, Argument(help=f"One of {_EXAMPLES}. By default, mazur.")] = None,
    layers: Annotated[str | None, Option(help="Layer sizes, like 2-2-1.")] = None,
    model: Annotated[Path | None, Option(help="A net or run that rp.save wrote.")] = None,
    x: Annotated[str | None, Option("--input", help="One row, like 1,0. Ones without an example.")] = None,
    y: Annotated[str | None, Option("--target", help="Its targets. Ones without an example.")] = None,
    row: Annotated[int, Option(help="Which of the example's rows, counting from 0.")] = 0,
    lr: Annotated[float | None, Option("--lr", "--rate", help="A rate in place of the example's.")] = None,
    seed: Annotated[int | None, Option(help="The seed of the weights; 0 unless given.")] = None,
    activation: Annotated[str | None, Option(help="The hidden layers'; sigmoid unless given.")] = None,
    output: Annotated[str | None, Option(help="The last layer's activation.")] = None,
    loss: Annotated[str | None, Option(help="The loss; squared unless given.")] = None,
    markdown: Annotated[bool, Option("--markdown", help="Write Markdown, with LaTeX formulas.")] = False,
) -> None:
    """Work out one training step, number by number, in the book's notation."""
    example = example or ("mazur" if layers is None and model is None else None)
    if example not in (None, "mazur", *_TABLES):
        raise ValueError(f"unknown example {example!r}: use one of {_EXAMPLES}, or --layers")
    sizes = None if layers is None else parse_layers(layers)
    own_x = None if x is None else parse_list(x, float, "--input")
    own_y = None if y is None else parse_list(y, float, "--target")
    given = {"layers": sizes, "seed": seed, "activation": activation, "output": output}
    options = {name: value for name, value in given.items() if value is not None}
    if model and (example or options):
        raise ValueError("--model brings its own net, so it takes no example, layers, seed or activations")

    from retroprop.book.worked_step import MAZUR_RATE
    from retroprop.reports import explanation, terminal

    net, inputs, targets = _saved(model) if model else _example(example, options)
    if own_x or own_y:
        if not 0 <= row < len(inputs):
            raise ValueError(f"row runs from 0 to {len(inputs) - 1}, not {row}")
        inputs, targets, row = [own_x or inputs[row].tolist()], [own_y or targets[row].tolist()], 0
    lr = MAZUR_RATE if lr is None and example == "mazur" else lr
    step = explanation.explain(net, inputs, targets, lr=lr, loss=loss, row=row)
    if markdown:
        print(step.markdown(), end="")
    else:
        terminal.show(step)


def _saved(path: Path) -> tuple[Any, Any, Any]:
    from retroprop.storage.saving import load
    from retroprop.training.run import Run

    thing = load(path)
    return _with_ones(thing.net if isinstance(thing, Run) else thing)


def _with_ones(net: Any) -> tuple[Any, Any, Any]:
    import torch

    from retroprop.networks.inspection import inspect

    sizes = inspect(net).plain_architecture.sizes
    return net, torch.ones(1, sizes[0]), torch.ones(1, sizes[-1])


def _example(name: str | None, options: dict[str, Any]) -> tuple[Any, Any, Any]:
    """A net that starts as the book's do, and its rows."""
    import torch

    from retroprop.book import datasets, mazur
    from retroprop.networks.mlp import MLP
    from retroprop.networks.perceptron import Perceptron

    open_to_choice = {"mazur": (), "perceptron": ("seed",)}.get(name or "", options)
    if fixed := [option for option in options if option not in open_to_choice]:
        raise ValueError(f"the {name} example takes no --{fixed[0]}; for a net of your own, give --layers alone")
    if name == "mazur":
        return mazur()
    options = {"seed": 0, "init": "book", "dtype": torch.float64, **options}
    if name is None:
        return _with_ones(MLP(options.pop("layers"), **options))
    x, y = getattr(datasets, _TABLES[name])()
    if name == "perceptron":
        return Perceptron(2, **options), x, y
    return MLP(options.pop("layers", EXPERIMENTS[name].layers), **options), x, y
