"""The checker's report, for a terminal and for a notebook."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from retroprop.backprop.checker.report import FAIL, Outcome
from retroprop.reports.numbers import listed
from retroprop.reports.terminal import Sheet

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_HEADER = ("parameter", "entry", "verdict", "gap", "by hand", "autograd", "numeric")


@dataclass(frozen=True, repr=False)
class GradientReport(Outcome):
    """`verdict` is "pass", "kink" (a pass, at a point with no derivative), "inconclusive" or "fail".

    `diagnoses` holds each slip that was recognised in a hand-written gradient, and `slips` only their names.
    """

    def figure(self) -> "Figure":
        """Each slope by hand against autograd's. Right ones lie on the diagonal."""
        from retroprop.reports.figures.canvas import for_pyplot
        from retroprop.reports.figures.gradients import agreement

        if not self.samples:
            raise ValueError("this check has no hand-written numbers to draw")
        return for_pyplot(agreement)(self.samples)

    def parts(self) -> Iterator[Any]:
        rows = [
            (name, symbol or ",".join(map(str, place)), verdict, f"{gap:.0e}", *map(listed, values))
            for name, verdict, gap, place, *values, symbol in self.entries
        ]
        measured = not math.isnan(self.worst.autograd)
        if measured:
            yield Sheet(_HEADER, rows, 4)
        yield f"Verdict: {self.verdict}."
        if self.verdict == FAIL and measured:
            book = f", the book's {self.worst.symbol}" if self.worst.symbol else ""
            yield f"The worst entry is {self.worst.parameter}{list(self.worst.place)}{book}."
        if self.verdict == FAIL:
            yield f"At fault: {self.culprit}."
        yield from (f"Diagnosis: {slip}. {text}" for slip, text in self.diagnoses)
        yield from self.remarks

    def __repr__(self) -> str:
        # A sentence stays on one line, so that a log or a test's output can be searched for it.
        return "\n".join(part if isinstance(part, str) else _columns(part) for part in self.parts())

    def _repr_html_(self) -> str:
        from retroprop.reports.figures.gradients import agreement
        from retroprop.reports.notebook import html

        return html(*self.parts(), *([agreement(self.samples)] if self.samples else []))


def _columns(sheet: Sheet) -> str:
    """However long a parameter's name is, no number is folded."""
    rows = [sheet.header, *sheet.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
