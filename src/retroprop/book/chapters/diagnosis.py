"""The class note's last lesson: a model is judged on patients that it has never seen."""

from functools import partial
from typing import Any

from retroprop.api.sweep_result import SweepResult
from retroprop.book import datasets
from retroprop.book.lesson import Lesson, mark
from retroprop.book.seeds import nets_of, spread_of

_PATIENCE = 20


def cancer(lesson: Lesson) -> None:
    _diagnose(lesson, datasets.breast_cancer())


def diabetes(lesson: Lesson) -> None:
    assert lesson.proben1
    _diagnose(lesson, datasets.proben1(lesson.proben1))
    lesson.say("Prechelt's test error, by RPROP with 32 hidden neurons, is 24.10% ± 1.91.")


def _diagnose(lesson: Lesson, split: datasets.Split) -> None:
    judge = partial(mark, rows=split.test)
    stopping: dict[str, Any] = {"validation": split.validation, "patience": _PATIENCE}
    trial = lesson.compare(lesson.mlp(), split.train, judge, **stopping)
    lesson.say(trial.comparison.delta.message)
    marks = {name: mark(trial.net, rows) for name, rows in split._asdict().items()}
    table = [(name, right.text, f"{1 - right.value:.2%}") for name, right in marks.items()]
    lesson.tabulate(("rows", "right", "error"), table, 2)
    classes = split.test[1][:, 0]
    guessed = (classes == classes.mode().values).double().mean().item()
    outcome = f"{trial.mark.value:.1%} of the test rows are right, against {guessed:.1%} for the commoner answer"
    lesson.verdict(trial.mark.value > guessed, outcome)
    lesson.draw_training(trial)

    def words(sweep: SweepResult) -> str:
        errors = [1 - judge(net).value for net in nets_of(sweep)]
        return f"Over {len(sweep):,} seeds, the test error goes from {spread_of(errors, '.1%')}."

    lesson.survey(split.train, words, most_seeds=32, **stopping)
