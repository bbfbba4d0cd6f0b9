"""Fitting y = x·sin(x), and knowing when to stop."""

from functools import partial

from retroprop.api.sweep_result import SweepResult
from retroprop.book import datasets
from retroprop.book.lesson import Lesson, mark
from retroprop.book.seeds import References, nets_of, share_of, spread_of
from retroprop.reports.figures.curves import fitted_series, loss_curves

_LEARNED_R2 = 0.75  # just under the worst that the book's settings gave over the reference seeds


def of_2020(lesson: Lesson) -> None:
    _fit(lesson, {(1, 5, 5, 1): "0.78 to 0.97 over 8 seeds"})


def of_2016(lesson: Lesson) -> None:
    _fit(lesson, {(1, 8, 8, 1): "0.97 to 0.99 over 5 seeds"})


def _fit(lesson: Lesson, references: References) -> None:
    x, y = rows = datasets.series()
    trial = lesson.compare(lesson.mlp(), rows)
    outcome = f"{trial.mark.text} on the training points, where {_LEARNED_R2} counts as learned"
    lesson.verdict(trial.mark.value >= _LEARNED_R2, outcome)
    lesson.draw("fit", fitted_series, trial.net, x, y, title="x·sin(x), scaled to [0, 1]")
    lesson.film(partial(fitted_series, x=x, y=y), x)
    lesson.draw_training(trial)

    def words(sweep: SweepResult) -> str:
        r2 = sweep.table["r2"]
        return f"{share_of(sweep, r2 >= _LEARNED_R2)} learn it. Their R² goes from {spread_of(r2)}."

    lesson.survey(rows, words, references)


def overfitting(lesson: Lesson) -> None:
    """The author stops at the validation error's first rise, which is a patience of one epoch."""
    split, start = datasets.series_split(), lesson.mlp()
    rules = {"first rise": 1, "patience": lesson.patience}
    runs = {
        rule: lesson.train(start, split.train, main=rule == "patience", validation=split.validation, patience=patience)
        for rule, patience in rules.items()
    }
    lesson.say(
        "One point in five is held out to say when to stop, and another for the test. "
        "Both runs use the delta rule, and keep the weights of their best epoch."
    )
    table = [
        (
            rule,
            *(f"{count or 0:,}" for count in (rules[rule], run.epochs, run.best_epoch)),
            *(f"{mark(run.net, rows).value:.3f}" for rows in (split.train, split.test)),
        )
        for rule, run in runs.items()
    ]
    lesson.tabulate(("stop by", "waits", "last epoch", "best epoch", "training R²", "test R²"), table, 5)
    lesson.result.net = patient = runs["patience"].net
    tested = mark(patient, split.test)
    outcome = f"with patience, {tested.text} on the test points, where {_LEARNED_R2} counts as learned"
    lesson.verdict(tested.value >= _LEARNED_R2, outcome)
    nets = {rule: run.net for rule, run in reversed(runs.items())}
    title = "Stopping at the first rise, and with patience"
    lesson.draw("fits", fitted_series, nets, *split.train, held_out=split.test, title=title)
    lesson.draw("losses", loss_curves, dict(reversed(runs.items())), title=title)

    def words(rule: str, sweep: SweepResult) -> str:
        r2 = [mark(net, split.test).value for net in nets_of(sweep)]
        return f"Stopped by {rule}, {len(sweep):,} seeds have a test R² from {spread_of(r2)}."

    for rule, patience in rules.items():
        lesson.survey(split.train, partial(words, rule), most_seeds=32, validation=split.validation, patience=patience)
