"""Losses over the epochs, a fitted series, and paths down a curve."""

from collections.abc import Callable, Mapping
from itertools import cycle
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import nn

from retroprop.reports.figures.canvas import COLOURS, DASHES, GREY, MARKERS, answers, array, blank, legend
from retroprop.training.run import Run


def loss_curves(runs: Any, *, title: str = "Loss", ax: Axes | None = None) -> Figure:
    """The losses of a run, of both ways of `rp.compare`, or of a dict of runs by label.

    Each curve is thinner than the one before, so that curves that coincide all show. Beside a validation
    curve stands the training loss at each epoch's end; otherwise the curve is the running loss.
    """
    if isinstance(runs, Run):
        runs = {runs.recipe.method: runs}
    elif not isinstance(runs, Mapping):
        runs = {"delta rule": runs.delta, "autograd": runs.autograd}
    figure, ax = blank(ax)
    shown, validated = [], any(run.validation_losses is not None for run in runs.values())
    widths = np.linspace(1.6, 3.6, len(runs))[::-1]
    for (label, run), width, colour, dash in zip(runs.items(), widths, cycle(COLOURS), cycle(DASHES)):
        epochs = np.arange(1, run.epochs + 1)
        marker = "o" if run.epochs == 1 else ""
        shown.append(run.losses if run.training_losses is None else run.training_losses)
        name = f"{label}, running" if run.training_losses is None and validated else label
        ax.plot(epochs, shown[-1], color=colour, linestyle=dash, lw=width, marker=marker, label=name)
        if run.validation_losses is not None:
            ax.plot(epochs, run.validation_losses, ":", color=colour, lw=width, label=f"{label}, validation")
    losses = np.concatenate(shown)
    if len(losses) and np.nanmin(losses) > 0 and np.nanmax(losses) / 10 > np.nanmin(losses):
        ax.set_yscale("log")
    ax.set(xlabel="epoch", ylabel="mean loss of a row" if validated else "running loss")
    ax.set_title(title, parse_math=False)
    legend(ax, loc="upper right")
    return figure


def fitted_series(
    nets: nn.Module | Mapping[str, nn.Module],
    x: Any,
    y: Any,
    *,
    held_out: tuple[Any, Any] | None = None,
    title: str = "The fitted series",
    ax: Axes | None = None,
) -> Figure:
    """The points, and the curve of a net with one input and one output, or of a dict of nets by label."""
    figure, ax = blank(ax, 7.2)
    x, y = array(x).ravel(), array(y).ravel()
    ax.plot(x, y, ".", color=GREY, markersize=4, label="training points")
    if held_out is not None:
        ax.plot(*(array(part).ravel() for part in held_out), "kx", markersize=4, label="held-out points")
    grid = np.linspace(ax.dataLim.x0, ax.dataLim.x1, 400)[:, None]
    labelled = nets if isinstance(nets, Mapping) else {"the net": nets}
    for (label, net), colour, dash in zip(labelled.items(), cycle(COLOURS), cycle(DASHES)):
        ax.plot(grid, answers(net, grid), color=colour, linestyle=dash, lw=2, label=label)
    ax.set(xlabel="x", ylabel="y")
    ax.set_title(title, parse_math=False)
    legend(ax, loc="best")
    return figure


def descent_paths(f: Callable, traces: Any, *, title: str = "Paths to a minimum", ax: Axes | None = None) -> Figure:
    """A trace of `rp.minimum`, or a list or dict of them, on f's curve, or contours in two variables."""
    if not isinstance(traces, Mapping):
        listed = traces if isinstance(traces, list | tuple) else [traces]
        traces = {f"path {number}": trace for number, trace in enumerate(listed, 1)}
    points = np.concatenate([trace.points for trace in traces.values()])
    variables = points[0].size
    if variables > 2:
        raise ValueError(f"descent_paths draws one or two variables, not {variables}")
    figure, ax = blank(ax)
    (_draw_curve if variables == 1 else _draw_contours)(ax, f, points)
    for (label, trace), colour, marker in zip(traces.items(), cycle(COLOURS), cycle(MARKERS)):
        path = np.column_stack([trace.points, trace.values])[:, :2]
        ax.plot(*path.T, color=colour, marker=marker, markersize=6, fillstyle="none", lw=1, label=label)
        ax.plot(*path[-1], color=colour, marker=marker, markersize=8)
    ax.set_title(title, parse_math=False)
    legend(ax, title="filled: where it ends", title_fontsize="small")
    return figure


def _around(values: np.ndarray, count: int) -> np.ndarray:
    margin = 0.08 * np.ptp(values) or 1.0
    return np.linspace(values.min() - margin, values.max() + margin, count)


@torch.no_grad()
def _heights(f: Callable, points: np.ndarray) -> np.ndarray:
    return np.array([float(f(point)) for point in torch.from_numpy(points)])


def _draw_curve(ax: Axes, f: Callable, points: np.ndarray) -> None:
    x = _around(points, 300)
    ax.plot(x, _heights(f, x.reshape(-1, *points.shape[1:])), color=GREY)
    ax.set(xlabel="x", ylabel="f(x)")


def _draw_contours(ax: Axes, f: Callable, points: np.ndarray) -> None:
    across, up = np.meshgrid(_around(points[:, 0], 50), _around(points[:, 1], 50))
    heights = _heights(f, np.column_stack([across.ravel(), up.ravel()])).reshape(across.shape)
    ax.clabel(ax.contour(across, up, heights, 10, colors=GREY, linewidths=0.6), fontsize="x-small")
    ax.set(xlabel="x₁", ylabel="x₂")
