"""What an experiment leaves, and how it is printed."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from retroprop.api.single import Comparison
from retroprop.api.sweep_result import SweepResult
from retroprop.reports.notebook import html
from retroprop.reports.numbers import listed
from retroprop.reports.terminal import Sheet, heading, plain
from retroprop.training.run import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Mark(NamedTuple):
    """How well a net did: a share of rows right, or an R²."""

    value: float
    text: str


class Trial(NamedTuple):
    """One net, trained both ways from one start."""

    label: str
    comparison: Comparison
    marks: tuple[Mark, Mark]  # the delta way's, and autograd's

    @property
    def net(self) -> nn.Module:
        return self.comparison.delta.net

    @property
    def mark(self) -> Mark:
        return self.marks[0]

    @property
    def drifted(self) -> bool:
        return self.comparison.gradient_gap < 1e-10 and self.comparison.weight_gap > 1e-6


class Check(NamedTuple):
    """Numbers that should come out, beside ours."""

    what: str
    book: str
    ours: tuple[float, ...]

    @property
    def agrees(self) -> bool:
        """Whether each of ours rounds to the digits that the book prints. A whole number must be exact."""
        printed = self.book.split(", ")
        return len(printed) == len(self.ours) and all(
            abs(ours - float(number)) <= 0.5000001 * 10 ** -(len(number.partition(".")[2]) or 9)
            for number, ours in zip(printed, self.ours, strict=True)
        )


@dataclass(eq=False, repr=False)
class Result:
    """One experiment. It prints as the command shows it, and a notebook adds its figures."""

    name: str
    about: str
    trials: list[Trial] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)  # of the numbers that the sources print
    claims: list[Check] = field(default_factory=list)  # of what they state in words or formulas
    text: list[str | Sheet] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)  # what should have been learned, and was not
    net: nn.Module | None = None  # the experiment's main net; the black box's works in the table's units
    sweeps: list[SweepResult] = field(default_factory=list)  # the same training, from many seeds
    drawings: dict[str, Callable[[], "Figure"]] = field(default_factory=dict)
    interrupted: bool = False
    log_dir: Path | None = None

    @property
    def learned(self) -> bool:
        return not (self.failures or self.interrupted)

    @property
    def agrees(self) -> bool:
        return all(check.agrees for check in self.checks + self.claims)

    @cached_property
    def figures(self) -> dict[str, "Figure"]:
        return {name: draw() for name, draw in self.drawings.items()}

    def _parts(self) -> list[Any]:
        compared = {"as printed": self.checks, "should be": self.claims}
        sheets = [_side_by_side(column, checks) for column, checks in compared.items() if checks]
        saved = [f"Saved in {self.log_dir}"] if self.log_dir else []
        return [heading(f"{self.name}: {self.about}"), *self.text, *sheets, *saved]

    def __rich_console__(self, *_: Any) -> Iterator[Any]:
        title, *parts = self._parts()
        yield title
        for part in parts:
            yield from ("", part)

    def __repr__(self) -> str:
        return plain(self, *summary([self])).strip("\n")

    def _repr_html_(self) -> str:
        return html(*self._parts(), *self.figures.values(), *summary([self]))


def _side_by_side(column: str, checks: list[Check]) -> Sheet:
    rows = [(c.what, c.book, listed(c.ours, ".10g"), "yes" if c.agrees else "NO") for c in checks]
    return Sheet(("", column, "ours", "same"), rows, 1)


def summary(results: Iterable[Result]) -> list[Any]:
    """The one table of every net trained both ways, and under it whatever went wrong."""
    results, parts = list(results), []
    header = ("experiment", "way", "error", "right", "updates/s", "grad gap", "weight gap")
    if rows := [row for result in results for trial in result.trials for row in _rows(trial)]:
        parts = [heading("The delta rule and autograd, from one start"), "", Sheet(header, rows, 5)]
    if drifted := [trial.label for result in results for trial in result.trials if trial.drifted]:
        parts.append(
            f"\nIn {', '.join(drifted)} the gradients agree but the weights drift apart: "
            "where training is unstable, it magnifies a difference in rounding."
        )
    troubles = {
        "Did not learn": [result.name for result in results if result.failures],
        "Differs from the book": [result.name for result in results if not result.agrees],
        "Interrupted": [result.name for result in results if result.interrupted],
    }
    return parts + [f"\n{trouble}: {', '.join(names)}." for trouble, names in troubles.items() if names]


def _rows(trial: Trial) -> Iterator[tuple[str, ...]]:
    both = trial.comparison
    gradient_gap, weight_gap = (f"{gap:.1e}" if gap else "0" for gap in (both.gradient_gap, both.weight_gap))
    for run, mark in zip((both.delta, both.autograd), trial.marks, strict=True):
        yield (trial.label, run.recipe.method, f"{run.loss:.3g}", mark.text, _speed(run), gradient_gap, weight_gap)


def _speed(run: Run) -> str:
    return f"{float(f'{run.updates_per_second:.3g}'):,.0f}" if run.updates else "-"
