"""Tables and sentences for the terminal. What goes in is plain text, never markup."""

import io
from collections.abc import Sequence
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

WIDTH = 80


class Sheet(NamedTuple):
    """A table of text. Its last `numbers` columns keep to the right, and are the last to wrap."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numbers: int = 0

    def __rich__(self) -> Table:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for place, name in enumerate(self.header):
            is_number = place >= len(self.header) - self.numbers
            table.add_column(Text(name), justify="right" if is_number else "left", overflow="fold")
        for row in self.rows:
            table.add_row(*map(Text, row))
        return table


def heading(words: str) -> Text:
    return Text(f"\n{words}", style="bold")


def show(*parts: Any) -> None:
    """Prints the parts, one below another. A pipe gets the same width whatever window it runs in."""
    console = _console()
    if console.is_terminal:
        console.print(*parts, sep="\n")
    else:
        print(plain(*parts), flush=True)


def plain(*parts: Any) -> str:
    """The parts as text of 80 columns."""
    text = io.StringIO()
    console = _console(file=text, width=WIDTH, color_system=None, force_jupyter=False)
    console.print(*parts, sep="\n")
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _console(**options: Any) -> Console:
    return Console(markup=False, highlight=False, emoji=False, **options)
