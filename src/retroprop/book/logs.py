"""What an experiment adds to its runs' logs, so that TensorBoard opens on the lesson.

TensorBoard sorts its groups of cards by name, and opens the first two. So the groups' names start with a number.
"""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor, nn

from retroprop.book.contents import EXPERIMENTS
from retroprop.book.results import Result
from retroprop.reports.events import EventFile
from retroprop.reports.figures.canvas import answers, png
from retroprop.reports.figures.moments import telling_moments
from retroprop.training.run import Run

LOSSES, FILMS, FIGURES = "1 Running loss", "2 Watch it learn", "3 Figures"
_LOSS_POINTS = 200
_FEWEST_EPOCHS = 20  # TensorBoard's smoothing bends a shorter curve out of shape
_FRAMES = 10  # TensorBoard keeps no more images of one tag, unless it is told to


class Film(NamedTuple):
    """One picture of the net at each of the moments at which its answers to `x` change most."""

    draw: Callable[..., Any]  # (net, title=, ax=)
    nets: Mapping[int, nn.Module]  # by epoch
    x: Tensor

    def frames(self) -> Iterator[tuple[int, Figure]]:
        epochs = list(self.nets)
        if len(epochs) > _FRAMES:
            seen = np.stack([answers(net, self.x) for net in self.nets.values()])
            epochs = [epochs[moment] for moment in telling_moments(seen, _FRAMES)]
        for epoch in epochs:  # a fixed layout and no ticks make a frame several times quicker to draw
            ax = Figure((4, 3), dpi=100).add_axes((0.02, 0.02, 0.96, 0.88), xticks=[], yticks=[])
            figure = self.draw(self.nets[epoch], title=f"epoch {epoch:,}", ax=ax)
            ax.set(xlabel="", ylabel="")
            if legend := ax.get_legend():
                legend.remove()
            yield epoch, figure


def save(result: Result, runs: list[Run], film: Film | None) -> None:
    """The images join the first run's log, since each folder with a log is one more run in TensorBoard's list."""
    assert result.log_dir
    card = f"{list(EXPERIMENTS).index(result.name) + 1} {result.name}"
    for run in runs if len(runs) > 1 and runs[0].epochs >= _FEWEST_EPOCHS else ():
        assert run.log_dir
        with EventFile(run.log_dir) as file:
            for epoch in np.unique(np.linspace(1, run.epochs, _LOSS_POINTS).round().astype(int)).tolist():
                file.scalars(epoch, {f"{LOSSES}/{card}": run.losses[epoch - 1]})
    (folder := result.log_dir / "figures").mkdir()
    with EventFile(Path(runs[0].log_dir or folder) if runs else folder) as file:
        for name, figure in result.figures.items():
            (folder / f"{name}.png").write_bytes(image := png(figure))
            file.image(0, f"{FIGURES}/{card}: {name}", image, *figure.canvas.get_width_height())
        for epoch, figure in film.frames() if film else ():
            file.image(epoch, f"{FILMS}/{card}", png(figure), *figure.canvas.get_width_height())
