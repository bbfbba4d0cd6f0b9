"""XOR and the clock's digits: tables of bits that a multilayer perceptron learns, most of the time."""

from retroprop.book import datasets
from retroprop.book.lesson import Lesson, Snapshots, listed
from retroprop.book.results import Trial
from retroprop.reports import figures
from retroprop.training.observers import thinned

_SNAPSHOTS = 100


def xor(lesson: Lesson) -> None:
    (x, y), start = datasets.xor(), lesson.mlp()
    snapshots = Snapshots(start)
    trial = lesson.compare(start, (x, y), callback=snapshots, every=thinned(lesson.epochs, _SNAPSHOTS))
    table = [(listed(row), listed(t), listed(trial.net(row), ".4f")) for row, t in zip(x, y, strict=True)]
    lesson.tabulate(("inputs", "target", "output"), table, 2)
    _judge(lesson, trial, "94.5% of 1,000 seeds get every row right (92.9% on 2-2-1)")
    lesson.draw("overview", figures.overview, trial.comparison, x, y)
    lesson.draw("regions", figures.decision_history, snapshots.nets, x, y, title="XOR as training goes on")


def digits(lesson: Lesson) -> None:
    rows = datasets.digits()
    trial = lesson.compare(lesson.mlp(), rows)
    readings = (trial.net(rows[0]) > 0.5).double().cpu() @ rows[1].new_tensor([8, 4, 2, 1])
    lesson.say(f"It reads the digits 0 to 9 as {listed(readings)}.")
    _judge(lesson, trial, "69.8% of 1,000 seeds get all ten right (63.9% on 7-5-5-4)")
    lesson.draw("readings", figures.clock_digits, trial.net, *rows)


def _judge(lesson: Lesson, trial: Trial, over_seeds: str) -> None:
    reference = f"With the book's settings, {over_seeds}."
    lesson.verdict(trial.mark.value == 1, f"{trial.mark.text} rows are right", reference)
    lesson.draw_training(trial)
