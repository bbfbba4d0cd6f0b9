"""Pictures of a net as it learns, under TensorBoard's slider."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, nn

from retroprop.reports.events import EventFile
from retroprop.reports.figures.canvas import answers, array, log_figure
from retroprop.reports.figures.moments import RecordedNets, telling_moments
from retroprop.reports.figures.regions import Plane, reading_of
from retroprop.reports.figures.watching import Curve
from retroprop.training.run import Run

_FRAMES = 10  # TensorBoard keeps no more images of one tag, unless it is told to
_INCHES, _DPI = (4.2, 2.8), 75  # it fits a card, which would shrink a larger image by dropping pixels


class Film(NamedTuple):
    """One picture at each of the moments at which the net's answers to `x` change most."""

    draw: Callable[..., Any]  # (net, title=, ax=)
    nets: Mapping[int, nn.Module]  # by the count of `unit`
    x: Tensor
    unit: str = "epoch"

    def log(self, file: EventFile, tag: str) -> None:
        steps = list(self.nets)
        if len(steps) > _FRAMES:
            seen = np.stack([answers(self.nets[step], self.x) for step in steps])
            steps = [steps[moment] for moment in telling_moments(seen, _FRAMES)]
        for step in steps:
            log_figure(file, step, tag, self._frame(step))

    def _frame(self, step: int) -> Figure:
        """A fixed layout and no ticks make it several times quicker to draw."""
        figure = Figure(_INCHES, _DPI)
        ax = figure.add_axes((0.02, 0.02, 0.96, 0.88))
        self.draw(self.nets[step], title=f"{self.unit} {step:,}", ax=ax)
        ax.set_title(ax.get_title(), y=1)  # to place it by itself, matplotlib would measure the hidden ticks
        ax.set(aspect="auto")
        ax.set_axis_off()
        if legend := ax.get_legend():
            legend.remove()
        return figure


def film_of(run: Run, x: Tensor, y: Tensor) -> Film:
    """From the recorded weights: the regions of a net with two inputs, or the curve of a net with one."""
    targets, reading = array(y).reshape(len(y), -1), reading_of(run)
    if x.shape[1] == 1 and answers(run.net, x[:1]).size != 1:
        raise ValueError("a curve is drawn for one output")
    view = Plane(run.net, x, targets, reading) if x.shape[1] == 2 else Curve(array(x), targets, reading)

    def draw(net: nn.Module, title: str, ax: Axes) -> None:
        view.draw(ax, net)
        ax.set_title(title)

    return Film(draw, RecordedNets(run), x, "update")
