"""Where a net with two inputs answers true, or which class it chooses."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import nn

from retroprop.networks.architecture import sizes_text
from retroprop.networks.inspection import inspect
from retroprop.reports.figures.canvas import BLUE, GREY, Picture, array, blank, panels_shape
from retroprop.reports.figures.curves import loss_curves
from retroprop.reports.figures.moments import RecordedNets, telling_moments
from retroprop.reports.figures.regions import KEY, Plane, boundary, draw_rows, first_steps, grid, read, reading_of
from retroprop.training.config import check_count
from retroprop.training.run import Run

_PANELS_IN_A_ROW = 6
_MOST_PANELS = 60


def decision_regions(
    net: nn.Module | Run, x: Any, y: Any, *, title: str = "Decision regions", ax: Axes | None = None
) -> Figure:
    """The rows over the net's answers, and its boundary: for step neurons, the first layer's lines.

    Several outputs stand for classes. If a single output is a logit, pass the run, whose loss tells so.
    """
    net, reading = (net.net, reading_of(net)) if isinstance(net, Run) else (net, None)
    plane = Plane(net, x, y, reading)
    figure, ax = blank(ax, 4.2, 4.6)
    key = plane.draw(ax, net)
    ax.set_title(title, parse_math=False)
    ax.legend(handles=key, loc="upper center", bbox_to_anchor=(0.5, 0), borderaxespad=4.2, ncols=4, **KEY)
    return figure


def decision_history(
    nets: Run | Mapping[int, nn.Module],
    x: Any,
    y: Any,
    *,
    panels: int = 5,
    title: str = "The regions as training goes on",
) -> Figure:
    """A run that recorded its weights, or copies of a net by epoch. The panels go where the net's answers change."""
    check_count("panels", panels)
    if panels > _MOST_PANELS:
        raise ValueError(f"a figure has up to {_MOST_PANELS} panels, not {panels:,}; rp.figures.animate shows more")
    unit, reading = ("epoch", None) if isinstance(nets, Mapping) else ("update", reading_of(nets))
    nets = nets if isinstance(nets, Mapping) else RecordedNets(nets)
    if not (moments := sorted(nets)):
        raise ValueError("decision_history needs at least one net")
    plane = Plane(nets[moments[0]], x, y, reading)
    if len(moments) > panels:
        states = [read(nets[moment], plane.probes.reshape(-1, 2), reading) for moment in moments]
        moments = [moments[place] for place in telling_moments(states, panels)]
    rows, columns = panels_shape(len(moments), _PANELS_IN_A_ROW)
    figure = Picture(max(2.1 * columns, 4.4), 2.2 * rows + 0.9)
    for place, moment in enumerate(moments, 1):
        ax = figure.add_subplot(rows, columns, place)
        key = plane.draw(ax, nets[moment])
        ax.set_title(f"{unit} {moment:,}", fontsize="medium")
        ax.label_outer()
    figure.suptitle(title, parse_math=False)
    figure.legend(handles=key, loc="outside lower center", ncols=6, **KEY)
    return figure


def overview(comparison: Any, x: Any, y: Any) -> Figure:
    """What `rp.compare` gave: the trained net's regions beside both ways' losses."""
    figure = Picture(9.0, 4.0)
    left, right = figure.subplots(1, 2, width_ratios=(2, 3))
    net = comparison.delta.net
    key = Plane(net, x, y, reading_of(comparison.delta)).draw(left, net)
    figure.legend(handles=key, loc="outside lower left", ncols=6, **KEY)
    architecture = inspect(net).architecture
    left.set_title(f"What a {sizes_text(architecture.sizes)} net answers" if architecture else "What the net answers")
    loss_curves(comparison, title="Both ways, from one start", ax=right)
    return figure


def decision_plane(net: nn.Module, x: Any, y: Any, *, title: str = "The sum as a plane") -> Figure:
    """The class note's picture: one step neuron's sum over its inputs, cut by the level where it fires."""
    if not (neuron := first_steps(net)) or inspect(net).plain_architecture.sizes != (2, 1):
        raise ValueError("decision_plane draws a single step neuron with 2 inputs, such as rp.Perceptron(2)")
    w, u, step = neuron
    x, true = array(x), array(y).ravel() == step.true
    across, up = grid(x, 2)
    sums, level = w[0, 0] * across + w[0, 1] * up + u[0], np.full_like(across, step.fires_above)
    figure = Picture(5.6, 5.0)
    ax: Any = figure.add_subplot(projection="3d", elev=18, azim=-58, computed_zorder=False)
    ax.plot_surface(across, up, level, color=GREY, alpha=0.2, shade=False, label="the level where it fires")
    ax.plot_surface(across, up, sums, color=BLUE, alpha=0.25, shade=False, label="the sum")
    if sums.min() < step.fires_above < sums.max():
        ax.contour(across, up, sums, [step.fires_above], colors="black")
    heights = x @ w[0] + u[0]
    for (x1, x2), height in zip(x, heights, strict=True):
        ax.plot([x1, x1], [x2, x2], [step.fires_above, height], ":", color=GREY)
    draw_rows(ax, np.column_stack([x, heights]), true, step.true, step.false)
    ax.set(xlabel="x₁", ylabel="x₂", zlabel="sum")
    ax.locator_params(nbins=4)
    ax.set_box_aspect(None, zoom=0.92)
    ax.set_title(title, parse_math=False)
    figure.legend(handles=[*ax.get_legend_handles_labels()[0], boundary()], loc="outside lower center", ncols=3, **KEY)
    return figure
