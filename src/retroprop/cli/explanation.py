"""`retroprop explain`."""

import io
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from retroprop.cli.options import check_output, parse_layers, parse_list
from retroprop.files import write_atomically

_EXAMPLES = ("mazur", "4-3-3-2", "perceptron", "xor", "digits", "series")
_IMAGES = (".png", ".svg", ".pdf")
_NET, _PERCEPTRON = "Your own net", "The perceptron"


def explain(
    example: Annotated[str | None, Argument(help=f"One of {', '.join(_EXAMPLES)}. By default, mazur.")] = None,
    x: Annotated[str | None, Option("--input", help='A row like 1,0 or rows like "1,0;0,1".')] = None,
    y: Annotated[
        str | None, Option("--target", help="Their targets. Without an example, both default to ones.")
    ] = None,
    row: Annotated[int | None, Option(help="The row to start at, counting from 0.")] = None,
    steps: Annotated[
        int | None, Option(help="How many updates, one a row. A perceptron goes on until it ends.")
    ] = None,
    lr: Annotated[float | None, Option("--lr", "--rate", help="A rate in place of the example's.")] = None,
    loss: Annotated[str | None, Option(help="The loss; squared unless given.")] = None,
    markdown: Annotated[bool, Option("--markdown", help="Write Markdown, with LaTeX formulas.")] = False,
    diagram: Annotated[Path | None, Option(help="Draw the first step in a .png, .svg or .pdf file.")] = None,
    weights: Annotated[
        list[str] | None,
        Option(help='Once for each layer, as w[j][i]: "w11,w12;w21,w22", where j sends.', rich_help_panel=_NET),
    ] = None,
    thresholds: Annotated[
        list[str] | None,
        Option(help="Once for each layer, like 0.35,0.35. --weights alone means none.", rich_help_panel=_NET),
    ] = None,
    fixed_thresholds: Annotated[
        bool, Option("--fixed-thresholds", help="The thresholds do not learn.", rich_help_panel=_NET)
    ] = False,
    layers: Annotated[str | None, Option(help="Layer sizes, like 2-2-1.", rich_help_panel=_NET)] = None,
    seed: Annotated[int | None, Option(help="The seed of the weights; 0 unless given.", rich_help_panel=_NET)] = None,
    activation: Annotated[
        str | None, Option(help="The hidden layers'; sigmoid unless given.", rich_help_panel=_NET)
    ] = None,
    output: Annotated[str | None, Option(help="The last layer's activation.", rich_help_panel=_NET)] = None,
    model: Annotated[Path | None, Option(help="A net or run that rp.save wrote.", rich_help_panel=_NET)] = None,
    coding: Annotated[str | None, Option(help="Its true and false, like 1,-1.", rich_help_panel=_PERCEPTRON)] = None,
    fires_above: Annotated[float | None, Option(help="0 unless given.", rich_help_panel=_PERCEPTRON)] = None,
    convention: Annotated[
        Literal["book", "note"] | None,
        Option(help="In the class note, the bias is subtracted and a tie fires.", rich_help_panel=_PERCEPTRON),
    ] = None,
) -> None:
    """Work out training steps, number by number, in the book's notation."""
    example = example or ("mazur" if not (layers or model or weights) else None)
    if example not in (None, *_EXAMPLES):
        raise ValueError(f"unknown example {example!r}: use one of {', '.join(_EXAMPLES)}, --layers or --weights")
    given = {
        "layers": None if layers is None else parse_layers(layers),
        "weights": [_parse_rows(text, "--weights") for text in weights] if weights else None,
        "thresholds": [parse_list(text, float, "--thresholds") for text in thresholds] if thresholds else None,
        "coding": None if coding is None else tuple(parse_list(coding, float, "--coding")),
        **{"seed": seed, "activation": activation, "output": output},
        **{"fires_above": fires_above, "convention": convention},
    }
    options = {name: value for name, value in given.items() if value is not None}
    own_x = None if x is None else _parse_rows(x, "--input")
    own_y = None if y is None else _parse_rows(y, "--target")
    if model and (example or options):
        raise ValueError("--model brings its own net, so it takes no example, layers, weights, seed or activations")
    if diagram:
        if diagram.suffix.lower() not in _IMAGES:
            raise ValueError(f"--diagram takes a file that ends in {', '.join(_IMAGES)}, not {diagram.name!r}")
        check_output(diagram, *filter(None, [model]))

    from retroprop.book.worked_step import MAZUR_RATE
    from retroprop.cli import explanation_problem as problem
    from retroprop.reports import explanation, terminal

    net, rows = problem.saved(model) if model else problem.built(example, options, own_x)
    if fixed_thresholds:
        problem.fix_thresholds(net)
    inputs, targets, row = problem.with_own_rows(net, rows, own_x, own_y, row)
    lr = MAZUR_RATE if lr is None and example == "mazur" else lr
    worked = explanation.explain(net, inputs, targets, lr=lr, loss=loss, row=row, steps=steps)
    if markdown:
        print(worked.markdown(), end="")
    else:
        terminal.show(worked)
    if diagram:
        worked.figure(worked.shown[0]).savefig(image := io.BytesIO(), format=diagram.suffix[1:])
        write_atomically(diagram, image.getvalue())


def _parse_rows(text: str, option: str) -> list[Any]:
    rows = [parse_list(row, float, option) for row in text.split(";")]
    if len(set(map(len, rows))) > 1:
        raise ValueError(f"{option} has rows of unequal lengths: {text!r}")
    return rows
