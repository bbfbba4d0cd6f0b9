"""Explained steps, and how they look on a terminal, in Markdown and in a notebook."""

import re
from base64 import b64encode
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from retroprop.reports.explanation_values import Taken
from retroprop.reports.terminal import Sheet, heading, plain

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_HEADER = ("", "with the numbers", "delta rule", "autograd")
_MOST_DIAGRAMS = 4  # in a notebook
_LATEX = {
    "·": r"\cdot",
    "−": "-",
    "Σ": r"\sum",
    "δ": r"\delta",
    "Δ": r"\Delta ",
    "∂": r"\partial ",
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
    matrices: tuple[Sheet, ...] = ()  # shown in place of the lines, if there are any


class Table(NamedTuple):
    title: str
    formulas: tuple[str, ...]
    sheet: Sheet
    notes: tuple[str, ...]


@dataclass(frozen=True, repr=False, eq=False)
class WorkedStep:
    """One update. `step["δ_1^(3)"]` or `step["new w_{1,2}^(1)"]` is that symbol's line."""

    setting: str
    sections: tuple[Section, ...]
    digits: int
    taken: Taken

    @property
    def lines(self) -> dict[str, Line]:
        return {line.symbol: line for section in self.sections for line in section.lines}

    def __getitem__(self, symbol: str) -> Line:
        return self.lines[symbol]

    def __rich_console__(self, *_: Any) -> Iterator[Any]:
        yield self.setting
        for title, formulas, lines, matrices in self.sections:
            rows = [(line.symbol, f"= {line.numbers}", *self._results(line)) for line in lines]
            yield from (heading(title), *(f"  {formula}" for formula in formulas))
            yield from [part for sheet in matrices for part in ("", sheet)][1:] or [Sheet(_HEADER, rows, 2)]

    def __repr__(self) -> str:
        return plain(self)

    def markdown(self) -> str:
        blocks = [self.setting.replace("a^(1)", _latex("a^(1)"))]
        for title, formulas, lines, matrices in self.sections:
            rows = [(line.symbol, line.numbers, *self._results(line)) for line in lines]
            blocks += [f"### {_escaped(title)}", *map(_latex, formulas)]
            for sheet in matrices or [Sheet(_HEADER, rows, 2)]:
                blocks.append(_table(sheet._replace(rows=[(_latex(symbol), *rest) for symbol, *rest in sheet.rows])))
        return "\n\n".join(blocks)

    def _repr_markdown_(self) -> str:
        return self.markdown()

    def _results(self, line: Line) -> tuple[str, str]:
        return f"{line.delta + 0:.{self.digits}g}", f"{line.autograd + 0:.{self.digits}g}"


@dataclass(frozen=True, repr=False, eq=False)
class Explanation:
    """Training steps, worked out. `explanation["δ_1^(3)"]` is a line of the first, and `steps[1]` is the second."""

    title: str
    steps: tuple[WorkedStep, ...]
    table: Table | None
    shown: tuple[int, ...]  # the steps that the page works out in full

    @property
    def lines(self) -> dict[str, Line]:
        return self.steps[0].lines

    def __getitem__(self, symbol: str) -> Line:
        return self.steps[0][symbol]

    @property
    def gap(self) -> float:
        """The largest difference between the delta rule's number and autograd's."""
        return float(np.max([abs(line.delta - line.autograd) for step in self.steps for line in step.lines.values()]))

    def figure(self, step: int = 0) -> "Figure":
        """The net during `steps[step]`: its weights, and each neuron's output a and its δ."""
        from retroprop.reports.figures.canvas import for_pyplot

        return for_pyplot(self._diagram)(range(len(self.steps))[step])

    def _diagram(self, step: int) -> "Figure":
        from retroprop.reports.figures.steps import step_diagram

        title = self.title if len(self.steps) == 1 else self._step_title(step)
        return step_diagram(self.steps[step].taken, title)

    def markdown(self) -> str:
        """With the formulas in LaTeX, as GitHub and Jupyter show them."""
        return self._markdown({})

    def _repr_markdown_(self) -> str:
        from retroprop.reports.figures.canvas import png
        from retroprop.reports.figures.steps import can_draw

        drawn = [step for step in self.shown[:_MOST_DIAGRAMS] if can_draw(self.steps[step].taken)]
        return self._markdown({step: png(self._diagram(step)) for step in drawn})

    def _markdown(self, images: dict[int, bytes]) -> str:
        blocks = [f"## {self.title}"]
        if table := self.table:
            blocks += [f"### {table.title}", *map(_latex, table.formulas), _table(table.sheet), *table.notes]
        for step in self.shown:
            blocks += [f"## {self._step_title(step)}"] if table else []
            if step in images:
                blocks.append(f"![The net in this step](data:image/png;base64,{b64encode(images[step]).decode()})")
            blocks.append(self.steps[step].markdown())
        return "\n\n".join([*blocks, self._closing()]) + "\n"

    def __rich_console__(self, *_: Any) -> Iterator[Any]:
        yield heading(self.title)[1:]
        if table := self.table:
            yield from (heading(table.title), *(f"  {line}" for line in table.formulas), table.sheet, "", *table.notes)
        for step in self.shown:
            yield from [heading(self._step_title(step))] if table else []
            yield self.steps[step]
        yield f"\n{self._closing()}"

    def __repr__(self) -> str:
        return plain(self)

    def _step_title(self, step: int) -> str:
        return f"Step {step + 1} of {len(self.steps)}"

    def _closing(self) -> str:
        return f"The largest gap between the delta rule and autograd is {self.gap:.1e}."


def _table(sheet: Sheet) -> str:
    sides = [":--"] * (len(sheet.header) - sheet.numbers) + ["--:"] * sheet.numbers
    return "\n".join(f"| {' | '.join(row)} |" for row in (sheet.header, sides, *sheet.rows))


def _latex(formula: str) -> str:
    formula = re.sub(r"[a-z]{3,}( (?=[a-zE]))?", r"\\text{\g<0>}", formula)
    formula = re.sub(r"\^(\(\d+\))", r"^{\1}", re.sub(r"_(\d\d+)", r"_{\1}", formula))
    return f"${formula.translate(str.maketrans(_LATEX))}$"


def _escaped(words: str) -> str:
    """A user's name for an activation or a loss stays text."""
    return re.sub(r"[\\`*_\[\]<>&$|~#!]", r"\\\g<0>", " ".join(words.split()))
