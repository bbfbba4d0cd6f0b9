"""The rows that `check` and `sweep` work on: one of the book's tables, or a user's own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from retroprop.book.contents import EXPERIMENTS
from retroprop.cli.options import parse_layers

_BOOK_TABLES = ("xor", "digits", "series")


class Problem(NamedTuple):
    x: Any
    y: Any
    hidden: list[int]
    output: str | None = None
    loss: str | None = None

    def sizes(self, layers: Sequence[str], hidden: Sequence[str]) -> list[list[int]]:
        """The nets named by --layers and --hidden, or the default one."""
        inner = [parse_layers(text) for text in hidden] or ([] if layers else [self.hidden])
        return [*map(parse_layers, layers), *([self.x.shape[1], *sizes, self.y.shape[1]] for sizes in inner)]


def load_problem(
    source: str, target: str | None, task: Any, categorical: list[str] | None, ignore: list[str] | None, **reading: Any
) -> Problem:
    if target is None:
        if source not in _BOOK_TABLES:
            raise ValueError(f"give --target for the table {source!r}, or use one of {', '.join(_BOOK_TABLES)}")
        from retroprop.book import datasets

        x, y = getattr(datasets, source)()
        return Problem(x, y, list(EXPERIMENTS[source].layers or ())[1:-1])
    from retroprop.tables.estimators.coding import ClassCoding, NumberCoding
    from retroprop.tables.estimators.preparation import Preparation
    from retroprop.tables.reading.files import read_table
    from retroprop.tables.reading.target import split_target

    split = split_target(read_table(source, expected=[target], **reading), target, task)
    _, parsed = Preparation.fit_transform(split.inputs, None, categorical or (), ignore or ())
    coding = ClassCoding.fit(split.values) if split.task == "classes" else NumberCoding.fit(split.values, None)
    y, output, loss, _ = coding.encode(split.values)
    return Problem(parsed.inputs("float64", ramps=False), y, [16], output, loss)
