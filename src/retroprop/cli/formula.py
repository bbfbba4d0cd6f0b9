"""`retroprop formula`."""

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option


def formula(
    model: Annotated[Path, Argument(metavar="MODEL", help="A saved net or run, or a model from `fit --recipe book`.")],
    latex: Annotated[bool, Option("--latex", help="Write LaTeX, and not Python.")] = False,
    digits: Annotated[int | None, Option(help="Round the weights. By default only LaTeX does, to 4 digits.")] = None,
) -> None:
    """Write a trained net as a formula: a Python function that needs only `math`, or LaTeX."""
    from torch import nn

    from retroprop.reports import net_formula
    from retroprop.storage.saving import load
    from retroprop.tables.estimators.book_recipe import BookModel
    from retroprop.training.run import Run

    net: Any
    loaded, meanings = load(model), {}
    if isinstance(loaded, BookModel):
        net, options, meanings = loaded.net_, *_in_own_units(loaded)
    else:
        net, options = loaded.net if isinstance(loaded, Run) else loaded, {}
    if not isinstance(net, nn.Module):
        raise ValueError(f"{model} does not hold a single net; `retroprop fit --recipe book` trains one")
    written = net_formula.formula(net, digits=digits, **options)
    for name, meaning in meanings.items():
        print(f"{'%' if latex else '#'} {name}: {meaning}")
    print(written.latex() if latex else written)


def _in_own_units(model: Any) -> tuple[dict[str, Any], dict[str, str]]:
    """The names and ranges of the table's columns, and what each name means."""
    import numpy as np

    scaling, columns = model.scaling_, model.columns_
    inputs = [
        (name, f"the column {name!r}", (low, high if high > low else low + 1))
        for name, low, high in zip(columns.number_names, *scaling.ranges, strict=True)
    ]
    for column in columns.of_kind("category"):
        inputs += [
            (f"{column.name} {level}", f"1 if {column.name!r} is {level!r}, and otherwise 0", (0, 1))
            for level in column.levels
        ]
    outputs: list[tuple[str, str, tuple[float, float]]] = []
    for output in scaling.outputs:
        name = output.name
        outputs += [
            (f"{name} {label}", f"near 1 if {name!r} is {label!r}", (0, 1)) for label in output.labels[-output.width :]
        ] or [(name, f"the predicted {name!r}", output.decode(np.array([[0.0], [1.0]])).values)]
    titles, meanings, ranges = zip(*inputs, *outputs, strict=True)
    names, count = _python_names(titles), len(inputs)
    options = {"inputs": names[:count], "outputs": names[count:]}
    options |= {"input_ranges": list(ranges[:count]), "output_ranges": list(ranges[count:])}
    return options, dict(zip(names, meanings, strict=True))


def _python_names(titles: tuple[str, ...]) -> list[str]:
    from unicodedata import normalize

    from retroprop.reports.net_formula import is_free_name

    names: list[str] = []
    for title in titles:
        name = re.sub(r"[^A-Za-z0-9]+", "_", normalize("NFKD", title).encode("ascii", "ignore").decode()).strip("_")
        while not is_free_name(name) or name in names:
            name = f"v_{name}"
        names.append(name)
    return names
