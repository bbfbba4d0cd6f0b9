"""Sentences, tables and figures as HTML, for a notebook. What goes in is plain text, never markup."""

from base64 import b64encode
from collections.abc import Sequence
from html import escape
from typing import Any

from rich.text import Text

from retroprop.reports.terminal import Sheet

# Without these classes, a notebook would typeset whatever lies between two dollar signs.
_NO_FORMULAS = "tex2jax_ignore mathjax_ignore"


def html(*parts: Any) -> str:
    """The twin of `terminal.plain`. A part is a string, a `heading`, a `Sheet` or one of our figures."""
    return f'<div class="{_NO_FORMULAS}">{"".join(map(_element, parts))}</div>'


def _element(part: Any) -> str:
    match part:
        case str():
            return f'<p style="white-space: pre-wrap">{escape(part.strip())}</p>' if part.strip() else ""
        case Text():
            return f"<h4>{escape(part.plain.strip())}</h4>"
        case Sheet(header, rows, numbers):
            body = "".join(_row("td", row, numbers) for row in rows)
            return f"<table><thead>{_row('th', header, numbers)}</thead><tbody>{body}</tbody></table>"
    image, title = b64encode(part._repr_png_()).decode(), part.get_suptitle() or part.axes[0].get_title()
    return f'<img style="max-width: 100%" alt="{escape(title)}" src="data:image/png;base64,{image}">'


def _row(tag: str, cells: Sequence[str], numbers: int) -> str:
    sides = ["left"] * (len(cells) - numbers) + ["right"] * numbers
    tagged = (f'<{tag} style="text-align: {side}">{escape(cell)}</{tag}>' for cell, side in zip(cells, sides))  # noqa: B905
    return f"<tr>{''.join(tagged)}</tr>"
