"""A net that really overfits: it has far more weights than points, so it learns their noise too."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from retroprop.api.sweep_result import SweepResult
from retroprop.book.datasets import Rows, Split
from retroprop.book.lesson import Lesson
from retroprop.book.seeds import nets_of, share_of
from retroprop.reports.figures.curves import fitted_series, loss_curves

_NOISE = 0.08


def wave(x: Tensor) -> Tensor:
    return 0.5 + 0.3 * torch.sin(2 * math.pi * x)


def noisy_wave() -> Split:
    """Eight training points. Every point is off the wave, by turns above and below, so no draw can be lucky."""

    def measured(x: Tensor) -> Rows:
        return x[:, None], (wave(x) + _NOISE * (-1) ** torch.arange(len(x), device="cpu"))[:, None]

    between = ((torch.arange(count, dtype=torch.float64, device="cpu") + 0.5) / count for count in (20, 100))
    return Split(*map(measured, (torch.linspace(0, 1, 8, dtype=torch.float64, device="cpu"), *between)))


def teach(lesson: Lesson) -> None:
    split, start = noisy_wave(), lesson.mlp()
    lesson.say(
        f"The net has {sum(part.numel() for part in start.parameters())} weights and thresholds, and only "
        f"{len(split.train[0])} points to learn from. Each point lies {_NOISE} above or below a wave."
    )
    full = lesson.train(start, split.train, main=True, validation=split.validation)
    early = lesson.train(start, split.train, validation=split.validation, patience=lesson.patience)
    lesson.result.net = full.net
    curves = {"trained to the end": full.net, "stopped by patience": early.net}
    epochs = (f"{full.epochs:,}", f"{early.best_epoch or 0:,}", "")
    table = [
        (name, epoch, *(f"{_miss(curve(x), y):.3f}" for x, y in split))
        for (name, curve), epoch in zip((curves | {"the wave itself": wave}).items(), epochs, strict=True)
    ]
    lesson.tabulate(("root mean square error", "epoch", "training", "validation", "test"), table, 4)

    def overfits(net: torch.nn.Module) -> bool:
        on_training, on_test = (_miss(net(x), y) for x, y in (split.train, split.test))
        return on_training < _NOISE / 2 and on_test > _NOISE

    meaning = "under half of the wave's own error on the training points, and more than the wave's on the test points"
    lesson.say(
        f"It overfits: it has {meaning}." if overfits(full.net) else f"It does not overfit, which takes {meaning}."
    )
    shown: dict[str, Any] = {"x": split.train[0], "y": split.train[1], "held_out": split.validation}
    lesson.draw("fits", fitted_series, curves, **shown, title="Training to the end, and stopping early")
    title = "The loss on the training points, and on the validation points"
    lesson.draw("losses", loss_curves, full, title=title, lowest=_NOISE**2 / 20)
    lesson.film(partial(fitted_series, **shown), split.test[0])

    def words(sweep: SweepResult) -> str:
        return f"{share_of(sweep, [overfits(net) for net in nets_of(sweep)])} overfit."

    lesson.survey(split.train, words, most_seeds=32)


def _miss(a: Tensor, y: Tensor) -> float:
    return (a.cpu() - y).square().mean().sqrt().item()
