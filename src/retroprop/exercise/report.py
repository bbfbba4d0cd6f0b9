"""What the check of an exercise found, in the student's own indices."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from retroprop.backprop.checker.report import Diagnosis, Entry, slips_in
from retroprop.reports.gradient_report import GradientReport
from retroprop.reports.numbers import listed
from retroprop.reports.terminal import Sheet, heading, plain

_HEADER = ("worst entry", "in the book", "verdict", "yours", "autograd", "numeric")
_NEARLY = 1e-3


class Attempt(NamedTuple):
    """One trial. It has the checker's `report`, or else the `error` that stopped the student's code."""

    title: str
    report: GradientReport | None
    error: str
    diagnoses: tuple[Diagnosis, ...]
    hint: str  # for a failure that has no diagnosis

    @property
    def ok(self) -> bool:
        return bool(self.report)


@dataclass(frozen=True, repr=False)
class ExerciseReport:
    """The trials up to the first that failed. `slips` names what was diagnosed there, such as "reversed sign"."""

    attempts: tuple[Attempt, ...]
    trials: int

    @property
    def ok(self) -> bool:
        return self.attempts[-1].ok

    @property
    def passed(self) -> int:
        return sum(attempt.ok for attempt in self.attempts)

    @property
    def diagnoses(self) -> tuple[Diagnosis, ...]:
        return self.attempts[-1].diagnoses

    @property
    def slips(self) -> tuple[str, ...]:
        return slips_in(self.diagnoses)

    def __bool__(self) -> bool:
        return self.ok

    def __rich_console__(self, *_: Any) -> Iterator[Any]:
        yield Sheet(("trial", "verdict"), [(each.title, "pass" if each.ok else "fail") for each in self.attempts])
        if self.ok:
            yield f"\nAll {self.trials} trials pass: your step agrees with autograd and with finite differences."
            return
        last = self.attempts[-1]
        yield heading(f"Trial {len(self.attempts)} of {self.trials} fails")
        if last.report is None:
            yield f"Your code stopped: {last.error}"
        else:
            yield "These are slopes of the error. Yours are read off your step, as (old − new) / α."
            yield Sheet(_HEADER, list(map(_row, last.report.entries)), 3)
        for slip, text in last.diagnoses:
            yield from (heading(f"Diagnosis: {slip}"), text)
        if not last.diagnoses and (hint := _hint(last)):
            yield from (heading("Where to look"), hint)

    def __repr__(self) -> str:
        return plain(self)

    def _repr_html_(self) -> str:
        from retroprop.reports.figures.gradients import agreement
        from retroprop.reports.notebook import html

        report = self.attempts[-1].report
        samples = {} if report is None else {_name(entry): report.samples[entry.parameter] for entry in report.entries}
        return html(*self.__rich_console__(), *([agreement(samples)] if samples else []))


def _hint(attempt: Attempt) -> str:
    if attempt.report is not None and attempt.report.worst.gap < _NEARLY:
        return "Your numbers are very nearly right. Look for rounding, or for float32 in place of float64."
    return attempt.hint or ("" if attempt.report is None else " ".join(attempt.report.remarks))


def _name(entry: Entry) -> str:
    """The parameter, as the student's file calls it: w[1] for the entry w_{2,3}^(1)."""
    return f"{entry.symbol[0]}[{entry.symbol.rpartition('^')[2].strip('()')}]"


def _row(entry: Entry) -> tuple[str, ...]:
    indices = "".join(f"[{index}]" for index in reversed(entry.place))
    values = map(listed, (entry.delta, entry.autograd, entry.numeric))
    return _name(entry) + indices, entry.symbol, entry.verdict, *values
