"""The table that opens the book. A sigmoid cannot answer 18, so the net works in scaled units."""

from typing import Any

import torch
from torch import Tensor, nn

from retroprop.api.sweep_result import SweepResult
from retroprop.book import datasets
from retroprop.book.lesson import Lesson
from retroprop.book.results import Mark
from retroprop.book.seeds import nets_of, share_of
from retroprop.networks.inputs import as_tensor
from retroprop.reports.numbers import listed


class Scale(nn.Module):
    """Maps each column's range to [0.1, 0.9]: a sigmoid only ever nears 0 and 1."""

    low: Tensor
    unit: Tensor

    def __init__(self, columns: Tensor) -> None:
        super().__init__()
        low, high = columns.aminmax(dim=0)
        self.register_buffer("low", low)
        self.register_buffer("unit", (high - low) / 0.8)

    def forward(self, values: Any) -> Tensor:
        return 0.1 + (as_tensor(values, self.low.dtype, self.low.device, "x") - self.low) / self.unit

    def undo(self, scaled: Tensor) -> Tensor:
        return self.low + (scaled - 0.1) * self.unit


class InOwnUnits(nn.Module):
    """A net that was trained on scaled rows, asked and answering in the table's units."""

    def __init__(self, net: nn.Module, inputs: Scale, outputs: Scale) -> None:
        super().__init__()
        self.net, self.inputs, self.outputs = net, inputs, outputs

    def forward(self, x: Any) -> Tensor:
        return self.outputs.undo(self.net(self.inputs(x)))


@torch.no_grad()
def _answers_right(net: nn.Module, x: Tensor, y: Tensor) -> Mark:
    right = int((net(x).round() == y).all(1).sum())
    return Mark(right / len(y), f"{right}/{len(y)}")


def teach(lesson: Lesson) -> None:
    x, y = (part.to(lesson.device) for part in datasets.black_box())
    inputs, outputs = Scale(x), Scale(y)
    rows = (inputs(x), outputs(y))

    def judge(net: nn.Module) -> Mark:
        return _answers_right(InOwnUnits(net, inputs, outputs), x, y)

    def words(sweep: SweepResult) -> str:
        learned = [judge(net).value == 1 for net in nets_of(sweep)]
        return f"{share_of(sweep, learned)} get every row right."

    trial = lesson.compare(lesson.mlp(), rows, judge)
    lesson.result.net = box = InOwnUnits(trial.net, inputs, outputs)
    table = [(listed(row), listed(wanted), listed(box(row), ".3f")) for row, wanted in zip(x, y, strict=True)]
    lesson.tabulate(("inputs", "the book's outputs", "the net's"), table, 2)
    lesson.verdict(trial.mark.value == 1, f"{trial.mark.text} rows round to the table's outputs")
    lesson.draw_training(trial)
    lesson.survey(rows, words, most_seeds=100)
