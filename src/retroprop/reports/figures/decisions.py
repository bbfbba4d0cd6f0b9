"""Where a net with two inputs and one output answers true."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from torch import nn

from retroprop.formulas.step import Step
from retroprop.networks.architecture import sizes_text
from retroprop.networks.inspection import inspect
from retroprop.reports.figures.canvas import BLUE, GREY, ORANGE, Picture, answers, array, blank
from retroprop.reports.figures.curves import loss_curves

_SHADES = LinearSegmentedColormap.from_list("false to true", ["#F7D89A", "#FFFFFF", "#8FC1E3"])
_MOST_PANELS = 5
_KEY: dict[str, Any] = {"fontsize": "small", "frameon": False, "columnspacing": 1.0, "handletextpad": 0.4}


def decision_regions(
    net: nn.Module, x: Any, y: Any, *, title: str = "Decision regions", ax: Axes | None = None
) -> Figure:
    """The rows over the net's answers, and its boundary: for step neurons, the first layer's lines."""
    figure, ax = blank(ax, 4.2, 4.6)
    key = _draw_regions(ax, net, x, y)
    ax.set_title(title, parse_math=False)
    ax.legend(handles=key, loc="upper center", bbox_to_anchor=(0.5, -0.14), ncols=3, **_KEY)
    return figure


def decision_history(
    nets: Mapping[int, nn.Module], x: Any, y: Any, *, title: str = "The regions as training goes on"
) -> Figure:
    """Copies of a net by epoch, as a callback collects them. Up to five, evenly spaced, get a panel."""
    if not nets:
        raise ValueError("decision_history needs at least one net")
    epochs = sorted(nets)
    shown = np.linspace(0, len(epochs) - 1, min(len(epochs), _MOST_PANELS)).round().astype(int)
    figure = Picture(max(2.1 * len(shown), 4.4), 3.1)
    for ax, place in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
        key = _draw_regions(ax, nets[epochs[place]], x, y)
        ax.set_title(f"epoch {epochs[place]:,}", fontsize="medium")
        ax.label_outer()
    figure.suptitle(title, parse_math=False)
    figure.legend(handles=key, loc="outside lower center", ncols=3, **_KEY)
    return figure


def overview(comparison: Any, x: Any, y: Any) -> Figure:
    """What `rp.compare` gave: the trained net's regions beside both ways' losses."""
    figure = Picture(9.0, 4.0)
    left, right = figure.subplots(1, 2, width_ratios=(2, 3))
    net = comparison.delta.net
    sizes = sizes_text(inspect(net).plain_architecture.sizes)
    figure.legend(handles=_draw_regions(left, net, x, y), loc="outside lower left", ncols=3, **_KEY)
    left.set_title(f"What a {sizes} net answers")
    loss_curves(comparison, title="Both ways, from one start", ax=right)
    return figure


def decision_plane(net: nn.Module, x: Any, y: Any, *, title: str = "The sum as a plane") -> Figure:
    """The class note's picture: one step neuron's sum over its inputs, cut by the level where it fires."""
    w, u, step = _first_layer(net)
    if not step or len(inspect(net).plain_architecture.layers) > 1:
        raise ValueError("decision_plane draws a single step neuron, such as rp.Perceptron(2)")
    x, true = array(x), array(y).ravel() == step.true
    across, up = _grid(x, 2)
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
    _draw_rows(ax, np.column_stack([x, heights]), true, step.true, step.false)
    ax.set(xlabel="x₁", ylabel="x₂", zlabel="sum")
    ax.locator_params(nbins=4)
    ax.set_box_aspect(None, zoom=0.92)
    ax.set_title(title, parse_math=False)
    figure.legend(
        handles=[*ax.get_legend_handles_labels()[0], _boundary()], loc="outside lower center", ncols=3, **_KEY
    )
    return figure


def _first_layer(net: nn.Module) -> tuple[np.ndarray, np.ndarray, Step | None]:
    network = inspect(net)
    sizes = network.plain_architecture.sizes
    if (sizes[0], sizes[-1]) != (2, 1):
        raise ValueError(f"decisions are drawn for 2 inputs and 1 output, not for a {sizes_text(sizes)} net")
    w, u, f = network.layers()[0]
    return (array(w), np.zeros(len(w)) if u is None else array(u), f.value if isinstance(f.value, Step) else None)


def _grid(x: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
    if x.ndim != 2 or x.shape[1] != 2:
        raise ValueError(f"x has shape {x.shape}, but the picture needs (rows, 2)")
    margin = np.where(np.ptp(x, axis=0) > 0, 0.35 * np.ptp(x, axis=0), 1)
    return tuple(np.meshgrid(*np.linspace(x.min(0) - margin, x.max(0) + margin, count).T))


def _draw_regions(ax: Axes, net: nn.Module, x: Any, y: Any) -> list[Any]:
    """Returns the legend's entries."""
    (w, u, step), x, y = _first_layer(net), array(x), array(y).ravel()
    false, true = (step.false, step.true) if step else (min(y.min(), 0), max(y.max(), 1))
    across, up = _grid(x, 200)
    points = np.stack([across, up], -1)
    a = answers(net, points.reshape(-1, 2)).reshape(across.shape)
    extent = (across.min(), across.max(), up.min(), up.max())
    ax.imshow(a, _SHADES, vmin=false, vmax=true, extent=extent, origin="lower", aspect="auto")
    middle = (false + true) / 2
    for side in np.moveaxis(points @ w.T + u - step.fires_above, -1, 0) if step else [a - middle]:
        if side.min() < 0 < side.max():
            ax.contour(across, up, side, [0], colors="black", linewidths=1.2)
    ax.set(xlabel="x₁", ylabel="x₂", box_aspect=1)
    return [*_draw_rows(ax, x, y > middle, true, false), _boundary()]


def _draw_rows(ax: Axes, points: np.ndarray, fires: np.ndarray, true: float, false: float) -> list[Line2D]:
    size = 10 if len(points) <= 16 else 4
    return [
        ax.plot(*points[rows].T, marker, color=colour, mec="black", ms=size, label=f"target {value:g}")[0]
        for rows, marker, colour, value in ((fires, "o", BLUE, true), (~fires, "s", ORANGE, false))
    ]


def _boundary() -> Line2D:
    return Line2D([], [], color="black", label="boundary")
