"""Several steps at a glance: each one's error or, for a perceptron, Rosenblatt's table."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from retroprop.formulas.step import Step
from retroprop.reports.explanation_page import Table
from retroprop.reports.explanation_values import Taken, rounding_in
from retroprop.reports.numbers import listed
from retroprop.reports.terminal import WIDTH, Sheet


def error_table(taken: Sequence[Taken]) -> Table:
    rows = [
        (str(number), str(step.row), *map(listed, (step.target, step.hand.outputs[-1], *step.hand.errors)))
        for number, step in enumerate(taken, 1)
    ]
    sheet = Sheet(("step", "row", "target", "output", "E", "new E"), rows, 2)
    return Table("The steps at a glance", (), sheet, ("E and new E are that row's error before and after its step.",))


def rosenblatt_table(step: Step, taken: Sequence[Taken], rows: int, lr: float) -> Table:
    """One line a row of the data, which ends with the weights that the row leaves behind."""
    has_threshold = len(taken[0].hand.before) > 1
    # The class note subtracts a bias b, where the book adds a threshold u.
    threshold, plus = ("b", "−") if step.fires_on_tie else ("u", "+")
    sheet = _lines(taken, rows, threshold, apart=len(taken[0].target) == 1)
    if sum(max(map(len, column)) + 2 for column in zip(sheet.header, *sheet.rows, strict=True)) > WIDTH + 2:
        sheet = _lines(taken, rows, threshold, apart=False)  # a list wraps between its numbers, and not inside one
    fires = f"{'at least' if step.fires_on_tie else 'above'} {step.fires_above:g}"
    rule = (
        f"sum = Σ_j x_j · w_j{f' {plus} {threshold}' * has_threshold}",
        "error = expected − real",
        "new w_j = w_j + α · error · x_j",
        *[f"new {threshold} = {threshold} {plus} α · error"] * has_threshold,
    )
    endings = (ending(taken[:count], rows) for count in range(1, len(taken) + 1))
    notes = [
        f"The real output is {step.true:g} if the sum is {fires}, and otherwise {step.false:g}. The rate α is {lr:g}. "
        "Each line ends with the weights after its row.",
        next(filter(None, endings), "No whole pass so far is free of errors." if len(taken) >= rows else ""),
    ]
    if any((each.hand.sums[0] == step.fires_above).any() for each in taken):
        notes.append(
            f"A sum of exactly {step.fires_above:g} is treated as on paper. "
            "In training, rounding may put it on either side."
        )
    return Table("Rosenblatt's table", rule, sheet, tuple(filter(None, notes)))


def _lines(taken: Sequence[Taken], rows: int, threshold: str, apart: bool) -> Sheet:
    """The inputs and their weights have a column each if they are `apart`, and otherwise share two."""
    start, inputs = taken[0].hand.before, len(taken[0].hand.outputs[0])

    def names(letter: str) -> list[str]:
        return [f"{letter}{j + 1}" for j in range(inputs)] if apart else [letter]

    def cells(values: Tensor) -> list[str]:
        return list(map(listed, values.flatten())) if apart else ["; ".join(map(listed, values.view(-1, inputs)))]

    def weights(parameters: list[Tensor]) -> list[str]:
        return cells(parameters[0]) + [listed(-u if threshold == "b" else u) for u in parameters[1:]]

    header = ["pass", *names("x"), "expected", "sum", "real", "error", *names("w"), *[threshold] * (len(start) - 1)]
    lines = [["start", *[""] * (len(names("x")) + 4), *weights(start)]]
    for place, each in enumerate(taken, taken[0].row):
        x, real = each.hand.outputs
        numbers = map(listed, (each.target, each.hand.sums[0], real, each.target - real))
        lines.append([str(place // rows + 1), *cells(x), *numbers, *weights(each.hand.after)])
    return Sheet(header, lines, len(header) - 1)


def ending(taken: Sequence[Taken], rows: int) -> str:
    """If the last step ends a whole pass after which nothing new can happen, the reason why."""
    if taken[-1].row < rows - 1 or len(taken) < rows:
        return ""
    number = (taken[0].row + len(taken)) // rows
    if not any(each.is_wrong for each in taken[-rows:]):
        return f"Pass {number} has no error, so learning ends there."
    starts = torch.stack([parameters_to_vector(each.hand.before) for each in taken if each.row == 0])
    if ((starts[:-1] - starts[-1]).abs() <= rounding_in(starts).amax(0)).all(1).any():
        return f"Pass {number} starts from the same weights as an earlier one, so the errors never end."
    return ""
