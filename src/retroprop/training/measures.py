"""A net's loss and score on all the rows of a table."""

from collections.abc import Container
from contextlib import nullcontext, suppress
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from retroprop.compiler.graph import NotCompilable
from retroprop.formulas.losses import SIGMOID_OBJECTIVES, Objective
from retroprop.layers.reductions import first_largest
from retroprop.networks.preserving import preserved
from retroprop.training import step
from retroprop.training.engines.compiled.launching import building
from retroprop.training.engines.compiled.totals import CompiledTotals
from retroprop.training.engines.eager import summed
from retroprop.training.examples import Examples, OwnExamples
from retroprop.training.perceptron import ties
from retroprop.training.problem import Problem
from retroprop.training.replay import TOLERANCE, gap_beyond_rounding, like_the_whole, livelier
from retroprop.training.state import State

NO_FINITE_VALIDATION_LOSS = (
    "the validation loss was never a finite number, so patience had nothing to watch. Look for a huge value among "
    "the validation rows, such as a code for a missing one"
)
_TRIAL_ROWS = 300
_CLASS_OBJECTIVES = ("CrossEntropyLoss", "NLLLoss", "cross_entropy", "nll_loss")


class Scoring(NamedTuple):
    """Targets that stand for classes are scored by the share of rows with every output right, and others by R²."""

    coding: tuple[float, float] | None = None  # the (false, true) of classes
    one_class_a_row: bool = False
    takes_logits: bool = False

    @classmethod
    def of(cls, problem: Problem, own: Examples | None = None) -> "Scoring | None":
        """None under a user's loss function whose targets may mean anything."""
        output, loss = problem.step, problem.config.loss
        y = (own.y.flatten(0, 1) if own else problem.training.y).cpu().numpy()
        if isinstance(loss, Objective) and not loss.compares_entries:
            return (
                cls((0.0, 1.0), True)
                if loss.name in _CLASS_OBJECTIVES and y.ndim == 1 + (y.dtype.kind == "f")
                else None
            )
        for false, true in [(output.false, output.true)] if output else [(0.0, 1.0), (-1.0, 1.0)]:
            if ((y == false) | (y == true)).all():
                one_a_row = y.ndim > 1 and y.shape[-1] > 1 and not output and bool(((y == true).sum(-1) == 1).all())
                return cls((false, true), one_a_row, isinstance(loss, Objective) and loss.name in SIGMOID_OBJECTIVES)
        return None if isinstance(loss, Objective) and loss.name in SIGMOID_OBJECTIVES else cls()

    @property
    def name(self) -> str:
        return "r2" if self.coding is None else "accuracy"

    def terms(self, a: Tensor, y: Tensor) -> Tensor:
        """[rows, outputs] of squared misses, or [rows, 1] of 1 for a right row."""
        if self.coding is None:
            return ((a - y) ** 2).reshape(len(a), -1)
        if self.one_class_a_row:
            chosen = first_largest(a, -1)[1]
            right = chosen == (first_largest(y, -1)[1] if y.shape == a.shape else y.unsqueeze(-1))
        else:
            right = (a > (0 if self.takes_logits else sum(self.coding) / 2)) == (y == self.coding[1])
        return right.to(a.dtype).reshape(len(a), -1).amin(-1, keepdim=True)

    def score(self, totals: np.ndarray, examples: Examples, row_weights: Tensor | None) -> np.ndarray:
        """From each member's totals of `terms`."""
        counted = np.ones((1, examples.rows), bool) if row_weights is None else (row_weights >= 0).cpu().numpy()
        if self.coding is not None:
            return totals[:, 0] / counted.sum(1)
        y = examples.y.cpu().numpy().astype(np.float64)
        if isinstance(examples, OwnExamples):
            spreads = _spreads(y.reshape(len(y), examples.rows, -1), counted)
        else:  # most members share their rows
            spread = cache(lambda mask: _spreads(y.reshape(1, len(y), -1), np.frombuffer(mask, bool)[None])[0])
            spreads = np.broadcast_to([spread(mask.tobytes()) for mask in counted], totals.shape)
        varies = spreads > 0  # an output whose target never changes has no R²
        with np.errstate(all="ignore"):
            return np.where(varies, 1 - totals / spreads, 0).sum(1) / varies.sum(1)


def _spreads(y: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """[members, outputs]: the summed squares of each member's counted targets about their mean."""
    y = np.ascontiguousarray(y.swapaxes(1, 2))  # NumPy sums fastest along the last axis, and without a mask
    mask: Any = True if counted.all() else counted[:, None]
    varies = y.max(2, where=mask, initial=-np.inf) > y.min(2, where=mask, initial=np.inf)
    return np.where(varies, y.var(2, where=mask) * counted.sum(1, keepdims=True), 0)


def measure(
    problem: Problem,
    engine: str,
    state: State,
    weights: Tensor,
    scoring: Scoring | None = None,
    tables: Container[str] = ("training", "validation"),
) -> dict[str, np.ndarray]:
    """For each member with these weights: "loss", its score, and the same with "validation_" before them."""
    problem, counters, found = problem.for_measuring, state.counters, {}
    for table, (examples, row_weights) in problem.tables(state).items():
        if table not in tables:
            continue
        prefix, share = "" if table == "training" else "validation_", getattr(counters, f"{table}_share")
        totals = _totals(problem, engine, scoring, weights, examples, row_weights)
        for member, alone in ties.by_own_modules(problem, weights, examples.x):
            own = None if row_weights is None else row_weights[member, None]
            totals[member] = _totals(alone, "eager", scoring, weights[member, None], examples, own)[0]
        found[f"{prefix}loss"] = totals[:, 0] * share
        if scoring:
            found[prefix + scoring.name] = scoring.score(totals[:, 1:], examples, row_weights)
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
    function = partial(_totals_of_rows, scoring)

    def in_eager_torch(weights: Tensor, examples: Examples, row_weights: Tensor | None) -> np.ndarray:
        return summed(problem, lambda *given: step.flat(function(*given)), weights, examples, row_weights).numpy()

    def trial_gap() -> float:
        members, count = min(len(weights), 3), like_the_whole(problem, examples.rows, _TRIAL_ROWS)
        rows = (
            examples.of(slice(members)).at(slice(count)),
            None if row_weights is None else row_weights[:members, :count],
        )
        moved = livelier(problem, weights[:members])
        found = list(compiled(moved, *rows).T)
        with preserved(problem.module.module) if problem.module else nullcontext():
            return gap_beyond_rounding(
                [found], lambda nudge: list(in_eager_torch(nudge(moved), *rows).T), problem.dtype
            )

    if engine in ("kernel", "compiled", "cuda"):
        with suppress(NotCompilable):
            with building:
                compiled = CompiledTotals(problem, function, scoring, row_weights is not None, examples)
                compiled.program.require_agreement(trial_gap, TOLERANCE[problem.dtype])
            if not compiled.plan.schedule.team:
                return compiled(weights, examples, row_weights)
            own = [None] * len(weights) if row_weights is None else row_weights.split(1)  # a team serves one net
            return np.concatenate([compiled(w, examples, r) for w, r in zip(weights.split(1), own, strict=True)])
    with building if problem.module and problem.population else nullcontext():  # the blocks share that module
        return in_eager_torch(weights, examples, row_weights)


def _totals_of_rows(
    scoring: Scoring | None, found: step.Evaluation, y: Tensor, row_weights: Tensor | None
) -> list[Tensor]:
    if scoring is None:
        return [found.loss]
    terms = scoring.terms(found.outputs, y)
    return [
        found.loss,
        (terms if row_weights is None else torch.where(row_weights.unsqueeze(-1) >= 0, terms, 0)).sum(0),
    ]
