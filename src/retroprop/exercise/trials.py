"""Checks a student's backward pass on a few nets. Each trial adds one difficulty, so a failure has one cause."""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from retroprop.api.checking import hand_written, report_on
from retroprop.backprop.checker.report import Diagnosis
from retroprop.backprop.checker.slips import MISSING_RETURN
from retroprop.exercise.report import Attempt, ExerciseReport
from retroprop.exercise.student import NothingReturned, Student, StudentError, Work, is_unwritten
from retroprop.networks.architecture import sizes_text
from retroprop.networks.mlp import MLP


class Trial(NamedTuple):
    sizes: tuple[int, ...]
    rows: int
    alpha: float
    hint: str = ""  # what a failure here says, after the earlier trials have passed

    @property
    def title(self) -> str:
        return f"{self.rows} row{'s' * (self.rows > 1)} through a {sizes_text(self.sizes)} net, α = {self.alpha}"

    def problem(self) -> tuple[MLP, Tensor, Tensor]:
        draw = np.random.default_rng(0).uniform
        x, t = (torch.from_numpy(draw(0.1, 0.9, (self.rows, n))) for n in (self.sizes[0], self.sizes[-1]))
        return MLP(self.sizes, init="normal", seed=0, dtype=torch.float64, device="cpu"), x, t


# With layers of one size a transposed matrix still runs, and so its numbers give it away.
_SQUARE = Trial((3, 3, 3, 3), 1, 0.4)
_DEPTH = "It works for four layers. Look for a layer's number that is written out, where it should follow from L."
TRIALS = (
    _SQUARE,
    Trial((4, 3, 3, 2), 1, 0.4, "It works while all layers have one size. Look for n_k and n_{k+1} mixed up."),
    Trial((4, 3, 3, 2), 1, 0.7, "It works for α = 0.4. Look for a rate that is written out, in place of alpha."),
    Trial((4, 3, 3, 2), 5, 0.7, "It works for one row. Look at how the rows are put together."),
    Trial((2, 2, 1), 4, 0.4, _DEPTH),
    Trial((3, 2), 4, 0.4, _DEPTH),
    Trial((1, 4, 2, 5, 3), 7, 0.4, _DEPTH),
)


@torch.inference_mode(False)
def check(work: Work, style: str | None = None) -> ExerciseReport:
    """Checks a solved exercise against autograd and finite differences, and names the slips that it recognises.

    `work` is the student's file, which is run, or the function `learn` itself. `style` defaults to the STYLE beside it.
    """
    student, attempts = Student.of(work, style), []
    for trial in TRIALS:
        attempts.append(_attempt(student, trial))
        if not attempts[-1].ok:
            break
    return ExerciseReport(tuple(attempts), len(TRIALS))


def _attempt(student: Student, trial: Trial) -> Attempt:
    def gradient(net: nn.Module, x: Tensor, t: Tensor) -> list[Tensor]:
        return student.slopes(list(net.parameters()), x, t, trial.alpha)

    try:
        report = report_on(hand_written(*trial.problem(), gradient, rate=trial.alpha))
    except StudentError as error:
        return Attempt(trial.title, None, str(error), tuple(_causes(student, trial, error)), trial.hint)
    return Attempt(trial.title, report, "", report.diagnoses, trial.hint)


def _causes(student: Student, trial: Trial, error: StudentError) -> Iterator[Diagnosis]:
    cause = error.__cause__
    if is_unwritten(cause):
        yield Diagnosis("unfinished", "Write that part in place of its `raise` line.")
    elif isinstance(error, NothingReturned):
        yield MISSING_RETURN
    elif "NoneType" in str(cause) and (names := list(_without_return(student))):
        yield MISSING_RETURN._replace(text=f"There is no `return` in {' or '.join(names)}, so it gives None.")
    elif trial == _SQUARE and _runs(student, trial._replace(rows=trial.sizes[0])):
        yield Diagnosis(
            "transposed matrix",
            "It runs only when every matrix is square. So a factor lacks its transposition or has one too many, "
            "or two factors have changed places.",
        )


def _runs(student: Student, trial: Trial) -> bool:
    net, x, t = trial.problem()
    try:
        student.slopes(list(net.parameters()), x, t, trial.alpha)
    except StudentError:
        return False
    return True


def _without_return(student: Student) -> Iterator[str]:
    """The student's own functions that never return a value."""
    own = getattr(student.learn, "__globals__", {})
    for name, function in own.items():
        if inspect.isfunction(function) and function.__globals__ is own and function is not student.learn:
            with suppress(OSError, SyntaxError):  # typed at a prompt, or a lambda within a longer line
                tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
                gives = any(isinstance(node, ast.Return) and node.value for node in ast.walk(tree))
                if isinstance(tree.body[0], ast.FunctionDef) and not gives:
                    yield name
