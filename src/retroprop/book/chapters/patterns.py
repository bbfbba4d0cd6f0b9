"""XOR and the clock's digits: tables of bits that a multilayer perceptron learns, most of the time."""

from functools import partial

from retroprop.book import datasets
from retroprop.book.lesson import Lesson
from retroprop.book.results import Trial
from retroprop.book.seeds import References, share_of
from retroprop.reports.figures.decisions import decision_history, decision_regions, overview
from retroprop.reports.figures.drawings import clock_digits
from retroprop.reports.numbers import listed

_XOR_RATES: References = {(2, 4, 4, 1): "94.5% of 1,000", (2, 2, 1): "92.9% of 1,000"}
_DIGITS_RATES: References = {(7, 4, 4, 4): "69.8% of 1,000", (7, 5, 5, 4): "63.9% of 1,000"}


def xor(lesson: Lesson) -> None:
    x, y = rows = datasets.xor()
    trial = lesson.compare(lesson.mlp(), rows)
    table = [(listed(row), listed(t), listed(trial.net(row), ".4f")) for row, t in zip(x, y, strict=True)]
    lesson.tabulate(("inputs", "target", "output"), table, 2)
    lesson.draw("overview", overview, trial.comparison, x, y)
    lesson.draw("regions", decision_history, lesson.snapshots, x, y, title="XOR as training goes on")
    lesson.film(partial(decision_regions, x=x, y=y), x)
    _judge(lesson, trial, rows, _XOR_RATES)


def digits(lesson: Lesson) -> None:
    x, y = rows = datasets.digits()
    trial = lesson.compare(lesson.mlp(), rows)
    readings = (trial.net(x) > 0.5).double().cpu() @ y.new_tensor([8, 4, 2, 1])
    lesson.say(f"It reads the digits 0 to 9 as {listed(readings)}.")
    lesson.draw("readings", clock_digits, trial.net, x, y)
    lesson.film(partial(clock_digits, x=x, y=y, columns=5), x)
    _judge(lesson, trial, rows, _DIGITS_RATES)


def _judge(lesson: Lesson, trial: Trial, rows: datasets.Rows, references: References) -> None:
    lesson.verdict(trial.mark.value == 1, f"{trial.mark.text} rows are right")
    lesson.draw_training(trial)
    lesson.survey(
        rows, lambda sweep: f"{share_of(sweep, sweep.table['accuracy'] == 1)} get every row right.", references
    )
