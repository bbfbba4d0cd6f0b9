"""What a chapter works with: the settings, the book's recipe, and a result to fill in."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from retroprop.api.single import Comparison, compare, train
from retroprop.api.sweep_result import SweepResult
from retroprop.api.sweeping import sweep
from retroprop.book.datasets import Rows
from retroprop.book.results import Check, Mark, Result, Trial
from retroprop.book.seeds import References, affordable_count
from retroprop.networks.architecture import sizes_text
from retroprop.networks.inspection import inspect
from retroprop.networks.mlp import MLP
from retroprop.reports.figures.curves import loss_curves
from retroprop.reports.figures.drawings import MOST_NUMBERED_NEURONS, network
from retroprop.reports.figures.film import Film
from retroprop.reports.numbers import flat
from retroprop.reports.terminal import Sheet
from retroprop.training.config import Config
from retroprop.training.interruption import Interrupted
from retroprop.training.measures import Scoring
from retroprop.training.observers import thinned
from retroprop.training.problem import Examples, Problem
from retroprop.training.run import Run

_SNAPSHOTS = 100
_PATIENCE_SHARE = 0.2  # of the epochs: the book's recipe crosses plateaus a thousand epochs long


@dataclass
class Lesson:
    """An experiment has at most one main training, which is logged, and whose net is kept as it goes."""

    result: Result
    seed: int
    seeds: int | None  # how many more to try; None for as many as are quick
    layers: Sequence[int]
    lr: float
    epochs: int
    device: torch.device
    changed: Sequence[str]  # the settings that are not the book's
    proben1: Path | None
    progress: bool | None
    main_runs: list[Run] = field(default_factory=list)
    snapshots: dict[int, nn.Module] = field(default_factory=dict)  # by epoch
    filmed: Film | None = None
    surveys: list[Callable[[], None]] = field(default_factory=list)

    @property
    def placement(self) -> dict[str, Any]:
        return {"dtype": torch.float64, "device": self.device}

    @property
    def recipe(self) -> dict[str, Any]:
        """The book's: one update a row, in the table's order."""
        return {"lr": self.lr, "epochs": self.epochs, "shuffle": False, "progress": self.progress}

    @property
    def patience(self) -> int:
        return max(2, round(_PATIENCE_SHARE * self.epochs))

    def mlp(self) -> MLP:
        self.say(f"Layers {sizes_text(self.layers)}, seed {self.seed}, rate {self.lr:g}, {self.epochs:,} epochs.")
        return MLP(self.layers, init="book", seed=self.seed, **self.placement)

    def compare(
        self,
        net: nn.Module,
        rows: Rows,
        judge: Callable[[nn.Module], Mark] | None = None,
        part: str = "",
        main: bool = True,
        **options: Any,
    ) -> Trial:
        """Trains copies of the net both ways. `part` names one of an experiment's several trainings."""
        judge = judge or partial(mark, rows=rows)
        try:
            both = compare(net, rows[0], rows[1], **self._options(net, main) | options)
        except Interrupted as interruption:
            self._record(interruption.result, judge, part)
            raise
        self._note_runs(main, both.delta, both.autograd)
        return self._record(both, judge, part)

    def _record(self, both: Comparison, judge: Callable[[nn.Module], Mark], part: str) -> Trial:
        marks = (judge(both.delta.net), judge(both.autograd.net))
        self.result.trials.append(trial := Trial(f"{self.result.name} {part}".strip(), both, marks))
        self.result.net = self.result.net or trial.net
        return trial

    def train(self, net: nn.Module, rows: Rows, main: bool = False, **options: Any) -> Run:
        """Trains a copy of the net, one way only."""
        run = train(copy.deepcopy(net), rows[0], rows[1], **self._options(net, main) | options)
        self._note_runs(main, run)
        return run

    def _options(self, start: nn.Module, main: bool) -> dict[str, Any]:
        if not main:
            return self.recipe
        self.snapshots[0] = start
        watching = {"callback": self._keep_snapshot, "every": thinned(self.epochs, _SNAPSHOTS)}
        return self.recipe | watching | {"log_dir": self.result.log_dir}

    def _keep_snapshot(self, run: Run) -> None:
        if run.recipe.method == "delta":
            self.snapshots[run.epochs] = copy.deepcopy(run.net)

    def _note_runs(self, main: bool, *runs: Run) -> None:
        self.main_runs += runs if main else ()
        for message in dict.fromkeys(run.message for run in runs if run.status == "diverged"):
            self._fail(message)

    def survey(
        self,
        rows: Rows,
        words: Callable[[SweepResult], str],
        references: References | None = None,
        shape: nn.Module | None = None,
        most_seeds: int = 1000,
        **options: Any,
    ) -> None:
        """Once the chapter is done, trains from the seeds 0, 1, 2, … and says `words` of that sweep.

        `most_seeds` is for words that ask each member's net, which takes longer than training it.
        """

        def run() -> None:
            weights = len(inspect(self.snapshots[0]).read())
            seeds = range(self.seeds or min(most_seeds, affordable_count(self.epochs * len(rows[0]), weights)))
            start = {"seeds": seeds, "init": None if shape else "book", **self.placement}
            self.result.sweeps.append(
                found := sweep(shape or list(self.layers), rows[0], rows[1], **start, **self.recipe, **options)
            )
            reference = (references or {}).get(tuple(self.layers or ())) if set(self.changed) <= {"layers"} else None
            self.say(words(found) + (f" An independent implementation gave {reference}." if reference else ""))

        if self.seeds != 0:
            self.surveys.append(run)

    def say(self, *parts: str | Sheet) -> None:
        self.result.text += parts

    def tabulate(self, header: Sequence[str], rows: Sequence[Sequence[str]], numbers: int = 0) -> None:
        self.say(Sheet(header, rows, numbers))

    def check(self, what: str, printed: str, ours: Any) -> None:
        """Sets our numbers beside those that a source prints, digit for digit."""
        self.result.checks.append(Check(what, printed, tuple(flat(ours))))

    def confirm(self, what: str, expected: str, ours: Any) -> None:
        """Sets our numbers beside those that follow from a source's words or formulas, which it does not print."""
        self.result.claims.append(Check(what, expected, tuple(flat(ours))))

    def verdict(self, learned: bool, outcome: str) -> None:
        if learned:
            self.say(f"It learned: {outcome}.")
        else:
            self._fail(f"It did NOT learn: {outcome}.")

    def _fail(self, words: str) -> None:
        self.say(words)
        self.result.failures.append(words)

    def draw(self, name: str, figure: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        """Keeps the recipe of a figure, which is drawn only if it is wanted."""
        self.result.drawings[name] = partial(figure, *arguments, **options)

    def draw_training(self, trial: Trial) -> None:
        self.draw("losses", loss_curves, trial.comparison, title=f"{trial.label}: both ways")
        if max(self.layers) <= MOST_NUMBERED_NEURONS:
            self.draw("network", network, trial.net, title=f"{trial.label}: the trained weights")

    def film(self, draw: Callable[..., Any], x: Tensor) -> None:
        """Gives TensorBoard a slider through the main training."""
        self.filmed = Film(draw, self.snapshots, x)


def mark(net: nn.Module, rows: Rows) -> Mark:
    """The rows with every output right or, where the targets are not classes, R²."""
    network = inspect(net)
    x, y = examples = Examples(*(part.to(network.device) for part in rows))
    scoring = Scoring.of(Problem(network.plain_architecture, Config(), examples))
    assert scoring
    with torch.no_grad():
        totals = scoring.terms(net(x), y).sum(0, keepdim=True)
    [value] = scoring.score(totals.cpu().numpy(), examples, None).tolist()
    return Mark(value, f"R² {value:.3f}" if scoring.name == "r2" else f"{round(value * len(x))}/{len(x)}")
