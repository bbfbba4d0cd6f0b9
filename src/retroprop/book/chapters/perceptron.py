"""The simple perceptron: random search, Rosenblatt's rule, other codings, and what no line separates."""

from functools import partial
from typing import Any

from retroprop.api.sweep_result import SweepResult
from retroprop.backprop import delta
from retroprop.book import datasets
from retroprop.book.lesson import Lesson, mark
from retroprop.book.seeds import share_of, spread_of
from retroprop.networks.inspection import inspect
from retroprop.networks.perceptron import Perceptron
from retroprop.reports.figures.decisions import decision_history, decision_regions
from retroprop.reports.numbers import listed
from retroprop.training.run import Run

_CODING = (5, -3)
_MOST_PASSES_DRAWN = 18
# A name for the main table, what it stands for, the rows, and the perceptron's options.
_TASKS: list[tuple[str, str, datasets.Rows, dict[str, Any]]] = [
    ("AND", "AND", datasets.and_(), {}),
    ("OR", "OR", datasets.or_(), {}),
    ("5/-3", "AND, coded 5/-3", datasets.and_(_CODING), {"coding": _CODING}),
    ("s>1", "AND, coded 5/-3, fires above 1", datasets.and_(_CODING), {"coding": _CODING, "fires_above": 1}),
    ("note", "AND, the class note's way", datasets.and_(), {"convention": "note"}),
    ("XOR", "XOR", datasets.xor(), {}),
]


def teach(lesson: Lesson) -> None:
    _worked_sums(lesson)
    _random_search(lesson)
    lesson.say(f"Rosenblatt's rule, from seed {lesson.seed}, at rate {lesson.lr:g}:")
    table: list[tuple[str, ...]] = []
    lesson.tabulate(("task", "w", "u (or b)", "passes", "right"), table, 3)
    for part, task, rows, options in _TASKS:
        start = Perceptron(2, seed=lesson.seed, **options, **lesson.placement)
        trial = lesson.compare(start, rows, part=part, main=part == "AND", every=1 if part == "AND" else None)
        run, net = trial.comparison.delta, trial.net
        assert isinstance(net, Perceptron)
        weights = (listed(net.weight, ".4g"), listed(net.threshold, ".4g"))
        table.append((task, *weights, f"{run.epochs:,}", trial.mark.text))
        _judge(lesson, task, run, rows)
        if part == "AND":
            title = "Rosenblatt's rule on AND, pass by pass"
            lesson.draw("and-lines", decision_history, lesson.snapshots, *rows, panels=_MOST_PASSES_DRAWN, title=title)
            lesson.film(partial(decision_regions, x=rows[0], y=rows[1]), rows[0])
            lesson.survey(rows, _passes_over_seeds, shape=start)
        elif part == "XOR":
            lesson.draw("xor-line", decision_regions, net, *rows, title="One line cannot make XOR")


def _passes_over_seeds(sweep: SweepResult) -> str:
    learned = share_of(sweep, sweep.table["status"] == "converged")
    return f"By Rosenblatt's rule, {learned} learn AND. Their passes go from {spread_of(sweep.table['epochs'], ',g')}."


def _worked_sums(lesson: Lesson) -> None:
    network = inspect(Perceptron(2, **lesson.placement).set([0.9812, 3.7193], 2.1415))
    layers = network.layers()
    sums, _ = delta.forward(layers, datasets.and_()[0][:2].to(lesson.device))
    lesson.check("the sums at (1, 1) and (1, 0)", "6.842, 3.1227", sums[0])


def _random_search(lesson: Lesson) -> None:
    start, rows = Perceptron(2, seed=lesson.seed, **lesson.placement), datasets.and_()
    run = lesson.train(start, rows, optimizer="random")
    lesson.say(f"Random search ran {run.epochs:,} passes over AND; the book's two runs took 6 and 29.")
    _judge(lesson, "AND by random search", run, rows)


def _judge(lesson: Lesson, task: str, run: Run, rows: datasets.Rows) -> None:
    if run.separable is False:
        lesson.say(f"{task} cannot be learned, as the book says. {run.message}")
    elif (right := mark(run.net, rows)).value < 1:
        lesson.verdict(False, f"{task} has {right.text} rows right in epoch {run.epochs:,}")
