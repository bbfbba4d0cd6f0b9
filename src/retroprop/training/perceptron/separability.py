"""Whether a line, or a hyperplane, separates two classes. A linear program decides it."""

from collections.abc import Callable
from functools import partial

import numpy as np
from torch import Tensor

from retroprop.training.problem import Problem

_ROWS_PER_ROUND = 500


def question_of(problem: Problem, row_weights: Tensor | None, loss: float) -> Callable[[], bool | None] | None:
    """Whether the rows of a perceptron that ended at this loss are separable. Other nets have no such question."""
    if not (step := problem.step):
        return None
    if loss == 0:
        return partial(bool, True)
    x, y = (part.cpu() if row_weights is None else part.cpu()[row_weights[0] > 0] for part in problem.training)
    return Question(x.numpy().copy(), (y == step.true).numpy())


class Question:
    """Answers when first called."""

    def __init__(self, x: np.ndarray, fires: np.ndarray) -> None:
        self._rows: tuple | None = (x, fires)

    def __call__(self) -> bool | None:
        if self._rows:
            self._answer, self._rows = separable(*self._rows), None
        return self._answer


def separable(x: np.ndarray, fires: np.ndarray) -> bool | None:
    """Whether every column of `fires` is separable. None where the solver cannot tell."""
    x = x.astype(np.float64)
    spread = np.ptp(x, axis=0)
    x = np.column_stack([(x - x.min(0)) / np.where(spread > 0, spread, 1), np.ones(len(x))])
    verdicts = [_separable(np.where(column[:, None], x, -x)) for column in fires.T]
    return False if False in verdicts else None if None in verdicts else True


def _separable(signed: np.ndarray) -> bool | None:
    """Looks for w with signed·w ≥ 1, taking in only the rows that earlier answers got wrong."""
    from scipy.optimize import linprog

    chosen = np.arange(0, len(signed), max(1, len(signed) // _ROWS_PER_ROUND))
    while True:
        rows = signed[chosen]
        answer = linprog(np.zeros(rows.shape[1]), A_ub=-rows, b_ub=-np.ones(len(rows)), bounds=(None, None))
        if answer.status != 0:
            return False if _classes_overlap(rows) else None
        margins = signed @ answer.x
        if margins.min() > 0:
            return True
        wrong = np.setdiff1d(np.argsort(margins)[:_ROWS_PER_ROUND], chosen)
        if not len(wrong):
            return None
        chosen = np.concatenate([chosen, wrong])


def _classes_overlap(signed: np.ndarray) -> bool:
    """The proof (Gordan's theorem): a point in both classes' convex hulls, to float64's precision.

    The solver's own "infeasible" is no proof, since it also says so of classes with a very thin gap.
    """
    from scipy.optimize import nnls

    system = np.vstack([signed.T, np.ones(len(signed))])
    _, residual = nnls(system, np.eye(len(system))[-1], maxiter=50 * len(signed))
    return residual < 1e-14
