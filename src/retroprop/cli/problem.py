"""The rows that `check` and `sweep` work on: one of the book's tables, or a user's own."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from retroprop.book.contents import EXPERIMENTS
from retroprop.cli.options import parse_layers

_BOOK_TABLES = ("xor", "digits", "series")
_INPUTS = (
    "Inputs: each number less its median, over its interquartile range, with outliers softly clipped; "
    "a category has one input a level."
)


class Problem(NamedTuple):
    x: Any
    y: Any
    hidden: list[int]
    output: str | None = None
    loss: str | None = None
    scaling: str = ""  # in words, how a table became x and y

    def sizes(self, layers: Sequence[str], hidden: Sequence[str]) -> list[list[int]]:
        """The nets named by --layers and --hidden, or the default one."""
        inner = [parse_layers(text) for text in hidden] or ([] if layers else [self.hidden])
        return [*map(parse_layers, layers), *([self.x.shape[1], *sizes, self.y.shape[1]] for sizes in inner)]


def load_problem(
    source: str,
    target: Sequence[str] | None,
    task: Any,
    categorical: list[str] | None,
    ignore: list[str] | None,
    labels: list[str] | None = None,
    recipe: str = "default",
    **reading: Any,
) -> Problem:
    if not target:
        if source not in _BOOK_TABLES:
            raise ValueError(f"give --target for the table {source!r}, or use one of {', '.join(_BOOK_TABLES)}")
        from retroprop.book import datasets

        x, y = getattr(datasets, source)()
        return Problem(x, y, list(EXPERIMENTS[source].layers or ())[1:-1])
    from retroprop.tables.reading.files import read_table
    from retroprop.tables.reading.target import split_targets

    table, _ = read_table(source, expected=target, **reading)
    inputs, targets = split_targets(table, target, task, labels or ())
    for read in targets:
        for note in read.notes:
            warnings.warn(f"Target {read.name!r}: {note}", stacklevel=2)
    return (_by_the_book if recipe == "book" else _by_default)(inputs, targets, categorical or (), ignore or ())


def _by_the_book(inputs: Any, targets: list[Any], categorical: Sequence[str], ignore: Sequence[str]) -> Problem:
    from retroprop.tables.estimators.book_recipe import HIDDEN, BookScaling

    scaling, x, y = BookScaling.fit_transform(inputs, targets, categorical, ignore)
    return Problem(
        x,
        y,
        list(HIDDEN),
        "sigmoid",
        "squared",
        f"{scaling.describe()}\nOutput: sigmoid. Loss: squared, in those scaled units.",
    )


def _by_default(inputs: Any, targets: list[Any], categorical: Sequence[str], ignore: Sequence[str]) -> Problem:
    from retroprop.tables.estimators.coding import ClassCoding, NumberCoding
    from retroprop.tables.estimators.mixed import stacked
    from retroprop.tables.estimators.preparation import Preparation

    if len({target.task for target in targets}) > 1:
        raise ValueError("one net takes both classes and numbers only with --recipe book; or give --task")
    _, parsed = Preparation.fit_transform(inputs, None, categorical, ignore)
    values, classes = stacked([target.values for target in targets]), targets[0].task == "classes"
    y, output, loss, _ = (ClassCoding.fit(values) if classes else NumberCoding.fit(values, None)).encode(values)
    coded = "one output a class" if classes else "less their mean, over their standard deviation"
    units = "" if classes else ", in those scaled units"
    scaling = f"{_INPUTS}\nTargets: {coded}.\nOutput: {output}. Loss: {loss.replace('_', ' ')}{units}."
    return Problem(parsed.inputs("float64", ramps=False), y, [16], output, loss, scaling)
