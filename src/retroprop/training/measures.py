"""A net's loss and score on all the rows of a table."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from retroprop.compiler.graph import NotCompilable
from retroprop.training import step
from retroprop.training.engines.compiled.launching import building
from retroprop.training.engines.compiled.totals import CompiledTotals
from retroprop.training.engines.eager import summed
from retroprop.training.perceptron import ties
from retroprop.training.problem import Examples, Problem
from retroprop.training.replay import TOLERANCE, gap_beyond_rounding, noise_like
from retroprop.training.state import State

NO_FINITE_VALIDATION_LOSS = (
    "the validation loss was never a finite number, so patience had nothing to watch. Look for a huge value among "
    "the validation rows, such as a code for a missing one"
)
_TRIAL_ROWS = 300


class Scoring(NamedTuple):
    """Targets that stand for classes are scored by the share of rows with every output right, and others by R²."""

    coding: tuple[float, float] | None = None  # the (false, true) of classes
    one_class_a_row: bool = False

    @classmethod
    def of(cls, problem: Problem) -> "Scoring":
        output, y = problem.architecture.step, problem.training.y.cpu().numpy()
        for false, true in [(output.false, output.true)] if output else [(0.0, 1.0), (-1.0, 1.0)]:
            if ((y == false) | (y == true)).all():
                return cls((false, true), y.shape[1] > 1 and not output and bool(((y == true).sum(1) == 1).all()))
        return cls()

    @property
    def name(self) -> str:
        return "r2" if self.coding is None else "accuracy"

    def terms(self, a: Tensor, y: Tensor, places: Tensor) -> Tensor:
        """[rows, outputs] of squared misses, or [rows, 1] of 1 for a right row. `places` counts the outputs."""
        if self.coding is None:
            return (a - y) ** 2
        if not self.one_class_a_row:
            return ((a > sum(self.coding) / 2) == (y == self.coding[1])).to(a.dtype).amin(-1, keepdim=True)
        chosen, wanted = (
            torch.where(v == v.amax(-1, keepdim=True), places, torch.inf).amin(-1, keepdim=True) for v in (a, y)
        )
        return (chosen == wanted).to(a.dtype)

    def score(self, totals: np.ndarray, y: Tensor, row_weights: Tensor | None) -> np.ndarray:
        """From each member's totals of `terms`."""
        counted = np.ones((1, len(y)), bool) if row_weights is None else (row_weights >= 0).cpu().numpy()
        if self.coding is not None:
            return totals[:, 0] / counted.sum(1)
        spreads = np.broadcast_to(_spreads(y.cpu().numpy().astype(np.float64), counted), totals.shape)
        varies = spreads > 0  # an output whose target never changes has no R²
        with np.errstate(all="ignore"):
            return np.where(varies, 1 - totals / spreads, 0).sum(1) / varies.sum(1)


def _spreads(y: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """[members, outputs]: the summed squares of each member's targets about their mean. Most members share rows."""

    @cache
    def spread(mask: bytes) -> np.ndarray:
        own = y[np.frombuffer(mask, bool)]
        return np.where(np.ptp(own, 0) > 0, own.var(0) * len(own), 0)

    return np.array([spread(mask.tobytes()) for mask in counted])


def measure(
    problem: Problem, engine: str, state: State, weights: Tensor, scoring: Scoring | None = None
) -> dict[str, np.ndarray]:
    """For each member with these weights: "loss", its score, and the same with "validation_" before them."""
    counters, found = state.counters, {}
    tables = {"": (problem.training, state.row_weights, counters.training_share)}
    if problem.validation:
        tables["validation_"] = (problem.validation, state.validation_weights, counters.validation_share)
    for prefix, (examples, row_weights, share) in tables.items():
        totals = _totals(problem, engine, scoring, weights, examples, row_weights)
        for member, alone in ties.by_own_modules(problem, weights, examples.x):
            own = None if row_weights is None else row_weights[member, None]
            totals[member] = _totals(alone, "eager", scoring, weights[member, None], examples, own)[0]
        found[f"{prefix}loss"] = totals[:, 0] * share
        if scoring:
            found[prefix + scoring.name] = scoring.score(totals[:, 1:], examples.y, row_weights)
    return found


def _totals(
    problem: Problem,
    engine: str,
    scoring: Scoring | None,
    weights: Tensor,
    examples: Examples,
    row_weights: Tensor | None,
) -> np.ndarray:
    """[members, the summed loss and then the summed terms of the score]"""
    function = _totals_of_rows(problem, scoring)

    def in_eager_torch(weights: Tensor, examples: Examples, row_weights: Tensor | None) -> np.ndarray:
        return summed(problem, lambda *given: step.flat(function(*given)), weights, examples, row_weights).numpy()

    def trial_gap() -> float:
        members = min(len(weights), 3)
        rows = (
            Examples(*(part[:_TRIAL_ROWS] for part in examples)),
            None if row_weights is None else row_weights[:members, :_TRIAL_ROWS],
        )
        moved = weights[:members] + 0.01 * noise_like(weights[:members], 0)
        found = list(compiled(moved, *rows).T)
        return gap_beyond_rounding([found], lambda nudge: list(in_eager_torch(nudge(moved), *rows).T), problem.dtype)

    if engine in ("kernel", "compiled", "cuda"):
        with suppress(NotCompilable):
            with building:
                compiled = CompiledTotals(problem, function, scoring, engine == "cuda", row_weights is not None)
                compiled.program.require_agreement(trial_gap, TOLERANCE[problem.dtype])
            return compiled(weights, examples, row_weights)
    return in_eager_torch(weights, examples, row_weights)


def _totals_of_rows(problem: Problem, scoring: Scoring | None) -> Callable[..., list[Tensor]]:
    output, paired = problem.architecture.output, problem.config.loss.paired_with
    places = torch.arange(problem.architecture.sizes[-1], dtype=problem.dtype, device=problem.device)

    def totals(s: Tensor, a: Tensor, y: Tensor, row_weights: Tensor | None) -> list[Tensor]:
        loss = step.summed_loss(problem, s, a, y, row_weights)
        if scoring is None:
            return [loss]
        terms = scoring.terms(paired.value(a) if paired and paired != output else a, y, places.to(a.device))
        return [loss, (terms if row_weights is None else torch.where(row_weights.unsqueeze(-1) >= 0, terms, 0)).sum(0)]

    return totals
