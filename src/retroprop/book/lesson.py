"""What a chapter works with: the settings, the book's recipe, and a result to fill in."""

import copy
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from retroprop.api.single import Comparison, compare, train
from retroprop.book.datasets import Rows
from retroprop.book.results import Check, Mark, Result, Trial
from retroprop.networks.architecture import sizes_text
from retroprop.networks.inspection import inspect
from retroprop.networks.mlp import MLP
from retroprop.reports import figures
from retroprop.reports.terminal import Sheet
from retroprop.training.config import Config
from retroprop.training.interruption import Interrupted
from retroprop.training.measures import Scoring
from retroprop.training.problem import Examples, Problem
from retroprop.training.run import Run

_WIDEST_DRAWN = 12  # neurons in a layer; beyond it, the weights are a tangle


@dataclass(frozen=True)
class Lesson:
    result: Result
    seed: int
    layers: Sequence[int]
    lr: float
    epochs: int
    device: torch.device
    changed: Sequence[str]  # the settings that are not the book's
    proben1: Path | None
    progress: bool | None

    @property
    def placement(self) -> dict[str, Any]:
        return {"dtype": torch.float64, "device": self.device}

    def mlp(self) -> MLP:
        self.say(f"Layers {sizes_text(self.layers)}, seed {self.seed}, rate {self.lr:g}, {self.epochs:,} epochs.")
        return MLP(self.layers, init="book", seed=self.seed, **self.placement)

    def compare(
        self,
        net: nn.Module,
        rows: Rows,
        judge: Callable[[nn.Module], Mark] | None = None,
        part: str = "",
        **options: Any,
    ) -> Trial:
        """Trains copies of the net both ways. `part` names one of an experiment's several trainings."""
        judge = judge or partial(mark, rows=rows)
        try:
            return self._record(compare(net, rows[0], rows[1], **self._recipe(part), **options), judge, part)
        except Interrupted as interruption:
            self._record(interruption.result, judge, part)
            raise

    def _record(self, both: Comparison, judge: Callable[[nn.Module], Mark], part: str) -> Trial:
        marks = (judge(both.delta.net), judge(both.autograd.net))
        self.result.trials.append(trial := Trial(f"{self.result.name} {part}".strip(), both, marks))
        self.result.net = self.result.net or trial.net
        self._heed(both.delta, both.autograd)
        return trial

    def train(self, net: nn.Module, rows: Rows, part: str, **options: Any) -> Run:
        """Trains a copy of the net, one way only."""
        run = train(copy.deepcopy(net), rows[0], rows[1], **self._recipe(part), **options)
        self._heed(run)
        return run

    def _recipe(self, part: str) -> dict[str, Any]:
        """The book's: one update a row, in the table's order."""
        folder = self.result.log_dir
        log_dir = folder and folder / re.sub(r"\W+", "-", part)
        return {"lr": self.lr, "epochs": self.epochs, "shuffle": False, "log_dir": log_dir, "progress": self.progress}

    def _heed(self, *runs: Run) -> None:
        self.result.failures.extend(dict.fromkeys(run.message for run in runs if run.status == "diverged"))

    def say(self, words: str) -> None:
        self.result.text.append(words)

    def tabulate(self, header: Sequence[str], rows: Sequence[Sequence[str]], numbers: int = 0) -> None:
        self.result.text.append(Sheet(header, rows, numbers))

    def check(self, what: str, book: str, ours: Any) -> None:
        """Sets our numbers beside the book's, which `book` holds as they are printed."""
        values = ours.tolist() if isinstance(ours, torch.Tensor) else ours
        self.result.checks.append(Check(what, book, tuple(np.ravel(values).astype(float).tolist())))

    def verdict(self, learned: bool, outcome: str, reference: str = "") -> None:
        """Says whether the net learned, beside what the book's settings give over many seeds."""
        if reference and self.changed:
            reference += f" This run has its own {' and '.join(self.changed)}."
        words = f"{'It learned' if learned else 'It did NOT learn'}: {outcome}. {reference}".strip()
        (self.result.text if learned else self.result.failures).append(words)

    def draw(self, name: str, figure: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        """Keeps the recipe of a figure, which is drawn only if it is wanted."""
        self.result.drawings[name] = partial(figure, *arguments, **options)

    def draw_training(self, trial: Trial) -> None:
        self.draw("losses", figures.loss_curves, trial.comparison, title=f"{trial.label}: both ways")
        if max(self.layers) <= _WIDEST_DRAWN:
            self.draw("network", figures.network, trial.net, title=f"{trial.label}: the trained weights")


class Snapshots:
    """A callback that keeps, by epoch, copies of the net that the delta way trains."""

    def __init__(self, start: nn.Module) -> None:
        self.nets = {0: start}

    def __call__(self, run: Run) -> None:
        if run.recipe.method == "delta":
            self.nets[run.epochs] = copy.deepcopy(run.net)


def mark(net: nn.Module, rows: Rows) -> Mark:
    """The rows with every output right or, where the targets are not classes, R²."""
    network = inspect(net)
    x, y = examples = Examples(*(part.to(network.device) for part in rows))
    scoring = Scoring.of(Problem(network.architecture, Config(), examples))
    with torch.no_grad():
        totals = scoring.terms(net(x), y, torch.arange(y.shape[1]).to(y)).sum(0, keepdim=True)
    [value] = scoring.score(totals.cpu().numpy(), y, None).tolist()
    return Mark(value, f"R² {value:.3f}" if scoring.name == "r2" else f"{round(value * len(x))}/{len(x)}")


def listed(values: Any, form: str = "g") -> str:
    return ", ".join(f"{value + 0:{form}}" for value in values.flatten().tolist())
