"""`explain`: training steps in the book's notation, with autograd's value beside each number."""

from itertools import islice
from typing import Any

import torch
from torch import nn

from retroprop.formulas.losses import Loss
from retroprop.networks.architecture import Architecture, sizes_text
from retroprop.networks.inspection import inspect
from retroprop.reports.explanation_lines import Writer
from retroprop.reports.explanation_page import Explanation, WorkedStep
from retroprop.reports.explanation_tables import ending, error_table, rosenblatt_table
from retroprop.reports.explanation_values import Taken, descent
from retroprop.reports.numbers import listed
from retroprop.training.config import check_count, check_rate, find_loss
from retroprop.training.data import check_reachable, checked_examples
from retroprop.training.perceptron import defaults as perceptron

MOST_WEIGHTS = 300
MOST_STEPS = 200
MOST_CHANGES = 6000  # steps times weights


@torch.inference_mode(False)
def explain(
    net: nn.Module,
    x: Any,
    y: Any,
    *,
    lr: float | None = None,
    loss: str | Loss | None = None,
    row: int | None = None,
    steps: int | None = None,
) -> Explanation:
    """Works out `steps` updates, one for each row of x and y from `row` on, and leaves the net as it is.

    By default that is one step, on row 0. A perceptron gets Rosenblatt's table, which by default runs until a pass
    has no error. `lr` defaults to the book's: 0.4, and 0.3 for a perceptron.
    The result prints on a terminal and shows in a notebook. It has `.markdown()` and `.figure()`.

    >>> import retroprop as rp
    >>> step = rp.explain(rp.MLP([1, 1], init="zeros"), [2.0], [1.0])
    >>> step["δ_1^(2)"]
    Line(symbol='δ_1^(2)', numbers='(0.5 − 1) · 0.5 · (1 − 0.5)', delta=-0.125, autograd=-0.125)
    """
    network = inspect(net)
    architecture, weights = network.plain_architecture, network.read()
    network.require_plain("explain follows the delta rule, which", remedy="")
    most = _most_steps(architecture, steps)
    lr = (perceptron.RATE if architecture.step else 0.4) if lr is None else lr
    check_rate(lr)
    found = find_loss(architecture, loss)
    if not isinstance(found, Loss):
        raise ValueError(f"explain needs a built-in loss or an rp.Loss, which has a slope to show, not {found.name}")
    x, y = checked_examples(architecture, found, x, y, weights)
    check_count("row", row, least=0, optional=True)
    if (row or 0) >= len(x):
        raise ValueError(f"row runs from 0 to {len(x) - 1}, not {row}")

    to_the_end, taken = architecture.step and row is None and steps is None, []
    for step in islice(descent(architecture, found, weights, x, y, lr, row or 0), most if to_the_end else steps or 1):
        taken.append(step)
        if to_the_end and ending(taken, len(x)):
            break
    check_reachable(architecture, found, y[[step.row for step in taken]])

    digits = 9 if weights.dtype == torch.float64 else 6
    worked = tuple(_worked(architecture, found, lr, step, len(x), digits) for step in taken)
    count = "One training step" if len(taken) == 1 else f"{len(taken)} training steps"
    if architecture.step:
        mistakes = [number for number, step in enumerate(taken) if step.is_wrong]
        table = rosenblatt_table(architecture.step, taken, len(x), lr)
        return Explanation(f"{count} of a perceptron", worked, table, shown=tuple(mistakes[:1] or [0]))
    title = f"{count} of a {sizes_text(architecture.sizes)} net"
    return Explanation(title, worked, error_table(taken) if len(taken) > 1 else None, tuple(range(len(taken))))


def _most_steps(architecture: Architecture, asked: int | None) -> int:
    size = f"a {sizes_text(architecture.sizes)} net has {architecture.weight_count:,} weights"
    if architecture.weight_count > MOST_WEIGHTS:
        raise ValueError(f"{size}, too many to read: explain takes up to {MOST_WEIGHTS}, and rp.gradients any number")
    check_count("steps", asked, optional=True)
    most = min(MOST_STEPS, MOST_CHANGES // architecture.weight_count)
    if asked and asked > most:
        raise ValueError(f"{size}, so explain works out up to {most} steps, not {asked:,}; rp.train takes any number")
    return most


def _worked(architecture: Architecture, loss: Loss, lr: float, step: Taken, rows: int, digits: int) -> WorkedStep:
    setting = f"Input a^(1) = ({listed(step.hand.outputs[0])}), target t = ({listed(step.target)}), rate α = {lr:g}."
    which = f"\nThat is row {step.row} of {rows}, counting from 0." if rows > 1 else ""
    sections = Writer(architecture, loss, step.target, lr, step.hand, step.auto).sections()
    return WorkedStep(setting + which, tuple(sections), digits, step)
