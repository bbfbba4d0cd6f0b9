"""An explained step, and how it looks on a terminal, in Markdown and in a notebook."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from retroprop.reports.terminal import Sheet, heading, plain

_HEADER = ("", "with the numbers", "delta rule", "autograd")
_LATEX = {
    "·": r"\cdot",
    "−": "-",
    "Σ": r"\sum",
    "δ": r"\delta",
    "Δ": r"\Delta ",
    "α": r"\alpha",
    "½": r"\tfrac{1}{2}",
    "²": "{}^2",
    "′": "'",
}


class Line(NamedTuple):
    symbol: str
    numbers: str  # its formula, with the numbers filled in
    delta: float
    autograd: float


class Section(NamedTuple):
    title: str
    formulas: tuple[str, ...]
    lines: tuple[Line, ...]


@dataclass(frozen=True, repr=False)
class Explanation:
    """One training step. `step["δ_1^(3)"]` or `step["new w_{1,2}^(1)"]` is that symbol's line."""

    title: str
    setting: str
    sections: tuple[Section, ...]
    digits: int

    @property
    def lines(self) -> dict[str, Line]:
        return {line.symbol: line for section in self.sections for line in section.lines}

    def __getitem__(self, symbol: str) -> Line:
        return self.lines[symbol]

    @property
    def gap(self) -> float:
        """The largest difference between the delta rule's number and autograd's."""
        return float(np.max([abs(line.delta - line.autograd) for line in self.lines.values()]))

    def markdown(self) -> str:
        """With the formulas in LaTeX, as GitHub and Jupyter show them."""
        blocks = [f"## {self.title}", self.setting.replace("a^(1)", _latex("a^(1)"))]
        for title, formulas, lines in self.sections:
            rows = [_HEADER, (":--", ":--", "--:", "--:")]
            rows += [(_latex(line.symbol), line.numbers, *self._results(line)) for line in lines]
            table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
            blocks += [f"### {_escaped(title)}", *map(_latex, formulas), table]
        return "\n\n".join([*blocks, self._closing()]) + "\n"

    def _repr_markdown_(self) -> str:
        return self.markdown()

    def __rich_console__(self, *_: Any) -> Iterator[Any]:
        yield from (heading(self.title)[1:], self.setting)
        for title, formulas, lines in self.sections:
            rows = [(line.symbol, f"= {line.numbers}", *self._results(line)) for line in lines]
            yield from (heading(title), *(f"  {formula}" for formula in formulas), Sheet(_HEADER, rows, 2))
        yield f"\n{self._closing()}"

    def __repr__(self) -> str:
        return plain(self)

    def _results(self, line: Line) -> tuple[str, str]:
        return f"{line.delta + 0:.{self.digits}g}", f"{line.autograd + 0:.{self.digits}g}"

    def _closing(self) -> str:
        return f"The largest gap between the delta rule and autograd is {self.gap:.1e}."


def _latex(formula: str) -> str:
    formula = re.sub(r"[a-z]{3,} ?", r"\\text{\g<0>}", formula)
    formula = re.sub(r"\^(\(\d+\))", r"^{\1}", re.sub(r"_(\d\d+)", r"_{\1}", formula))
    return f"${formula.translate(str.maketrans(_LATEX))}$"


def _escaped(words: str) -> str:
    """A user's name for an activation or a loss stays text."""
    return re.sub(r"[\\`*_\[\]<>&$|~#!]", r"\\\g<0>", " ".join(words.split()))
